/* Cross-entropy, as an operation of the row engine. */
#include "cuda/rows/engine/engine.h"
#include "cuda/rows/loss/loss.h"
#include "cuda/rows/loss/parameters.h"

extern ef_cuda_image ef_image_rows_loss_cross_entropy, ef_image_rows_loss_loss_f64;

static ef_row_operation operation = {
    .inputs = 1,
    .sum_reals = EF_LOSS_SUM_REALS,
    .terms_reals = EF_LOSS_TERMS_REALS,
    .is_general_only = true,
    .general = {
        EF_ROW_DTYPES(ef_image_rows_loss_cross_entropy, "ef_cross_entropy", EF_ROW_SHARED_BYTES),
        [EF_F64] = EF_ROW_KERNEL(ef_image_rows_loss_loss_f64, "ef_cross_entropy_f64",
                                 EF_ROW_SHARED_BYTES)}};

void ef_cuda_cross_entropy(ef_call *call, const ef_loss_rows *rows) {
    if (ef_cuda_plain_cross_entropy(call, rows)) return;
    struct {
        ef_row_parameters engine;
        ef_loss_rows options;
    } all = {{.extents = rows->extents,
              .scale = ef_factor_of(1),
              .needs_f64 = rows->tokens.arithmetic == EF_F64,
              .prepares = true,
              .reduces = !rows->lse_is_given,
              .add = rows->add,
              .transforms_x = true,
              .operands.at = {[EF_ROW_X] = rows->logits,
                              [EF_ROW_BIAS] = rows->bias,
                              [EF_ROW_RESULT] = rows->dlogits}},
             *rows};
    ef_run_row_operation(call, &operation, &all.engine, NULL);
}
