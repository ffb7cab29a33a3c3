/* The launches of a GEMM with a softmax, for each ef_softmax_mode. */
#include "cuda/common/tiling.h"
#include "cuda/gemm/dispatch.h"

extern ef_cuda_image ef_image_gemm_softmax_finish;

/* The slots are [tile along N, row], so that neighbouring lanes read neighbours. */
static void prepare_exchange(ef_call *call, const ef_gemm_plan *plan, int64_t rows,
                             ef_kernel_epilogue *epilogue) {
    /* A poll takes about as long as a K tile, and a tile may wait for two others. */
    enum { LEAST_POLLS = 256, POLLS_PER_K_TILE = 8 };
    const int64_t words = 2 * rows * plan->n_tiles;
    uint32_t *const slots = ef_take(call, (words + 1) * (int64_t)sizeof *slots);
    ef_cuda_fill(call, slots, UINT32_MAX, words + 1);

    ef_softmax_tiles *softmax = &epilogue->params.softmax.softmax;
    softmax->statistics = slots;
    softmax->row_stride = 1;
    softmax->tile_stride = (int32_t)rows;
    softmax->patience = LEAST_POLLS + POLLS_PER_K_TILE * plan->schedule.k_tiles;
    epilogue->rows_to_redo = softmax->rows_to_redo = (int32_t *)slots + words;
}

void ef_run_softmax_gemm(ef_call *call, const ef_gemm_architecture *architecture,
                         const ef_gemm *gemm, ef_kernel_epilogue *epilogue) {
    static ef_cuda_kernel merge = {.image = &ef_image_gemm_softmax_finish, .name = "merge_tiles"};
    static ef_cuda_kernel rescale = {.image = &ef_image_gemm_softmax_finish,
                                     .name = "rescale_tiles"};
    const ef_gemm_plan plan = architecture->plan(call, gemm, EF_EPILOGUE_softmax);
    const int64_t rows = gemm->extents.batch * gemm->extents.rows;
    const ef_matrix y = epilogue->y;
    const bool replays = plan.mode == EF_SOFTMAX_REPLAY;
    ef_softmax_tiles *softmax = &epilogue->params.softmax.softmax;
    softmax->mode = replays ? EF_SOFTMAX_DEFER : plan.mode;
    softmax->row_stride = plan.n_tiles;
    softmax->tile_stride = 1;
    if (softmax->mode == EF_SOFTMAX_EXCHANGE) prepare_exchange(call, &plan, rows, epilogue);
    if (softmax->mode == EF_SOFTMAX_DEFER)
        softmax->statistics = ef_take(call, rows * plan.n_tiles * 2 * (int64_t)sizeof(float));
    if (replays) epilogue->y = (ef_matrix){0};
    architecture->launch(call, gemm, &plan, epilogue);
    if (softmax->mode != EF_SOFTMAX_DEFER) return;

    const ef_softmax_finish finish = {gemm->extents, plan.tile_n, plan.n_tiles, *softmax, y};
    /* A row gets a CTA if each of its threads has a tile, and otherwise a warp. */
    const bool is_wide = plan.n_tiles >= EF_FINISH_THREADS;
    const int64_t ctas = is_wide ? rows : ef_divide_up(rows, EF_FINISH_THREADS / 32);
    ef_cuda_launch(call, &merge, ef_pdl_grid_for(ctas, EF_FINISH_THREADS), &finish);
    if (replays) {
        softmax->mode = EF_SOFTMAX_REPLAY;
        epilogue->y = y;
        architecture->launch(call, gemm, &plan, epilogue);
    } else if (ef_present(y)) {
        /* A row's spans start up to 7 elements before it. */
        const int64_t spans = ef_divide_up(gemm->extents.columns + 7, EF_RESCALE_SPAN);
        ef_cuda_launch(call, &rescale, (ef_cuda_grid){rows * spans, EF_FINISH_THREADS, .pdl = true},
                       &finish);
    }
}
