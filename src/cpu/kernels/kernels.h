/* The f32 primitives. This folder is compiled once per instruction set. cmake/cpu.cmake hides all
 * of a copy's names but that of its table, so the copies can share a library. */
#ifndef EF_CPU_KERNELS_KERNELS_H
#define EF_CPU_KERNELS_KERNELS_H

#include "backend/backend.h"
#include "cpu/parallel.h"
#include "cpu/vector/vector.h"

bool ef_cpu_gemm(ef_call *call, const ef_gemm *problem);
void ef_cpu_cross_entropy(ef_call *call, const ef_loss_rows *rows);
void ef_cpu_loss_gemm(ef_call *call, const ef_gemm *gemm);
void ef_cpu_move_rows(ef_call *call, const ef_row_move *move);
void ef_cpu_map(ef_call *call, const ef_map *problem);
void ef_cpu_sum(ef_call *call, const ef_sum *problem);
void ef_cpu_softmax(ef_call *call, const ef_softmax_problem *problem);
void ef_cpu_softmax_gradient(ef_call *call, const ef_softmax_gradient *problem);
void ef_cpu_glu(ef_call *call, const ef_glu_problem *problem);
bool ef_cpu_attention(ef_call *call, const ef_attention_problem *problem);
bool ef_cpu_attention_gradient(ef_call *call, const ef_attention_gradient *gradient);

#endif
