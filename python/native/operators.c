/* The fields of each entry point that operators.h lists. */
#include "operators.h"

/* clang-format off */
/* A field of the struct that ARGS names. */
#define FIELD(kind, name) {#name, EF_PY_##kind, offsetof(ARGS, name)}

/* The same under another name. */
#define ALIAS(kind, alias, name) {#alias, EF_PY_##kind, offsetof(ARGS, name)}

#define ARGS ef_linear_args
static const ef_py_field linear_fields[] = {
    FIELD(INPUT, x), FIELD(INPUT, weight), FIELD(INPUT, bias), FIELD(INPUT, d0), FIELD(INPUT, d1),
    FIELD(OUTPUT, y), FIELD(OUTPUT, product), FIELD(OUTPUT, preactivation),
    FIELD(NUMBER, scale),
    FIELD(ACTIVATION, activation), FIELD(ACTIVATION, final_activation),
    FIELD(COMBINE, d0_combine), FIELD(COMBINE, d1_combine),
    {0},
};
#undef ARGS

#define ARGS ef_linear_backward_args
static const ef_py_field linear_backward_fields[] = {
    FIELD(INPUT, x), FIELD(INPUT, weight), FIELD(INPUT, bias), FIELD(INPUT, d0), FIELD(INPUT, d1),
    FIELD(INPUT, preactivation), FIELD(INPUT, dy),
    FIELD(OUTPUT, dx), FIELD(OUTPUT, dweight), FIELD(OUTPUT, dbias), FIELD(OUTPUT, dd0),
    FIELD(OUTPUT, dd1),
    FIELD(NUMBER, scale),
    FIELD(ACTIVATION, activation), FIELD(ACTIVATION, final_activation),
    FIELD(COMBINE, d0_combine), FIELD(COMBINE, d1_combine),
    {0},
};
#undef ARGS

#define ARGS ef_linear_softmax_args
static const ef_py_field linear_softmax_fields[] = {
    FIELD(INPUT, x), FIELD(INPUT, weight), FIELD(INPUT, bias),
    FIELD(OUTPUT, y), FIELD(OUTPUT, lse), FIELD(OUTPUT, lse_remainder),
    FIELD(NUMBER, scale),
    FIELD(FLAG, log), FIELD(FLAG, zero_masked_rows),
    {0},
};
#undef ARGS

#define ARGS ef_linear_softmax_backward_args
static const ef_py_field linear_softmax_backward_fields[] = {
    FIELD(INPUT, x), FIELD(INPUT, weight), FIELD(INPUT, bias), FIELD(INPUT, y), FIELD(INPUT, lse),
    FIELD(INPUT, lse_remainder), FIELD(INPUT, dy), FIELD(INPUT, dlse),
    FIELD(OUTPUT, dx), FIELD(OUTPUT, dweight), FIELD(OUTPUT, dbias),
    FIELD(NUMBER, scale),
    FIELD(FLAG, log),
    {0},
};
#undef ARGS

#define ARGS ef_linear_exp_args
static const ef_py_field linear_exp_fields[] = {
    FIELD(INPUT, x), FIELD(INPUT, weight), FIELD(INPUT, bias), FIELD(INPUT, lse),
    FIELD(INPUT, lse_remainder),
    FIELD(OUTPUT, y),
    FIELD(NUMBER, scale),
    FIELD(FLAG, lse_per_column),
    {0},
};
#undef ARGS

#define ARGS ef_linear_exp_backward_args
static const ef_py_field linear_exp_backward_fields[] = {
    FIELD(INPUT, x), FIELD(INPUT, weight), FIELD(INPUT, bias), FIELD(INPUT, lse),
    FIELD(INPUT, lse_remainder), FIELD(INPUT, y), FIELD(INPUT, dy),
    FIELD(OUTPUT, dx), FIELD(OUTPUT, dweight), FIELD(OUTPUT, dbias),
    ALIAS(OUTPUT, dlse, dgiven_lse),
    FIELD(NUMBER, scale),
    FIELD(FLAG, lse_per_column),
    {0},
};
#undef ARGS

#define ARGS ef_softmax_args
static const ef_py_field softmax_fields[] = {
    FIELD(INPUT, x), FIELD(INPUT, bias), FIELD(INPUT, mask),
    FIELD(OUTPUT, y), FIELD(OUTPUT, lse), FIELD(OUTPUT, lse_remainder),
    FIELD(INTEGER, axis), FIELD(NUMBER, scale),
    FIELD(FLAG, log), FIELD(FLAG, zero_masked_rows), FIELD(FLAG, lse_is_given),
    /* The same two under other names, for when they are only read. */
    ALIAS(INPUT, given_lse, lse), ALIAS(INPUT, given_remainder, lse_remainder),
    {0},
};
#undef ARGS

#define ARGS ef_softmax_backward_args
static const ef_py_field softmax_backward_fields[] = {
    FIELD(INPUT, x), FIELD(INPUT, bias), FIELD(INPUT, mask), FIELD(INPUT, y), FIELD(INPUT, lse),
    FIELD(INPUT, lse_remainder), FIELD(INPUT, dy), FIELD(INPUT, dlse),
    FIELD(OUTPUT, dx), FIELD(OUTPUT, dbias), FIELD(OUTPUT, dgiven_lse),
    FIELD(INTEGER, axis), FIELD(NUMBER, scale),
    FIELD(FLAG, log), FIELD(FLAG, lse_is_given),
    {0},
};
#undef ARGS

#define ARGS ef_glu_args
static const ef_py_field glu_fields[] = {
    FIELD(INPUT, value), FIELD(INPUT, gate),
    FIELD(OUTPUT, y),
    FIELD(ACTIVATION, activation),
    {0},
};
#undef ARGS

#define ARGS ef_glu_backward_args
static const ef_py_field glu_backward_fields[] = {
    FIELD(INPUT, value), FIELD(INPUT, gate), FIELD(INPUT, dy),
    FIELD(OUTPUT, dvalue), FIELD(OUTPUT, dgate),
    FIELD(ACTIVATION, activation),
    {0},
};
#undef ARGS

#define ARGS ef_linear_glu_args
static const ef_py_field linear_glu_fields[] = {
    FIELD(INPUT, x), FIELD(INPUT, gate_weight), FIELD(INPUT, value_weight), FIELD(INPUT, gate_bias),
    FIELD(INPUT, value_bias),
    FIELD(OUTPUT, y), FIELD(OUTPUT, gate), FIELD(OUTPUT, value),
    FIELD(ACTIVATION, activation),
    {0},
};
#undef ARGS

#define ARGS ef_linear_glu_backward_args
static const ef_py_field linear_glu_backward_fields[] = {
    FIELD(INPUT, x), FIELD(INPUT, gate_weight), FIELD(INPUT, value_weight), FIELD(INPUT, gate_bias),
    FIELD(INPUT, value_bias), FIELD(INPUT, gate), FIELD(INPUT, value), FIELD(INPUT, dy),
    FIELD(OUTPUT, dx), FIELD(OUTPUT, dgate_weight), FIELD(OUTPUT, dvalue_weight),
    FIELD(OUTPUT, dgate_bias), FIELD(OUTPUT, dvalue_bias),
    FIELD(ACTIVATION, activation),
    {0},
};
#undef ARGS

#define ARGS ef_gated_mlp_args
static const ef_py_field gated_mlp_fields[] = {
    FIELD(INPUT, x), FIELD(INPUT, gate_weight), FIELD(INPUT, value_weight),
    FIELD(INPUT, down_weight), FIELD(INPUT, gate_bias), FIELD(INPUT, value_bias),
    FIELD(INPUT, down_bias),
    FIELD(OUTPUT, y), FIELD(OUTPUT, gate), FIELD(OUTPUT, value),
    FIELD(ACTIVATION, activation),
    {0},
};
#undef ARGS

#define ARGS ef_gated_mlp_backward_args
static const ef_py_field gated_mlp_backward_fields[] = {
    FIELD(INPUT, x), FIELD(INPUT, gate_weight), FIELD(INPUT, value_weight),
    FIELD(INPUT, down_weight), FIELD(INPUT, gate_bias), FIELD(INPUT, value_bias),
    FIELD(INPUT, gate), FIELD(INPUT, value), FIELD(INPUT, dy),
    FIELD(OUTPUT, dx), FIELD(OUTPUT, dgate_weight), FIELD(OUTPUT, dvalue_weight),
    FIELD(OUTPUT, ddown_weight), FIELD(OUTPUT, dgate_bias), FIELD(OUTPUT, dvalue_bias),
    FIELD(OUTPUT, ddown_bias),
    FIELD(ACTIVATION, activation),
    {0},
};
#undef ARGS

#define LOSS_OPTIONS                                                                               \
    FIELD(INTEGER, ignore_index), FIELD(REDUCTION, reduction), FIELD(NUMBER, softcap),             \
    FIELD(NUMBER, temperature), FIELD(DOUBLE, label_smoothing), FIELD(DOUBLE, z_loss)

#define ARGS ef_cross_entropy_args
static const ef_py_field cross_entropy_fields[] = {
    FIELD(INPUT, logits), FIELD(INPUT, target), FIELD(INPUT, class_weights), FIELD(INPUT, divisor),
    FIELD(OUTPUT, loss), FIELD(OUTPUT, lse), FIELD(OUTPUT, lse_remainder), FIELD(OUTPUT, dlogits),
    FIELD(INTEGER, axis),
    LOSS_OPTIONS, ALIAS(OR_NAN, nan_if_empty, reduction),
    {0},
};
#undef ARGS

#define ARGS ef_cross_entropy_backward_args
static const ef_py_field cross_entropy_backward_fields[] = {
    FIELD(INPUT, logits), FIELD(INPUT, target), FIELD(INPUT, class_weights), FIELD(INPUT, divisor),
    FIELD(INPUT, lse), FIELD(INPUT, lse_remainder), FIELD(INPUT, dloss), FIELD(INPUT, dlse),
    FIELD(OUTPUT, dlogits),
    FIELD(INTEGER, axis),
    LOSS_OPTIONS,
    {0},
};
#undef ARGS

#define ARGS ef_linear_cross_entropy_args
static const ef_py_field linear_cross_entropy_fields[] = {
    FIELD(INPUT, x), FIELD(INPUT, weight), FIELD(INPUT, bias), FIELD(INPUT, target),
    FIELD(INPUT, class_weights), FIELD(INPUT, divisor),
    FIELD(OUTPUT, loss), FIELD(OUTPUT, lse), FIELD(OUTPUT, lse_remainder), FIELD(OUTPUT, entropy),
    FIELD(OUTPUT, prediction), FIELD(OUTPUT, top_score), FIELD(OUTPUT, target_score),
    FIELD(OUTPUT, score_sum), FIELD(OUTPUT, dx), FIELD(OUTPUT, dweight), FIELD(OUTPUT, dbias),
    FIELD(FLAG, save), FIELD(SAVED, saved), FIELD(INT64, class_offset), FIELD(INT64, class_count),
    LOSS_OPTIONS, ALIAS(OR_NAN, nan_if_empty, reduction),
    {0},
};
#undef ARGS

#define ARGS ef_linear_cross_entropy_backward_args
static const ef_py_field linear_cross_entropy_backward_fields[] = {
    FIELD(INPUT, x), FIELD(INPUT, weight), FIELD(INPUT, bias), FIELD(INPUT, target),
    FIELD(INPUT, class_weights), FIELD(INPUT, divisor), FIELD(INPUT, lse),
    FIELD(INPUT, lse_remainder), FIELD(INPUT, entropy), FIELD(INPUT, dloss), FIELD(INPUT, dlse),
    FIELD(INPUT, dentropy),
    FIELD(OUTPUT, dx), FIELD(OUTPUT, dweight), FIELD(OUTPUT, dbias),
    FIELD(SAVED, saved), FIELD(INT64, class_offset), FIELD(INT64, class_count),
    LOSS_OPTIONS,
    {0},
};
#undef ARGS

#define ATTENTION_FIELDS                                                                           \
    FIELD(INPUT, q), FIELD(INPUT, k), FIELD(INPUT, v), FIELD(INPUT, bias), FIELD(INPUT, mask),     \
    FIELD(INPUT, sinks), FIELD(INPUT, query_starts), FIELD(INPUT, key_starts),                     \
    FIELD(INPUT, key_lengths), FIELD(INPUT, dropout_state),                                        \
    FIELD(NUMBER, scale), FIELD(NUMBER, softcap), FIELD(DOUBLE, dropout),                          \
    FIELD(INTEGER, causal_offset), FIELD(INTEGER, window), FIELD(FLAG, bottom_right),              \
    FIELD(INT64, max_queries), FIELD(INT64, max_keys)

#define ARGS ef_attention_args
static const ef_py_field attention_fields[] = {
    ATTENTION_FIELDS,
    FIELD(OUTPUT, y), FIELD(OUTPUT, lse), FIELD(OUTPUT, lse_remainder),
    {0},
};
#undef ARGS

#define ARGS ef_attention_backward_args
static const ef_py_field attention_backward_fields[] = {
    ATTENTION_FIELDS,
    FIELD(INPUT, y), FIELD(INPUT, lse), FIELD(INPUT, lse_remainder), FIELD(INPUT, dy),
    FIELD(INPUT, dlse),
    FIELD(OUTPUT, dq), FIELD(OUTPUT, dk), FIELD(OUTPUT, dv), FIELD(OUTPUT, dbias),
    FIELD(OUTPUT, dsinks),
    {0},
};
#undef ARGS

#define ARGS ef_merge_attention_args
static const ef_py_field merge_attention_fields[] = {
    FIELD(INPUT, part_y), FIELD(INPUT, part_lse), FIELD(INPUT, part_lse_remainder),
    FIELD(OUTPUT, y), FIELD(OUTPUT, lse), FIELD(OUTPUT, lse_remainder),
    {0},
};
#undef ARGS

#define ARGS ef_merge_attention_backward_args
static const ef_py_field merge_attention_backward_fields[] = {
    FIELD(INPUT, part_y), FIELD(INPUT, part_lse), FIELD(INPUT, part_lse_remainder),
    FIELD(INPUT, dy), FIELD(INPUT, dlse),
    FIELD(OUTPUT, dpart_y), FIELD(OUTPUT, dpart_lse),
    {0},
};
#undef ARGS

/* Calling an operator through a pointer of another type would be undefined, hence the adapters. */
#define ADAPTER(name)                                                                              \
    _Static_assert(sizeof(ef_##name##_args) <= EF_PY_MAX_ARGS_SIZE, "too large");                  \
    static ef_status run_##name(const void *args, const ef_exec *exec) {                           \
        return ef_##name(args, exec);                                                              \
    }
EF_PY_ENTRY_POINTS(ADAPTER)

#define OPERATOR(name) {#name, run_##name, sizeof(ef_##name##_args), name##_fields},
const ef_py_operator ef_py_operators[EF_PY_OPERATORS] = {EF_PY_ENTRY_POINTS(OPERATOR)};
/* clang-format on */
