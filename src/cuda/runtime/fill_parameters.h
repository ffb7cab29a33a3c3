/* What the host passes to the kernel that fills memory. */
#ifndef EF_CUDA_RUNTIME_FILL_PARAMETERS_H
#define EF_CUDA_RUNTIME_FILL_PARAMETERS_H

#include <stdint.h>

enum { EF_FILL_THREADS = 256, EF_FILL_BLOCK_WORDS = 8 * EF_FILL_THREADS };

typedef struct ef_fill_parameters {
    uint32_t *words;
    int64_t count;
    uint32_t value;
} ef_fill_parameters;

#endif
