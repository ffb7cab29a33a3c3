/* Plans the one pass over dz of each adapter, and the sums of its CTAs' results. */
#include "cuda/common/tiling.h"
#include "cuda/gemm/adapter_parameters.h"
#include "cuda/primitives.h"
#include "cuda/runtime/context.h"

extern ef_cuda_image ef_image_gemm_adapter;
static ef_cuda_kernel bf16 = {&ef_image_gemm_adapter, "ef_adapter_gradient_bf16",
                              .shared_bytes = EF_ADAPTER_SHARED_BYTES};
static ef_cuda_kernel f16 = {&ef_image_gemm_adapter, "ef_adapter_gradient_f16",
                             .shared_bytes = EF_ADAPTER_SHARED_BYTES};

/* Of dz, for each adapter. A smaller one stays in L2 from one GEMM to the next, and they take fewer
 * launches. */
enum { LEAST_ELEMENTS = 1 << 23 };

static bool has_aligned_rows(ef_matrix matrix, int64_t columns) {
    return ef_element_size(matrix.dtype) == 2 && matrix.column_stride == 1 &&
           (matrix.row_stride | columns) % EF_CHUNK == 0 &&
           (uintptr_t)matrix.data % EF_VECTOR_BYTES == 0;
}

static bool suits(const ef_call *call, const ef_adapter_gradient *gradient) {
    const int64_t strips = ef_divide_up(gradient->outputs, EF_ADAPTER_STRIP);
    return gradient->rank <= EF_ADAPTER_RANK && gradient->t.dtype == gradient->dz.dtype &&
           has_aligned_rows(gradient->dz, gradient->outputs) &&
           has_aligned_rows(gradient->t, gradient->rank) && gradient->outputs > 0 &&
           ef_max(gradient->rows, gradient->outputs) < INT32_MAX / 2 &&
           strips * gradient->rows * gradient->rank * (int64_t)sizeof(float) <= call->block_bytes;
}

/* One wave, so that there are few bands to add up. */
static void run(ef_call *call, const ef_adapter_gradient *gradient) {
    const ef_cuda_device *device = ef_cuda_device_of(call);
    const int64_t resident =
        (int64_t)device->multiprocessors * (device->shared_bytes / EF_ADAPTER_SHARED_BYTES);
    const int64_t strips = ef_divide_up(gradient->outputs, EF_ADAPTER_STRIP);
    const int64_t band_rows =
        ef_round_up(ef_divide_up(gradient->rows, ef_max(resident / strips, 1)), EF_ADAPTER_TILE_M);
    const ef_extents of_dt = {strips, gradient->rows, gradient->rank},
                     of_db = {ef_divide_up(gradient->rows, band_rows), gradient->outputs,
                              gradient->rank};
    const int64_t used = call->used;
    ef_adapter_params params = {(int32_t)gradient->rows,
                                (int32_t)gradient->outputs,
                                (int32_t)gradient->rank,
                                (int32_t)strips,
                                (int32_t)band_rows,
                                (float)gradient->b_scale,
                                gradient->dz,
                                gradient->t,
                                .b = gradient->b};
    params.dt = ef_take_matrix(call, of_dt, EF_F32);
    params.db = ef_take_matrix(call, of_db, EF_F32);
    ef_cuda_grid grid = ef_pdl_grid_for(strips * of_db.batch, EF_ADAPTER_THREADS);
    grid.shared_bytes = EF_ADAPTER_SHARED_BYTES;
    ef_cuda_launch(call, gradient->dz.dtype == EF_BF16 ? &bf16 : &f16, grid, &params);
    ef_reduce(call, of_dt, (ef_extents){1, of_dt.rows, of_dt.columns}, params.dt,
              ef_into(gradient->dt));
    ef_reduce(call, of_db, (ef_extents){1, of_db.rows, of_db.columns}, params.db, gradient->db);
    call->used = used;
}

bool ef_cuda_adapter_gradients(ef_call *call, const ef_adapter_gradient *gradients, int count) {
    int64_t elements = 0;
    for (int i = 0; i < count; i++) {
        if (!suits(call, &gradients[i])) return false;
        elements += gradients[i].rows * gradients[i].outputs;
    }
    if (elements < (int64_t)count * LEAST_ELEMENTS) return false;
    for (int i = 0; i < count; i++) run(call, &gradients[i]);
    return true;
}
