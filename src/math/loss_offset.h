/* How a GEMM stores the gradient of its logits before it knows the lse.
 *
 * It stores exp(score - offset), with one offset for the whole row. The row is then its gradient
 * but for a scale and the target's entry. The offset is the target's score, from a dot product
 * beforehand: f32 and bf16 have room for what lies above it unless the loss is huge. A part of a
 * row that cannot keep the offset is stored in some other way, and the row is rewritten later. */
#ifndef EF_MATH_LOSS_OFFSET_H
#define EF_MATH_LOSS_OFFSET_H

#include "math/loss_formula.h"

/* Whether the target's score can be the offset; if not, that is -inf. Another order of summation
 * must give nearly the same score, for terms whose absolute values add up to `magnitude`. And the
 * row of x, whose largest magnitude is `peak`, must survive the smallest scale that ef_keeps_row
 * allows. */
EF_SHARED_FUNCTION bool ef_can_estimate_score(const ef_loss_rule *rule, float magnitude,
                                              float peak) {
    return magnitude * (float)rule->inverse_temperature < 0x1p14F &&
           (peak >= 0x1p-32F || peak == 0);
}

/* False for an offset of -inf. The margin leaves f32 room for sums and for small scales. */
EF_SHARED_FUNCTION bool ef_keeps_offset(float maximum, float offset) {
    return maximum - offset <= 30;
}

/* Whether a row of exponentials needs no more than that scale and that entry, smoothing aside. The
 * scale is far smaller than the gradient if the loss is large, and must not come near underflow. */
EF_SHARED_FUNCTION bool ef_keeps_row(const ef_coefficients *terms, float maximum, float offset,
                                     float scale) {
    return ef_keeps_offset(maximum, offset) && isfinite(terms->lse) &&
           fabsf(terms->target) + fabsf(terms->uniform) <= 256 * fabsf(terms->probability) &&
           (fabsf(scale) >= 0x1p-70F || terms->probability == 0);
}

/* Smoothing takes the same from every entry of a row, unless a slope or a class weight multiplies
 * it. A bf16 D from a forward then has one more column, whose entry counts as added to all the
 * others in its row. It is 0 where they hold the term already. */
EF_SHARED_FUNCTION bool ef_has_uniform_column(const ef_loss_rule *rule, ef_dtype dtype) {
    return dtype == EF_BF16 && rule->smoothing > 0 && !rule->capped && !rule->class_weights.dtype;
}

/* It starts on 16 bytes, like any operand of a GEMM. */
EF_SHARED_FUNCTION int64_t ef_uniform_column(int64_t classes) { return (classes + 7) / 8 * 8; }

/* Using that column costs a pass over the weight, in place of one over these rows of D. */
EF_SHARED_FUNCTION bool ef_splits_uniform(const ef_loss_rule *rule, ef_dtype dtype, int64_t rows,
                                          int64_t k) {
    return ef_has_uniform_column(rule, dtype) && rows >= k;
}

#endif
