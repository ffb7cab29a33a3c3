/* The sets of kernels, and the choice among them. */
#ifndef EF_CPU_ISA_H
#define EF_CPU_ISA_H

#include "backend/backend.h"

/* The bytes of ef_fused_loss.scratch for each row. */
enum { EF_CPU_LOSS_SCRATCH = 40 };

/* The primitives of backend/backend.h in one arithmetic. */
typedef struct ef_cpu_kernels {
    const char *name;
    bool (*gemm)(ef_call *call, const ef_gemm *gemm);
    void (*map)(ef_call *call, const ef_map *map);
    void (*sum)(ef_call *call, const ef_sum *sum);
    void (*softmax)(ef_call *call, const ef_softmax_problem *softmax);
    void (*softmax_gradient)(ef_call *call, const ef_softmax_gradient *gradient);
    void (*glu)(ef_call *call, const ef_glu_problem *glu);
    void (*cross_entropy)(ef_call *call, const ef_loss_rows *rows);
    void (*move_rows)(ef_call *call, const ef_row_move *move);
    /* Null for f64. */
    bool (*attention)(ef_call *call, const ef_attention_problem *problem);
    bool (*attention_gradient)(ef_call *call, const ef_attention_gradient *gradient);
} ef_cpu_kernels;

extern const ef_cpu_kernels ef_kernels_f64;
extern const ef_cpu_kernels ef_kernels_portable;
extern const ef_cpu_kernels ef_kernels_avx2;   /* only if EF_WITH_AVX */
extern const ef_cpu_kernels ef_kernels_avx512; /* only if EF_WITH_AVX */
extern const ef_cpu_kernels ef_kernels_neon;   /* only if EF_WITH_NEON */

/* The best f32 kernels that the processor, the system and EPIFUSE_ISA allow. */
const ef_cpu_kernels *ef_best_kernels(void);

/* Why those are not the best of this build, for people; empty if they are. */
void ef_explain_kernels(char *text, size_t size);

/* Bytes of second-level cache that one core can count on, from 256 KiB to 1 MiB. */
int64_t ef_second_level_cache(void);

/* The processor's own name for itself, or "CPU". */
void ef_name_processor(char *name, size_t size);

#endif
