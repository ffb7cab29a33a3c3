#include "cpu/kernels/rows/scoring.h"

#include "cpu/kernels/epilogue.h"

void ef_mask_block(const ef_matrix *mask, const ef_region *region, ef_real filler,
                   ef_floats values) {
    const int64_t columns = region->columns, stride = mask->column_stride;
    typedef union {
        ef_real value;
        ef_word bits;
    } number;
    const number hidden = {filler};
    for (int64_t i = 0; i < region->rows; i++) {
        const uint8_t *restrict keeps =
            ef_element(mask, region->batch, region->row + i, region->column);
        ef_real *restrict row = ef_row_of(values, i);
        if (stride == 0 && *keeps) continue;
        /* Without a branch, which a mask would defeat. Compilers vectorise it for a stride of 1. */
        for (int64_t j = 0; j < columns; j++) {
            const ef_word kept = -(ef_word)(keeps[j * stride] != 0);
            const number shown = {row[j]};
            row[j] = (number){.bits = (shown.bits & kept) | (hidden.bits & ~kept)}.value;
        }
    }
}

void ef_read_logits(const ef_matrix *x, const ef_scoring *scoring, const ef_region *region,
                    ef_floats logits) {
    ef_epilogue epilogue = {.scale = scoring->scale};
    ef_add_op(&epilogue, EF_OP_ADD, scoring->bias);
    ef_read_block(x, region, logits);
    ef_apply_ops(&epilogue, region, logits);
    if (ef_present(scoring->mask)) ef_mask_block(&scoring->mask, region, -INFINITY, logits);
}
