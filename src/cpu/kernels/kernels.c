#include "cpu/kernels/kernels.h"

#include "cpu/isa.h"

#define ENTRY(name, type) .name = ef_cpu_##name,

const ef_cpu_kernels EF_ISA_KERNELS = {
    .name = EF_ISA_NAME,
    .primitives = {.gemm = ef_cpu_gemm,
                   .grouped_gemm = ef_cpu_grouped_gemm,
#ifndef EF_REAL_F64
                   .attention = ef_cpu_attention,
                   .attention_gradient = ef_cpu_attention_gradient,
#endif
                   EF_VECTOR_PRIMITIVES(ENTRY)},
};
