#include "attention.h"
#include "support/dropout.h"

static bool has_columns(role which) {
    return which != LSE && which != LSE_REMAINDER && which != DLSE;
}

heads heads_of(const trial *t, role which) {
    if (!has(t, which)) return (heads){0};
    heads view = {.tensor = &t->operands[which]};
    const ef_tensor *layout = &view.tensor->layout;
    const int64_t end = which == SINKS || which == DSINKS ? 2 : has_columns(which) ? 4 : 3;
    for (int64_t axis = 0; axis < layout->rank; axis++)
        if (layout->shape[axis] != 1)
            view.strides[end - layout->rank + axis] = layout->strides[axis];
    return view;
}

attention_sizes sizes_of(const trial *t) {
    const int64_t *q = t->operands[Q].layout.shape;
    const int64_t *v = t->operands[V].layout.shape;
    const bool packed = has(t, QUERY_STARTS);
    return (attention_sizes){
        q[0], q[1], v[1], q[2],
        v[2], q[3], v[3], packed ? element_count(&t->operands[QUERY_STARTS]) - 1 : q[0]};
}

/* ---- Sequences ------------------------------------------------------------------------------- */

static int64_t clamped(const trial *t, role which, int64_t index, int64_t least, int64_t most) {
    return (int64_t)fmin(fmax(input_element(t, which, index), (double)least), (double)most);
}

static span span_at(const trial *t, role starts, int64_t number, int64_t extent) {
    if (!has(t, starts)) return (span){0, extent};
    const int64_t first = clamped(t, starts, number, 0, extent);
    return (span){first, clamped(t, starts, number + 1, first, extent)};
}

sequence sequence_at(const trial *t, int64_t number) {
    const attention_sizes n = sizes_of(t);
    sequence s = {
        .number = number,
        .b = has(t, QUERY_STARTS) ? 0 : number,
        .queries = span_at(t, QUERY_STARTS, number, n.queries),
        .keys = span_at(t, KEY_STARTS, number, n.keys),
        .causal_offset = integer_option(t, "causal_offset"),
        .window = integer_option(t, "window"),
        .bottom_right = option(t, "bottom_right").given,
        .dropout = option(t, "dropout").value,
    };
    if (has(t, KEY_LENGTHS))
        s.keys.end = s.keys.first + clamped(t, KEY_LENGTHS, number, 0, s.keys.end - s.keys.first);
    return s;
}

bool is_in_sight(const sequence *s, int64_t query, int64_t key) {
    if (!s->causal_offset.given && !s->bottom_right) return true;
    /* j - i, less what bottom_right adds to the offset. The offset may be any int64_t. */
    const int64_t ahead = s->bottom_right ? (key - s->keys.end) - (query - s->queries.end)
                                          : (key - s->keys.first) - (query - s->queries.first);
    if (ahead > s->causal_offset.value) return false;
    const uint64_t behind = (uint64_t)s->causal_offset.value - (uint64_t)ahead;
    return !s->window.given || behind < (uint64_t)s->window.value;
}

/* ---- Dropout --------------------------------------------------------------------------------- */

uint64_t dropout_stream(const trial *t, const sequence *s, int64_t h) {
    if (s->dropout == 0) return 0;
    return stream_of_state(t, (uint64_t)h, (uint64_t)s->number);
}

static uint64_t fold(uint64_t i) { return i / 16 * 8 + i % 8; }

double dropout_factor(const sequence *s, uint64_t stream, int64_t query, int64_t key) {
    if (s->dropout == 0) return 1;
    const uint64_t i = (uint64_t)(query - s->queries.first);
    const uint64_t j = (uint64_t)(key - s->keys.first);
    const uint64_t bits = philox((fold(i) ^ stream >> 32U) << 32U | fold(j), stream);
    return kept_factor(s->dropout, bits >> (32 * (i / 8 % 2) + 16 * (j / 8 % 2)));
}

/* ---- Unused data ----------------------------------------------------------------------------- */

/* An operand's `after` image is free until the call, and gathers the elements that are in use. */
static void keep(const heads *view, int64_t place) {
    const int64_t size = formats[view->tensor->layout.dtype].size;
    memcpy(view->tensor->after + place * size, view->tensor->before + place * size, (size_t)size);
}

static void keep_sequence(const trial *t, role which, const sequence *s, int64_t h) {
    const heads view = heads_of(t, which);
    const heads mask = heads_of(t, MASK);
    const span rows = which == K || which == V ? s->keys : s->queries;
    const int64_t *shape = view.tensor->layout.shape;
    const span columns = which == BIAS ? s->keys : (span){0, has_columns(which) ? shape[3] : 1};
    for (int64_t i = rows.first; i < rows.end; i++)
        for (int64_t j = columns.first; j < columns.end; j++)
            if (which != BIAS ||
                (is_in_sight(s, i, j) && (!mask.tensor || value_in(&mask, s->b, h, i, j) != 0)))
                keep(&view, place_in(&view, s->b, h, i, j));
}

void poison_unused(trial *t) {
    const role inputs[] = {BIAS, Q, K, V, DY, DLSE};
    const attention_sizes n = sizes_of(t);
    const bool ragged = has(t, QUERY_STARTS) || has(t, KEY_LENGTHS);
    for (int i = 0; i < (ragged ? COUNT(inputs) : 1); i++) {
        const role which = inputs[i];
        if (!has(t, which)) continue;
        const operand *tensor = &t->operands[which];
        const size_t bytes = (size_t)(tensor->length * formats[tensor->layout.dtype].size);
        memset(tensor->after, POISON, bytes);
        for (int64_t number = 0; number < n.sequences; number++) {
            const sequence s = sequence_at(t, number);
            for (int64_t h = 0; h < (which == K || which == V ? n.key_heads : n.heads); h++)
                keep_sequence(t, which, &s, h);
        }
        memcpy(tensor->before, tensor->after, bytes);
    }
    upload_trial(t);
}
