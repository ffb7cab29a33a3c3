/* The GEMMs of the loss: the main loop with a sink that sums up each segment of a row, or with
 * one that turns logits into their gradient. Only the gradient's D ever leaves the cache.
 *
 * A forward stores D as in math/loss_offset.h. Segments that cannot keep the offset are stored as
 * scores, and so are all if the gradient is no multiple of the probabilities. */
#include <string.h>

#include "cpu/isa.h"
#include "cpu/kernels/gemm/main_loop.h"
#include "cpu/kernels/rows/loss_tiles.h"
#include "math/loss_offset.h"

enum { SHORT_ROW = 4 * EF_LANES }; /* see run_short_rows */

typedef struct row_state {
    ef_coefficients terms;
    float offset, target_score;
    int32_t target; /* its column, or -1 */
    bool counted;
} row_state;

_Static_assert(sizeof(row_state) == EF_CPU_LOSS_SCRATCH, "the plan provides these");

/* Some rows of the GEMM, and of its loss. */
typedef struct operands {
    ef_loss_rows rows;
    int64_t k;
    ef_matrix a, b;
} operands;

typedef struct chunk {
    operands gemm;
    row_state *states;
    ef_summary *parts; /* [row, segment] */
    int64_t segments, segment_columns;
} chunk;

/* ---- Before the loop ------------------------------------------------------------------------- */

static float estimate_score(const operands *gemm, int64_t row, int64_t target, ef_buffer *buffer) {
    enum { RUN = EF_BUFFER_FLOATS / 2 };
    const ef_loss_rule *rule = &gemm->rows.tokens.rule;
    float *const x = buffer->data, *const weight = x + RUN;
    ef_vector sums = ef_zero(), magnitudes = ef_zero(), peaks = ef_zero();
    for (int64_t first = 0; first < gemm->k; first += RUN) {
        const int64_t count = ef_min(RUN, gemm->k - first);
        ef_read_block(&gemm->a, &(ef_region){0, row, first, 1, count}, (ef_floats){x, 0});
        ef_read_block(&gemm->b, &(ef_region){0, target, first, 1, count}, (ef_floats){weight, 0});
        for (int64_t k = 0; k < count; k += EF_LANES) {
            const ef_vector terms = ef_load(x + k) * ef_load(weight + k);
            sums += terms;
            magnitudes += ef_abs(terms);
            peaks = ef_greater(peaks, ef_abs(ef_load(x + k)));
        }
    }
    const ef_matrix *bias = &gemm->rows.bias;
    const float magnitude =
        ef_lane_sum(magnitudes) + (ef_present(*bias) ? fabsf(ef_real_at(bias, target)) : 0);
    if (!ef_can_estimate_score(rule, magnitude, ef_lane_maximum(peaks))) return -INFINITY;
    const ef_floats logit = {x, 0};
    x[0] = ef_lane_sum(sums);
    return *ef_form_scores(&gemm->rows, &(ef_row_tile){.region = {0, row, target, 1, 1}}, logit,
                           logit)
                .data;
}

static void start_rows(const void *context, ef_worker *worker) {
    const chunk *work = context;
    const ef_loss_rows *rows = &work->gemm.rows;
    const bool stores_exponentials = ef_present(rows->dlogits) &&
                                     rows->tokens.rule.smoothing == 0 &&
                                     !ef_has_vector(&rows->tokens, EF_TOKEN_DENTROPY);
    while (ef_next_item(worker)) {
        const int64_t row = worker->item;
        const ef_token token = ef_token_of_row(rows, 0, row);
        const ef_normalizer given = ef_begin_token(rows, &token, true);
        row_state *state = &work->states[row];
        *state = (row_state){.counted = token.counted,
                             .target = (int32_t)ef_target_column(rows, &token),
                             .offset = -INFINITY};
        if (rows->lse_is_given)
            state->terms = ef_start_gradient(rows, row, &token, given, true);
        else if (stores_exponentials && state->target >= 0)
            state->offset = estimate_score(&work->gemm, row, state->target, worker->scratch);
    }
}

/* ---- The sink -------------------------------------------------------------------------------- */

/* Writes the gradient of scores that would fit a buffer. */
static void differentiate(const chunk *work, const ef_row_tile *band, ef_floats scores) {
    ef_buffer buffer;
    ef_row_terms terms;
    for (int64_t i = 0; i < band->region.rows; i++) {
        const row_state *state = &work->states[band->region.row + i];
        ef_set_terms(&terms, i, &state->terms, state->target, state->counted);
    }
    ef_differentiate_scores(&work->gemm.rows, band, &terms, scores,
                            ef_block_in(&buffer, band->region.columns), ef_idle_stream(&terms));
}

typedef struct storing {
    ef_floats scores, exponentials;
    const ef_per_row *factors; /* from the maximum to the offset; negative if it is not kept */
    float inverse_cap;
} storing;

/* Subnormal entries would slow the GEMMs that read them. */
EF_INLINE ef_vector entry_at(const void *untyped, ef_spot at) {
    const storing *in = untyped;
    const ef_vector scores = ef_vector_at(in->scores, at), factor = ef_row_numbers(in->factors, at);
    ef_vector entries = ef_vector_at(in->exponentials, at) * factor;
    if (in->inverse_cap != 0) entries *= ef_cap_slopes(scores, in->inverse_cap);
    entries = ef_choose(ef_less(entries, ef_splat(FLT_MIN)), ef_zero(), entries);
    return ef_choose(ef_less(factor, ef_zero()), scores, entries);
}

static void summarize(const chunk *work, const ef_row_tile *band, ef_floats scores) {
    const ef_loss_rows *rows = &work->gemm.rows;
    const ef_region *region = &band->region;
    ef_buffer buffer;
    ef_findings found;
    ef_row_details details;
    const ef_exponentials sums = {scores, ef_block_in(&buffer, region->columns),
                                  .fetched = {ef_idle_stream(&found), ef_idle_stream(&found)}};
    ef_sum_exponentials(&sums, band, &found);
    ef_find_details(rows, band, &sums, &found, &details);

    ef_per_row factors;
    ef_summary *part =
        work->parts + region->row * work->segments + region->column / work->segment_columns;
    for (int64_t i = 0; i < region->rows; i++, part += work->segments) {
        row_state *state = &work->states[region->row + i];
        const float *target = ef_score_in(band, scores, i, state->target);
        if (target) state->target_score = *target;
        *part = (ef_summary){found.maxima.of[i], found.sums.of[i], details.moments.of[i],
                             details.score_sums.of[i],
                             (uint32_t)region->column + (uint32_t)details.best.of[i]};
        factors.of[i] = ef_keeps_offset(part->maximum, state->offset)
                            ? (float)exp((double)part->maximum - state->offset)
                            : -1;
    }
    if (!ef_present(rows->dlogits)) return;
    const storing in = {scores, sums.terms, &factors, ef_inverse_cap(&rows->tokens.rule)};
    ef_store_rows(EF_F32, false, *region, entry_at, &in, ef_matrix_target(&rows->dlogits, region));
}

static void sink(const void *context, const ef_region *region, ef_floats sums) {
    const chunk *work = context;
    const ef_loss_rows *rows = &work->gemm.rows;
    const int64_t height = ef_min(EF_BAND_ROWS, EF_BUFFER_FLOATS / ef_padded(region->columns));
    for (int64_t row = 0; row < region->rows; row += height) {
        const ef_row_tile band = {.region = {0, region->row + row, region->column,
                                             ef_min(height, region->rows - row), region->columns}};
        const ef_floats logits = ef_block_at(sums, row, 0);
        const ef_floats scores = ef_form_scores(rows, &band, logits, logits);
        (rows->lse_is_given ? differentiate : summarize)(work, &band, scores);
    }
}

/* ---- After a forward's loop ------------------------------------------------------------------ */

/* Makes a stored row the gradient itself, but perhaps for the target's entry. Exponentials that
 * kept the offset are probabilities once multiplied by `to_probability`. */
static void rewrite(const chunk *work, int64_t row, float to_probability) {
    const ef_loss_rows *rows = &work->gemm.rows;
    const row_state *state = &work->states[row];
    for (int64_t segment = 0; segment < work->segments; segment++) {
        const int64_t column = segment * work->segment_columns;
        const int64_t columns = ef_min(work->segment_columns, rows->extents.columns - column);
        float *entries = ef_element(&rows->dlogits, 0, row, column);
        if (ef_keeps_offset(work->parts[row * work->segments + segment].maximum, state->offset))
            for (int64_t j = 0; j < columns; j++)
                entries[j] = entries[j] * to_probability * state->terms.probability;
        else
            differentiate(work, &(ef_row_tile){.region = {0, row, column, 1, columns}},
                          (ef_floats){entries, 0});
    }
}

/* Makes the stored row D, and gives its scale. */
static float finish_gradient(const chunk *work, int64_t row, const ef_token *token,
                             ef_normalizer normalizer, float maximum) {
    const ef_loss_rows *rows = &work->gemm.rows;
    row_state *state = &work->states[row];
    const ef_coefficients terms = ef_coefficients_of(&rows->tokens, token, normalizer);
    state->terms = terms;
    const double to_probability = exp(((double)state->offset - terms.lse) - terms.remainder);
    const float scale = (float)(terms.probability * to_probability);
    const bool keeps = ef_keeps_row(&terms, maximum, state->offset, scale);
    if (!keeps) rewrite(work, row, (float)to_probability);

    if (state->target >= 0) {
        const ef_row_tile target = {.region = {0, row, state->target, 1, 1}};
        float *entry = ef_element(&rows->dlogits, 0, row, state->target);
        differentiate(work, &target, (ef_floats){&state->target_score, 0});
        if (keeps) *entry = scale == 0 ? 0 : *entry / scale;
    }
    return keeps ? scale : 1;
}

static void finish_rows(const void *context, ef_worker *worker) {
    const chunk *work = context;
    const ef_loss_rows *rows = &work->gemm.rows;
    const bool stores = ef_present(rows->dlogits);
    while (ef_next_item(worker)) {
        const int64_t row = worker->item;
        const ef_token token = ef_token_of_row(rows, 0, row);
        float scale = 0;
        if (token.counted) {
            const ef_scores scores = ef_scores_of(
                ef_merge_summaries(work->parts + row * work->segments, work->segments, NULL));
            const ef_normalizer normalizer = ef_normalizer_of(&scores);
            ef_write_outputs(rows, &token, &scores, normalizer, work->states[row].target_score);
            if (stores) scale = finish_gradient(work, row, &token, normalizer, scores.maximum);
        } else if (stores) {
            memset(ef_element(&rows->dlogits, 0, row, 0), 0,
                   (size_t)rows->extents.columns * sizeof(float));
        }
        if (stores) *(float *)(void *)ef_element(&rows->scales, 0, row, 0) = scale;
    }
}

/* ---- The whole GEMM ----------------------------------------------------------------------- */

static operands rows_of(const ef_gemm *whole, int64_t first, int64_t count) {
    operands gemm = {whole->loss->rows, whole->k, whole->a, whole->b};
    ef_loss_rows *rows = &gemm.rows;
    gemm.a = ef_matrix_at(gemm.a, 0, first, 0);
    rows->extents.rows = count;
    rows->order += first;
    rows->dlogits = ef_matrix_at(rows->dlogits, 0, first, 0);
    rows->scales = ef_matrix_at(rows->scales, 0, first, 0);
    return gemm;
}

static void run_chunk(ef_call *call, const chunk *work, ef_loop loop, const ef_blocking *blocking) {
    enum { CYCLES_PER_TOKEN = 128 };
    const ef_loss_rows *rows = &work->gemm.rows;
    const int64_t count = rows->extents.rows;
    loop.extents = rows->extents;
    loop.a = work->gemm.a;
    loop.sink = sink;
    loop.context = work;
    loop.touched = &(ef_epilogue){.y = rows->dlogits};
    ef_run_items(call, count * (CYCLES_PER_TOKEN + loop.k / 4), count, start_rows, work);
    ef_run_loop(call, &loop, blocking);
    if (!rows->lse_is_given)
        ef_run_items(call, count * (CYCLES_PER_TOKEN + rows->extents.columns / 4), count,
                     finish_rows, work);
}

/* A sink's work for each row would outweigh so few classes. Their logits are stored instead, in D
 * if there is one, for the row engine. */
static void run_short_rows(ef_call *call, const ef_gemm *gemm) {
    enum { CACHED_FLOATS = 1 << 18 };
    const ef_extents extents = gemm->extents;
    const int64_t floats = ef_min(CACHED_FLOATS, call->block_bytes / 2 / (int64_t)sizeof(float));
    const int64_t step = ef_min(extents.rows, ef_max(1, floats / ef_padded(extents.columns)));
    const int64_t used = call->used;
    const bool has_d = ef_present(gemm->loss->rows.dlogits);
    const ef_matrix spare =
        has_d ? (ef_matrix){0}
              : ef_take_matrix(call, (ef_extents){1, step, extents.columns}, EF_F32);
    for (int64_t first = 0; first < extents.rows;
         first = ef_next_start(call, first, step, extents.rows, 1)) {
        operands part = rows_of(gemm, first, ef_min(step, extents.rows - first));
        part.rows.logits = has_d ? part.rows.dlogits : spare;
        ef_cpu_gemm(call, &(ef_gemm){part.rows.extents, part.k, part.a, part.b,
                                     .epilogue = {.scale = 1, .y = part.rows.logits}});
        ef_cpu_cross_entropy(call, &part.rows);
    }
    call->used = used;
}

/* The weight comes in one chunk. Rows go in chunks so that their segments' scores are bounded. */
void ef_cpu_loss_gemm(ef_call *call, const ef_gemm *gemm) {
    const ef_extents extents = gemm->extents;
    if (extents.columns <= SHORT_ROW) {
        run_short_rows(call, gemm);
        return;
    }
    const bool summarizes = !gemm->loss->rows.lse_is_given;
    const ef_loop loop = {
        .extents = extents, .k = gemm->k, .a = gemm->a, .b = gemm->b, .fixed_segments = summarizes};
    const ef_blocking blocking = ef_plan_loop(call, &loop);
    chunk work = {.states = gemm->loss->scratch, .segment_columns = ef_segment_columns(&blocking)};
    work.segments = summarizes ? ef_divide_up(extents.columns, work.segment_columns) : 0;

    const int64_t row_bytes = work.segments * (int64_t)sizeof(ef_summary), used = call->used;
    const int64_t fitting =
        summarizes ? ef_max(1, call->block_bytes / 2 / row_bytes) : extents.rows;
    const int64_t step = ef_divide_up(extents.rows, ef_divide_up(extents.rows, fitting));
    work.parts = ef_take(call, step * row_bytes);
    for (int64_t first = 0; first < extents.rows; first += step) {
        work.gemm = rows_of(gemm, first, ef_min(step, extents.rows - first));
        run_chunk(call, &work, loop, &blocking);
        if (!ef_running(call)) break; /* the first chunk is the largest */
    }
    call->used = used;
}
