/* The header's formula, for one expert after another. */
#include <stdlib.h>

#include "experts.h"
#include "support/noisy.h"

/* One expert's part of the reference. Its matrices have a row for each of its pairs. */
typedef struct expert {
    reckoning r;
    int64_t index;
    int64_t *pairs, pair_count;
    tally *of_tokens; /* [M, K]: y or dx, which all experts share */
} expert;

static bool has_value(const trial *t) { return joining_of(t) || has(t, VALUE_WEIGHT); }

/* ---- Operands -------------------------------------------------------------------------------- */

/* Where a row of the gate, of the value or of the down projection lies among its tensor's. */
typedef struct projection {
    role weight, bias, dweight, dbias;
    int64_t first, step, rows, all_rows, columns;
} projection;

static projection gate_of(const trial *t) {
    const int64_t step = joining_of(t) == EF_INTERLEAVED ? 2 : 1;
    return (projection){GATE_WEIGHT, GATE_BIAS,      DGATE_WEIGHT,   DGATE_BIAS,    0,
                        step,        extent(t, 'N'), extent(t, 'W'), extent(t, 'K')};
}

static projection value_of(const trial *t) {
    projection value = gate_of(t);
    if (joining_of(t)) {
        value.first = joining_of(t) == EF_HALVES ? value.rows : 1;
        return value;
    }
    value.weight = VALUE_WEIGHT, value.bias = VALUE_BIAS;
    value.dweight = DVALUE_WEIGHT, value.dbias = DVALUE_BIAS;
    return value;
}

static projection down_of(const trial *t) {
    return (projection){DOWN_WEIGHT, DOWN_BIAS,      DDOWN_WEIGHT,   DDOWN_BIAS,    0,
                        1,           extent(t, 'K'), extent(t, 'K'), extent(t, 'N')};
}

/* In row-major order. A bias has one column. */
static int64_t index_in(const expert *e, projection part, int64_t columns, int64_t i, int64_t j) {
    return (e->index * part.all_rows + part.first + i * part.step) * columns + j;
}

static grid read_part(expert *e, projection part, role which, int64_t columns) {
    const grid result = zeros(&e->r, part.rows, columns);
    for (int64_t i = 0; has(e->r.t, which) && i < part.rows; i++)
        for (int64_t j = 0; j < columns; j++)
            *at(result, i, j) =
                certain(input_element(e->r.t, which, index_in(e, part, columns, i, j)));
    return result;
}

static void expect_element(const reckoning *r, role which, int64_t index, noisy value) {
    if (has(r->t, which)) expect_at(r, which, place_of(&r->t->operands[which], index), value);
}

static void expect_part(const expert *e, projection part, role which, grid values) {
    for (int64_t i = 0; i < values.rows; i++)
        for (int64_t j = 0; j < values.columns; j++)
            expect_element(&e->r, which, index_in(e, part, values.columns, i, j),
                           *at(values, i, j));
}

static int64_t token_of(const expert *e, int64_t row) {
    return e->pairs[row] / extent(e->r.t, 'C');
}

static noisy weight_of(const expert *e, int64_t row) {
    return certain(input_element(e->r.t, WEIGHTS, e->pairs[row]));
}

static grid gather(expert *e, role which) {
    const grid result = zeros(&e->r, e->pair_count, extent(e->r.t, 'K'));
    for (int64_t i = 0; i < result.rows; i++)
        for (int64_t j = 0; j < result.columns; j++)
            *at(result, i, j) =
                certain(input_element(e->r.t, which, token_of(e, i) * result.columns + j));
    return result;
}

static void add_to_tokens(const expert *e, grid rows) {
    for (int64_t i = 0; i < rows.rows; i++)
        for (int64_t j = 0; j < rows.columns; j++)
            count_in(&e->of_tokens[token_of(e, i) * rows.columns + j], *at(rows, i, j));
}

static grid weighted(expert *e, grid rows) {
    const grid result = zeros(&e->r, rows.rows, rows.columns);
    for (int64_t i = 0; i < rows.rows; i++)
        for (int64_t j = 0; j < rows.columns; j++)
            *at(result, i, j) = by(e->r.u, *at(rows, i, j), weight_of(e, i));
    return result;
}

/* ---- Projections ----------------------------------------------------------------------------- */

static grid project_rows(expert *e, projection part, grid input) {
    reckoning *r = &e->r;
    const grid product = dot_rows(r, input, read_part(e, part, part.weight, part.columns));
    return stage(r, add_grids(r, product, transpose_grid(r, read_part(e, part, part.bias, 1))));
}

static grid input_gradient(expert *e, projection part, grid dz) {
    return dot_rows(&e->r, dz,
                    transpose_grid(&e->r, read_part(e, part, part.weight, part.columns)));
}

/* `factors` is the bias's input, a column. */
static void expect_parameters(expert *e, projection part, grid input, grid factors, grid dz) {
    reckoning *r = &e->r;
    const grid left = transpose_grid(r, dz);
    if (has(r->t, part.dweight))
        expect_part(e, part, part.dweight, dot_rows(r, left, transpose_grid(r, input)));
    expect_part(e, part, part.dbias, dot_rows(r, left, transpose_grid(r, factors)));
}

/* ---- The gate -------------------------------------------------------------------------------- */

/* z within bounds, and the slope of that. If z may be rounded to the other side of one, the slope's
 * whole jump counts as a rounding does. */
static noisy confine(noisy z, double low, double high, noisy *slope) {
    const bool is_near = fabs(z.value - low) < bound_on(z) || fabs(z.value - high) < bound_on(z);
    const bool is_inside = !(z.value < low || z.value > high);
    *slope = (noisy){is_inside, is_near};
    if (is_inside) return z;
    return (noisy){z.value < low ? low : high, is_near ? z.variance : 0};
}

/* The same holds where an activation's slope jumps. */
static noisy slope_at(double u, ef_activation activation, noisy z) {
    const double kink = activation == EF_RELU ? 0 : activation == EF_HARDSWISH ? 3 : INFINITY;
    noisy result = through(u, slope, activation, z);
    if (fabs(fabs(z.value) - kink) < bound_on(z)) result.variance = square(bound_on(result));
    return result;
}

/* Gives hidden, and replaces the gates and the values by its slopes along them. */
static grid pass_gate(expert *e, grid gates, grid values) {
    const trial *t = e->r.t;
    const double u = e->r.u, scale = number_or(option(t, "gate_scale"), 1);
    const double limit = round_to(t->arithmetic, number_or(option(t, "limit"), INFINITY));
    const grid hidden = zeros(&e->r, gates.rows, gates.columns);
    for (int64_t i = 0; i < gates.rows * gates.columns; i++) {
        noisy gate_passes, value_passes, factor = certain(1);
        const noisy scaled =
            by(u, confine(gates.elements[i], -INFINITY, limit, &gate_passes), constant(u, scale));
        const noisy active =
            by(u, through(u, activate, t->activation, scaled), constant(2 * u, 1 / scale));
        if (values.elements) {
            factor = plus(u, confine(values.elements[i], -limit, limit, &value_passes),
                          constant(u, option(t, "value_offset").value));
            values.elements[i] = by(0, active, value_passes);
        }
        hidden.elements[i] = by(u, active, factor);
        gates.elements[i] = by(0, by(u, slope_at(u, t->activation, scaled), factor), gate_passes);
    }
    return hidden;
}

static grid times_elements(reckoning *r, grid a, grid b) {
    const grid result = zeros(r, a.rows, a.columns);
    for (int64_t i = 0; i < a.rows * a.columns; i++)
        result.elements[i] = by(r->u, a.elements[i], b.elements[i]);
    return result;
}

/* ---- Both directions ------------------------------------------------------------------------- */

static void expect_weight_gradients(expert *e, grid dy, grid dhidden, grid hidden) {
    const projection down = down_of(e->r.t);
    const grid bias = read_part(e, down, down.bias, 1);
    for (int64_t i = 0; i < e->pair_count; i++) {
        tally total = {0};
        for (int64_t j = 0; j < hidden.columns; j++)
            count_in(&total, by(e->r.u, *at(dhidden, i, j), *at(hidden, i, j)));
        for (int64_t j = 0; j < dy.columns; j++)
            count_in(&total, by(0, *at(dy, i, j), bias.elements[j]));
        expect_element(&e->r, DWEIGHTS, e->pairs[i], total_of(e->r.u, total));
    }
}

static void run_expert(expert *e) {
    reckoning *r = &e->r;
    const trial *t = r->t;
    const projection parts[] = {gate_of(t), value_of(t)}, down = down_of(t);
    const grid x = gather(e, X);
    const grid z[] = {project_rows(e, parts[0], x),
                      has_value(t) ? project_rows(e, parts[1], x) : (grid){0}};
    const grid hidden = pass_gate(e, z[0], z[1]);
    if (!is_backward(t)) {
        add_to_tokens(e, weighted(e, project_rows(e, down, stage(r, hidden))));
        return;
    }

    const grid ones = zeros(r, e->pair_count, 1), dy = stage(r, gather(e, DY));
    for (int64_t i = 0; i < ones.rows; i++) ones.elements[i] = certain(1);
    const grid dhidden = stage(r, input_gradient(e, down, dy));
    expect_weight_gradients(e, dy, dhidden, hidden);
    expect_parameters(e, down, stage(r, weighted(e, hidden)), stage(r, weighted(e, ones)), dy);
    grid dx = zeros(r, x.rows, x.columns);
    for (int i = 0; i < (z[1].elements ? 2 : 1); i++) {
        const grid dz = stage(r, times_elements(r, weighted(e, dhidden), z[i]));
        expect_parameters(e, parts[i], x, ones, dz);
        if (has(t, DX)) dx = add_grids(r, dx, input_gradient(e, parts[i], dz));
    }
    add_to_tokens(e, stage(r, dx));
}

void expect_experts(trial *t) {
    const int64_t pairs = t->m * extent(t, 'C'), elements = t->m * extent(t, 'K');
    expert e = {start_reckoning(t), .pairs = allocate((size_t)pairs, sizeof *e.pairs),
                .of_tokens = allocate((size_t)elements, sizeof *e.of_tokens)};
    for (; e.index < extent(t, 'E'); e.index++) {
        e.pair_count = 0;
        for (int64_t pair = 0; pair < pairs; pair++)
            if (input_element(t, INDICES, pair) == (double)e.index) e.pairs[e.pair_count++] = pair;
        if (e.pair_count > 0) run_expert(&e);
        end_reckoning(&e.r);
    }
    for (int64_t i = 0; i < elements; i++)
        expect_element(&e.r, is_backward(t) ? DX : Y, i, total_of(e.r.u, e.of_tokens[i]));
    free(e.pairs);
    free(e.of_tokens);
}
