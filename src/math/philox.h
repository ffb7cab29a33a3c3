/* The counter-based random numbers of dropout, the same on every device. */
#ifndef EF_MATH_PHILOX_H
#define EF_MATH_PHILOX_H

#include "core/dtype.h"

/* Philox2x32-10. */
EF_SHARED_FUNCTION uint64_t ef_philox(uint64_t counter, uint32_t key) {
    uint32_t low = (uint32_t)counter, high = (uint32_t)(counter >> 32);
    for (int round = 0; round < 10; round++, key += 0x9E3779B9U) {
        const uint64_t product = (uint64_t)low * 0xD256D193U;
        low = (uint32_t)(product >> 32) ^ key ^ high;
        high = (uint32_t)product;
    }
    return (uint64_t)high << 32 | low;
}

#endif
