/* Cross-entropy of rows of logits, which pass through a buffer a segment at a time. Strips lie
 * across tokens if rows are short, or the class axis is not the densest. */
#include <stdlib.h>

#include "cpu/kernels/epilogue.h"
#include "cpu/kernels/rows/loss_strips.h"

enum {
    ALONG_CLASSES = 2048,
    ACROSS_TOKENS = 128,
    ACROSS_CLASSES = EF_BUFFER_FLOATS / ACROSS_TOKENS,
    RUN_SEGMENTS = 64, /* that a lane sums in f32 */
};

/* One item of work: a token, or up to ACROSS_TOKENS of them. */
typedef struct group {
    const ef_loss_rows *rows;
    ef_matrix logits, dlogits; /* transposed if `across` */
    ef_buffer *buffer;
    int64_t batch, row, count;
    ef_token tokens[ACROSS_TOKENS];
    int64_t targets[ACROSS_TOKENS]; /* their columns */
    ef_normalizer normalizers[ACROSS_TOKENS];
} group;

EF_INLINE ef_vector find_maximum(bool across, const strip *scores, bool locates,
                                 lane_scores *lanes) {
    ef_vector even = lanes->maximum, odd = even;
    int64_t i = 0;
    for (; !locates && i + 2 <= scores->vectors; i += 2) {
        even = ef_greater(load_vector(scores, i), even);
        odd = ef_greater(load_vector(scores, i + 1), odd);
    }
    for (; i < scores->vectors; i++) {
        const ef_vector score = load_vector(scores, i);
        const ef_bits column =
            (ef_bits)ef_zero() + (uint32_t)(scores->column + i * (across ? 1 : EF_LANES));
        lanes->best =
            (ef_bits)ef_choose(ef_less(even, score), (ef_vector)column, (ef_vector)lanes->best);
        even = ef_greater(score, even);
    }
    return ef_greater(even, odd);
}

EF_INLINE void absorb(bool across, const strip *scores, ef_details details, lane_scores *lanes) {
    const strip part = *scores;
    ef_vector sum = ef_zero(), moment = ef_zero(), score_sum = ef_zero();
    for (int64_t i = 0; details.score_sum && i < part.vectors; i++) {
        const ef_vector weight = part.weights ? per_class(across, &part, part.weights, i) : sum + 1;
        score_sum = ef_fma(load_vector(&part, i), weight, score_sum);
    }
    const int64_t last = part.vectors - 1;
    if (!across)
        store_vector(
            &part, last,
            ef_keep_up_to(load_vector(&part, last), part.columns - last * EF_LANES, -INFINITY));

    raise_maximum(lanes, find_maximum(across, &part, details.best, lanes));
    const ef_vector shift = ef_shift_of(lanes->maximum);
    for (int64_t i = 0; i < part.vectors; i++) {
        ef_prefetch_at(part.ahead, i, 0);
        const ef_vector below = ef_lesser(ef_zero(), load_vector(&part, i) - shift);
        const ef_vector term = ef_exp_nonpositive(below);
        sum += term;
        if (details.moment) moment += term * ef_greater(ef_splat(EF_NEGLIGIBLE), below);
    }
    lanes->sum += sum;
    lanes->moment += moment;
    lanes->score_sum += score_sum;
}

/* What a lane found in its earlier runs of segments. In f32, equal terms would round each addition
 * the same way, as would each step of a slowly rising maximum. */
typedef struct earlier_scores {
    double shift, sum, moment, score_sum;
} earlier_scores;

/* Moves the lanes' sums to `earlier`, or with `ends`, leaves the totals in the lanes. */
static void finish_run(lane_scores *lanes, earlier_scores earlier[EF_LANES], bool starts,
                       bool ends) {
    const ef_vector shifts = ef_shift_of(lanes->maximum);
    for (int lane = 0; lane < EF_LANES; lane++) {
        const earlier_scores old = starts ? (earlier_scores){.shift = shifts[lane]} : earlier[lane];
        const double drop = old.shift - shifts[lane], factor = drop == 0 ? 1 : exp(drop);
        const earlier_scores total = {shifts[lane], old.sum * factor + lanes->sum[lane],
                                      (old.moment + old.sum * drop) * factor + lanes->moment[lane],
                                      old.score_sum + lanes->score_sum[lane]};
        earlier[lane] = total;
        lanes->sum[lane] = ends ? (float)total.sum : 0;
        lanes->moment[lane] = ends ? (float)total.moment : 0;
        lanes->score_sum[lane] = ends ? (float)total.score_sum : 0;
    }
}

/* ---- Segments of a group -----------------------------------------------------------------------
 */

typedef struct segment {
    ef_region region; /* of the group's matrices */
    ef_floats values;
    int64_t column, columns;
} segment;

EF_INLINE segment segment_at(bool across, const group *work, int64_t column) {
    const int64_t columns =
        ef_min(across ? ACROSS_CLASSES : ALONG_CLASSES, work->rows->extents.columns - column);
    const ef_region region = {work->batch, work->row, column, work->count, columns};
    return (segment){across ? ef_transposed_region(region) : region,
                     {work->buffer->data, across ? ACROSS_TOKENS : ALONG_CLASSES},
                     column,
                     columns};
}

/* The strip whose first lane has the given token, prefetching what follows the segment in `next`.
 */
EF_INLINE strip strip_of(bool across, const group *work, const segment *part, int64_t token,
                         const ef_matrix *next) {
    const ef_loss_rows *rows = work->rows;
    const ef_matrix *weights = &rows->tokens.rule.class_weights;
    const bool is_last = part->column + part->columns == rows->extents.columns;
    strip result = {.data = part->values.data + token,
                    .vectors = across ? part->columns : ef_divide_up(part->columns, EF_LANES),
                    .stride = across ? ACROSS_TOKENS : EF_LANES,
                    .column = part->column,
                    .columns = part->columns};
    if (ef_present(rows->bias)) result.bias = (const float *)(void *)rows->bias.data + part->column;
    if (ef_present(*weights))
        result.weights = (const float *)(void *)weights->data + rows->first_class + part->column;
    ef_region following = {work->batch, work->row + token + (is_last ? work->count : 0),
                           is_last ? 0 : part->column + part->columns, 1, 1};
    if (following.row >= rows->extents.rows) following.row = work->row;
    if (across) following = ef_transposed_region(following);
    result.ahead = ef_stream_of(next, &following);
    if (!across) result.ahead.row_bytes = result.ahead.column_bytes * EF_LANES;
    return result;
}

EF_INLINE void read_scores(bool across, const group *work, const segment *part) {
    ef_read_block(&work->logits, &part->region, part->values);
    for (int64_t token = 0; token < work->count; token += EF_LANES) {
        const strip scores = strip_of(across, work, part, token, &work->logits);
        form_scores(across, &work->rows->tokens.rule, &scores);
    }
}

/* Where among its values the segment holds the token's target, or -1. */
EF_INLINE int64_t target_in(bool across, const group *work, const segment *part, int64_t token) {
    const int64_t column = work->targets[token] - part->column;
    if (column < 0 || column >= part->columns) return -1;
    return across ? column * ACROSS_TOKENS + token : column;
}

EF_INLINE void summarize(bool across, group *work) {
    const ef_loss_rows *rows = work->rows;
    const ef_details details = ef_details_of(&rows->tokens);
    lane_scores lanes[ACROSS_TOKENS / EF_LANES];
    earlier_scores earlier[ACROSS_TOKENS];
    float target_scores[ACROSS_TOKENS];
    for (int64_t token = 0; token < work->count; token += EF_LANES)
        lanes[token / EF_LANES] = (lane_scores){.maximum = ef_splat(-INFINITY)};
    for (int64_t token = 0; token < work->count; token++) target_scores[token] = 0;

    for (int64_t column = 0, segments = 1; column < rows->extents.columns; segments++) {
        const segment part = segment_at(across, work, column);
        read_scores(across, work, &part);
        for (int64_t token = 0; token < work->count; token++) {
            const int64_t target = target_in(across, work, &part, token);
            if (target >= 0) target_scores[token] = part.values.data[target];
        }
        for (int64_t token = 0; token < work->count; token += EF_LANES) {
            const strip scores = strip_of(across, work, &part, token, &work->logits);
            absorb(across, &scores, details, &lanes[token / EF_LANES]);
        }
        column += part.columns;
        const bool ends = column == rows->extents.columns;
        if (ends ? segments > RUN_SEGMENTS : segments % RUN_SEGMENTS == 0)
            for (int64_t token = 0; token < work->count; token += EF_LANES)
                finish_run(&lanes[token / EF_LANES], earlier + token, segments == RUN_SEGMENTS,
                           ends);
    }

    if (!across) merge_lanes(lanes, details.best);
    for (int64_t i = 0; i < work->count; i++) {
        if (!work->tokens[i].counted) continue;
        const ef_scores scores = scores_in_lane(&lanes[i / EF_LANES], (int)(i % EF_LANES));
        work->normalizers[i] = ef_normalizer_of(&scores);
        ef_write_outputs(rows, &work->tokens[i], &scores, work->normalizers[i], target_scores[i]);
    }
}

/* ---- Gradients ------------------------------------------------------------------------------- */

EF_INLINE void differentiate(bool across, const group *work) {
    const ef_loss_rows *rows = work->rows;
    const float inverse_cap = ef_inverse_cap(&rows->tokens.rule);
    lane_terms lanes[ACROSS_TOKENS / EF_LANES];
    float target_terms[ACROSS_TOKENS];
    lanes[(work->count - 1) / EF_LANES] = (lane_terms){0};
    for (int64_t i = 0; i < work->count; i++) {
        const ef_token *token = &work->tokens[i];
        const ef_coefficients terms =
            ef_start_gradient(rows, work->row + i, token, work->normalizers[i], true);
        target_terms[i] = terms.target;
        if (across) set_lane(&lanes[i / EF_LANES], (int)(i % EF_LANES), terms, token->counted);
        for (int lane = 0; !across && lane < EF_LANES; lane++) set_lane(lanes, lane, terms, true);
    }

    /* After a summary the logits are in cache, and it is the gradient's lines that are missing. */
    const ef_matrix *next = rows->lse_is_given ? &work->logits : &work->dlogits;
    for (int64_t column = 0; column < rows->extents.columns;) {
        const segment part = segment_at(across, work, column);
        column += part.columns;
        if (!across && !work->tokens[0].counted) {
            ef_read_block(&(ef_matrix){0}, &part.region, part.values);
            ef_deposit_block(&work->dlogits, rows->add, &part.region, part.values);
            continue;
        }
        read_scores(across, work, &part);
        for (int64_t token = 0; inverse_cap != 0 && token < work->count; token++) {
            const int64_t target = target_in(across, work, &part, token);
            if (target >= 0)
                target_terms[token] *= ef_cap_slope(part.values.data[target], inverse_cap);
        }
        for (int64_t token = 0; token < work->count; token += EF_LANES) {
            const strip scores = strip_of(across, work, &part, token, next);
            differentiate_strip(across, &scores, lanes[token / EF_LANES], inverse_cap);
        }
        for (int64_t token = 0; token < work->count; token++) {
            const int64_t target = target_in(across, work, &part, token);
            if (target >= 0) part.values.data[target] -= target_terms[token];
        }
        ef_deposit_block(&work->dlogits, rows->add, &part.region, part.values);
    }
}

/* ---- Workers --------------------------------------------------------------------------------- */

EF_INLINE void do_groups(bool across, const ef_loss_rows *rows, ef_worker *worker) {
    const int64_t size = across ? ACROSS_TOKENS : 1;
    const int64_t per_batch = ef_divide_up(rows->extents.rows, size);
    group work;
    work.rows = rows;
    work.logits = across ? ef_transposed(rows->logits) : rows->logits;
    work.dlogits = across ? ef_transposed(rows->dlogits) : rows->dlogits;
    work.buffer = worker->scratch;
    while (ef_next_item(worker)) {
        work.batch = worker->item / per_batch;
        work.row = worker->item % per_batch * size;
        work.count = across ? ef_min(size, rows->extents.rows - work.row) : 1;
        bool any_counted = false;
        for (int64_t i = 0; i < work.count; i++) {
            const ef_token token = work.tokens[i] = ef_token_of_row(rows, work.batch, work.row + i);
            work.targets[i] = ef_target_column(rows, &token);
            work.normalizers[i] = ef_begin_token(rows, &token, true);
            any_counted |= token.counted;
        }
        if (!rows->lse_is_given && any_counted) summarize(across, &work);
        if (ef_present(rows->dlogits)) differentiate(across, &work);
    }
}

static void work_along(const void *rows, ef_worker *worker) { do_groups(false, rows, worker); }
static void work_across(const void *rows, ef_worker *worker) { do_groups(true, rows, worker); }

void ef_cpu_cross_entropy(ef_call *call, const ef_loss_rows *rows) {
    enum { CYCLES_PER_TOKEN = 64 };
    ef_name_kernel(call, "cross_entropy_" EF_ISA_NAME);
    const ef_extents extents = rows->extents;
    const bool across = extents.rows >= EF_LANES / 4 &&
                        (extents.columns <= SHORT_ROW ||
                         llabs(rows->logits.row_stride) < llabs(rows->logits.column_stride));
    ef_run_items(call, ef_times(extents.batch * extents.rows, extents.columns + CYCLES_PER_TOKEN),
                 extents.batch * ef_divide_up(extents.rows, across ? ACROSS_TOKENS : 1),
                 across ? work_across : work_along, rows);
}
