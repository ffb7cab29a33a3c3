/* The GEMM of any GPU and dtype: cuBLASLt's, or else a plain kernel without tensor cores. */
#include "cuda/common/tiling.h"
#include "cuda/gemm/dispatch.h"

extern ef_cuda_image ef_image_gemm_plain;
static ef_cuda_kernel plain_f32 = {.image = &ef_image_gemm_plain, .name = "ef_plain_gemm_f32"};
static ef_cuda_kernel plain_f64 = {.image = &ef_image_gemm_plain, .name = "ef_plain_gemm_f64"};

static void run_plain(ef_call *call, const ef_gemm *gemm) {
    const ef_extents extents = gemm->extents;
    const int64_t tiles = extents.batch * ef_divide_up(extents.rows, EF_PLAIN_TILE) *
                          ef_divide_up(extents.columns, EF_PLAIN_TILE);
    const ef_plain_gemm plain = {*gemm, gemm->groups ? *gemm->groups : (ef_groups){0}};
    ef_cuda_launch(call, gemm->a.dtype == EF_F64 ? &plain_f64 : &plain_f32,
                   ef_grid_for(tiles, EF_TILE_THREADS), &plain);
}

bool ef_general_gemm(ef_call *call, const ef_gemm *gemm) {
    if (gemm->a_sums || ef_present(gemm->second_b) || gemm->term_count || gemm->piece_count)
        return false;
    call->general = true;
    if (gemm->fusion != EF_FUSE_ELEMENTWISE) return false;
    if (ef_cublas_gemm(call, gemm, true)) return true;

    /* The plain kernel is far slower than cuBLASLt and a second pass, so it takes only the bare
     * GEMMs that a backend may not decline. */
    const ef_extents extents = gemm->extents;
    const ef_matrix y = gemm->epilogue.y;
    if (gemm->epilogue.op_count > 0 || ef_element_size(y.dtype) < 4 ||
        !ef_rows_are_aligned(y, extents))
        return false;
    run_plain(call, gemm);
    return true;
}

/* cuBLASLt would need the groups' sizes on the host. */
bool ef_general_grouped_gemm(ef_call *call, const ef_gemm *gemm) {
    if (gemm->fusion != EF_FUSE_ELEMENTWISE || gemm->term_count > 0 || gemm->a_rows) return false;
    call->general = true;
    run_plain(call, gemm);
    return true;
}
