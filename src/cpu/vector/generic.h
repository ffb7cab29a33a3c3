/* The part of an instruction set's header that compilers do well from the vector types alone, where
 * a mask is a vector of words. Its includer has defined the types. */
#ifndef EF_CPU_VECTOR_GENERIC_H
#define EF_CPU_VECTOR_GENERIC_H

typedef ef_bits ef_mask;

EF_INLINE ef_vector ef_splat(ef_real x) { return x - (ef_vector){0}; }
EF_INLINE ef_mask ef_less(ef_vector a, ef_vector b) { return (ef_mask)(a < b); }

EF_INLINE ef_mask ef_first_lanes(int count) {
    ef_vector lanes = {0};
    EF_UNROLL for (int i = 0; i < EF_LANES; i++) lanes[i] = (ef_real)i;
    return ef_less(lanes, ef_splat((ef_real)count));
}

EF_INLINE ef_vector ef_choose(ef_mask mask, ef_vector yes, ef_vector no) {
    return (ef_vector)((mask & (ef_bits)yes) | (~mask & (ef_bits)no));
}

EF_INLINE ef_vector ef_lesser(ef_vector a, ef_vector b) { return ef_choose(ef_less(a, b), a, b); }
EF_INLINE ef_vector ef_greater(ef_vector a, ef_vector b) { return ef_choose(ef_less(b, a), a, b); }

/* Arm's cores, for one, see for themselves when whole lines are being written. */
EF_INLINE void ef_store_uncached(ef_real *data, ef_vector x) { memcpy(data, &x, sizeof x); }
EF_INLINE void ef_drain(void) {}

#endif
