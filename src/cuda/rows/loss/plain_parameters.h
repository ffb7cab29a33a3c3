/* What the host passes to the kernels for plain rows: those in f32 arithmetic whose every logit is
 * treated alike, but for the target's. */
#ifndef EF_CUDA_ROWS_LOSS_PLAIN_PARAMETERS_H
#define EF_CUDA_ROWS_LOSS_PLAIN_PARAMETERS_H

#include <stdalign.h>

#include "cuda/common/parameters.h"
#include "cuda/rows/loss/parameters.h"

enum {
    EF_LOSS_TURN_VECTORS = 4, /* that a thread of a stream takes at once */
    EF_LOSS_MOST_PARTS = 8,   /* of a row, if their blocks form a cluster */
    EF_LOSS_MOST_WARPS = 32,  /* that they have in all */
    EF_LOSS_STREAM_BITS = 8,  /* of the most threads in one of them */
    EF_LOSS_WIDE_BYTES = 8,   /* of each class, that a thread of a wide tile takes at once */
    EF_LOSS_TILE_BITS = 8,    /* of the most threads in a tile's block */
};

/* Sums over some tokens. */
typedef struct ef_partial_loss {
    alignas(8) float loss;
    float weight; /* of their labels */
} ef_partial_loss;

/* What becomes of the sums over all tokens. */
typedef struct ef_loss_result {
    char *loss;
    ef_dtype dtype;   /* 0 if there is no loss */
    bool divides;     /* it by the weight */
    bool marks_empty; /* as in ef_loss_rule */
} ef_loss_result;

typedef struct ef_plain_rows {
    ef_loss_rows rows;
    ef_loss_result result;     /* a lone block writes it, and others their partial sums */
    ef_partial_loss *partials; /* one for each block */
    bool sums_scores;          /* as in ef_details */
} ef_plain_rows;

/* Contiguous rows. A group of 2^group_bits threads takes one part of a row. */
typedef struct ef_loss_streams {
    ef_plain_rows plain;
    ef_divisor rows, parts; /* of a matrix, and of a row */
    int32_t group_bits;
    int32_t part_vectors;
    int32_t ring_turns;     /* at least 2; with a given lse, no fewer than a part has */
    float scale, cap_scale; /* the rule's outer one, and twice its inner one */
    float inverse_cap;
} ef_loss_streams;

/* The dense runs that a tile has in memory. */
typedef enum ef_tile_lines { EF_ONE_LINE, EF_LINE_PER_ROW, EF_LINE_PER_CLASS } ef_tile_lines;

/* A block takes some rows of one matrix, or some whole matrices. Pitches are the strides in shared
 * memory, and equal the others modulo a vector. All are in elements. */
typedef struct ef_loss_tiles {
    ef_plain_rows plain;
    ef_divisor row_tiles;
    int32_t batch;               /* entries of a tile */
    ef_small_divisor rows;       /* in each of them */
    uint32_t columns_reciprocal; /* 0 unless the gradient is one run, unlike the logits */
    int32_t row_pitch, column_pitch;
    int32_t batch_gap; /* what the batch's pitch exceeds that of all its rows by */
    ef_tile_lines lines;
    int32_t line_pitch;
    int64_t line_stride;
    int32_t line_bits; /* of the threads that copy a line */
    int32_t slack;     /* the most by which one is misaligned */
    int32_t group_bits;
    uintptr_t lowest, highest; /* the whole vectors within the logits' span start in this range */
    float scale;               /* the rule's outer one */
    bool has_terms;            /* class weights, smoothing or a z-loss */
} ef_loss_tiles;

/* Each block sums the class weights of some of the labels. */
typedef struct ef_label_count {
    ef_tokens tokens;
    int64_t count;
    ef_divisor rows;
    ef_partial_loss *partials;
} ef_label_count;

/* One block adds up the partial sums. Both outputs are optional. */
typedef struct ef_loss_total {
    const ef_partial_loss *partials;
    int64_t count;
    ef_loss_result result;
    float *weight;
} ef_loss_total;

#endif
