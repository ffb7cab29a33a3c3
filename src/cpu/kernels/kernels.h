/* The f32 primitives. This folder is compiled once per instruction set, and each header renames its
 * functions with EF_ISA so that the copies can share a library. */
#ifndef EF_CPU_KERNELS_KERNELS_H
#define EF_CPU_KERNELS_KERNELS_H

#include "backend/backend.h"
#include "cpu/parallel.h"
#include "cpu/vector/vector.h"

#define ef_cpu_gemm EF_ISA(ef_cpu_gemm)
#define ef_cpu_cross_entropy EF_ISA(ef_cpu_cross_entropy)
#define ef_cpu_loss_gemm EF_ISA(ef_cpu_loss_gemm)
#define ef_cpu_move_rows EF_ISA(ef_cpu_move_rows)
#define ef_cpu_map EF_ISA(ef_cpu_map)
#define ef_cpu_sum EF_ISA(ef_cpu_sum)
#define ef_cpu_softmax EF_ISA(ef_cpu_softmax)
#define ef_cpu_softmax_gradient EF_ISA(ef_cpu_softmax_gradient)
#define ef_cpu_glu EF_ISA(ef_cpu_glu)
#define ef_cpu_attention EF_ISA(ef_cpu_attention)
#define ef_cpu_attention_gradient EF_ISA(ef_cpu_attention_gradient)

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
