#include "cpu/kernels/epilogue.h"

#include "cpu/vector/functions.h"

EF_INLINE bool reads_operand(ef_epilogue_op_kind kind) {
    return kind != EF_OP_STORE && kind != EF_OP_ACTIVATE && kind != EF_OP_EXP;
}

EF_INLINE ef_vector op_result(ef_epilogue_op_kind kind, ef_activation activation, ef_vector v,
                              ef_vector d) {
    switch (kind) {
    case EF_OP_ADD: return v + d;
    case EF_OP_SUBTRACT: return v - d;
    case EF_OP_MULTIPLY: return v * d;
    case EF_OP_SLOPE: return v * ef_slope(activation, d);
    case EF_OP_SUBTRACT_LSE:
        return ef_choose(ef_less(ef_splat(EF_REAL_MAX), ef_abs(d)), ef_splat(-INFINITY), v - d);
    case EF_OP_ACTIVATE: return ef_activate(activation, v);
    case EF_OP_EXP: return ef_exp(v);
    case EF_OP_STORE: break;
    }
    return v;
}

typedef struct op_blocks {
    ef_floats values, operand, results;
    int64_t rows, columns;
} op_blocks;

EF_INLINE void run_op(ef_epilogue_op_kind kind, ef_activation activation, op_blocks blocks) {
    for (int64_t i = 0; i < blocks.rows; i++) {
        const ef_real *values = ef_row_of(blocks.values, i),
                      *operand = ef_row_of(blocks.operand, i);
        ef_real *results = ef_row_of(blocks.results, i);
        int64_t j = 0;
        for (; j + EF_LANES <= blocks.columns; j += EF_LANES) {
            const ef_vector d = reads_operand(kind) ? ef_load(operand + j) : ef_zero();
            ef_store(results + j, op_result(kind, activation, ef_load(values + j), d));
        }
        const int rest = (int)(blocks.columns - j);
        if (rest > 0) {
            const ef_vector d = reads_operand(kind) ? ef_load_up_to(operand + j, rest) : ef_zero();
            ef_store_up_to(results + j, rest, op_result(kind, activation, ef_load(values + j), d));
        }
    }
}

/* These two switches only turn their arguments into constants, outside the loops. */
EF_INLINE void dispatch_activation(ef_epilogue_op_kind kind, ef_activation activation,
                                   op_blocks blocks) {
    switch (activation) {
#define RUN(constant)                                                                              \
    case constant: run_op(kind, constant, blocks); break;
        EF_ACTIVATIONS(RUN)
    default: __builtin_trap();
    }
}

static void dispatch_op(const ef_epilogue_op *op, op_blocks blocks) {
    switch (op->kind) {
    case EF_OP_ADD: run_op(EF_OP_ADD, EF_IDENTITY, blocks); break;
    case EF_OP_SUBTRACT: run_op(EF_OP_SUBTRACT, EF_IDENTITY, blocks); break;
    case EF_OP_MULTIPLY: run_op(EF_OP_MULTIPLY, EF_IDENTITY, blocks); break;
    case EF_OP_SLOPE: dispatch_activation(EF_OP_SLOPE, op->activation, blocks); break;
    case EF_OP_SUBTRACT_LSE: run_op(EF_OP_SUBTRACT_LSE, EF_IDENTITY, blocks); break;
    case EF_OP_ACTIVATE: dispatch_activation(EF_OP_ACTIVATE, op->activation, blocks); break;
    case EF_OP_EXP: run_op(EF_OP_EXP, EF_IDENTITY, blocks); break;
    case EF_OP_STORE: break;
    }
}

/* With `finishes`, the last op writes straight to y if it can. */
static void apply_to_band(const ef_epilogue *epilogue, const ef_region *band, ef_floats values,
                          bool finishes) {
    ef_buffer buffer;
    ef_floats results = values;
    ef_scale_rows(values, band->rows, band->columns, (ef_real)epilogue->scale);
    for (int i = 0; i < epilogue->op_count; i++) {
        const ef_epilogue_op *op = &epilogue->ops[i];
        if (op->kind == EF_OP_STORE) {
            ef_write_block(&op->operand, band, values);
            continue;
        }
        ef_floats operand = ef_block_in(&buffer, band->columns);
        if (reads_operand(op->kind)) operand = ef_view_block(&op->operand, band, operand);
        if (finishes && i == epilogue->op_count - 1)
            results = ef_block_or(&epilogue->y, band, values);
        dispatch_op(op, (op_blocks){values, operand, results, band->rows, band->columns});
    }
    if (finishes && results.data == values.data) ef_write_block(&epilogue->y, band, values);
}

static void apply(const ef_epilogue *epilogue, const ef_region *region, ef_floats values,
                  bool finishes) {
    const int64_t width = ef_padded(region->columns);
    const int64_t height =
        region->rows * width <= EF_BUFFER_FLOATS ? region->rows : EF_BUFFER_FLOATS / width;
    for (int64_t row = 0; row < region->rows; row += height) {
        ef_region band = *region;
        band.row += row;
        band.rows = ef_min(height, region->rows - row);
        apply_to_band(epilogue, &band, ef_block_at(values, row, 0), finishes);
    }
}

void ef_apply_ops(const ef_epilogue *epilogue, const ef_region *region, ef_floats values) {
    apply(epilogue, region, values, false);
}

void ef_finish_block(const ef_epilogue *epilogue, const ef_region *region, ef_floats values) {
    apply(epilogue, region, values, true);
}
