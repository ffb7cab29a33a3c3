/* The elementwise ops that finish a GEMM, a map or a sum. Shared with device code. */
#ifndef EF_BACKEND_EPILOGUE_H
#define EF_BACKEND_EPILOGUE_H

#include "core/matrix.h"

/* What one op of an epilogue does to the running value v, given its operand's element d. */
typedef enum ef_epilogue_op_kind {
    EF_OP_ADD,          /* v + d */
    EF_OP_SUBTRACT,     /* v - d */
    EF_OP_MULTIPLY,     /* v * d */
    EF_OP_SLOPE,        /* v * activation'(d); at a kink, the slope PyTorch takes */
    EF_OP_SUBTRACT_LSE, /* -inf if d is -inf or +inf, whatever v is; otherwise v - d */
    EF_OP_STORE,        /* d = v */
    EF_OP_ACTIVATE,     /* activation(v); no operand */
    EF_OP_EXP,          /* exp(v), exactly 0 below the normal range; no operand */
} ef_epilogue_op_kind;

typedef struct ef_epilogue_op {
    ef_matrix operand;
    ef_epilogue_op_kind kind;
    ef_activation activation; /* never EF_IDENTITY where it is used */
} ef_epilogue_op;

enum { EF_MAX_EPILOGUE_OPS = 7 };

/* Per element: v = scale * source, then the ops in order, then y = v. y may be the very same view
 * as the operand of any op that reads, so it cannot hold partial results then. */
typedef struct ef_epilogue {
    double scale;
    ef_matrix y;
    int32_t op_count;
    ef_epilogue_op ops[EF_MAX_EPILOGUE_OPS];
} ef_epilogue;

#ifndef __CUDACC__

/* The epilogue that only stores. */
static inline ef_epilogue ef_into(ef_matrix y) { return (ef_epilogue){.scale = 1, .y = y}; }

/* Appends an op, unless its operand is absent. */
static inline void ef_add_op(ef_epilogue *epilogue, ef_epilogue_op_kind kind, ef_matrix operand) {
    if (ef_present(operand))
        epilogue->ops[epilogue->op_count++] = (ef_epilogue_op){.operand = operand, .kind = kind};
}

/* Appends an EF_OP_ACTIVATE or an EF_OP_SLOPE, unless the activation is the identity. */
static inline void ef_add_activation(ef_epilogue *epilogue, ef_epilogue_op_kind kind,
                                     ef_activation activation, ef_matrix operand) {
    if (activation != EF_IDENTITY)
        epilogue->ops[epilogue->op_count++] = (ef_epilogue_op){operand, kind, activation};
}

/* Appends the ops of another, and takes its y. */
static inline void ef_append_epilogue(ef_epilogue *epilogue, const ef_epilogue *rest) {
    for (int i = 0; i < rest->op_count; i++) epilogue->ops[epilogue->op_count++] = rest->ops[i];
    epilogue->y = rest->y;
}

/* Moves every operand of the epilogue to the given element. */
static inline void ef_shift_epilogue(ef_epilogue *epilogue, int64_t batch, int64_t row,
                                     int64_t column) {
    epilogue->y = ef_matrix_at(epilogue->y, batch, row, column);
    for (int i = 0; i < epilogue->op_count; i++)
        epilogue->ops[i].operand = ef_matrix_at(epilogue->ops[i].operand, batch, row, column);
}

#endif

#endif
