/* Cross-entropy of rows of logits, as an operation of the row engine. It reduces scores as a
 * softmax does logits, and finds the details that the loss's options ask for beside them. */
#include "cpu/kernels/epilogue.h"
#include "cpu/kernels/rows/loss_strips.h"

/* The ef_scores of each row of a band, and its target's score if the columns hold that. */
typedef struct row_totals {
    ef_totals exponentials;
    double moments[EF_BAND_ROWS], score_sums[EF_BAND_ROWS];
    ef_real target_scores[EF_BAND_ROWS];
    uint32_t best[EF_BAND_ROWS];
} row_totals;

/* What the rows' gradients are written with: their ef_coefficients, and 1 or 0 for `counted`. */
typedef struct row_terms {
    ef_per_row lse, remainder, probability, surprise, uniform, target, counted;
    int64_t target_columns[EF_BAND_ROWS]; /* or -1 */
} row_terms;

_Static_assert(sizeof(row_totals) <= EF_ROW_STATE_BYTES && sizeof(row_terms) <= EF_ROW_STATE_BYTES,
               "the engine holds these");

/* A tile in a buffer. Its region counts tokens and classes, whichever way the tile lies. */
typedef struct score_tile {
    const ef_loss_rows *rows;
    const ef_row_tile *tile;
    ef_region region;
    ef_floats scores;
    bool is_in_place; /* then `scores` is the logits themselves, and is not padded */
} score_tile;

static score_tile place_tile(const ef_loss_rows *rows, const ef_row_tile *tile, ef_buffer *buffer) {
    return (score_tile){rows, tile,
                        tile->across ? ef_transposed_region(tile->region) : tile->region,
                        ef_block_in(buffer, tile->region.columns), false};
}

static ef_token token_of(const score_tile *at, int64_t i) {
    return ef_token_of_row(at->rows, at->region.batch, at->region.row + i);
}

/* Whether the tile has this column of the whole row. */
static bool has_column(const score_tile *at, int64_t column) {
    return column >= at->region.column && column < at->region.column + at->region.columns;
}

/* The score of the tile's token i in such a column. */
static ef_real *score_in(const score_tile *at, int64_t i, int64_t column) {
    const int64_t j = column - at->region.column;
    return at->tile->across ? ef_row_of(at->scores, j) + i : ef_row_of(at->scores, i) + j;
}

/* The strip that starts with the tile's token i. Across, it has EF_LANES tokens, and otherwise one.
 */
EF_INLINE strip strip_at(bool across, const score_tile *at, int64_t i) {
    const int64_t column = at->region.column, columns = at->region.columns;
    return strip_over(at->rows, column, columns,
                      across ? at->scores.data + i : ef_row_of(at->scores, i),
                      across ? at->scores.stride : 0);
}

EF_INLINE int64_t tokens_per_strip(bool across) { return across ? EF_LANES : 1; }

static bool scores_are_logits(const ef_loss_rows *rows) {
    const ef_loss_rule *rule = &rows->tokens.rule;
    return !ef_present(rows->bias) && !rule->capped && rule->outer_scale == 1;
}

EF_INLINE void read_scores(bool across, const score_tile *at) {
    const ef_loss_rule *rule = &at->rows->tokens.rule;
    if (at->region.columns == 0 || at->is_in_place) return;
    ef_read_block(&at->rows->logits, &at->tile->region, at->scores);
    if (scores_are_logits(at->rows)) return;
    for (int64_t i = 0; i < at->region.rows; i += tokens_per_strip(across)) {
        const strip scores = strip_at(across, at, i);
        form_scores(across, rule, &scores);
    }
}

/* ---- Totals ---------------------------------------------------------------------------------- */

static bool wants_any(ef_details wanted) {
    return wanted.moment || wanted.score_sum || wanted.best;
}

/* Leaves the scores in the tile, unless none of its tokens counts. Those get totals of nothing. */
EF_INLINE void total_tile(bool across, const score_tile *at, ef_buffer *spare, row_totals *totals) {
    const int64_t count = at->region.rows;
    const ef_details wanted = ef_details_of(&at->rows->tokens);
    int64_t targets[EF_BAND_ROWS];
    bool any_counted = false;
    for (int64_t i = 0; i < count; i++) {
        const ef_token token = token_of(at, i);
        targets[i] = ef_target_column(at->rows, &token);
        any_counted |= token.counted;
    }
    for (int64_t i = 0; i < count; i++) {
        totals->exponentials.maxima.of[i] = totals->target_scores[i] = 0;
        totals->exponentials.sums[i] = totals->moments[i] = totals->score_sums[i] = 0;
        totals->best[i] = 0;
    }
    if (!any_counted) return;

    read_scores(across, at);
    ef_findings found;
    const ef_exponentials work = {
        .logits = at->scores,
        .terms = {wanted.moment ? spare->data : NULL, at->scores.stride},
        .fetched = {ef_stream_of(&at->rows->logits, &at->tile->next), ef_idle_stream(&found)}};
    ef_sum_exponentials(&work, at->tile, &found);
    ef_start_totals(&totals->exponentials, &found, count);
    for (int64_t i = 0; i < count; i++) {
        if (has_column(at, targets[i])) totals->target_scores[i] = *score_in(at, i, targets[i]);
    }
    for (int64_t i = 0; wants_any(wanted) && i < count; i += tokens_per_strip(across)) {
        const strip scores = strip_at(across, at, i);
        lane_scores lanes = {.maximum = ef_numbers_at(across, &found.maxima, i, i)};
        find_details(across, wanted, &scores, spare->data + (scores.data - at->scores.data),
                     &lanes);
        for (int lane = 0; lane < ef_min(tokens_per_strip(across), count - i); lane++) {
            totals->moments[i + lane] = lanes.moment[lane];
            totals->score_sums[i + lane] = lanes.score_sum[lane];
            totals->best[i + lane] = lanes.best[lane];
        }
    }
}

static void total(const score_tile *at, ef_buffer *spare, row_totals *totals) {
    if (at->tile->across)
        total_tile(true, at, spare, totals);
    else
        total_tile(false, at, spare, totals);
}

/* Spares a tile that is only to be totalled its copy, if it can. Details need the padding. */
static void try_in_place(score_tile *at) {
    const ef_loss_rows *rows = at->rows;
    at->is_in_place = at->region.columns > 0 && ef_is_block(&rows->logits) &&
                      scores_are_logits(rows) && !wants_any(ef_details_of(&rows->tokens));
    if (at->is_in_place) at->scores = ef_block_or(&rows->logits, &at->tile->region, at->scores);
}

static void summarize(const void *rows, const ef_row_tile *segment, ef_buffer *buffers,
                      void *totals) {
    score_tile at = place_tile(rows, segment, buffers);
    try_in_place(&at);
    total(&at, buffers + 1, totals);
}

/* Row i's moment, relative to a maximum that is no smaller than its own. */
static double moment_below(const row_totals *totals, int64_t i, ef_real maximum) {
    const double drop = (double)ef_shift_of(ef_splat(totals->exponentials.maxima.of[i]))[0] -
                        ef_shift_of(ef_splat(maximum))[0];
    return drop == 0 ? totals->moments[i]
                     : (totals->moments[i] + totals->exponentials.sums[i] * drop) * exp(drop);
}

static void combine(const void *rows, void *untyped, const void *later, int64_t count) {
    row_totals *totals = untyped;
    const row_totals *more = later;
    const ef_details wanted = ef_details_of(&((const ef_loss_rows *)rows)->tokens);
    for (int64_t i = 0; i < count; i++) totals->target_scores[i] += more->target_scores[i];
    for (int64_t i = 0; wants_any(wanted) && i < count; i++) {
        const bool rises = more->exponentials.maxima.of[i] > totals->exponentials.maxima.of[i];
        const ef_real maximum = (rises ? more : totals)->exponentials.maxima.of[i];
        if (wanted.moment)
            totals->moments[i] = moment_below(totals, i, maximum) + moment_below(more, i, maximum);
        totals->score_sums[i] += more->score_sums[i];
        totals->best[i] = rises ? more->best[i] : totals->best[i];
    }
    ef_combine_exponentials(&totals->exponentials, &more->exponentials, count);
}

static void set_terms(row_terms *found, int64_t i, const ef_coefficients *terms,
                      int64_t target_column, bool counted) {
    found->lse.of[i] = terms->lse;
    found->remainder.of[i] = terms->remainder;
    found->probability.of[i] = terms->probability;
    found->surprise.of[i] = terms->surprise;
    found->uniform.of[i] = terms->uniform;
    found->target.of[i] = terms->target;
    found->counted.of[i] = counted;
    found->target_columns[i] = target_column;
}

/* There are no totals if the lse is given. */
static void conclude(const void *problem, const ef_row_tile *tile, bool reports,
                     const void *untyped, void *found) {
    const ef_loss_rows *rows = problem;
    const row_totals *totals = untyped;
    const ef_region region = tile->across ? ef_transposed_region(tile->region) : tile->region;
    for (int64_t i = 0; i < region.rows; i++) {
        const ef_token token = ef_token_of_row(rows, region.batch, region.row + i);
        ef_normalizer normalizer = ef_begin_token(rows, &token, reports);
        if (totals && token.counted) {
            const ef_real maximum = totals->exponentials.maxima.of[i];
            const ef_scores scores = {
                maximum,
                (ef_real)totals->exponentials.sums[i] + (maximum == INFINITY ? maximum : 0),
                (ef_real)totals->moments[i], (ef_real)totals->score_sums[i], totals->best[i]};
            normalizer = ef_normalizer_of(&scores);
            if (reports)
                ef_write_outputs(rows, &token, &scores, normalizer, totals->target_scores[i]);
        }
        if (!ef_present(rows->dlogits)) continue;
        const ef_coefficients terms =
            ef_start_gradient(rows, region.row + i, &token, normalizer, reports);
        set_terms(found, i, &terms, ef_target_column(rows, &token), token.counted);
    }
    for (int64_t i = region.rows; tile->across && i < ef_padded(region.rows); i++)
        set_terms(found, i, &(ef_coefficients){0}, -1, false);
}

/* ---- Gradients ------------------------------------------------------------------------------- */

/* Turns the tile's scores into dlogits, prefetching `ahead`. With `reads`, it first gets them. */
EF_INLINE void differentiate_tile(bool across, const score_tile *at, const row_terms *found,
                                  bool reads, ef_stream ahead) {
    const int64_t count = at->region.rows;
    const ef_real inverse_cap = ef_inverse_cap(&at->rows->tokens.rule);
    bool any_counted = false;
    for (int64_t i = 0; i < count; i++) any_counted |= found->counted.of[i] != 0;
    if (reads && any_counted) read_scores(across, at);

    ef_real target_terms[EF_BAND_ROWS], *places[EF_BAND_ROWS];
    int64_t targets = 0;
    for (int64_t i = 0; i < count; i++) {
        if (!has_column(at, found->target_columns[i])) continue;
        ef_real *target = score_in(at, i, found->target_columns[i]);
        places[targets] = target;
        target_terms[targets++] = found->target.of[i] * ef_cap_slope(*target, inverse_cap);
    }
    for (int64_t i = 0; i < count; i += tokens_per_strip(across)) {
        strip scores = strip_at(across, at, i);
        if (across ? !any_counted : found->counted.of[i] == 0) {
            for (int64_t j = 0; j < scores.vectors; j++) store_vector(&scores, j, ef_zero());
            continue;
        }
        scores.ahead = (ef_stream){
            ahead.start + (uintptr_t)(i * (across ? ahead.column_bytes : ahead.row_bytes)),
            across ? ahead.row_bytes : ahead.column_bytes * EF_LANES, 0};
        const lane_terms lanes = {ef_numbers_at(across, &found->lse, i, i),
                                  ef_numbers_at(across, &found->remainder, i, i),
                                  ef_numbers_at(across, &found->probability, i, i),
                                  ef_numbers_at(across, &found->surprise, i, i),
                                  ef_numbers_at(across, &found->uniform, i, i),
                                  ef_numbers_at(across, &found->counted, i, i)};
        differentiate_strip(across, &scores, lanes, inverse_cap);
    }
    for (int64_t i = 0; i < targets; i++) *places[i] -= target_terms[i];
    ef_deposit_block(&at->rows->dlogits, at->rows->add, &at->tile->region, at->scores);
}

static void differentiate(const score_tile *at, const row_terms *found, bool reads) {
    const ef_loss_rows *rows = at->rows;
    if (!ef_present(rows->dlogits) || at->region.columns == 0) return;
    /* After the totals the logits are in cache, and it is the gradient's lines that are missing. */
    const ef_stream ahead =
        ef_stream_of(rows->lse_is_given ? &rows->logits : &rows->dlogits, &at->tile->next);
    if (at->tile->across)
        differentiate_tile(true, at, found, reads, ahead);
    else
        differentiate_tile(false, at, found, reads, ahead);
}

static void rewrite(const void *rows, const ef_row_tile *segment, const void *found,
                    ef_buffer *buffers) {
    const score_tile at = place_tile(rows, segment, buffers);
    differentiate(&at, found, true);
}

/* ---- The operation --------------------------------------------------------------------------- */

static void whole(const void *rows, const ef_row_tile *band, ef_buffer *buffers) {
    score_tile at = place_tile(rows, band, buffers);
    if (!ef_present(at.rows->dlogits)) try_in_place(&at);
    row_totals totals;
    row_terms found;
    total(&at, buffers + 1, &totals);
    conclude(rows, band, true, &totals, &found);
    differentiate(&at, &found, false);
}

static void apply_given_lse(const void *rows, const ef_row_tile *tile, ef_buffer *buffers) {
    const score_tile at = place_tile(rows, tile, buffers);
    row_terms found;
    conclude(rows, tile, at.region.column == 0, NULL, &found);
    differentiate(&at, &found, true);
}

void ef_cpu_cross_entropy(ef_call *call, const ef_loss_rows *rows) {
    enum { CYCLES_PER_TOKEN = 64 };
    static const ef_row_operation reducing = {whole,   sizeof(row_totals), summarize,
                                              combine, conclude,           rewrite};
    static const ef_row_operation applying = {.whole = apply_given_lse};
    ef_loss_rows oriented = *rows;
    ef_row_job job = {
        .operation = rows->lse_is_given ? &applying : &reducing,
        .problem = &oriented,
        .operands = {{&oriented.logits, EF_READ},
                     {&oriented.dlogits, rows->add ? EF_READ | EF_WRITTEN : EF_WRITTEN}},
        .rewrites = ef_present(rows->dlogits),
        .exponentiates = true,
        .row_cycles = CYCLES_PER_TOKEN};
    ef_orient_rows(&job, rows->extents);
    ef_name_kernel(call, "cross_entropy_" EF_ISA_NAME);
    ef_run_rows(call, &job);
}
