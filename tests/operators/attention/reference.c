/* Attention and its gradients in plain f64, one query or one key at a time.
 *
 * Beside the bounds of estimate.h, a probability and the gradient of a score may each be rounded
 * once to the dtype of an operand. Scores and sums may not. */
#include <stdlib.h>

#include "attention.h"
#include "support/parallel.h"
#include "support/reference.h"

/* q, k, v or dy, dense. The product of two rows' norms bounds the sum of |terms| of their dot. */
typedef struct vectors {
    heads source;
    int64_t heads, rows, size;
    double *values, *norms;
} vectors;

typedef struct oracle {
    const trial *t;
    attention_sizes n;
    double u, scale, softcap;
    uint64_t sample;
    vectors q, k, v, dy;
    heads bias, mask, sinks, lse, remainder;
    sequence *sequences;
    estimate *shifts;  /* [B, H, Sq]: dlse - sum(dy * y) */
    estimate *dscores; /* [B, H, Sq, Sk], for dbias */
} oracle;

/* ---- Vectors --------------------------------------------------------------------------------- */

static double dot(const double *a, const double *b, int64_t size) {
    enum { LANES = 8 }; /* independent sums, for speed */
    double sums[LANES] = {0};
    int64_t d = 0;
    for (; d + LANES <= size; d += LANES)
        for (int lane = 0; lane < LANES; lane++) sums[lane] += a[d + lane] * b[d + lane];
    for (; d < size; d++) sums[0] += a[d] * b[d];
    for (int lane = 1; lane < LANES; lane++) sums[0] += sums[lane];
    return sums[0];
}

static void read_vector(void *argument, int64_t index) {
    const vectors *all = argument;
    const int64_t head = index / all->rows;
    double *row = all->values + index * all->size;
    for (int64_t d = 0; d < all->size; d++)
        row[d] = value_in(&all->source, head / all->heads, head % all->heads, index % all->rows, d);
    all->norms[index] = sqrt(dot(row, row, all->size));
}

static vectors read_vectors(const trial *t, role which, role shaped_like) {
    const int64_t *shape = t->operands[shaped_like].layout.shape;
    const int64_t count = shape[0] * shape[1] * shape[2];
    vectors all = {heads_of(t, which),
                   shape[1],
                   shape[2],
                   shape[3],
                   allocate((size_t)(count * shape[3]), sizeof(double)),
                   allocate((size_t)count, sizeof(double))};
    parallel(count, 20 + 4 * all.size, read_vector, &all);
    return all;
}

static estimate dot_of(const oracle *o, const vectors *a, int64_t i, const vectors *b, int64_t j) {
    return within(dot(a->values + i * a->size, b->values + j * a->size, a->size),
                  sum_tolerance(o->u, a->size) * a->norms[i] * b->norms[j]);
}

/* A weight of exactly 0 skips its vector, which may be NaN. */
static void add_vector(blend *sum, estimate weight, const vectors *all, int64_t index) {
    if (weight.value != 0 || weight.error != 0)
        blend_in(sum, weight, all->values + index * all->size);
}

/* ---- Results --------------------------------------------------------------------------------- */

/* A row of q or of k. */
typedef struct position {
    int64_t b, h, row;
    int64_t index;     /* in its `vectors` */
    const sequence *s; /* null if it is in none */
} position;

/* Records a result: as the expectation of an output, or as the input of a backward. */
static void record(const heads *view, const position *at, int64_t column, estimate result) {
    const operand *tensor = view->tensor;
    if (!tensor) return;
    const int64_t place = place_in(view, at->b, at->h, at->row, column);
    if (tensor->output)
        accumulate(&tensor->expected[place], result, 0);
    else
        store_number(tensor->layout.dtype, tensor->before, place, result.value);
}

/* Frees the blend. */
static void record_blend(const oracle *o, role which, const position *at, blend sum) {
    const heads view = heads_of(o->t, which);
    for (int64_t d = 0; view.tensor && d < view.tensor->layout.shape[3]; d++)
        record(&view, at, d, blended(&sum, d));
    free_blend(&sum);
}

static double stored_lse(const oracle *o, const position *query) {
    return stored_value(
        (line){o->lse.tensor, place_in(&o->lse, query->b, query->h, query->row, 0), 0});
}

/* With sample=n, the first row, the last and about one in n are checked. */
static bool is_sampled(const oracle *o, const position *at, int64_t rows) {
    return o->sample < 2 || !at->s || at->row == 0 || at->row == rows - 1 ||
           scramble((uint64_t)at->index) % o->sample == 0;
}

/* The other rows need only be finite, or have the lse of a row that sees nothing. */
static void record_anything(const oracle *o, role which, const position *at, int64_t columns) {
    const heads view = heads_of(o->t, which);
    const bool is_empty = which == LSE && view.tensor && stored_lse(o, at) == -INFINITY;
    for (int64_t d = 0; d < columns; d++)
        record(&view, at, d, within(is_empty ? -INFINITY : 0, INFINITY));
}

/* ---- Scores ---------------------------------------------------------------------------------- */

static position locate(const oracle *o, const vectors *all, int64_t index) {
    const int64_t head = index / all->rows;
    position at = {head / all->heads, head % all->heads, index % all->rows, index, NULL};
    const bool packed = has(o->t, QUERY_STARTS);
    for (int64_t i = packed ? 0 : at.b; i < (packed ? o->n.sequences : at.b + 1); i++) {
        const span rows = all == &o->q ? o->sequences[i].queries : o->sequences[i].keys;
        if (rows.first <= at.row && at.row < rows.end) at.s = &o->sequences[i];
    }
    return at;
}

/* Where the keys of a query's head start in k and v. */
static int64_t first_key_index(const oracle *o, const position *query) {
    return (query->b * o->n.key_heads + query->h / (o->n.heads / o->n.key_heads)) * o->n.keys;
}

/* Also gives the derivative of the score by q . k, unless the key is hidden. */
static estimate score_of(const oracle *o, const position *query, int64_t key,
                         estimate *derivative) {
    if (!is_in_sight(query->s, query->row, key) ||
        (o->mask.tensor && value_in(&o->mask, query->b, query->h, query->row, key) == 0))
        return exact(-INFINITY);
    *derivative = exact(o->scale);
    estimate s = multiply(
        o->u, dot_of(o, &o->q, query->index, &o->k, first_key_index(o, query) + key), *derivative);
    if (o->softcap > 0) {
        const estimate ratio = multiply(o->u, s, exact(1 / o->softcap));
        s = multiply(o->u, activate(o->u, EF_TANH, ratio), exact(o->softcap));
        *derivative = multiply(o->u, *derivative, slope(o->u, EF_TANH, ratio));
    }
    if (!o->bias.tensor) return s;
    const double bias = value_in(&o->bias, query->b, query->h, query->row, key);
    /* A huge mask swallows the score whole. */
    if (fabs(s.value) + s.error < o->u / 16 * fabs(bias)) return exact(bias);
    return add(o->u, s, exact(bias));
}

static estimate dropped(const oracle *o, estimate a, double factor) {
    return factor == 0 ? exact(0) : factor == 1 ? a : multiply(o->u, a, exact(factor));
}

/* ---- Forward --------------------------------------------------------------------------------- */

/* Turns the scores of the sequence's keys and the sink into y's row. Returns lse - maximum. */
static estimate attend(const oracle *o, const position *query, estimate *scores, double maximum,
                       blend *y) {
    const span keys = query->s->keys;
    estimate sum = exact(0);
    for (int64_t j = 0; j <= keys.end - keys.first; j++) {
        scores[j] = exponential(o->t->arithmetic, subtract(o->u, scores[j], maximum));
        accumulate(&sum, scores[j], y->tolerance);
    }
    const double relative = sum.error / sum.value;
    const estimate reciprocal = within(1 / sum.value, (relative + 4 * o->u) / sum.value);
    const uint64_t stream = dropout_stream(o->t, query->s, query->h);
    for (int64_t key = keys.first; key < keys.end; key++) {
        if (scores[key - keys.first].error == 0) continue;
        const estimate p = staged(o->t, multiply(o->u, scores[key - keys.first], reciprocal));
        add_vector(y, dropped(o, p, dropout_factor(query->s, stream, query->row, key)), &o->v,
                   first_key_index(o, query) + key);
    }
    return within(log(sum.value), relative + 4 * o->u * (1 + log(sum.value)));
}

static void record_lse(const oracle *o, const position *query, double maximum, estimate log_sum) {
    if (!o->lse.tensor) return;
    record(&o->lse, query, 0, within(maximum + log_sum.value, log_sum.error));
    const double lost = isfinite(maximum) ? maximum - stored_lse(o, query) : 0;
    record(&o->remainder, query, 0, within(lost + log_sum.value, log_sum.error));
}

static void forward_row(void *argument, int64_t index) {
    const oracle *o = argument;
    const position query = locate(o, &o->q, index);
    if (!is_sampled(o, &query, o->n.queries)) {
        record_anything(o, Y, &query, o->n.value_depth);
        record_anything(o, LSE, &query, 1);
        record_anything(o, LSE_REMAINDER, &query, 1);
        return;
    }
    const span keys = query.s ? query.s->keys : (span){0, 0};
    const int64_t count = keys.end - keys.first;
    estimate *scores = allocate((size_t)count + 1, sizeof *scores);
    estimate derivative;
    for (int64_t j = 0; j < count; j++)
        scores[j] = score_of(o, &query, keys.first + j, &derivative);
    scores[count] = exact(-INFINITY);
    if (query.s && o->sinks.tensor)
        scores[count] = add(o->u, exact(0), exact(value_in(&o->sinks, 0, query.h, 0, 0)));
    double maximum = -INFINITY;
    for (int64_t j = 0; j <= count; j++)
        if (scores[j].value > maximum || isnan(scores[j].value)) maximum = scores[j].value;

    blend y = new_blend(o->n.value_depth, sum_tolerance(o->u, count));
    record_lse(o, &query, maximum,
               query.s && isfinite(maximum) ? attend(o, &query, scores, maximum, &y) : exact(0));
    for (int64_t d = 0; !(maximum < INFINITY) && d < o->n.value_depth; d++) y.values[d] = NAN;
    record_blend(o, Y, &query, y);
    free(scores);
}

/* ---- Backward -------------------------------------------------------------------------------- */

static estimate probability(const oracle *o, const position *query, estimate score) {
    const double lse = value_in(&o->lse, query->b, query->h, query->row, 0);
    if (lse == -INFINITY || score.value == -INFINITY) return exact(0);
    const double remainder = value_in(&o->remainder, query->b, query->h, query->row, 0);
    return exponential(o->t->arithmetic, subtract(o->u, subtract(o->u, score, lse), remainder));
}

static void shift_of_row(void *argument, int64_t index) {
    const oracle *o = argument;
    const position query = locate(o, &o->q, index);
    const heads y = heads_of(o->t, Y);
    const heads dlse = heads_of(o->t, DLSE);
    const double tolerance = sum_tolerance(o->u, o->n.value_depth);
    accumulate(&o->shifts[index], exact(value_in(&dlse, query.b, query.h, query.row, 0)),
               tolerance);
    for (int64_t d = 0; d < o->n.value_depth; d++) {
        const double dy = o->dy.values[index * o->n.value_depth + d];
        accumulate(&o->shifts[index], exact(-dy * value_in(&y, query.b, query.h, query.row, d)),
                   tolerance);
    }
}

/* What one query and one key contribute. */
typedef struct pair {
    estimate weight; /* of the key's value in the query's output */
    estimate dscore, ddot;
} pair;

static pair pair_of(const oracle *o, const position *query, int64_t key, uint64_t stream) {
    estimate derivative = exact(0);
    const estimate p = staged(o->t, probability(o, query, score_of(o, query, key, &derivative)));
    if (p.value == 0 && p.error == 0) return (pair){0};
    const double factor = dropout_factor(query->s, stream, query->row, key);
    const estimate dp = dot_of(o, &o->dy, query->index, &o->v, first_key_index(o, query) + key);
    const estimate dscore =
        staged(o->t, multiply(o->u, p, add(o->u, dropped(o, dp, factor), o->shifts[query->index])));
    /* The rounding may come after the derivative, where f16 loses more to its subnormals. */
    estimate ddot = multiply(o->u, dscore, derivative);
    if (o->t->staging[0] == EF_F16) ddot.error += 0x1p-25 * fmax(1, fabs(o->scale));
    return (pair){dropped(o, p, factor), dscore, ddot};
}

static void query_gradients(void *argument, int64_t index) {
    const oracle *o = argument;
    const position query = locate(o, &o->q, index);
    if (!is_sampled(o, &query, o->n.queries) && !o->dscores) {
        record_anything(o, DQ, &query, o->n.depth);
        return;
    }
    const span keys = query.s ? query.s->keys : (span){0, 0};
    const uint64_t stream = query.s ? dropout_stream(o->t, query.s, query.h) : 0;
    blend dq = new_blend(o->n.depth, sum_tolerance(o->u, keys.end - keys.first));
    for (int64_t key = keys.first; key < keys.end; key++) {
        const pair terms = pair_of(o, &query, key, stream);
        add_vector(&dq, terms.ddot, &o->k, first_key_index(o, &query) + key);
        if (o->dscores) o->dscores[index * o->n.keys + key] = terms.dscore;
    }
    record_blend(o, DQ, &query, dq);
}

static void key_gradients(void *argument, int64_t index) {
    const oracle *o = argument;
    const position key = locate(o, &o->k, index);
    if (!is_sampled(o, &key, o->n.keys)) {
        record_anything(o, DK, &key, o->n.depth);
        record_anything(o, DV, &key, o->n.value_depth);
        return;
    }
    const int64_t group = o->n.heads / o->n.key_heads;
    blend dk = new_blend(o->n.depth, sum_tolerance(o->u, group * o->n.queries));
    blend dv = new_blend(o->n.value_depth, sum_tolerance(o->u, group * o->n.queries));
    for (int64_t h = key.h * group; key.s && h < (key.h + 1) * group; h++) {
        const uint64_t stream = dropout_stream(o->t, key.s, h);
        for (int64_t row = key.s->queries.first; row < key.s->queries.end; row++) {
            const position query = {key.b, h, row, (key.b * o->n.heads + h) * o->n.queries + row,
                                    key.s};
            const pair terms = pair_of(o, &query, key.row, stream);
            add_vector(&dk, terms.ddot, &o->q, query.index);
            add_vector(&dv, terms.weight, &o->dy, query.index);
        }
    }
    record_blend(o, DK, &key, dk);
    record_blend(o, DV, &key, dv);
}

/* dbias or dsinks: the gradients of the scores, summed over the axes that it lacks. */
static void sum_dscores(const oracle *o, role which) {
    const heads view = heads_of(o->t, which);
    if (!view.tensor || element_count(view.tensor) == 0) return;
    const int64_t rows = o->n.batch * o->n.heads * o->n.queries;
    const int64_t columns = which == DBIAS ? o->n.keys : 1;
    const scatter sums =
        start_scatter(view.tensor, o->u, rows * columns / element_count(view.tensor));
    for (int64_t index = 0; index < rows; index++) {
        const position query = locate(o, &o->q, index);
        const estimate sink = add(o->u, exact(0), exact(value_in(&o->sinks, 0, query.h, 0, 0)));
        for (int64_t j = 0; query.s && j < columns; j++)
            scatter_term(&sums, place_in(&view, query.b, query.h, query.row, j),
                         which == DBIAS
                             ? o->dscores[index * columns + j]
                             : multiply(o->u, probability(o, &query, sink), o->shifts[index]));
    }
    finish_scatter(&sums);
}

/* ---- Whole operators ------------------------------------------------------------------------- */

static oracle open_oracle(const trial *t) {
    const attention_sizes n = sizes_of(t);
    oracle o = {
        .t = t,
        .n = n,
        .u = roundoff(t),
        .scale = number_or(t->scale, 1 / sqrt(fmax((double)n.depth, 1))),
        .softcap = softcap_of(t).value,
        .q = read_vectors(t, Q, Q),
        .k = read_vectors(t, K, K),
        .v = read_vectors(t, V, V),
        .bias = heads_of(t, BIAS),
        .mask = heads_of(t, MASK),
        .sinks = heads_of(t, SINKS),
        .lse = heads_of(t, LSE),
        .remainder = heads_of(t, LSE_REMAINDER),
        .sequences = allocate((size_t)n.sequences, sizeof(sequence)),
    };
    for (int64_t i = 0; i < n.sequences; i++) o.sequences[i] = sequence_at(t, i);
    return o;
}

static void close_oracle(const oracle *o) {
    const vectors *all[] = {&o->q, &o->k, &o->v, &o->dy};
    for (int i = 0; i < COUNT(all); i++) {
        free(all[i]->values);
        free(all[i]->norms);
    }
    free(o->sequences);
    free(o->shifts);
    free(o->dscores);
}

static void for_each_vector(oracle *o, const vectors *all, int64_t pairs_per_row, ef_task task) {
    const int64_t cost = pairs_per_row * (60 + (o->n.depth + o->n.value_depth) / 4);
    parallel(o->n.batch * all->heads * all->rows, 200 + cost, task, o);
}

void save_attention(trial *t) {
    oracle o = open_oracle(t);
    for_each_vector(&o, &o.q, o.n.keys, forward_row);
    close_oracle(&o);
}

static void expect_gradients(oracle *o) {
    const trial *t = o->t;
    const int64_t rows = o->n.batch * o->n.heads * o->n.queries;
    o->dy = read_vectors(t, DY, Y);
    o->shifts = allocate((size_t)rows, sizeof(estimate));
    if (has(t, DBIAS)) o->dscores = allocate((size_t)(rows * o->n.keys), sizeof(estimate));
    for_each_vector(o, &o->q, 2, shift_of_row);
    if (has(t, DQ) || has(t, DBIAS)) for_each_vector(o, &o->q, o->n.keys, query_gradients);
    if (has(t, DK) || has(t, DV)) for_each_vector(o, &o->k, 2 * o->n.queries, key_gradients);
    sum_dscores(o, DBIAS);
    sum_dscores(o, DSINKS);
}

void expect_attention(trial *t) {
    if (t->operands[is_backward(t) ? DQ : Y].flags & OPAQUE) return;
    oracle o = open_oracle(t);
    o.sample = (uint64_t)option(t, "sample").value;
    if (is_backward(t))
        expect_gradients(&o);
    else
        for_each_vector(&o, &o.q, o.n.keys, forward_row);
    close_oracle(&o);
}
