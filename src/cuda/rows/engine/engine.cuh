// The row engine. Its kernels walk rows of any length and layout, reduce each one to a partial
// sum, derive a few terms from that, and compute each element of the result from those. What is
// computed is up to an `Operation`, a template on the type of the elements:
//
//     Element, Sum, Terms              Sum{} is that of no elements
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
// general.cuh for all else.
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

#define ROW_KERNEL(name, limits, ...)                                                              \
    extern "C" __global__ void limits name(const __grid_constant__ Parameters p) { __VA_ARGS__(p); }

#define ROW_BLOCKS(blocks) __launch_bounds__(EF_ROW_MAX_THREADS, blocks)

#define ROW_GENERAL_KERNEL(name, Operation)                                                        \
    ROW_KERNEL(name, ROW_BLOCKS(EF_ROW_RESIDENT_THREADS / EF_ROW_MAX_THREADS),                     \
               run_general<Operation>)

#define ROW_KERNELS_OF_DTYPE(name, dtype, Operation)                                               \
    ROW_GENERAL_KERNEL(name##_##dtype, Operation)                                                  \
    ROW_KERNEL(name##_rows_##dtype, ROW_BLOCKS(Operation::resident_blocks),                        \
               run_short_slices<Operation>)                                                        \
    ROW_KERNEL(name##_staged_##dtype, __launch_bounds__(EF_ROW_BLOCK_THREADS, 8),                  \
               run_staged<Operation>)                                                              \
    ROW_KERNEL(name##_along_##dtype, ROW_BLOCKS(4), run_along<Operation>)                          \
    ROW_KERNEL(name##_across_##dtype, __maxnreg__(Operation::inputs == 1 ? 64 : 80),               \
               run_across<Operation>)

// Defines the kernels that EF_ROW_KERNELS names. The speed of mixed rows follows the number of
// resident threads, but short ones would spill with fewer registers.
#define ROW_KERNELS(name, Operation)                                                               \
    ROW_KERNELS_OF_DTYPE(name, bf16, Operation<__nv_bfloat16>)                                     \
    ROW_KERNELS_OF_DTYPE(name, f16, Operation<__half>)                                             \
    ROW_KERNELS_OF_DTYPE(name, f32, Operation<float>)                                              \
    ROW_GENERAL_KERNEL(name##_f64, Operation<double>)                                              \
    ROW_KERNEL(name##_rows_any, ROW_BLOCKS(2 + Operation<float>::inputs),                          \
               run_registers<Operation<float>, AnyVectors<Operation<float>::inputs>>)              \
    ROW_KERNEL(name##_mixed, __maxnreg__(64), run_mixed<Operation<float>, false>)                  \
    ROW_KERNEL(name##_mixed_short, __maxnreg__(72), run_mixed<Operation<float>, true>)             \
    ROW_KERNEL(name##_merge, __launch_bounds__(EF_ROW_MERGING_THREADS),                            \
               merge_global_sums<Operation<float>>)

// With one input, a thread has room for a longer slice. Short slices keep a kernel of their own,
// since they need more threads to have as many bytes in flight.
#define ROW_LONG_KERNEL(name, Operation) ROW_KERNEL(name, ROW_BLOCKS(4), run_long_slices<Operation>)
#define ROW_LONG_KERNELS(name, Operation)                                                          \
    ROW_LONG_KERNEL(name##_rows_long_bf16, Operation<__nv_bfloat16>)                               \
    ROW_LONG_KERNEL(name##_rows_long_f16, Operation<__half>)                                       \
    ROW_LONG_KERNEL(name##_rows_long_f32, Operation<float>)

#endif
