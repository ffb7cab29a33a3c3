/* Cross-entropy of rows of logits, as an operation of the row engine. It reduces scores as a
 * softmax does logits, and finds the details that the loss's options ask for beside them. */
#include "cpu/kernels/epilogue.h"
#include "cpu/kernels/rows/loss_tiles.h"

/* The ef_scores of each row of a band, and its target's score if the columns hold that. */
typedef struct row_totals {
    ef_totals exponentials;
    double moments[EF_BAND_ROWS], score_sums[EF_BAND_ROWS];
    ef_real target_scores[EF_BAND_ROWS];
    uint32_t best[EF_BAND_ROWS];
    /* Only the first segment has these. If no token counts, nothing else is set. */
    int64_t target_columns[EF_BAND_ROWS];
    bool any_counted;
} row_totals;

_Static_assert(sizeof(row_totals) <= EF_ROW_STATE_BYTES &&
                   sizeof(ef_row_terms) <= EF_ROW_STATE_BYTES,
               "the engine holds these");

/* In place or in the first buffer, which leaves the second free. */
static ef_floats view_scores(const ef_loss_rows *rows, const ef_row_tile *tile,
                             ef_buffer *buffers) {
    const ef_floats first = ef_block_in(buffers, tile->region.columns);
    if (rows->extents.columns == 0) return first;
    if (!ef_is_block(&rows->logits)) ef_read_block(&rows->logits, &tile->region, first);
    return ef_form_scores(rows, tile, ef_block_or(&rows->logits, &tile->region, first), first);
}

/* ---- Totals ---------------------------------------------------------------------------------- */

static void find_targets(const ef_loss_rows *rows, ef_region region, row_totals *totals) {
    totals->any_counted = false;
    for (int64_t i = 0; i < region.rows; i++) {
        const ef_token token = ef_token_of_row(rows, region.batch, region.row + i);
        totals->target_columns[i] = ef_target_column(rows, &token);
        totals->any_counted |= token.counted;
    }
}

/* Returns the scores, or null data if no token counts. */
static ef_floats total(const ef_loss_rows *rows, const ef_row_tile *tile, ef_buffer *buffers,
                       const row_totals *earlier, row_totals *totals) {
    const ef_region region = ef_upright_region(tile);
    const row_totals *first = earlier ? earlier : totals;
    if (!earlier) find_targets(rows, region, totals);
    if (!first->any_counted) return (ef_floats){0};

    ef_findings found;
    ef_row_details details;
    ef_exponentials work = {
        .logits = view_scores(rows, tile, buffers),
        .fetched = {ef_stream_of(&rows->logits, &tile->next), ef_idle_stream(&found)}};
    if (ef_details_of(&rows->tokens).moment)
        work.terms = ef_block_in(buffers + 1, tile->region.columns);
    ef_sum_exponentials(&work, tile, &found);
    ef_find_details(rows, tile, &work, &found, &details);
    ef_start_totals(&totals->exponentials, &found, region.rows);
    for (int64_t i = 0; i < region.rows; i++) {
        totals->moments[i] = details.moments.of[i];
        totals->score_sums[i] = details.score_sums.of[i];
        totals->best[i] = (uint32_t)region.column + (uint32_t)details.best.of[i];
    }
    for (int64_t i = 0; i < region.rows; i++) {
        const ef_real *score = ef_score_in(tile, work.logits, i, first->target_columns[i]);
        totals->target_scores[i] = score ? *score : 0;
    }
    return work.logits;
}

static void summarize(const void *rows, const ef_row_tile *segment, ef_buffer *buffers,
                      const void *earlier, void *totals) {
    total(rows, segment, buffers, earlier, totals);
}

/* Row i's moment, relative to a maximum that is no smaller than its own. */
static double moment_below(const row_totals *totals, int64_t i, ef_real maximum) {
    const double drop =
        ef_drop_to(ef_splat(totals->exponentials.maxima.of[i]), ef_splat(maximum))[0];
    const double factor = drop == 0 ? 1 : exp(drop);
    return totals->moments[i] * factor + totals->exponentials.sums[i] * (drop * factor);
}

static void combine(const void *rows, void *untyped, const void *later, int64_t count) {
    row_totals *totals = untyped;
    const row_totals *more = later;
    const ef_details wanted = ef_details_of(&((const ef_loss_rows *)rows)->tokens);
    if (!totals->any_counted) return;
    for (int64_t i = 0; i < count; i++) totals->target_scores[i] += more->target_scores[i];
    for (int64_t i = 0; (wanted.moment || wanted.score_sum || wanted.best) && i < count; i++) {
        const bool rises = more->exponentials.maxima.of[i] > totals->exponentials.maxima.of[i];
        const ef_real maximum = (rises ? more : totals)->exponentials.maxima.of[i];
        if (wanted.moment)
            totals->moments[i] = moment_below(totals, i, maximum) + moment_below(more, i, maximum);
        totals->score_sums[i] += more->score_sums[i];
        totals->best[i] = rises ? more->best[i] : totals->best[i];
    }
    ef_combine_exponentials(&totals->exponentials, &more->exponentials, count);
}

/* There are no totals if the lse is given. */
static void conclude(const void *problem, const ef_row_tile *tile, bool reports,
                     const void *untyped, void *found) {
    const ef_loss_rows *rows = problem;
    const row_totals *totals = untyped;
    const ef_region region = ef_upright_region(tile);
    for (int64_t i = 0; i < region.rows; i++) {
        const ef_token token = ef_token_of_row(rows, region.batch, region.row + i);
        ef_normalizer normalizer = ef_begin_token(rows, &token, reports);
        if (totals && token.counted) {
            const ef_scores scores = ef_scores_of((ef_summary){
                totals->exponentials.maxima.of[i], (ef_real)totals->exponentials.sums[i],
                (ef_real)totals->moments[i], (ef_real)totals->score_sums[i], totals->best[i]});
            normalizer = ef_normalizer_of(&scores);
            if (reports)
                ef_write_outputs(rows, &token, &scores, normalizer, totals->target_scores[i]);
        }
        if (!ef_present(rows->dlogits)) continue;
        const ef_coefficients terms =
            ef_start_gradient(rows, region.row + i, &token, normalizer, reports);
        ef_set_terms(found, i, &terms, ef_target_column(rows, &token), token.counted);
    }
    for (int64_t i = region.rows; tile->across && i < ef_padded(region.rows); i++)
        ef_set_terms(found, i, &(ef_coefficients){0}, -1, false);
}

/* ---- Gradients ------------------------------------------------------------------------------- */

/* Without scores, the gradient is 0. */
static void differentiate(const ef_loss_rows *rows, const ef_row_tile *tile,
                          const ef_row_terms *found, ef_floats scores, ef_buffer *buffers) {
    if (!ef_present(rows->dlogits) || rows->extents.columns == 0) return;
    const ef_floats spare = ef_block_in(buffers + 1, tile->region.columns);
    if (scores.data) {
        ef_differentiate_scores(rows, tile, found, scores, spare,
                                ef_stream_of(&rows->logits, &tile->next));
    } else {
        ef_read_block(&(ef_matrix){0}, &tile->region, spare);
        ef_deposit_block(&rows->dlogits, rows->add, &tile->region, spare);
    }
}

static void rewrite(const void *rows, const ef_row_tile *segment, const void *untyped,
                    ef_buffer *buffers) {
    const ef_row_terms *found = untyped;
    bool any_counted = false;
    for (int64_t i = 0; i < ef_rows_in(segment); i++) any_counted |= found->counted.of[i] != 0;
    const ef_floats scores = any_counted ? view_scores(rows, segment, buffers) : (ef_floats){0};
    differentiate(rows, segment, found, scores, buffers);
}

/* ---- The operation --------------------------------------------------------------------------- */

static void whole(const void *rows, const ef_row_tile *band, ef_buffer *buffers) {
    row_totals totals;
    ef_row_terms found;
    const ef_floats scores = total(rows, band, buffers, NULL, &totals);
    conclude(rows, band, true, &totals, &found);
    differentiate(rows, band, &found, scores, buffers);
}

static void apply_given_lse(const void *rows, const ef_row_tile *tile, ef_buffer *buffers) {
    ef_row_terms found;
    if (!ef_present(((const ef_loss_rows *)rows)->dlogits)) return;
    conclude(rows, tile, ef_upright_region(tile).column == 0, NULL, &found);
    rewrite(rows, tile, &found, buffers);
}

/* Small matrices are each done too soon to repay a visit, so the batch takes the rows' place. */
static void lengthen_rows(ef_loss_rows *rows) {
    enum { SMALL_MATRIX = 64 };
    const ef_extents extents = rows->extents;
    if (extents.batch <= extents.rows || extents.rows >= EF_LANES ||
        extents.rows * extents.columns > SMALL_MATRIX)
        return;
    rows->extents = (ef_extents){extents.rows, extents.batch, extents.columns};
    ef_exchange_batch_and_rows(&rows->logits);
    ef_exchange_batch_and_rows(&rows->dlogits);
    for (int i = 0; i < EF_TOKEN_VECTORS; i++) ef_exchange_batch_and_rows(&rows->tokens.vectors[i]);
}

void ef_cpu_cross_entropy(ef_call *call, const ef_loss_rows *rows) {
    enum { CYCLES_PER_TOKEN = 64 };
    static const ef_row_operation reducing = {whole,   sizeof(row_totals), summarize,
                                              combine, conclude,           rewrite};
    static const ef_row_operation applying = {.whole = apply_given_lse};
    ef_loss_rows oriented = *rows;
    lengthen_rows(&oriented);
    ef_row_job job = {
        .operation = rows->lse_is_given ? &applying : &reducing,
        .problem = &oriented,
        .operands = {{&oriented.logits, EF_READ},
                     {&oriented.dlogits, rows->add ? EF_READ | EF_WRITTEN : EF_WRITTEN}},
        .rewrites = ef_present(rows->dlogits),
        .exponentiates = true,
        .row_cycles = CYCLES_PER_TOKEN};
    ef_orient_rows(&job, oriented.extents);
    ef_name_kernel(call, "cross_entropy_" EF_ISA_NAME);
    ef_run_rows(call, &job);
}
