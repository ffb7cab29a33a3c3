// Looks for the bad device data that the operators' own kernels do not.
#include "cuda/checks/checks_parameters.h"
#include "cuda/common/alarm.cuh"
#include "cuda/common/pointwise_math.cuh"
#include "cuda/ptx/sm80.cuh"

// Calls visit(index) for the thread's share of [0, count) in the whole grid.
template <typename Visit> __device__ __forceinline__ void share_out(int64_t count, Visit visit) {
#pragma unroll 1
    for (int64_t index = int64_t(blockIdx.x) * blockDim.x + threadIdx.x; index < count;
         index += int64_t(gridDim.x) * blockDim.x)
        visit(index);
}

extern "C" __global__ void __launch_bounds__(EF_CHECK_THREADS)
    ef_check_lse(const __grid_constant__ ef_lse_check_parameters parameters) {
    const ef_lse_check &check = parameters.check;
    bool found = false;
    griddepcontrol_launch_and_wait();
    share_out(check.extents.batch * check.extents.rows * check.extents.columns, [&](int64_t index) {
        const int64_t line = index / check.extents.columns, column = index % check.extents.columns;
        const int64_t batch = line / check.extents.rows, row = line % check.extents.rows;
        const bool is_bad =
            ef_needs_remainder(ef_largest_lse(&check, batch, row, column), check.lse.dtype);
        store_element(check.remainder.data, check.remainder.dtype,
                      ef_offset_in(&check.remainder, batch, row, column), is_bad ? NAN : 0.0);
        found |= is_bad;
    });
    if (__syncthreads_or(found) && threadIdx.x == 0) report_bad_lse(parameters.alarm);
}

// ---- Starts and lengths

__device__ __forceinline__ bool is_bad_start(const ef_integers &starts, int64_t index,
                                             int64_t extent) {
    const int64_t start = ef_integer_at(starts, index);
    return start < (index > 0 ? ef_integer_at(starts, index - 1) : 0) || start > extent;
}

__device__ __forceinline__ bool is_bad_sequence(const ef_attention_problem &problem,
                                                int64_t index) {
    const ef_sequence sequence = ef_sequence_at(&problem, index);
    return ef_has_bad_length(&problem, index, &sequence);
}

// With the whole grid: NaN in some rows of some batch entries.
__device__ __noinline__ void spoil(const ef_checked_output &output, ef_range entries,
                                   ef_range rows) {
    const int64_t height = rows.end - rows.first;
    const ef_heads &tensor = output.tensor;
    share_out((entries.end - entries.first) * output.shape.heads * height * output.shape.columns,
              [&](int64_t index) {
                  const int64_t line = index / output.shape.columns, matrix = line / height;
                  const int64_t offset =
                      ef_row_offset(&tensor, entries.first + matrix / output.shape.heads,
                                    matrix % output.shape.heads, rows.first + line % height);
                  store_element(tensor.data, tensor.dtype,
                                offset + index % output.shape.columns * tensor.column_stride,
                                double(NAN));
              });
}

__device__ __forceinline__ void spoil_sequence(const ef_sequence_check &check, int64_t index) {
    const ef_sequence at = ef_sequence_at(&check.problem, index);
    for (const ef_checked_output &output : check.outputs)
        if (output.tensor.dtype && output.rows_of != EF_OF_ALL)
            spoil(output, {at.batch, at.batch + 1},
                  output.rows_of == EF_OF_QUERIES
                      ? ef_range{at.first_query, at.first_query + at.queries}
                      : ef_range{at.first_key, at.first_key + at.key_room});
}

// Every block reads all the starts and lengths, which are few, so that all agree on what to spoil.
extern "C" __global__ void __launch_bounds__(EF_CHECK_THREADS)
    ef_check_sequences(const __grid_constant__ ef_sequence_check check) {
    const ef_attention_problem &problem = check.problem;
    bool has_bad_start = false, has_bad_length = false;
    griddepcontrol_launch_and_wait();
    for (int64_t index = threadIdx.x; index <= problem.sequences; index += blockDim.x) {
        if (problem.query_starts.dtype)
            has_bad_start |= is_bad_start(problem.query_starts, index, problem.queries) ||
                             is_bad_start(problem.key_starts, index, problem.keys);
        if (index < problem.sequences) has_bad_length |= is_bad_sequence(problem, index);
    }
    if (!__syncthreads_or(has_bad_start || has_bad_length)) return;

    has_bad_start = __syncthreads_or(has_bad_start);
    for (const ef_checked_output &output : check.outputs)
        if (output.tensor.dtype && (has_bad_start || output.rows_of == EF_OF_ALL))
            spoil(output, {0, output.shape.batch}, {0, output.shape.rows});
    for (int64_t index = 0; !has_bad_start && index < problem.sequences; index++)
        if (is_bad_sequence(problem, index)) spoil_sequence(check, index);
    if (blockIdx.x == 0 && threadIdx.x == 0) report_bad_sequence(problem.alarm);
}
