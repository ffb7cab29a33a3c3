#include "cuda/rows/engine/walk.h"

#include "cuda/primitives.h"
#include "cuda/runtime/context.h"

enum { LEAST_THREADS = 128 };

static ef_walk_kernel choose_kernel(const ef_walk_operation *operation, ef_walk_survey survey,
                                    const ef_row_walk *walk) {
    enum { MOST_INDEX = INT32_MAX / 4 };
    if (survey.dtypes == 1U << EF_F64) return EF_WALK_F64;
    if (survey.is_irregular || survey.offsets % EF_VECTOR_BYTES != 0 || walk->rows > MOST_INDEX ||
        walk->columns > MOST_INDEX)
        return EF_WALK_ANY;
    if (walk->turns > 1) return operation->kernels[EF_WALK_LONG].name ? EF_WALK_LONG : EF_WALK_ANY;
    if (survey.is_unusual) return EF_WALK_ALIGNED;
    return survey.dtypes == 1U << EF_BF16  ? EF_WALK_BF16
           : survey.dtypes == 1U << EF_F16 ? EF_WALK_F16
                                           : EF_WALK_ALIGNED;
}

/* Each block leaves a row of partial sums, so the fewest that fill the GPU are best. */
static int32_t threads_for_sums(int64_t all_threads, int64_t multiprocessors) {
    return 1 << ef_bits_for(ef_min(ef_divide_up(all_threads, multiprocessors), EF_WALK_THREADS));
}

/* A persistent operation gets only as many blocks as run at once. Their number depends on no
 * address, and so neither do the workspace and the order of the column sums. */
void ef_run_walk(ef_call *call, ef_walk_operation *operation, ef_row_walk *walk, int64_t pieces,
                 ef_walk_survey survey, const ef_epilogue *const sums[EF_WALK_SUMS]) {
    const bool has_sums = sums && (sums[0] || sums[1] || sums[2]);
    const int64_t multiprocessors = ef_cuda_device_of(call)->multiprocessors;
    const int bits = ef_bits_for(ef_min(pieces, EF_WALK_THREADS));
    const int32_t threads =
        (int32_t)ef_max(ef_max(1 << bits, LEAST_THREADS),
                        has_sums ? threads_for_sums(walk->rows << bits, multiprocessors) : 0);
    const int64_t resident = multiprocessors * EF_WALK_THREADS / threads;
    const int64_t most = operation->is_persistent ? resident : INT32_MAX;
    const int64_t blocks = ef_min(ef_divide_up(walk->rows, threads >> bits), most);
    walk->group_bits = bits;
    walk->turns = ef_divide_up(pieces, 1 << bits);
    walk->step = blocks * (threads >> bits);
    walk->ahead = 2 * resident * (threads >> bits);
    walk->inverse_columns = ef_factor_of(1 / (double)walk->columns);

    const int64_t used = call->used;
    const ef_extents partials = {1, blocks, walk->columns};
    ef_sum wanted[EF_WALK_SUMS];
    int count = 0;
    for (int i = 0; sums && i < EF_WALK_SUMS; i++) {
        if (!sums[i]) continue;
        walk->partials[i] =
            ef_take_matrix(call, partials, survey.dtypes == 1U << EF_F64 ? EF_F64 : EF_F32);
        wanted[count++] = (ef_sum){{partials, walk->partials[i], *sums[i]}, .over_rows = true};
    }
    ef_cuda_grid grid = ef_pdl_grid_for(blocks, threads);
    if (operation->is_persistent) grid.shared_bytes = threads * EF_WALK_SHARED_BYTES;
    ef_cuda_launch(call, &operation->kernels[choose_kernel(operation, survey, walk)], grid, walk);
    if (count > 0 && !ef_try_column_sums(call, wanted, count))
        for (const ef_sum *sum = wanted; sum < wanted + count; sum++)
            ef_reduce(call, partials, (ef_extents){1, 1, walk->columns}, sum->map.source,
                      sum->map.epilogue);
    call->used = used;
}
