#include "cuda/gemm/plain.h"

#include "cuda/common/tiling.h"

extern ef_cuda_image ef_image_gemm_plain;
static ef_cuda_kernel plain_f32 = {.image = &ef_image_gemm_plain, .name = "ef_plain_gemm_f32"};
static ef_cuda_kernel plain_f64 = {.image = &ef_image_gemm_plain, .name = "ef_plain_gemm_f64"};

void ef_plain_gemm(ef_call *call, const ef_gemm *gemm) {
    const ef_extents extents = gemm->extents;
    const ef_plain_gemm_params parameters = {
        .extents = extents,
        .k = gemm->k,
        .a = gemm->a,
        .b = gemm->b,
        .y = gemm->epilogue.y,
        .scale = gemm->epilogue.scale,
    };
    const int64_t tiles = extents.batch * ef_divide_up(extents.rows, EF_PLAIN_TILE) *
                          ef_divide_up(extents.columns, EF_PLAIN_TILE);
    ef_cuda_launch(call, gemm->a.dtype == EF_F64 ? &plain_f64 : &plain_f32,
                   ef_grid_for(tiles, EF_TILE_THREADS), &parameters);
}
