/* The Gumbel-max trick: the class with the highest score + noise is a draw from the softmax of the
 * scores. epifuse.h defines the noise, and backend/sampling.h the leaders. */
#ifndef EF_MATH_SAMPLING_H
#define EF_MATH_SAMPLING_H

#include <math.h>

#include "backend/sampling.h"
#include "math/bits.h"
#include "math/dropout.h"

/* The upper half of a leader is its value, as an integer of the same order. The lower half is its
 * class, inverted so that the first of equals wins. NaN counts as +inf, and -0 as 0. */
EF_SHARED_FUNCTION uint64_t ef_leader_of(float value, int64_t index) {
    const uint32_t bits = ef_bits_of(isnan(value) ? INFINITY : value + 0.0F);
    return (uint64_t)(bits >> 31 ? ~bits : bits | 0x80000000U) << 32 | (uint32_t)~index;
}

/* NaN for a leader of 0. */
EF_SHARED_FUNCTION float ef_leading_value(uint64_t leader) {
    const uint32_t ordered = (uint32_t)(leader >> 32);
    return ef_float_of(ordered >> 31 ? ordered & 0x7FFFFFFFU : ~ordered);
}

EF_SHARED_FUNCTION uint64_t ef_sampling_stream(const ef_sampling *sampling) {
    const ef_dropout like = {sampling->state, /*site=*/1U << 30, 0, 0};
    return sampling->state.dtype ? ef_matrix_stream(&like) : 0;
}

/* In (0, 1). The winners have the smallest, which floats resolve best. */
EF_SHARED_FUNCTION float ef_uniform_of(uint32_t bits) {
    return (float)(bits | 1) * 0x1.fffffep-33F;
}

/* Those of so many pairs of classes, from class 2 * first on. A class takes the bits of two of
 * dropout's columns. */
EF_SHARED_FUNCTION void ef_draw_uniforms(const ef_sampling *sampling, uint64_t stream,
                                         int64_t classes, int64_t row, int64_t first, int64_t pairs,
                                         float *uniforms) {
    row += sampling->first_row;
    for (int64_t i = 0; i < pairs; i++) {
        const uint64_t draw = ef_matrix_draw(stream, 2 * classes, row, 4 * (first + i));
        uniforms[2 * i] = ef_uniform_of((uint32_t)draw);
        uniforms[2 * i + 1] = ef_uniform_of((uint32_t)(draw >> 32));
    }
}

EF_SHARED_FUNCTION float ef_gumbel_noise(float uniform) { return -logf(-log1pf(-uniform)); }

/* The noise is below -log(uniform), and a float's bits, less those of 1, are at most 2^23 times its
 * logarithm in base 2. Taking 0.7 for log(2) leaves room for rounding. */
EF_SHARED_FUNCTION float ef_most_noise(float uniform) {
    return (float)(int32_t)(ef_bits_of(1) - ef_bits_of(uniform)) * (0.7F * 0x1p-23F);
}

/* A row's leader, after `count` classes from `first` on have competed. Few can beat it, and only
 * those need their logarithms. Without a state, the uniforms are not read. */
EF_SHARED_FUNCTION uint64_t ef_compete(const ef_sampling *sampling, int64_t first, int64_t count,
                                       const float *scores, const float *uniforms,
                                       uint64_t leader) {
    const bool draws = sampling->state.dtype;
    float leading = ef_leading_value(leader);
    for (int64_t j = 0; j < count; j++) {
        if (scores[j] + (draws ? ef_most_noise(uniforms[j]) : 0) < leading) continue;
        const float value = scores[j] + (draws ? ef_gumbel_noise(uniforms[j]) : 0);
        const uint64_t challenger = ef_leader_of(value, first + j);
        if (challenger > leader) leader = challenger;
        leading = ef_leading_value(leader);
    }
    return leader;
}

EF_SHARED_FUNCTION void ef_write_winner(const ef_winners *winners, int64_t row) {
    const uint64_t leader = winners->sampling.leaders[row];
    const int32_t index = isfinite(ef_leading_value(leader)) ? (int32_t)~leader : -1;
    const int64_t at = row * winners->classes.column_stride;
    void *classes = winners->classes.data;
    if (winners->classes.dtype == EF_I32)
        ((int32_t *)classes)[at] = index;
    else
        ((int64_t *)classes)[at] = index;
}

EF_SHARED_FUNCTION void ef_write_next_state(const ef_winners *winners) {
    uint64_t *next = (uint64_t *)(void *)winners->next_state.data;
    if (!winners->next_state.dtype) return;
    next[0] = (uint64_t)ef_integer_at(winners->sampling.state, 0);
    next[winners->next_state.column_stride] =
        (uint64_t)ef_integer_at(winners->sampling.state, 1) + 1;
}

#endif
