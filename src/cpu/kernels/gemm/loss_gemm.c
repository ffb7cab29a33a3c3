/* The GEMMs of the loss: the main loop with a sink that sums up each segment of a row, or with
 * one that turns logits into their gradient. Only the gradient's D ever leaves the cache.
 *
 * A forward stores D as in math/loss_offset.h. Segments that cannot keep the offset are stored as
 * scores, and so are all if the gradient is no multiple of the probabilities. */
#include <string.h>

#include "cpu/isa.h"
#include "cpu/kernels/gemm/main_loop.h"
#include "cpu/kernels/rows/loss_strips.h"
#include "math/loss_offset.h"

enum { SHORT_ROW = 4 * EF_LANES }; /* see run_short_rows */

typedef struct row_state {
    ef_coefficients terms;
    float offset, target_score;
    int32_t target; /* its column, or -1 */
    bool counted;
} row_state;

_Static_assert(sizeof(row_state) == EF_CPU_LOSS_SCRATCH, "the plan provides these");

/* The ef_scores of a segment, relative to ef_shift_of(maximum). */
typedef struct segment_scores {
    float maximum, sum, moment, score_sum;
    uint32_t best;
} segment_scores;

/* Some rows of the GEMM, and of its loss. */
typedef struct operands {
    ef_loss_rows rows;
    int64_t k;
    ef_matrix a, b;
} operands;

typedef struct chunk {
    operands gemm;
    ef_details details;
    row_state *states;
    segment_scores *parts; /* [row, segment] */
    int64_t segments, segment_columns;
} chunk;

EF_INLINE bool covers(const strip *part, int64_t column) {
    return column >= part->column && column < part->column + part->columns;
}

/* Turns scores into their gradient. */
static void differentiate(const ef_loss_rule *rule, const row_state *state, const strip *scores) {
    const float inverse_cap = ef_inverse_cap(rule);
    const ef_coefficients *own = &state->terms;
    const lane_terms terms = {ef_splat(own->lse),         ef_splat(own->remainder),
                              ef_splat(own->probability), ef_splat(own->surprise),
                              ef_splat(own->uniform),     ef_splat(1)};
    const int64_t place = covers(scores, state->target) ? state->target - scores->column : -1;
    const float slope = place < 0 ? 0 : ef_cap_slope(scores->data[place], inverse_cap);
    differentiate_strip(false, scores, terms, inverse_cap);
    if (place >= 0) scores->data[place] -= own->target * slope;
}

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
    const strip score = strip_over(&gemm->rows, target, 1, x, 0);
    const float magnitude = ef_lane_sum(magnitudes) + (score.bias ? fabsf(*score.bias) : 0);
    if (!ef_can_estimate_score(rule, magnitude, ef_lane_maximum(peaks))) return -INFINITY;
    store_vector(&score, 0, ef_splat(ef_lane_sum(sums)));
    form_scores(false, rule, &score);
    return x[0];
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

/* ---- The sinks ------------------------------------------------------------------------------- */

static void gradient_sink(const void *context, const ef_region *region, ef_floats sums) {
    const chunk *work = context;
    const ef_loss_rows *rows = &work->gemm.rows;
    for (int64_t i = 0; i < region->rows; i++) {
        const row_state *state = &work->states[region->row + i];
        const strip scores =
            strip_over(rows, region->column, region->columns, ef_row_of(sums, i), 0);
        if (state->counted) {
            form_scores(false, &rows->tokens.rule, &scores);
            differentiate(&rows->tokens.rule, state, &scores);
        } else {
            for (int64_t j = 0; j < scores.vectors; j++) store_vector(&scores, j, ef_zero());
        }
    }
    ef_write_block(&rows->dlogits, region, sums);
}

/* Replaces the scores. Subnormal entries would slow the GEMMs that read them. */
static void keep_exponentials(const strip *scores, const float *terms, float factor,
                              float inverse_cap) {
    const strip part = *scores;
    for (int64_t j = 0; j < part.vectors; j++) {
        ef_vector entries = ef_load(terms + j * EF_LANES) * factor;
        if (inverse_cap != 0) entries *= cap_slopes(load_vector(&part, j), inverse_cap);
        store_vector(&part, j, ef_choose(ef_less(entries, ef_splat(FLT_MIN)), ef_zero(), entries));
    }
}

/* For as many rows as fit a buffer. */
static void summarize_band(const chunk *work, const ef_region *band, ef_floats sums) {
    const ef_loss_rows *rows = &work->gemm.rows;
    const ef_loss_rule *rule = &rows->tokens.rule;
    const ef_details wanted = work->details;
    strip scores = strip_over(rows, band->column, band->columns, sums.data, 0);
    for (int64_t i = 0; i < band->rows; i++) {
        row_state *state = &work->states[band->row + i];
        scores.data = ef_row_of(sums, i);
        form_scores(false, rule, &scores);
        if (covers(&scores, state->target))
            state->target_score = scores.data[state->target - band->column];
    }

    ef_buffer buffer;
    ef_findings found;
    const ef_floats terms = ef_block_in(&buffer, band->columns);
    ef_sum_exponentials(
        &(ef_exponentials){sums, terms, {ef_idle_stream(&found), ef_idle_stream(&found)}},
        &(ef_row_tile){.region = *band}, &found);

    segment_scores *parts =
        work->parts + band->row * work->segments + band->column / work->segment_columns;
    for (int64_t i = 0; i < band->rows; i++) {
        segment_scores *part = parts + i * work->segments;
        *part = (segment_scores){.maximum = found.maxima.of[i], .sum = found.sums.of[i]};
        scores.data = ef_row_of(sums, i);
        if (wanted.moment || wanted.score_sum || wanted.best) {
            lane_scores lanes = {.maximum = ef_splat(part->maximum)};
            find_details(false, wanted, &scores, ef_row_of(terms, i), &lanes);
            part->moment = lanes.moment[0];
            part->score_sum = lanes.score_sum[0];
            part->best = lanes.best[0];
        }
        const float offset = work->states[band->row + i].offset;
        if (ef_keeps_offset(part->maximum, offset))
            keep_exponentials(&scores, ef_row_of(terms, i),
                              (float)exp((double)part->maximum - offset), ef_inverse_cap(rule));
    }
    if (ef_present(rows->dlogits)) ef_write_block(&rows->dlogits, band, sums);
}

static void summary_sink(const void *context, const ef_region *region, ef_floats sums) {
    const int64_t height = ef_min(EF_BAND_ROWS, EF_BUFFER_FLOATS / ef_padded(region->columns));
    for (int64_t row = 0; row < region->rows; row += height) {
        const ef_region band = {0, region->row + row, region->column,
                                ef_min(height, region->rows - row), region->columns};
        summarize_band(context, &band, ef_block_at(sums, row, 0));
    }
}

/* ---- After a forward's loop ------------------------------------------------------------------ */

static ef_scores merge_segments(const segment_scores *parts, int64_t count) {
    const segment_scores *top = parts;
    for (int64_t i = 1; i < count; i++)
        if (parts[i].maximum > top->maximum) top = parts + i;

    const ef_vector maximum = ef_splat(top->maximum);
    double sum = 0, moment = 0, score_sum = 0;
    for (int64_t first = 0; first < count; first += EF_LANES) {
        lane_scores more = {.maximum = maximum};
        for (int lane = 0; lane < ef_min(EF_LANES, count - first); lane++) {
            const segment_scores *part = parts + first + lane;
            more.maximum[lane] = part->maximum;
            more.sum[lane] = part->sum;
            more.moment[lane] = part->moment;
            more.score_sum[lane] = part->score_sum;
        }
        raise_maximum(&more, maximum);
        sum += ef_lane_sum(more.sum);
        moment += ef_lane_sum(more.moment);
        score_sum += ef_lane_sum(more.score_sum);
    }
    const lane_scores all = {
        maximum, {(float)sum}, {(float)moment}, {(float)score_sum}, {top->best}};
    return scores_in_lane(&all, 0);
}

/* Makes a stored row the gradient itself, but perhaps for the target's entry. Exponentials that
 * kept the offset are probabilities once multiplied by `to_probability`. */
static void rewrite(const chunk *work, int64_t row, float to_probability, ef_buffer *buffer) {
    const ef_loss_rows *rows = &work->gemm.rows;
    const row_state *state = &work->states[row];
    const ef_floats values = {buffer->data, 0};
    for (int64_t segment = 0; segment < work->segments; segment++) {
        const int64_t column = segment * work->segment_columns;
        const ef_region region = {0, row, column, 1,
                                  ef_min(work->segment_columns, rows->extents.columns - column)};
        const strip part = strip_over(rows, column, region.columns, values.data, 0);
        ef_read_block(&rows->dlogits, &region, values);
        if (ef_keeps_offset(work->parts[row * work->segments + segment].maximum, state->offset))
            for (int64_t j = 0; j < part.vectors; j++)
                store_vector(&part, j,
                             load_vector(&part, j) * to_probability * state->terms.probability);
        else
            differentiate(&rows->tokens.rule, state, &part);
        ef_write_block(&rows->dlogits, &region, values);
    }
}

/* Makes the stored row D, and gives its scale. */
static float finish_gradient(const chunk *work, int64_t row, const ef_token *token,
                             ef_normalizer normalizer, float maximum, ef_buffer *buffer) {
    const ef_loss_rows *rows = &work->gemm.rows;
    const ef_loss_rule *rule = &rows->tokens.rule;
    row_state *state = &work->states[row];
    const ef_coefficients terms = ef_coefficients_of(&rows->tokens, token, normalizer);
    state->terms = terms;
    const double to_probability = exp(((double)state->offset - terms.lse) - terms.remainder);
    const float scale = (float)(terms.probability * to_probability);
    const bool keeps = ef_keeps_row(&terms, maximum, state->offset, scale);
    if (!keeps) rewrite(work, row, (float)to_probability, buffer);

    if (state->target >= 0) {
        const strip target = strip_over(rows, state->target, 1, buffer->data, 0);
        store_vector(&target, 0, ef_splat(state->target_score));
        differentiate(rule, state, &target);
        const float entry = target.data[0];
        *(float *)(void *)ef_element(&rows->dlogits, 0, row, state->target) = !keeps ? entry
                                                                              : scale == 0
                                                                                  ? 0
                                                                                  : entry / scale;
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
            const ef_scores scores =
                merge_segments(work->parts + row * work->segments, work->segments);
            const ef_normalizer normalizer = ef_normalizer_of(&scores);
            ef_write_outputs(rows, &token, &scores, normalizer, work->states[row].target_score);
            if (stores)
                scale =
                    finish_gradient(work, row, &token, normalizer, scores.maximum, worker->scratch);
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
    loop.sink = rows->lse_is_given ? gradient_sink : summary_sink;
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
    chunk work = {.details = ef_details_of(&gemm->loss->rows.tokens),
                  .states = gemm->loss->scratch,
                  .segment_columns = ef_segment_columns(&blocking)};
    work.segments = summarizes ? ef_divide_up(extents.columns, work.segment_columns) : 0;

    const int64_t row_bytes = work.segments * (int64_t)sizeof(segment_scores), used = call->used;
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
