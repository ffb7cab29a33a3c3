/* The primitives of the losses that run on every GPU; see ef_backend. */
#ifndef EF_CUDA_ROWS_LOSS_LOSS_H
#define EF_CUDA_ROWS_LOSS_LOSS_H

#include "backend/loss.h"
#include "core/call.h"

void ef_cuda_survey_labels(ef_call *call, const ef_label_survey *survey);
void ef_cuda_sum_losses(ef_call *call, const ef_loss_sum *sum);
void ef_cuda_move_rows(ef_call *call, const ef_row_move *move);
void ef_cuda_cross_entropy(ef_call *call, const ef_loss_rows *rows);
bool ef_cuda_reduced_cross_entropy(ef_call *call, const ef_loss_rows *rows, bool averages);

/* The faster kernels of ef_cuda_cross_entropy. Returns false, having done nothing, to decline. */
bool ef_cuda_plain_cross_entropy(ef_call *call, const ef_loss_rows *rows);

#endif
