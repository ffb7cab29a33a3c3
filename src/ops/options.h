/* Options that several operators have. */
#ifndef EF_OPS_OPTIONS_H
#define EF_OPS_OPTIONS_H

#include <math.h>

#include "core/operands.h"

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

#endif
