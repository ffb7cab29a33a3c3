#include "layers.h"

#include "dropout.h"

grid drop_out(reckoning *r, grid a, double rate, int site) {
    if (rate == 0) return a;
    const uint64_t stream = stream_of_state(r->t, (UINT64_C(1) << 31U) + (uint64_t)site, 0);
    const grid result = zeros(r, a.rows, a.columns);
    for (int64_t i = 0; i < a.rows; i++)
        for (int64_t j = 0; j < a.columns; j++) {
            const uint64_t bits =
                philox(stream + (uint64_t)(i * ((a.columns + 3) / 4) + j / 4), stream);
            const double factor = kept_factor(rate, bits >> (uint64_t)(16 * (j % 4)));
            if (factor != 0) *at(result, i, j) = by(r->u, *at(a, i, j), constant(r->u, factor));
        }
    return result;
}

/* ---- Norms ----------------------------------------------------------------------------------- */

bool has_any(const trial *t, role first, int count) {
    for (role which = first; which < first + count; which++)
        if (has(t, which)) return true;
    return false;
}

void default_norm(trial *t, role norm, const char *axis) {
    default_axes(t, norm + NORM_WEIGHT, axis);
    default_axes(t, norm + NORM_BIAS, axis);
}

static ef_number epsilon_of(const trial *t, role norm) {
    const int number = 1 + (norm - OWN_ROLES) / NORM_ROLES;
    ef_number epsilon = option(t, "epsilon");
    epsilon.value *= number;
    return epsilon;
}

const ef_norm_layer *norm_argument(const trial *t, arguments *args, role norm) {
    return nest(args,
                EF_ARGS(ef_norm_layer, .weight = view_of(t, norm + NORM_WEIGHT),
                        .bias = view_of(t, norm + NORM_BIAS),
                        .dweight = gradient_of(t, norm + NORM_DWEIGHT),
                        .dbias = gradient_of(t, norm + NORM_DBIAS), .epsilon = epsilon_of(t, norm),
                        .centered = (int32_t)option(t, "centered").given,
                        .unit_offset = (int32_t)option(t, "unit_offset").given));
}

void describe_parameter(generator *g, const char *layer, const char *name, bool backward) {
    char input[TEXT_SIZE] = "";
    char gradient[TEXT_SIZE] = "";
    append(input, "%s.%s", layer, name);
    append(gradient, "%s.d%s", layer, name);
    tensor(g, input);
    if (backward) maybe_gradients(g, gradient);
}

void describe_norm(generator *g, const char *name, bool backward) {
    if (!one_in(g, 5)) describe_parameter(g, name, "weight", backward);
    if (one_in(g, 2)) describe_parameter(g, name, "bias", backward);
}

void describe_norm_options(generator *g) {
    choose(g, "| centered");
    choose(g, "|| unit_offset");
    choose(g, "| epsilon=1e-6| epsilon=0.1");
}

static noisy mean_of(double u, tally total) {
    return by(u, total_of(u, total), constant(u, 1 / (double)total.count));
}

/* x before its gain and bias, and the factor of each row. */
typedef struct standard_rows {
    grid n, factors;
} standard_rows;

static grid in_rows_of(grid a, int64_t width) {
    return (grid){a.elements, width ? a.rows * a.columns / width : 0, width};
}

static standard_rows standardize(reckoning *r, role norm, grid x) {
    const double u = r->u;
    const double epsilon = number_or(epsilon_of(r->t, norm), 1e-5);
    const bool centered = option(r->t, "centered").given;
    const standard_rows result = {zeros(r, x.rows, x.columns), zeros(r, x.rows, 1)};
    for (int64_t i = 0; i < x.rows; i++) {
        noisy *n = at(result.n, i, 0);
        tally sum = {0};
        tally squares = {0};
        for (int64_t j = 0; j < x.columns; j++) count_in(&sum, *at(x, i, j));
        const noisy mean = mean_of(u, sum);
        for (int64_t j = 0; j < x.columns; j++) {
            n[j] = centered ? plus(u, *at(x, i, j), opposite(mean)) : *at(x, i, j);
            noisy squared = by(u, n[j], n[j]);
            squared.variance *= 2; /* both factors err alike */
            count_in(&squares, squared);
        }
        const noisy variance = mean_of(u, squares);
        const double factor = 1 / sqrt(variance.value + epsilon);
        const double most = 1 / sqrt(fmax(variance.value - bound_on(variance), 0) + epsilon);
        *at(result.factors, i, 0) = bounded(factor, most - factor + 8 * u * factor);
        for (int64_t j = 0; j < x.columns; j++) n[j] = by(u, n[j], *at(result.factors, i, 0));
    }
    return result;
}

static grid times_gain(reckoning *r, role norm, grid a) {
    const grid weight = read_parameter(r, norm + NORM_WEIGHT);
    if (!weight.elements) return a;
    const noisy offset = certain((double)option(r->t, "unit_offset").given);
    const grid result = zeros(r, a.rows, a.columns);
    for (int64_t i = 0; i < a.rows; i++)
        for (int64_t j = 0; j < a.columns; j++)
            *at(result, i, j) = by(r->u, *at(a, i, j), plus(r->u, offset, weight.elements[j]));
    return result;
}

grid normalize(reckoning *r, role norm, grid x, int64_t width) {
    const grid scaled = times_gain(r, norm, standardize(r, norm, in_rows_of(x, width)).n);
    x.elements = add_grids(r, scaled, read_parameter(r, norm + NORM_BIAS)).elements;
    return x;
}

/* With g = dy * gain, dx = factor * (g - n * mean(n * g)), less factor * mean(g) if centered. */
grid normalize_gradient(reckoning *r, role norm, grid x, int64_t width, grid dy) {
    const double u = r->u;
    const bool centered = option(r->t, "centered").given;
    const standard_rows rows = standardize(r, norm, in_rows_of(x, width));
    dy = in_rows_of(dy, width);
    const grid g = times_gain(r, norm, dy);
    const grid dx = zeros(r, dy.rows, width);
    const grid weight_terms = zeros(r, dy.rows, width);
    for (int64_t i = 0; i < dy.rows; i++) {
        const noisy *n = at(rows.n, i, 0);
        tally sum = {0};
        tally along = {0};
        for (int64_t j = 0; j < width; j++) {
            count_in(&sum, *at(g, i, j));
            count_in(&along, by(u, n[j], *at(g, i, j)));
            *at(weight_terms, i, j) = by(u, n[j], *at(dy, i, j));
        }
        const noisy shift = centered ? mean_of(u, sum) : certain(0);
        const noisy projection = mean_of(u, along);
        for (int64_t j = 0; j < width; j++) {
            const noisy removed = plus(u, by(u, n[j], projection), shift);
            *at(dx, i, j) =
                by(u, *at(rows.factors, i, 0), plus(u, *at(g, i, j), opposite(removed)));
        }
    }
    expect_parameter(r, norm + NORM_DWEIGHT, column_sums(r, weight_terms));
    expect_parameter(r, norm + NORM_DBIAS, column_sums(r, dy));
    x.elements = dx.elements;
    return x;
}

/* ---- Rotary embeddings ----------------------------------------------------------------------- */

/* The forward's matrix for the pair (j, k) is [cos j, -sin j; sin k, cos k]. */
static grid turn_pairs(reckoning *r, rotation how, grid x, bool transposes) {
    const double u = r->u;
    const grid y = columns_of(r, x, 0, x.columns);
    const int64_t pairs = how.cos.columns / 2;
    for (int64_t i = 0; pairs > 0 && i < x.rows; i++)
        for (int64_t head = 0; head < x.columns; head += how.head_dim)
            for (int64_t pair = 0; pair < pairs; pair++) {
                const int64_t j = how.interleaved ? 2 * pair : pair;
                const int64_t k = how.interleaved ? j + 1 : j + pairs;
                const noisy upper = opposite(*at(how.sin, i, j));
                const noisy lower = *at(how.sin, i, k);
                const noisy first = *at(x, i, head + j);
                const noisy second = *at(x, i, head + k);
                *at(y, i, head + j) = plus(u, by(u, first, *at(how.cos, i, j)),
                                           by(u, second, transposes ? lower : upper));
                *at(y, i, head + k) = plus(u, by(u, second, *at(how.cos, i, k)),
                                           by(u, first, transposes ? upper : lower));
            }
    return y;
}

grid rotate(reckoning *r, rotation how, grid x) { return turn_pairs(r, how, x, false); }
grid rotate_gradient(reckoning *r, rotation how, grid dy) { return turn_pairs(r, how, dy, true); }

/* The first sequence starts at the last place, and wraps around to the first. */
void choose_positions(trial *t, role positions, int64_t capacity) {
    for (int64_t i = 0; has(t, positions) && capacity && i < element_count(&t->operands[positions]);
         i++)
        set_element(t, positions, i, (double)((capacity - 1 + i) % capacity));
}

int64_t position_of(const trial *t, role positions, int64_t batch, int64_t token) {
    const int64_t count = element_count(&t->operands[positions]);
    return (int64_t)input_element(t, positions, (batch * extent(t, 'M') + token) % count);
}

void expect_unchanged(const trial *t, role which) {
    const operand *tensor = &t->operands[which];
    for (int64_t i = 0; i < element_count(tensor); i++)
        tensor->expected[place_of(tensor, i)] = exact(input_element(t, which, i));
}

/* ---- Adapters -------------------------------------------------------------------------------- */

grid read_factor(reckoning *r, role which, double scale) {
    const ef_dtype arithmetic = r->t->arithmetic;
    const ef_dtype dtype = arithmetic == EF_F64 ? EF_F64 : r->t->staging[0];
    const grid factor = read_parameter(r, which);
    for (int64_t i = 0; i < factor.rows * factor.columns; i++) {
        const double scaled = factor.elements[i].value * round_to(arithmetic, scale);
        factor.elements[i].value = round_to(dtype, round_to(arithmetic, scaled));
    }
    return factor;
}

static grid dropped_input(reckoning *r, adapter lora, grid x) {
    return lora.dropout == 0 ? x : stage(r, drop_out(r, x, lora.dropout, lora.site));
}

static grid narrow(reckoning *r, adapter lora, grid dropped) {
    return stage(r, dot_rows(r, dropped, read_factor(r, lora.a, 1)));
}

grid adapt(reckoning *r, adapter lora, grid x) {
    if (!has(r->t, lora.a)) return (grid){0};
    return dot_rows(r, narrow(r, lora, dropped_input(r, lora, x)),
                    read_factor(r, lora.b, lora.scale));
}

grid adapt_gradient(reckoning *r, adapter lora, grid x, grid dy) {
    if (!has(r->t, lora.a)) return (grid){0};
    const grid dropped = dropped_input(r, lora, x);
    const grid dnarrow =
        stage(r, dot_rows(r, dy, transpose_grid(r, read_factor(r, lora.b, lora.scale))));
    const grid db = dot_rows(r, transpose_grid(r, dy), transpose_grid(r, narrow(r, lora, dropped)));
    expect_parameter(r, lora.db, scale_grid(r, db, lora.scale));
    expect_parameter(r, lora.da,
                     dot_rows(r, transpose_grid(r, dnarrow), transpose_grid(r, dropped)));
    const grid dx = dot_rows(r, dnarrow, transpose_grid(r, read_factor(r, lora.a, 1)));
    return lora.dropout == 0 ? dx : stage(r, drop_out(r, stage(r, dx), lora.dropout, lora.site));
}
