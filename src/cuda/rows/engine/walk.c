#include "cuda/rows/engine/walk.h"

#include "cuda/primitives.h"
#include "cuda/runtime/context.h"

enum { LEAST_THREADS = 128 };

static ef_cuda_kernel *choose_kernel(ef_walk_operation *operation, ef_walk_survey survey,
                                     const ef_row_walk *walk) {
    ef_cuda_kernel *kernels = operation->kernels;
    if (survey.dtypes == 1U << EF_F64) return &kernels[EF_F64];
    if (survey.is_irregular || survey.offsets % EF_VECTOR_BYTES != 0 || walk->turns > 1 ||
        walk->rows > INT32_MAX / 4)
        return &kernels[0];
    if (survey.is_unusual) return &kernels[EF_F32];
    return &kernels[survey.dtypes == 1U << EF_BF16  ? EF_BF16
                    : survey.dtypes == 1U << EF_F16 ? EF_F16
                                                    : EF_F32];
}

/* An operation that can have column sums gets only as many blocks as run at once. Their
 * number depends on no address, and so neither do the workspace and the order of those sums. */
void ef_run_walk(ef_call *call, ef_walk_operation *operation, ef_row_walk *walk, int64_t pieces,
                 ef_walk_survey survey, const ef_epilogue *const sums[EF_WALK_SUMS]) {
    const int bits = ef_bits_for(ef_min(pieces, EF_WALK_THREADS));
    const int32_t threads = (int32_t)ef_max(1 << bits, LEAST_THREADS);
    const int64_t resident =
        (int64_t)ef_cuda_device_of(call)->multiprocessors * EF_WALK_THREADS / threads;
    const int64_t blocks =
        ef_min(ef_divide_up(walk->rows, threads >> bits), sums ? resident : INT32_MAX);
    walk->group_bits = bits;
    walk->turns = ef_divide_up(pieces, 1 << bits);
    walk->step = blocks * (threads >> bits);
    walk->ahead = sums ? walk->step : 2 * resident * (threads >> bits);
    walk->inverse_columns = ef_factor_of(1 / (double)walk->columns);

    const int64_t used = call->used;
    const ef_extents partials = {1, blocks, walk->columns};
    for (int i = 0; sums && i < EF_WALK_SUMS; i++)
        if (sums[i])
            walk->partials[i] =
                ef_take_matrix(call, partials, survey.dtypes == 1U << EF_F64 ? EF_F64 : EF_F32);
    ef_cuda_launch(call, choose_kernel(operation, survey, walk), ef_pdl_grid_for(blocks, threads),
                   walk);
    for (int i = 0; sums && i < EF_WALK_SUMS; i++)
        if (sums[i])
            ef_reduce(call, partials, (ef_extents){1, 1, walk->columns}, walk->partials[i],
                      *sums[i]);
    call->used = used;
}
