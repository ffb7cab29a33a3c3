/* Options that several operators have. */
#ifndef EF_OPS_OPTIONS_H
#define EF_OPS_OPTIONS_H

#include <math.h>

#include "core/operands.h"
#include "math/dropout.h"

/* Gives 0 for none, which an infinite cap is too. */
static inline double ef_read_softcap(ef_call *call, ef_number number) {
    return number.given && number.value == INFINITY ? 0
                                                    : ef_read_positive(call, "softcap", number, 0);
}

static inline void ef_check_activation(ef_call *call, const char *name, ef_activation activation) {
    if (activation < EF_IDENTITY || activation > EF_RELU_SQUARED)
        ef_refuse(call, "%s is %d, which is no activation", name, activation);
}

static inline void ef_check_remainder(ef_call *call, const ef_tensor *lse,
                                      const ef_tensor *remainder) {
    ef_require(call, lse || !remainder, "lse_remainder needs lse");
}

/* A `saved` buffer as a tensor of bytes beside x, so that it can take part in the check for
 * overlaps. */
static inline ef_tensor ef_read_saved(ef_call *call, const void *saved, size_t size,
                                      const ef_tensor *x) {
    ef_require(call, size <= (size_t)EF_MAX_BYTES, "saved_size is larger than any memory");
    ef_require(call, (uintptr_t)saved % 16 == 0, "saved is not aligned to 16 bytes");
    return EF_TENSOR((void *)saved, EF_BOOL, x ? x->device : EF_CPU, (int64_t)size);
}

/* A checked vector of i32 or i64, or null. */
static inline ef_integers ef_integers_of(const ef_tensor *tensor) {
    if (!tensor) return (ef_integers){0};
    return (ef_integers){ef_data_of(tensor), tensor->shape[0] > 1 ? tensor->strides[0] : 0,
                         tensor->dtype};
}

static inline ef_operand ef_dropout_operand(const ef_tensor *state) {
    return (ef_operand){"dropout_state", state, NULL, EF_INDICES};
}

/* Of a seed and an offset, which are null or have been bound. */
static inline void ef_check_state(ef_call *call, const char *name, const ef_tensor *state) {
    if (state && (state->dtype != EF_I64 || state->rank != 1 || state->shape[0] != 2))
        ef_refuse(call, "%s must be i64, and have shape [2]", name);
}

/* `state` has been bound as that operand. */
static inline ef_dropout ef_read_dropout(ef_call *call, const char *name, double p,
                                         const ef_tensor *state, uint32_t site) {
    ef_check_state(call, "dropout_state", state);
    if (!(p >= 0 && p <= 1))
        ef_refuse(call, "%s must be from 0 to 1", name);
    else if (p > 0 && !state)
        ef_refuse(call, "%s needs dropout_state", name);
    else if (p > 0)
        return (ef_dropout){ef_integers_of(state), site, (uint32_t)(p * 65536 + 0.5),
                            p < 1 ? 1 / (1 - p) : 0};
    return (ef_dropout){.scale = 1};
}

#endif
