/* The parts of the losses that are the same for every instruction set; see ef_backend. */
#ifndef EF_CPU_LOSS_H
#define EF_CPU_LOSS_H

#include "backend/loss.h"
#include "core/call.h"

void ef_cpu_survey_labels(ef_call *call, const ef_label_survey *survey);
void ef_cpu_sum_losses(ef_call *call, const ef_loss_sum *sum);
void ef_cpu_move_rows_f64(ef_call *call, const ef_row_move *move);
void ef_cpu_cross_entropy_f64(ef_call *call, const ef_loss_rows *rows);

#endif
