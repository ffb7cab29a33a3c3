/* What the host passes to the kernel for decoding. */
#ifndef EF_CUDA_ATTENTION_DECODE_PARAMETERS_H
#define EF_CUDA_ATTENTION_DECODE_PARAMETERS_H

#include "backend/decoding.h"
#include "cuda/attention/parameters.h"

typedef struct ef_decode_parameters {
    ef_attention_decode attention;
    ef_cache_update
        update; /* optional; the kernel makes it first, but keeps the queries to itself */
} ef_decode_parameters;

#endif
