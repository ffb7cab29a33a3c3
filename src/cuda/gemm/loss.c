/* The GEMMs of the loss, each between a kernel that describes its rows and, in a forward, one
 * that merges its tiles. */
#include "cuda/common/tiling.h"
#include "cuda/gemm/dispatch.h"
#include "math/loss_formula.h"
#include "math/loss_offset.h"

extern ef_cuda_image ef_image_gemm_loss_rows;

static bool wants_details(const ef_tokens *tokens) {
    const ef_details details = ef_details_of(tokens);
    return details.moment || details.score_sum || details.best;
}

int64_t ef_fused_loss_scratch(const ef_gemm_architecture *architecture, const ef_tokens *tokens,
                              ef_dtype dtype, int64_t columns) {
    if (ef_element_size(dtype) != 2) return 0;
    const size_t tile_bytes =
        sizeof(ef_tile_sums) + (wants_details(tokens) ? sizeof(ef_tile_details) : 0);
    return (int64_t)sizeof(ef_tile_token) +
           ef_divide_up(columns, architecture->loss_tile_n) * (int64_t)tile_bytes;
}

/* A tile of fewer rows than it holds has stale ones, which must not choose its arithmetic. */
static bool is_bounded(const ef_gemm *gemm, const ef_loss_tiles *loss) {
    enum { TILE_ROWS = 128 };
    const ef_tokens *tokens = &gemm->loss->rows.tokens;
    const bool has_plain_sums =
        !loss->wanted.score_sum || !(loss->stores_slope || ef_present(tokens->rule.class_weights));
    return gemm->loss->rows.extents.rows >= TILE_ROWS && loss->capped &&
           ef_keeps_offset(loss->outer_scale, 0) && gemm->a.dtype == EF_BF16 && has_plain_sums &&
           !loss->wanted.moment && !loss->wanted.best && !ef_has_vector(tokens, EF_TOKEN_TOP_SCORE);
}

static ef_loss_tiles describe(const ef_gemm *gemm, int tile_n) {
    const ef_loss_rows *rows = &gemm->loss->rows;
    const ef_loss_rule *rule = &rows->tokens.rule;
    const bool smooths = rule->smoothing > 0;
    ef_loss_tiles loss = {.tokens = gemm->loss->scratch,
                          .residuals = (float *)(void *)rows->residuals.data,
                          .tiles = (int32_t)ef_divide_up(rows->extents.columns, tile_n),
                          .first_column = (int32_t)gemm->loss->first_column,
                          .outer_scale = (float)rule->outer_scale,
                          .inverse_cap = ef_inverse_cap(rule),
                          .wanted = ef_details_of(&rows->tokens),
                          .capped = rule->capped,
                          .stores_slope = rule->capped && !smooths && ef_present(rows->dlogits),
                          .stores_margins = rule->capped && smooths && ef_present(rows->dlogits),
                          .is_plain = ef_has_plain_gradient(&rows->tokens)};
    if (rows->lse_is_given) return loss;
    loss.is_bounded = is_bounded(gemm, &loss);
    loss.splits_uniform = ef_splits_uniform(rule, rows->dlogits.dtype, rows->extents.rows, gemm->k);
    loss.parts = (void *)(loss.tokens + rows->extents.rows);
    if (wants_details(&rows->tokens))
        loss.details = (void *)(loss.parts + rows->extents.rows * loss.tiles);
    return loss;
}

static void multiply(ef_call *call, const ef_gemm_architecture *architecture, const ef_gemm *gemm,
                     const ef_loss_tiles *loss) {
    const ef_loss_rows *rows = &gemm->loss->rows;
    const ef_loss_rule *rule = &rows->tokens.rule;
    const int64_t first = gemm->loss->first_column;
    ef_kernel_epilogue epilogue = {
        .kind = rows->lse_is_given ? EF_EPILOGUE_loss_gradient : EF_EPILOGUE_loss,
        .params.loss = {.logits = {.scale = rule->capped ? (float)(2 * rule->inner_scale) : 1,
                                   .vectors = {ef_matrix_at(rows->bias, 0, 0, first)}},
                        .loss = *loss},
        .y = ef_matrix_at(rows->dlogits, 0, 0, first),
        .needs_zero_fill = loss->capped};
    if (rows->lse_is_given ? rule->smoothing > 0 : loss->wanted.score_sum)
        epilogue.params.loss.logits.vectors[EF_COLUMN_CLASS_WEIGHT] =
            ef_matrix_at(rule->class_weights, 0, 0, rows->first_class + first);
    const ef_gemm_plan plan = architecture->plan(call, gemm, epilogue.kind);
    architecture->launch(call, gemm, &plan, &epilogue);
}

void ef_run_loss_gemm(ef_call *call, const ef_gemm_architecture *architecture,
                      const ef_gemm *gemm) {
    static ef_cuda_kernel start = {.image = &ef_image_gemm_loss_rows, .name = "start_loss"};
    static ef_cuda_kernel finish = {.image = &ef_image_gemm_loss_rows, .name = "finish_loss"};
    const ef_loss_row_params parameters = {
        {gemm->loss->rows, gemm->k, gemm->a, gemm->loss->weight, gemm->live_rows},
        describe(gemm, architecture->loss_tile_n),
        ef_divisor_of(architecture->loss_tile_n / EF_CHUNK)};
    const ef_extents extents = gemm->loss->rows.extents;
    const int64_t per_cta =
        EF_LOSS_ROW_THREADS >> (ef_estimates_offsets(&parameters) ? EF_WARP_BITS : 0);
    if (gemm->loss->first_column == 0)
        ef_cuda_launch(call, &start,
                       ef_pdl_grid_for(ef_divide_up(extents.rows, per_cta), EF_LOSS_ROW_THREADS),
                       &parameters);
    multiply(call, architecture, gemm, &parameters.loss);
    if (gemm->loss->rows.lse_is_given ||
        gemm->loss->first_column + gemm->extents.columns < extents.columns)
        return;

    /* Merging is mostly waiting, so CTAs are small unless they will rewrite their rows, or are too
     * few to fill the GPU. */
    enum { FEW_ROWS = 512 };
    const ef_dtype stored = gemm->loss->rows.dlogits.dtype;
    const bool rewrites =
        stored == EF_F16 ||
        (stored && gemm->loss->rows.tokens.rule.smoothing > 0 && !parameters.loss.splits_uniform);
    const int threads =
        rewrites || extents.rows <= FEW_ROWS ? EF_LOSS_ROW_THREADS : 1 << EF_WARP_BITS;
    ef_cuda_launch(call, &finish, ef_pdl_grid_for(extents.rows, threads), &parameters);
}
