/* What the host passes to the kernels around the experts' GEMMs. */
#ifndef EF_CUDA_EXPERTS_PARAMETERS_H
#define EF_CUDA_EXPERTS_PARAMETERS_H

#include "backend/experts.h"

enum { EF_EXPERTS_THREADS = 256, EF_EXPERTS_WARPS = EF_EXPERTS_THREADS / 32 };

/* The pairs are cut into segments, and a warp counts each. */
typedef struct ef_route_parameters {
    ef_routing routing;
    ef_alarm alarm;
    int32_t segments, segment_pairs;
    /* [experts, segments]: an expert's pairs in a segment, and later those in all before it. */
    int32_t *counts;
    uint32_t *finished_blocks; /* of the scan */
} ef_route_parameters;

enum {
    EF_FEW_HIDDEN_COLUMNS = 8, /* that a block has of hidden, and of y */
    EF_FEW_DOWN_COLUMNS = 16,
    EF_FEW_DOWN_THREADS = 512,
};

typedef struct ef_few_parameters {
    ef_few_experts problem;
    ef_alarm alarm;
    int32_t prefetched_pairs; /* the first ones, whose down weights fit in L2 together */
} ef_few_parameters;

#endif
