/* What the host tells the GEMM kernels of any architecture about the shape and the order of tiles.
 */
#ifndef EF_CUDA_GEMM_PARAMETERS_H
#define EF_CUDA_GEMM_PARAMETERS_H

#include "backend/gemm.h"

/* An M x N result, cut along N into `n_tiles` tiles of `tile_n` columns. */
typedef struct ef_gemm_shape {
    int32_t m, n;
    int32_t tile_n, n_tiles;
    ef_dtype dtype; /* of A and B */
} ef_gemm_shape;

/* For quotients without a division: the inverse is UINT32_MAX / value. */
typedef struct ef_tile_divisor {
    uint32_t value, inverse;
} ef_tile_divisor;

EF_SHARED_FUNCTION ef_tile_divisor ef_tile_divisor_of(uint32_t value) {
    const ef_tile_divisor divisor = {value, UINT32_MAX / (value > 1 ? value : 1)};
    return divisor;
}

/* The order of the tiles. A cluster takes a cluster tile: `cluster_m` tiles above each other, which
 * share their B. Cluster tiles are numbered column by column within raster groups, so that those
 * that run together cover a squarish patch and find each other's operands in L2.
 *
 * There are two kinds of split-K, and a launch uses one at most. With `cluster_k`, the CTAs of a
 * cluster split the K of one tile and add their sums through distributed shared memory. With
 * `split_k`, the batch index chooses a range of K, and a later kernel adds the results. */
typedef struct ef_gemm_schedule {
    int32_t cluster_m, cluster_k, split_k; /* each 1 if unused */
    int32_t m_clusters;                    /* cluster tiles along M */
    ef_tile_divisor group_m;               /* the height of a raster group, in cluster tiles */
    ef_tile_divisor per_group, per_matrix; /* the cluster tiles of either */
    int32_t count;                         /* cluster tiles in the whole batch */
    int32_t k_tiles;                       /* that a CTA multiplies for each of its tiles */
    int32_t total_k_tiles;                 /* of the whole of K; those past it load zeros */
    const int32_t *live_rows, *live_k;     /* as in ef_gemm */
    ef_groups groups;                      /* likewise */
    bool groups_k;
} ef_gemm_schedule;

/* The sums of A along K. The tiles of a row share out the K
 * tiles, so that none is much slower than the rest, and each leaves its own partial sums. */
typedef struct ef_a_sums {
    float *partials; /* [batch, tile along N, M]; null if not wanted */
    int64_t stride;  /* from one tile to the next */
} ef_a_sums;

enum { EF_PLAIN_TILE = 64 }; /* M and N of a CTA in the GEMM without tensor cores */

typedef struct ef_plain_gemm {
    ef_gemm gemm;
    ef_groups groups; /* a copy of the GEMM's, if it has any */
} ef_plain_gemm;

#endif
