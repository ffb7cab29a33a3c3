/* The canonical problems of attention, and the rules that every kernel must apply alike: where a
 * sequence lies, which keys a query sees, and what dropout keeps. Shared with device code.
 *
 * The arithmetic is f64 if q is, and then every floating operand is. Otherwise it is f32. */
#ifndef EF_BACKEND_ATTENTION_H
#define EF_BACKEND_ATTENTION_H

#include "backend/bad_data.h"
#include "math/philox.h"

/* A [batch, heads, rows, columns] view. Strides are in elements, may be negative, and are 0 on
 * every axis that the tensor lacks, is broadcast along, or has with extent 1. */
typedef struct ef_heads {
    char *data;
    int64_t batch_stride, head_stride, row_stride, column_stride;
    ef_dtype dtype; /* 0: this operand is absent */
} ef_heads;

typedef struct ef_heads_shape {
    int64_t batch, heads, rows, columns;
} ef_heads_shape;

/* A vector of i32 or i64 on the operands' device. */
typedef struct ef_integers {
    const char *data;
    int64_t stride;
    ef_dtype dtype; /* 0: absent */
} ef_integers;

/* See ef_attention_args. The backends' entries see only extents of at least 1. */
typedef struct ef_attention_problem {
    int64_t batch, heads, key_heads, queries, keys, head_dim,
        value_head_dim;            /* B H Hk Sq Sk D Dv */
    int64_t sequences;             /* `batch`, unless there are starts */
    int64_t max_queries, max_keys; /* of a sequence, if the caller is right; at most Sq and Sk */

    ef_heads q, k, v, bias, mask;
    ef_heads sinks;              /* only its head stride is not 0 */
    ef_heads y;                  /* of any floating dtype, like the operands above */
    ef_heads lse, lse_remainder; /* optional [B, H, Sq], in the arithmetic's dtype */
    ef_integers query_starts, key_starts, key_lengths;
    ef_alarm alarm; /* for those three */

    double scale;
    double softcap;        /* 0: none */
    int64_t causal_offset; /* within 2^61 of 0 */
    int64_t window;        /* 0: none; at most 2^62 */
    bool causal, bottom_right;

    ef_integers dropout_state;  /* present exactly if there is dropout */
    uint32_t dropout_threshold; /* up to 65536 */
    double dropout_scale;       /* of what is kept: 1 without dropout, 0 if that is 1 */
} ef_attention_problem;

/* With p = exp(s - lse - lse_remainder), which is 0 for an lse of -inf, and z the dropout factor:
 *     dv = (p z)^T dy      dbias = p (z dy v^T - sum(dy y) + dlse)
 * and dq and dk follow from that through the softcap and the scale. At least one gradient is
 * wanted. Those that are overwritten get 0 wherever nothing contributes. */
typedef struct ef_attention_gradient {
    ef_attention_problem forward; /* y and lse are inputs; sinks matter only through the lse */
    ef_heads dy;
    ef_heads dlse;       /* optional */
    ef_heads dq, dk, dv; /* optional */
    ef_heads dbias;      /* optional; summed over the axes on which its stride is 0 */
    bool add_dq, add_dk, add_dv, add_dbias;
} ef_attention_gradient;

EF_SHARED_FUNCTION ef_dtype ef_attention_arithmetic(const ef_attention_problem *problem) {
    return problem->q.dtype == EF_F64 ? EF_F64 : EF_F32;
}

/* The query heads that share a key head. */
EF_SHARED_FUNCTION int64_t ef_group_size(const ef_attention_problem *problem) {
    return problem->heads / problem->key_heads;
}

/* In elements. */
EF_SHARED_FUNCTION int64_t ef_row_offset(const ef_heads *tensor, int64_t batch, int64_t head,
                                         int64_t row) {
    return batch * tensor->batch_stride + head * tensor->head_stride + row * tensor->row_stride;
}

#ifndef __CUDACC__
#include "core/call.h"

static inline ef_heads_shape ef_query_shape(const ef_attention_problem *problem, int64_t columns) {
    return (ef_heads_shape){problem->batch, problem->heads, problem->queries, columns};
}

static inline ef_heads_shape ef_key_shape(const ef_attention_problem *problem, int64_t columns) {
    return (ef_heads_shape){problem->batch, problem->key_heads, problem->keys, columns};
}

/* The extents of a bias or a mask, which are 1 where it is broadcast. */
static inline ef_heads_shape ef_bias_shape(const ef_attention_problem *problem, ef_heads bias) {
    return (ef_heads_shape){
        bias.batch_stride ? problem->batch : 1, bias.head_stride ? problem->heads : 1,
        bias.row_stride ? problem->queries : 1, bias.column_stride ? problem->keys : 1};
}

static inline int64_t ef_count_rows(ef_heads_shape shape) {
    return shape.batch * shape.heads * shape.rows;
}

/* A tensor in the workspace, dense but for rows that are padded to a multiple of `padding`. */
static inline ef_heads ef_take_heads(ef_call *call, ef_heads_shape shape, ef_dtype dtype,
                                     int padding) {
    const int64_t row = ef_round_up(shape.columns, padding), head = ef_times(shape.rows, row);
    const int64_t entry = ef_times(shape.heads, head);
    return (ef_heads){ef_take(call, ef_times(ef_times(shape.batch, entry), ef_element_size(dtype))),
                      shape.batch > 1 ? entry : 0,
                      shape.heads > 1 ? head : 0,
                      shape.rows > 1 ? row : 0,
                      shape.columns > 1,
                      dtype};
}

#endif

/* ---- Sequences ------------------------------------------------------------------------------- */

EF_SHARED_FUNCTION int64_t ef_confine(int64_t value, int64_t lowest, int64_t highest) {
    return value < lowest ? lowest : value > highest ? highest : value;
}

EF_SHARED_FUNCTION int64_t ef_integer_at(ef_integers vector, int64_t index) {
    return vector.dtype == EF_I32 ? ((const int32_t *)vector.data)[index * vector.stride]
                                  : ((const int64_t *)vector.data)[index * vector.stride];
}

/* Where a sequence lies in the tensors. It never leaves them, whatever the starts and lengths say,
 * but bad starts can make sequences overlap. */
typedef struct ef_sequence {
    int64_t batch, first_query, first_key;
    int64_t queries, keys; /* either may be 0 */
    int64_t key_room;      /* the keys that it owns, of which key_lengths leaves `keys` */
    int64_t diagonal;      /* under a causal rule, query i sees no key past i + diagonal */
} ef_sequence;

EF_SHARED_FUNCTION ef_sequence ef_sequence_at(const ef_attention_problem *problem, int64_t index) {
    ef_sequence sequence = {index, 0, 0, problem->queries, 0, problem->keys, 0};
    if (problem->query_starts.dtype) {
        const ef_integers queries = problem->query_starts, keys = problem->key_starts;
        const int64_t query = ef_confine(ef_integer_at(queries, index), 0, problem->queries);
        const int64_t key = ef_confine(ef_integer_at(keys, index), 0, problem->keys);
        sequence.batch = 0;
        sequence.first_query = query;
        sequence.first_key = key;
        sequence.queries =
            ef_confine(ef_integer_at(queries, index + 1), query, problem->queries) - query;
        sequence.key_room = ef_confine(ef_integer_at(keys, index + 1), key, problem->keys) - key;
    }
    sequence.keys =
        problem->key_lengths.dtype
            ? ef_confine(ef_integer_at(problem->key_lengths, index), 0, sequence.key_room)
            : sequence.key_room;
    sequence.diagonal =
        problem->causal_offset + (problem->bottom_right ? sequence.keys - sequence.queries : 0);
    return sequence;
}

/* Whether sequence `index`, whose starts are in order, has a length out of range or breaks a
 * promise.
 */
EF_SHARED_FUNCTION bool ef_has_bad_length(const ef_attention_problem *problem, int64_t index,
                                          const ef_sequence *sequence) {
    return sequence->queries > problem->max_queries || sequence->keys > problem->max_keys ||
           (problem->key_lengths.dtype &&
            ef_integer_at(problem->key_lengths, index) != sequence->keys);
}

/* Whether only the tensors' contents say how long the sequences are. */
EF_SHARED_FUNCTION bool ef_has_lengths(const ef_attention_problem *problem) {
    return problem->key_lengths.dtype || problem->key_starts.dtype;
}

/* Queries or keys, counted from the start of their sequence. 0 <= first <= end. */
typedef struct ef_range {
    int64_t first, end;
} ef_range;

/* The keys that the causal rule, the window and the length show to any of the queries from `first`
 * up to `end`. Those shown to all of them run from the last one's first to the first one's end. */
EF_SHARED_FUNCTION ef_range ef_visible_keys(const ef_attention_problem *problem,
                                            const ef_sequence *sequence, int64_t first,
                                            int64_t end) {
    ef_range keys = {0, sequence->keys};
    if (problem->causal) keys.end = ef_confine(end + sequence->diagonal, 0, keys.end);
    if (problem->window)
        keys.first = ef_confine(first + sequence->diagonal - problem->window + 1, 0, keys.end);
    return keys;
}

/* The queries that see any of the keys from `first` up to `end`, all of which are in use. */
EF_SHARED_FUNCTION ef_range ef_seeing_queries(const ef_attention_problem *problem,
                                              const ef_sequence *sequence, int64_t first,
                                              int64_t end) {
    ef_range queries = {0, sequence->queries};
    if (problem->window)
        queries.end = ef_confine(end - 1 - sequence->diagonal + problem->window, 0, queries.end);
    if (problem->causal) queries.first = ef_confine(first - sequence->diagonal, 0, queries.end);
    return queries;
}

/* ---- Dropout ---------------------------------------------------------------------------------
 *
 * One draw serves queries i and i + 8 with keys j and j + 8 of an aligned 16 x 16 block. A thread
 * holds all four in a tensor core's accumulator, whether that is the scores or their transpose. */

EF_SHARED_FUNCTION uint64_t ef_dropout_stream(const ef_attention_problem *problem, int64_t sequence,
                                              int64_t head) {
    const uint64_t seed = (uint64_t)ef_integer_at(problem->dropout_state, 0);
    const uint64_t offset = (uint64_t)ef_integer_at(problem->dropout_state, 1);
    return ef_philox(ef_philox(seed, (uint32_t)head) ^ offset, (uint32_t)sequence);
}

EF_SHARED_FUNCTION uint32_t ef_dropout_fold(int64_t place) {
    return (uint32_t)(place >> 4 << 3 | (place & 7));
}

EF_SHARED_FUNCTION uint64_t ef_dropout_counter(uint64_t stream, int64_t query, int64_t key) {
    return (ef_dropout_fold(query) ^ stream >> 32) << 32 | ef_dropout_fold(key);
}

EF_SHARED_FUNCTION uint64_t ef_dropout_draw(uint64_t stream, int64_t query, int64_t key) {
    return ef_philox(ef_dropout_counter(stream, query, key), (uint32_t)stream);
}

/* Only bit 3 of the query and of the key matters here. */
EF_SHARED_FUNCTION bool ef_dropout_keeps(uint64_t draw, int64_t query, int64_t key,
                                         uint32_t threshold) {
    return (uint32_t)(draw >> ((query & 8) * 4 + (key & 8) * 2) & 0xFFFF) >= threshold;
}

#endif
