/* The loops that the plans of the head are made of.
 *
 * The tokens that count are gathered into rows. Every plan for the gradients then finds a matrix D
 * and a scale r for each of its rows, such that the logits' gradient is r * D, and ends with
 *     dx = r * (D weight),     dweight = D^T (r * x),     dbias = D^T r.
 * D comes from `saved`, from the GEMM that also gives the loss, or from one more GEMM. */
#ifndef EF_OPS_LOSS_HEAD_LOOPS_H
#define EF_OPS_LOSS_HEAD_LOOPS_H

#include "math/loss_offset.h"
#include "ops/loss/head.h"

/* What one call has prepared, for all its loops. */
typedef struct ef_head_pass {
    ef_call *call;
    const ef_head *head;
    ef_loss_pass loss;
    ef_tokens tokens;
    ef_matrix weight, bias;
    int64_t gemm_classes; /* the classes in one GEMM: all, unless it has to copy their weights */
    ef_dtype dtype;       /* of D and of the scaled rows */
    bool fused;           /* the logits never reach memory */
    int64_t rows;         /* how many of the gathered rows to visit */
    int32_t *live;        /* if fused on a GPU: how many of the current block count */
    ef_matrix saved, saved_scales, saved_residuals;
} ef_head_pass;

typedef enum ef_origin { EF_FROM_SAVED, EF_WITH_LOSS, EF_RECOMPUTED } ef_origin;

/* A sweep finds gradients from all rows and a range of classes. Its outer loop takes blocks of
 * row_step rows, and its inner one chunks of column_step classes. */
typedef struct ef_sweep {
    ef_origin origin;
    int64_t first_column, columns;
    int64_t row_step, column_step;
    bool for_x, for_layer; /* dx; dweight and dbias */
} ef_sweep;

/* The head's loops nest three deep, and measuring needs only a first, a middle and a last step. */
enum { EF_MEASURED_HEAD_STEPS = 2 };

static inline bool ef_has_scales(const ef_head_pass *at, ef_origin from) {
    return from == EF_FROM_SAVED || at->dtype == EF_F16 || (at->fused && from == EF_WITH_LOSS);
}

/* Whether D comes with ef_target_residuals. It needs none if its rows are scaled to suit their
 * targets' entries before they are rounded, as a forward with scales does unless it is fused in
 * bf16.
 */
static inline bool ef_has_residuals(const ef_head_pass *at, ef_origin from) {
    return at->dtype == EF_BF16 || (at->dtype == EF_F16 && from == EF_RECOMPUTED);
}

/* The columns of a D that comes from a forward. */
static inline int64_t ef_stored_columns(const ef_head_pass *at) {
    const int64_t classes = at->head->classes;
    return ef_has_uniform_column(&at->tokens.rule, at->dtype) ? ef_uniform_column(classes) + 1
                                                              : classes;
}

static inline bool ef_needs_total(const ef_head_pass *at, ef_target gradient) {
    return ef_present(gradient.matrix) && gradient.matrix.dtype != at->tokens.arithmetic;
}

/* The workspace for the logits of one token and `columns` classes, besides any D. */
int64_t ef_logit_bytes(const ef_head_pass *at, int64_t columns, bool has_d);

/* A forward, in blocks of `step` rows: every output, and any saved D for a dloss of 1. */
void ef_run_blocks(const ef_head_pass *at, int64_t step);

void ef_run_sweep(const ef_head_pass *at, const ef_sweep *walk);

#endif
