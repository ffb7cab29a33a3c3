/* The tensor arguments that a case can name. */
#include "family.h"

static const role_facts shared[OWN_ROLES] = {
    [X] = {.name = "x", .any_values = true},
    [WEIGHT] = {.name = "weight", .any_values = true},
    [BIAS] = {.name = "bias", .any_values = true},
    /* True three times in four. */
    [MASK] = {.name = "mask", .any_values = true, .dtype = EF_BOOL, .center = 0.5},
    [D0] = {.name = "d0", .any_values = true},
    [D1] = {.name = "d1", .any_values = true},
    [X_PREACTIVATION] = {.name = "x_preactivation", .any_values = true, .amplitude = 4},
    [GATE_WEIGHT] = {.name = "gate_weight", .any_values = true},
    [VALUE_WEIGHT] = {.name = "value_weight", .any_values = true},
    [DOWN_WEIGHT] = {.name = "down_weight", .any_values = true},
    [GATE_BIAS] = {.name = "gate_bias", .any_values = true},
    [VALUE_BIAS] = {.name = "value_bias", .any_values = true},
    [DOWN_BIAS] = {.name = "down_bias", .any_values = true},
    [VALUE] = {.name = "value"},
    [GATE] = {.name = "gate", .amplitude = 5},
    [LOGITS] = {.name = "logits", .any_values = true, .amplitude = 4},
    [TARGET] = {.name = "target", .form = PER_ROW, .dtype = EF_I64},
    [CLASS_WEIGHTS] = {.name = "class_weights", .form = PER_COLUMN, .center = 1, .amplitude = 0.75},
    [DIVISOR] = {.name = "divisor", .statistic = true, .center = 7},
    [SAVED] = {.name = "saved", .dtype = EF_BOOL},
    [Q] = {.name = "q", .amplitude = 2.5}, /* scores then have a deviation of about 2 */
    [K] = {.name = "k", .amplitude = 2.5},
    [V] = {.name = "v"},
    [SINKS] = {.name = "sinks", .center = 2, .amplitude = 3},
    [QUERY_STARTS] = {.name = "query_starts", .dtype = EF_I32},
    [KEY_STARTS] = {.name = "key_starts", .dtype = EF_I32},
    [KEY_LENGTHS] = {.name = "key_lengths", .dtype = EF_I32},
    [DROPOUT_STATE] = {.name = "dropout_state", .dtype = EF_I64},
    [DY] = {.name = "dy", .kind = UPSTREAM, .of = Y},
    [Y] = {.name = "y"},
    [PRODUCT] = {.name = "product"},
    [PREACTIVATION] = {.name = "preactivation"},
    [LSE] = {.name = "lse", .form = PER_ROW, .statistic = true, .center = 3},
    /* Far larger than a real one, so that dropping it shows. */
    [LSE_REMAINDER] = {.name = "lse_remainder",
                       .form = PER_ROW,
                       .statistic = true,
                       .amplitude = 0.05},
    [LOSS] = {.name = "loss", .form = PER_ROW, .statistic = true},
    [ENTROPY] = {.name = "entropy", .form = PER_ROW, .statistic = true},
    [PREDICTION] = {.name = "prediction", .form = PER_ROW, .dtype = EF_I64},
    [TOP_SCORE] = {.name = "top_score", .form = PER_ROW, .statistic = true},
    [TARGET_SCORE] = {.name = "target_score", .form = PER_ROW, .statistic = true},
    [SCORE_SUM] = {.name = "score_sum", .form = PER_ROW, .statistic = true},
    [DLOSS] = {.name = "dloss",
               .kind = UPSTREAM,
               .of = LOSS,
               .form = PER_ROW,
               .statistic = true,
               .center = 0.5},
    [DENTROPY] =
        {.name = "dentropy", .kind = UPSTREAM, .of = ENTROPY, .form = PER_ROW, .statistic = true},
    [DLSE] = {.name = "dlse", .kind = UPSTREAM, .of = LSE, .form = PER_ROW, .statistic = true},
    [DX] = {.name = "dx", .kind = GRADIENT, .of = X},
    [DWEIGHT] = {.name = "dweight", .kind = GRADIENT, .of = WEIGHT},
    [DBIAS] = {.name = "dbias", .kind = GRADIENT, .of = BIAS},
    [DD0] = {.name = "dd0", .kind = GRADIENT, .of = D0},
    [DD1] = {.name = "dd1", .kind = GRADIENT, .of = D1},
    [DGIVEN_LSE] = {.name = "dgiven_lse", .kind = GRADIENT, .of = LSE, .statistic = true},
    [DLOGITS] = {.name = "dlogits", .kind = GRADIENT, .of = LOGITS},
    [DVALUE] = {.name = "dvalue", .kind = GRADIENT, .of = VALUE},
    [DGATE] = {.name = "dgate", .kind = GRADIENT, .of = GATE},
    [DGATE_WEIGHT] = {.name = "dgate_weight", .kind = GRADIENT, .of = GATE_WEIGHT},
    [DVALUE_WEIGHT] = {.name = "dvalue_weight", .kind = GRADIENT, .of = VALUE_WEIGHT},
    [DDOWN_WEIGHT] = {.name = "ddown_weight", .kind = GRADIENT, .of = DOWN_WEIGHT},
    [DGATE_BIAS] = {.name = "dgate_bias", .kind = GRADIENT, .of = GATE_BIAS},
    [DVALUE_BIAS] = {.name = "dvalue_bias", .kind = GRADIENT, .of = VALUE_BIAS},
    [DDOWN_BIAS] = {.name = "ddown_bias", .kind = GRADIENT, .of = DOWN_BIAS},
    [DQ] = {.name = "dq", .kind = GRADIENT, .of = Q},
    [DK] = {.name = "dk", .kind = GRADIENT, .of = K},
    [DV] = {.name = "dv", .kind = GRADIENT, .of = V},
    [DSINKS] = {.name = "dsinks", .kind = GRADIENT, .of = SINKS},
};

const role_facts *facts_of(const trial *t, role which) {
    return which < OWN_ROLES ? &shared[which] : &t->family->roles[which - OWN_ROLES];
}

role role_named(const trial *t, const char *name) {
    for (role which = X; which < ROLES && facts_of(t, which)->name; which++)
        if (strcmp(name, facts_of(t, which)->name) == 0) return which;
    return ROLES;
}
