/* The blocks as compositions of their parts. Whatever passes from one part to the next may be
 * rounded to the block's dtype, or to that of x. */
#include "block.h"

/* ---- Projections ----------------------------------------------------------------------------- */

static adapter adapter_of(const trial *t, role projection) {
    return (adapter){projection + LORA_A,
                     projection + LORA_B,
                     projection + DLORA_A,
                     projection + DLORA_B,
                     number_or(lora_scale_of(t, projection), 1),
                     option(t, "lora_dropout").value,
                     1 + place_in_block(projection)};
}

static grid apply(reckoning *r, role projection, grid x) {
    grid y = dot_rows(r, x, read_factor(r, projection + OWN_WEIGHT, 1));
    y = add_grids(r, y, adapt(r, adapter_of(r->t, projection), x));
    if (has(r->t, projection + OWN_BIAS))
        y = add_grids(r, y, stage(r, read_parameter(r, projection + OWN_BIAS)));
    return stage(r, y);
}

static grid apply_gradient(reckoning *r, role projection, grid x, grid dy) {
    if (has(r->t, projection + OWN_DWEIGHT))
        expect_parameter(r, projection + OWN_DWEIGHT,
                         dot_rows(r, transpose_grid(r, dy), transpose_grid(r, x)));
    expect_parameter(r, projection + OWN_DBIAS, column_sums(r, dy));
    const grid dx = dot_rows(r, dy, transpose_grid(r, read_factor(r, projection + OWN_WEIGHT, 1)));
    return add_grids(r, dx, adapt_gradient(r, adapter_of(r->t, projection), x, dy));
}

/* The projections from `first` to `last` that the case has, as one. */
static grid apply_all(reckoning *r, role first, role last, grid x) {
    grid y = zeros(r, x.rows, 0);
    for (role which = first; which <= last; which += PROJECTION_ROLES)
        if (has_projection(r->t, which)) y = side_by_side(r, y, apply(r, which, x));
    return y;
}

static grid apply_all_gradient(reckoning *r, role first, role last, grid x, grid dy) {
    grid dx = {0};
    int64_t column = 0;
    for (role which = first; which <= last; which += PROJECTION_ROLES) {
        if (!has_projection(r->t, which)) continue;
        const int64_t count = r->t->operands[which + OWN_WEIGHT].layout.shape[0];
        dx = add_grids(r, apply_gradient(r, which, x, columns_of(r, dy, column, count)), dx);
        column += count;
    }
    return stage(r, dx);
}

/* What a branch's forward leaves for its backward. */
typedef struct branch {
    grid input, projected, mixed; /* the last is what goes into the last projection */
    qkv rotated;
} branch;

/* ---- The MLP --------------------------------------------------------------------------------- */

static grid mlp(reckoning *r, branch *b) {
    const int64_t width = extent(r->t, 'N');
    b->projected = apply_all(r, TO_GATE, TO_UP, b->input);
    const grid hidden = zeros(r, r->tokens, width);
    for (int64_t i = 0; i < r->tokens; i++)
        for (int64_t j = 0; j < width; j++) {
            const noisy *z = at(b->projected, i, j);
            const noisy activated = through(r->u, activate, r->t->activation, *z);
            *at(hidden, i, j) =
                b->projected.columns > width ? by(r->u, activated, z[width]) : activated;
        }
    b->mixed = stage(r, hidden);
    return apply(r, TO_DOWN, b->mixed);
}

static grid mlp_gradient(reckoning *r, const branch *b, grid dy) {
    const double u = r->u;
    const int64_t width = b->mixed.columns;
    const grid dhidden = stage(r, apply_gradient(r, TO_DOWN, b->mixed, dy));
    const grid dprojected = zeros(r, r->tokens, b->projected.columns);
    for (int64_t i = 0; i < r->tokens; i++)
        for (int64_t j = 0; j < width; j++) {
            const noisy *z = at(b->projected, i, j);
            noisy *dz = at(dprojected, i, j);
            *dz = by(u, *at(dhidden, i, j), through(u, slope, r->t->activation, *z));
            if (dprojected.columns == width) continue;
            *dz = by(u, *dz, z[width]);
            dz[width] = by(u, *at(dhidden, i, j), through(u, activate, r->t->activation, *z));
        }
    return apply_all_gradient(r, TO_GATE, TO_UP, b->input, stage(r, dprojected));
}

/* ---- Attention ------------------------------------------------------------------------------- */

static qkv split(reckoning *r, grid projected) {
    const int64_t queries = extent(r->t, 'Q');
    const int64_t keys = extent(r->t, 'V');
    return (qkv){columns_of(r, projected, 0, queries), columns_of(r, projected, queries, keys),
                 columns_of(r, projected, queries + keys, keys)};
}

static grid join(reckoning *r, qkv parts) {
    return side_by_side(r, side_by_side(r, parts.q, parts.k), parts.v);
}

static rotation rotation_of(reckoning *r) {
    return (rotation){read_tokens(r, COS), read_tokens(r, SIN), extent(r->t, 'D'),
                      says(r->t, "interleaved")};
}

static grid rope(reckoning *r, role norm, grid x) {
    if (has_norm(r->t, norm)) x = normalize(r, norm, x, extent(r->t, 'D'));
    return stage(r, rotate(r, rotation_of(r), x));
}

static grid rope_gradient(reckoning *r, role norm, grid x, grid dy) {
    const grid dn = rotate_gradient(r, rotation_of(r), dy);
    return stage(r,
                 has_norm(r->t, norm) ? normalize_gradient(r, norm, x, extent(r->t, 'D'), dn) : dn);
}

/* In a tensor [B, Hk, N, D], the index of a column of all heads, in a row of all batches. */
static int64_t index_by_heads(const trial *t, int64_t row, int64_t column) {
    const int64_t keys = extent(t, 'N');
    const int64_t depth = extent(t, 'D');
    return ((row / keys * extent(t, 'J') + column / depth) * keys + row % keys) * depth +
           column % depth;
}

static grid read_by_heads(reckoning *r, role which) {
    if (!has(r->t, which)) return (grid){0};
    const grid rows = zeros(r, extent(r->t, 'B') * extent(r->t, 'N'), extent(r->t, 'V'));
    for (int64_t i = 0; i < rows.rows; i++)
        for (int64_t j = 0; j < rows.columns; j++)
            *at(rows, i, j) = certain(input_element(r->t, which, index_by_heads(r->t, i, j)));
    return rows;
}

static grid through_cache(reckoning *r, role which, grid fresh) {
    const trial *t = r->t;
    const operand *tensor = &t->operands[which];
    const grid cache = read_by_heads(r, which);
    expect_unchanged(t, which);
    for (int64_t i = 0; i < fresh.rows; i++) {
        const int64_t row =
            i / t->m * extent(t, 'N') + position_of(t, POSITIONS, i / t->m, i % t->m);
        for (int64_t j = 0; j < fresh.columns; j++) {
            noisy value = *at(fresh, i, j);
            expect_at(r, which, place_of(tensor, index_by_heads(t, row, j)), value);
            value.variance += square(staging_error(tensor->layout.dtype, exact(value.value)));
            *at(cache, row, j) = value;
        }
    }
    return cache;
}

static grid attention(reckoning *r, branch *b) {
    const trial *t = r->t;
    b->projected = apply_all(r, TO_Q, TO_V, b->input);
    const qkv parts = split(r, b->projected);
    b->rotated = (qkv){rope(r, Q_NORM, parts.q), rope(r, K_NORM, parts.k), parts.v};
    if (is_output(t, QKV))
        expect_tokens(
            r, QKV,
            has_norm(t, Q_NORM)
                ? side_by_side(r, b->projected, side_by_side(r, b->rotated.q, b->rotated.k))
                : join(r, b->rotated));
    if (has(t, KEY_CACHE)) {
        b->rotated.k = through_cache(r, KEY_CACHE, b->rotated.k);
        b->rotated.v = through_cache(r, VALUE_CACHE, b->rotated.v);
    }
    b->mixed = stage(r, attend(r, b->rotated));
    return apply(r, TO_OUTPUT, b->mixed);
}

static grid with_outside_gradient(reckoning *r, grid inside, role outside) {
    inside = stage(r, inside);
    return has(r->t, outside) ? stage(r, add_grids(r, inside, read_by_heads(r, outside))) : inside;
}

/* Attention spreads each error of dmixed over the keys, and the sum for v's bias gathers it again.
 */
static void widen_value_bias(reckoning *r, grid dmixed) {
    const trial *t = r->t;
    const int64_t depth = extent(t, 'D');
    const bool is_joined = !has_projection(t, TO_V);
    const grid errors = zeros(r, 1, extent(t, is_joined ? 'U' : 'V'));
    noisy *of_values = errors.elements + errors.columns - extent(t, 'V');
    for (int64_t i = 0; i < dmixed.rows; i++)
        for (int64_t j = 0; j < dmixed.columns; j++)
            of_values[j / depth / extent(t, 'G') * depth + j % depth].variance +=
                at(dmixed, i, j)->variance;
    expect_parameter(r, (is_joined ? TO_Q : TO_V) + OWN_DBIAS, errors);
}

static grid attention_gradient(reckoning *r, const branch *b, grid dy) {
    const grid dmixed = stage(r, apply_gradient(r, TO_OUTPUT, b->mixed, dy));
    const qkv parts = split(r, b->projected);
    widen_value_bias(r, dmixed);
    qkv d = attend_gradient(r, b->rotated, b->mixed, dmixed);
    d.q = rope_gradient(r, Q_NORM, parts.q, stage(r, d.q));
    d.k = rope_gradient(r, K_NORM, parts.k, with_outside_gradient(r, d.k, DKEYS));
    d.v = with_outside_gradient(r, d.v, DVALUES);
    return apply_all_gradient(r, TO_Q, TO_V, b->input, join(r, d));
}

/* ---- The frame ------------------------------------------------------------------------------- */

static grid any_norm(reckoning *r, role norm, grid x) {
    return has_norm(r->t, norm) ? normalize(r, norm, x, x.columns) : x;
}

static grid any_norm_gradient(reckoning *r, role norm, grid x, grid dy) {
    return has_norm(r->t, norm) ? normalize_gradient(r, norm, x, x.columns, dy) : dy;
}

static grid stage_if(reckoning *r, bool condition, grid a) { return condition ? stage(r, a) : a; }

static void reckon(reckoning *r) {
    const trial *t = r->t;
    const double scale = number_or(option(t, "branch_scale"), 1);
    const double dropout = option(t, "branch_dropout").value;
    const bool ends_in_norm = has_norm(t, NORM_AFTER);
    const grid x = read_tokens(r, X);
    branch b = {.input = stage(r, any_norm(r, NORM_BEFORE, x))};
    const grid result = (attends(t) ? attention : mlp)(r, &b);
    const grid dropped = stage_if(r, dropout != 0, drop_out(r, result, dropout, 0));
    const grid sum = stage_if(
        r, ends_in_norm, add_grids(r, scale_grid(r, any_norm(r, NORM_BRANCH, dropped), scale), x));
    if (!is_backward(t)) {
        expect_tokens(r, Y, any_norm(r, NORM_AFTER, sum));
        return;
    }
    const grid dsum =
        stage_if(r, ends_in_norm, any_norm_gradient(r, NORM_AFTER, sum, read_tokens(r, DY)));
    const grid ddropped = any_norm_gradient(r, NORM_BRANCH, dropped, scale_grid(r, dsum, scale));
    const grid dresult = stage(r, drop_out(r, ddropped, dropout, 0));
    const grid dinput = (attends(t) ? attention_gradient : mlp_gradient)(r, &b, dresult);
    expect_tokens(r, DX, add_grids(r, any_norm_gradient(r, NORM_BEFORE, x, dinput), dsum));
}

void expect_block(trial *t) {
    reckoning r = start_reckoning(t);
    reckon(&r);
    end_reckoning(&r);
}
