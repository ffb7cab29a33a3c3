/* The sets of kernels, and the choice among them. */
#ifndef EF_CPU_ISA_H
#define EF_CPU_ISA_H

#include "backend/backend.h"

/* The bytes of ef_fused_loss.scratch for each row. */
enum { EF_CPU_LOSS_SCRATCH = 40 };

/* The vector primitives and the GEMM, in one arithmetic and instruction set. */
typedef struct ef_cpu_kernels {
    const char *name;
    ef_backend primitives;
} ef_cpu_kernels;

extern const ef_cpu_kernels ef_kernels_f64; /* has no attention */
extern const ef_cpu_kernels ef_kernels_portable;
extern const ef_cpu_kernels ef_kernels_avx2;   /* only if EF_WITH_AVX */
extern const ef_cpu_kernels ef_kernels_avx512; /* only if EF_WITH_AVX */
extern const ef_cpu_kernels ef_kernels_neon;   /* only if EF_WITH_NEON */

/* The best f32 kernels that the processor, the system and EPIFUSE_ISA allow. */
const ef_cpu_kernels *ef_best_kernels(void);

/* Why those are not the best of this build, for people; empty if they are. */
void ef_explain_kernels(char *text, size_t size);

/* Whether the best kernels multiply this dtype in pairs, and so faster than f32. */
bool ef_has_fast_pairs(ef_dtype dtype);

/* Bytes of second-level cache that one core can count on, from 256 KiB to 1 MiB. */
int64_t ef_second_level_cache(void);

/* The processor's own name for itself, or "CPU". */
void ef_name_processor(char *name, size_t size);

#endif
