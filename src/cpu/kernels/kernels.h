/* The vector primitives. This folder is compiled in f32 for each instruction set, and once in f64.
 * cmake/cpu.cmake hides all of a copy's names but that of its table, so they can share a library.
 */
#ifndef EF_CPU_KERNELS_KERNELS_H
#define EF_CPU_KERNELS_KERNELS_H

#include "backend/backend.h"
#include "cpu/parallel.h"
#include "cpu/vector/vector.h"

#define EF_DECLARE(name, type) void ef_cpu_##name(ef_call *call, const type *);
EF_VECTOR_PRIMITIVES(EF_DECLARE)
#undef EF_DECLARE

bool ef_cpu_gemm(ef_call *call, const ef_gemm *problem);
bool ef_cpu_grouped_gemm(ef_call *call, const ef_gemm *problem);
void ef_cpu_loss_gemm(ef_call *call, const ef_gemm *gemm);
bool ef_cpu_attention(ef_call *call, const ef_attention_problem *problem);
bool ef_cpu_attention_gradient(ef_call *call, const ef_attention_gradient *gradient);

#endif
