/* What a loss's epilogue and the row kernels before and after it tell each other. */
#ifndef EF_CUDA_GEMM_EPILOGUE_LOSS_PARAMETERS_H
#define EF_CUDA_GEMM_EPILOGUE_LOSS_PARAMETERS_H

#include "backend/loss.h"
#include "cuda/common/divisor.h"

enum { EF_LOSS_ROW_THREADS = 256 };

/* What the tiles of a row need to know of its token. */
typedef struct ef_tile_token {
    int32_t target; /* its column; -1 if it has none, and EF_NO_TOKEN for a row of padding */
    /* In a forward, what the stored exponentials are relative to; see loss_offset.h. Otherwise this
     * and the rest are the ef_coefficients. */
    float lse;
    float remainder, probability, surprise, uniform, target_term;
    float target_score; /* from the tile that has it */
} ef_tile_token;

enum { EF_NO_TOKEN = -2 };

/* The ef_scores of one row of one tile, in two parts since most calls need only the first. */
typedef struct ef_tile_sums {
    float maximum, sum;
} ef_tile_sums;

typedef struct ef_tile_details {
    float moment, score_sum;
    int32_t best;
} ef_tile_details;

typedef struct ef_loss_tiles {
    ef_tile_token *tokens;
    ef_tile_sums *parts;      /* [row, tile] */
    ef_tile_details *details; /* likewise; null if none is wanted */
    float *residuals;         /* optional, for a given lse; see ef_target_residuals */
    int32_t tiles;            /* of a whole row */
    int32_t first_column;     /* this GEMM's, in a whole row */
    float outer_scale, inverse_cap;
    ef_details wanted;
    bool capped;
    bool is_bounded; /* every row of a forward has the offset 0, and nothing needs its maximum */
    bool splits_uniform; /* its rows may leave out smoothing's term; see ef_has_uniform_column */
    bool stores_slope;   /* a forward's exponentials are multiplied by the softcap's slope */
    bool stores_margins; /* or else, near the cap, give way to the scores; see CapMargin */
    bool is_plain;       /* a gradient has no softcap, class weights for smoothing, or dentropy */
} ef_loss_tiles;

/* An ef_gemm with EF_FUSE_LOSS, by value. */
typedef struct ef_loss_gemm {
    ef_loss_rows rows;
    int64_t k;
    ef_matrix a, weight;
    const int32_t *live;
} ef_loss_gemm;

/* For the kernels before and after the GEMM. */
typedef struct ef_loss_row_params {
    ef_loss_gemm gemm;
    ef_loss_tiles loss;
    ef_divisor tile_chunks; /* in a row of one of the GEMM's tiles */
} ef_loss_row_params;

EF_SHARED_FUNCTION bool ef_estimates_offsets(const ef_loss_row_params *params) {
    const ef_loss_rows *rows = &params->gemm.rows;
    return !rows->lse_is_given && rows->dlogits.dtype == EF_BF16 && !params->loss.is_bounded;
}

#endif
