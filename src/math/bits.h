/* A float as its bits, and back. */
#ifndef EF_MATH_BITS_H
#define EF_MATH_BITS_H

#include <stdint.h>
#include <string.h>

#include "core/dtype.h"

EF_SHARED_FUNCTION uint32_t ef_bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

EF_SHARED_FUNCTION float ef_float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

#endif
