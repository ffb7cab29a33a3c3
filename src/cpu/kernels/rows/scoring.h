/* The elementwise ops that a softmax and its gradient have in common. They hold in either
 * direction of rows.h. */
#ifndef EF_CPU_KERNELS_ROWS_SCORING_H
#define EF_CPU_KERNELS_ROWS_SCORING_H

#include "cpu/kernels/block.h"

/* Puts `filler` in a padded block wherever the mask is false. */
void ef_mask_block(const ef_matrix *mask, const ef_region *region, ef_real filler,
                   ef_floats values);

/* Fills a padded block with the logits of x. */
void ef_read_logits(const ef_matrix *x, const ef_scoring *scoring, const ef_region *region,
                    ef_floats logits);

static inline bool ef_changes_logits(const ef_scoring *scoring) {
    return scoring->scale != 1 || ef_present(scoring->bias) || ef_present(scoring->mask);
}

static inline ef_floats ef_view_logits(const ef_matrix *x, const ef_scoring *scoring,
                                       const ef_region *region, ef_floats spare) {
    if (!ef_changes_logits(scoring)) return ef_view_block(x, region, spare);
    ef_read_logits(x, scoring, region, spare);
    return spare;
}

/* The ops from logits to log-probabilities, or on to probabilities. */
static inline ef_epilogue ef_subtracting_lse(ef_matrix lse, ef_matrix remainder, bool log) {
    ef_epilogue epilogue = {.scale = 1};
    ef_add_op(&epilogue, EF_OP_SUBTRACT_LSE, lse);
    ef_add_op(&epilogue, EF_OP_SUBTRACT, remainder);
    if (!log) epilogue.ops[epilogue.op_count++].kind = EF_OP_EXP;
    return epilogue;
}

#endif
