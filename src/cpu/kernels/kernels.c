#include "cpu/kernels/kernels.h"

#include "cpu/isa.h"

const ef_cpu_kernels EF_ISA_KERNELS = {
    .name = EF_ISA_NAME,
    .primitives =
        {
            .gemm = ef_cpu_gemm,
            .cross_entropy = ef_cpu_cross_entropy,
            .move_rows = ef_cpu_move_rows,
            .map = ef_cpu_map,
            .sum = ef_cpu_sum,
            .softmax = ef_cpu_softmax,
            .softmax_gradient = ef_cpu_softmax_gradient,
            .glu = ef_cpu_glu,
            .attention = ef_cpu_attention,
            .attention_gradient = ef_cpu_attention_gradient,
        },
};
