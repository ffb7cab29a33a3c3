/* Attention on inputs that have errors of their own. Which keys a query sees, and dropout's bits,
 * are those of attention's family. */
#include <stdlib.h>

#include "block.h"
#include "operators/attention/attention.h"

/* One query of one head. */
typedef struct query {
    reckoning *r;
    qkv inputs;
    attention_sizes n;
    sequence s;
    int64_t h, i;
    int64_t row, column;         /* of its head in q and y */
    int64_t key_row, key_column; /* of its batch's first key, and of its key head */
    /* For each key: the probability, that times dropout's factor, and the score's slope in q . k */
    noisy *p, *kept, *slope;
    double *factors;
    noisy sink;
} query;

static noisy dot(double u, const noisy *a, const noisy *b, int64_t count) {
    tally total = {0};
    for (int64_t d = 0; d < count; d++) count_in(&total, by(0, a[d], b[d]));
    return total_of(u, total);
}

static noisy *key_in(const query *at_hand, grid rows, int64_t j) {
    return at(rows, at_hand->key_row + j, at_hand->key_column);
}

static noisy score(const query *q, int64_t j) {
    const trial *t = q->r->t;
    const double u = q->r->u;
    const heads mask = heads_of(t, MASK);
    const heads bias = heads_of(t, BIAS);
    const ef_number softcap = softcap_of(t);
    q->slope[j] = constant(u, number_or(t->scale, 1 / sqrt((double)q->n.depth)));
    if (!is_in_sight(&q->s, q->i, j) ||
        (mask.tensor && value_in(&mask, q->s.b, q->h, q->i, j) == 0))
        return certain(-INFINITY);
    noisy s = by(u, q->slope[j],
                 dot(u, at(q->inputs.q, q->row, q->column), key_in(q, q->inputs.k, j), q->n.depth));
    if (softcap.given) {
        const noisy inner = by(u, s, constant(u, 1 / softcap.value));
        q->slope[j] = by(u, q->slope[j], through(u, slope, EF_TANH, inner));
        s = by(u, through(u, activate, EF_TANH, inner), constant(u, softcap.value));
    }
    return plus(u, s, certain(value_in(&bias, q->s.b, q->h, q->i, j)));
}

static noisy exponential_below(const reckoning *r, noisy s, double maximum) {
    if (s.value == -INFINITY) return certain(0);
    const estimate e = exponential(r->t->arithmetic, exact(s.value - maximum));
    return bounded(e.value, e.error + e.value * expm1(fmin(bound_on(s), 20)));
}

static void weigh_keys(query *q) {
    const reckoning *r = q->r;
    const span keys = q->s.keys;
    const heads sinks = heads_of(r->t, SINKS);
    q->sink = certain(sinks.tensor ? value_in(&sinks, 0, q->h, 0, 0) : -INFINITY);
    double maximum = q->sink.value;
    for (int64_t j = keys.first; j < keys.end; j++) {
        q->p[j] = score(q, j);
        maximum = fmax(maximum, q->p[j].value);
    }
    tally terms = {0};
    q->sink = exponential_below(r, q->sink, maximum);
    count_in(&terms, q->sink);
    for (int64_t j = keys.first; j < keys.end; j++) {
        q->p[j] = exponential_below(r, q->p[j], maximum);
        count_in(&terms, q->p[j]);
    }
    /* A backward divides by way of the lse, which was rounded. */
    const noisy sum = total_of(r->u, terms);
    const double relative = bound_on(sum) / sum.value + 4 * r->u * fabs(maximum);
    const noisy inverse =
        sum.value == 0 ? certain(0) : bounded(1 / sum.value, relative / sum.value);
    const uint64_t stream = dropout_stream(r->t, &q->s, q->h);
    q->sink = by(r->u, q->sink, inverse);
    for (int64_t j = keys.first; j < keys.end; j++) {
        q->p[j] = by(r->u, q->p[j], inverse);
        q->factors[j] = dropout_factor(&q->s, stream, q->i, j);
        q->kept[j] = rounded(r, by(r->u, q->p[j], certain(q->factors[j])));
    }
}

static void for_each_query(reckoning *r, qkv inputs, void (*visit)(const query *, const void *),
                           const void *context) {
    const attention_sizes n = sizes_of(r->t);
    query q = {.r = r,
               .inputs = inputs,
               .n = n,
               .p = zeros(r, 1, n.keys).elements,
               .kept = zeros(r, 1, n.keys).elements,
               .slope = zeros(r, 1, n.keys).elements,
               .factors = allocate((size_t)n.keys, sizeof(double))};
    for (int64_t number = 0; number < n.sequences; number++) {
        q.s = sequence_at(r->t, number);
        q.key_row = q.s.b * n.keys;
        for (q.h = 0; q.h < n.heads; q.h++)
            for (q.i = q.s.queries.first; q.i < q.s.queries.end; q.i++) {
                q.row = q.s.b * n.queries + q.i;
                q.column = q.h * n.depth;
                q.key_column = q.h / (n.heads / n.key_heads) * n.depth;
                weigh_keys(&q);
                visit(&q, context);
            }
    }
    free(q.factors);
}

static void mix_values(const query *q, const void *context) {
    const grid *y = context;
    for (int64_t d = 0; d < q->n.depth; d++) {
        tally total = {0};
        for (int64_t j = q->s.keys.first; j < q->s.keys.end; j++)
            count_in(&total, by(0, q->kept[j], key_in(q, q->inputs.v, j)[d]));
        *at(*y, q->row, q->column + d) = total_of(q->r->u, total);
    }
}

grid attend(reckoning *r, qkv inputs) {
    const grid y = zeros(r, inputs.q.rows, inputs.q.columns);
    for_each_query(r, inputs, mix_values, &y);
    return y;
}

/* ---- Backward -------------------------------------------------------------------------------- */

typedef struct backward_pass {
    grid y, dy;
    tally *dq, *dk, *dv; /* in the order of the inputs' elements */
} backward_pass;

static void count_multiple(tally *totals, noisy factor, const noisy *vector, int64_t count) {
    for (int64_t d = 0; d < count; d++) count_in(&totals[d], by(0, factor, vector[d]));
}

/* ds = p * (factor * dy . v - dy . y) */
static void differentiate(const query *q, const void *context) {
    const backward_pass *pass = context;
    const reckoning *r = q->r;
    const double u = r->u;
    const int64_t depth = q->n.depth;
    const heads dbias = heads_of(r->t, DBIAS);
    const heads dsinks = heads_of(r->t, DSINKS);
    const noisy *dy = at(pass->dy, q->row, q->column);
    const noisy shift = opposite(dot(u, dy, at(pass->y, q->row, q->column), depth));
    if (dsinks.tensor)
        expect_at(r, DSINKS, place_in(&dsinks, 0, q->h, 0, 0), by(u, q->sink, shift));
    for (int64_t j = q->s.keys.first; j < q->s.keys.end; j++) {
        const noisy dp =
            by(u, dot(u, dy, key_in(q, q->inputs.v, j), depth), certain(q->factors[j]));
        const noisy ds = rounded(r, by(u, rounded(r, q->p[j]), plus(u, dp, shift)));
        if (dbias.tensor) expect_at(r, DBIAS, place_in(&dbias, q->s.b, q->h, q->i, j), ds);
        const noisy dproduct = by(u, ds, q->slope[j]);
        const int64_t key = (q->key_row + j) * q->inputs.k.columns + q->key_column;
        count_multiple(pass->dq + q->row * q->inputs.q.columns + q->column, dproduct,
                       key_in(q, q->inputs.k, j), depth);
        count_multiple(pass->dk + key, dproduct, at(q->inputs.q, q->row, q->column), depth);
        count_multiple(pass->dv + key, q->kept[j], dy, depth);
    }
}

static tally *start_totals(grid like) {
    return allocate((size_t)(like.rows * like.columns), sizeof(tally));
}

static grid finish_totals(reckoning *r, tally *totals, grid like) {
    const grid result = zeros(r, like.rows, like.columns);
    for (int64_t i = 0; i < like.rows * like.columns; i++)
        result.elements[i] = total_of(r->u, totals[i]);
    free(totals);
    return result;
}

qkv attend_gradient(reckoning *r, qkv inputs, grid y, grid dy) {
    const backward_pass pass = {y, dy, start_totals(inputs.q), start_totals(inputs.k),
                                start_totals(inputs.v)};
    for_each_query(r, inputs, differentiate, &pass);
    return (qkv){finish_totals(r, pass.dq, inputs.q), finish_totals(r, pass.dk, inputs.k),
                 finish_totals(r, pass.dv, inputs.v)};
}
