/* The dropout of a matrix, which epifuse.h defines. One draw serves four neighbouring columns. */
#ifndef EF_MATH_DROPOUT_H
#define EF_MATH_DROPOUT_H

#include "backend/attention.h"

typedef struct ef_dropout {
    ef_integers state; /* present exactly if there is dropout */
    uint32_t site;
    uint32_t threshold; /* up to 65536 */
    double scale;       /* of what is kept: 1 without dropout, 0 if that is 1 */
} ef_dropout;

EF_SHARED_FUNCTION uint64_t ef_matrix_stream(const ef_dropout *dropout) {
    const uint64_t seed = (uint64_t)ef_integer_at(dropout->state, 0);
    const uint64_t offset = (uint64_t)ef_integer_at(dropout->state, 1);
    return ef_philox(ef_philox(seed, 0x80000000U + dropout->site) ^ offset, 0);
}

/* For a matrix of so many columns. */
EF_SHARED_FUNCTION uint64_t ef_matrix_draw(uint64_t stream, int64_t columns, int64_t row,
                                           int64_t column) {
    return ef_philox(stream + (uint64_t)(row * ((columns + 3) >> 2) + (column >> 2)),
                     (uint32_t)stream);
}

/* What is not kept is 0, even if it was NaN. */
EF_SHARED_FUNCTION bool ef_matrix_keeps(uint64_t draw, int64_t column, uint32_t threshold) {
    return (uint32_t)(draw >> 16 * (column & 3) & 0xFFFF) >= threshold;
}

#endif
