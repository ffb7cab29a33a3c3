// The row engine. Its kernels walk rows of any length and layout, reduce each one to a partial
// sum, derive a few terms from that, and compute each element of the result from those. What is
// computed is up to an `Operation`, a RowOperation that is a template on the type of the elements:
//
//     Element, Sum, Terms              Sum{} is that of no elements, and Terms{} those of no row
//     inputs                           1 for x alone, 2 for x and x2
//     prepares_to_reduce               whether `prepare` can be needed together with a reduction
//     resident_blocks                  on a multiprocessor, for short rows in registers
//
//     Real padding(p)                  what stands for an x that the row lacks
//     Terms prepare(p, row)            the terms that are known before the reduction
//     void reduce(p, slice, terms, sums)     over the slices of a row that lie in one warp
//     Sum merge(p, a, b)               of two parts of a row
//     Sum merge_lanes(p, sum, lanes)   of the parts in neighbouring lanes
//     void finalize(p, sum, terms)     completes the terms
//     void record(p, sum, row)         writes the outputs that are per row
//     void apply(p, slice, terms)      turns x into the result
//     Sum finish(p, slice, fragment, terms)  reduce, finalize and apply, for a row in registers
//
// engine.c chooses among the kernels: registers.cuh and staged.cuh for short rows, along.cuh for
// long ones, across.cuh for a strided axis, mixed.cuh for a bias, a mask or unlike dtypes, and
// general.cuh for all else. That takes 1.05 to 2.1 times as long on the others' rows, and an
// operation that is not worth more kernels has it alone.
//
// A block writes only what it has read itself, and only after every block of its rows has reduced,
// so the result may be any of the inputs.
#ifndef EF_CUDA_ROWS_ENGINE_ENGINE_CUH
#define EF_CUDA_ROWS_ENGINE_ENGINE_CUH

#include "cuda/rows/engine/across.cuh"
#include "cuda/rows/engine/along.cuh"
#include "cuda/rows/engine/general.cuh"
#include "cuda/rows/engine/mixed.cuh"
#include "cuda/rows/engine/staged.cuh"

// `run` is a function template whose arguments are the operation and any that follow.
#define ROW_KERNEL(name, limits, run, Operation, ...)                                              \
    extern "C" __global__ void limits name(                                                        \
        const __grid_constant__ Arguments<Operation::Options> arguments) {                         \
        run<Operation, ##__VA_ARGS__>(arguments.engine);                                           \
    }

#define ROW_BLOCKS(blocks) __launch_bounds__(EF_ROW_MAX_THREADS, blocks)
#define ROW_GENERAL_BLOCKS ROW_BLOCKS(EF_ROW_RESIDENT_THREADS / EF_ROW_MAX_THREADS)

#define ROW_DTYPES(name, limits, run, Operation, ...)                                              \
    ROW_KERNEL(name##_bf16, limits, run, Operation<__nv_bfloat16>, ##__VA_ARGS__)                  \
    ROW_KERNEL(name##_f16, limits, run, Operation<__half>, ##__VA_ARGS__)                          \
    ROW_KERNEL(name##_f32, limits, run, Operation<float>, ##__VA_ARGS__)

// Defines the kernels that EF_ROW_KERNELS names. The speed of mixed rows follows the number of
// resident threads, but short ones would spill with fewer registers.
#define ROW_KERNELS(name, Operation)                                                               \
    ROW_DTYPES(name, ROW_GENERAL_BLOCKS, run_general, Operation)                                   \
    ROW_KERNEL(name##_f64, ROW_GENERAL_BLOCKS, run_general, Operation<double>)                     \
    ROW_DTYPES(name##_rows, ROW_BLOCKS(Operation<float>::resident_blocks), run_short_slices,       \
               Operation)                                                                          \
    ROW_DTYPES(name##_staged, __launch_bounds__(EF_ROW_BLOCK_THREADS, 8), run_staged, Operation)   \
    ROW_DTYPES(name##_along, ROW_BLOCKS(4), run_along, Operation)                                  \
    ROW_DTYPES(name##_posting, ROW_BLOCKS(4), run_along, Operation, true)                          \
    ROW_DTYPES(name##_across, __maxnreg__(Operation<float>::inputs == 1 ? 64 : 80), run_across,    \
               Operation)                                                                          \
    ROW_KERNEL(name##_rows_any, ROW_BLOCKS(2 + Operation<float>::inputs), run_registers,           \
               Operation<float>, AnyVectors<Operation<float>::inputs>)                             \
    ROW_KERNEL(name##_mixed, __maxnreg__(64), run_mixed, Operation<float>, false)                  \
    ROW_KERNEL(name##_mixed_short, __maxnreg__(72), run_mixed, Operation<float>, true)             \
    ROW_KERNEL(name##_merge, __launch_bounds__(EF_ROW_MERGING_THREADS), merge_global_sums,         \
               Operation<float>)

// With one input, a thread has room for a longer slice. Short slices keep a kernel of their own,
// since they need more threads to have as many bytes in flight.
#define ROW_LONG_KERNELS(name, Operation)                                                          \
    ROW_DTYPES(name##_rows_long, ROW_BLOCKS(4), run_long_slices, Operation)

#endif
