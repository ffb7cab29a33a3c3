/* How a tile lies in shared memory, and how threads map to it. */
#ifndef EF_CUDA_ROWS_ENGINE_LAYOUT_H
#define EF_CUDA_ROWS_ENGINE_LAYOUT_H

#include "cuda/common/tiling.h"
#include "cuda/rows/engine/engine.h"

enum { EF_BANK_BYTES = 128 }; /* after which the banks of shared memory repeat */

typedef struct ef_row_planner {
    const ef_row_operation *operation;
    ef_row_parameters *parameters;
    ef_dtype element;    /* of the tile */
    int inputs;          /* tiles in shared memory */
    uint32_t copyable;   /* a bit for each slot that may be copied, if its layout allows */
    int64_t size, width; /* bytes in an element of the tile, and elements in a vector */

    ef_extents whole; /* the problem's, as [batch, lines, length] */
    ef_matrix leader; /* what the tile is aligned like, if anything */

    int64_t tile_bytes; /* to aim for, over all inputs */
    int64_t parts;      /* into which the columns are cut */
    int thread_bits;
    bool plain; /* so is the tile, as far as is known yet */
} ef_row_planner;

static inline int64_t ef_tile_rows(const ef_row_layout *layout) {
    return layout->across ? layout->length : layout->lines;
}

static inline int64_t ef_tile_columns(const ef_row_layout *layout) {
    return layout->across ? layout->lines : layout->length;
}

/* Of the operation's Sum. */
static inline int64_t ef_sum_bytes(const ef_row_planner *it) {
    return it->operation->sum_reals * ef_max(it->size, sizeof(float));
}

/* The greatest b for which 2^b is at most `count`, or 0. */
static inline int ef_floor_bits(int64_t count) {
    return 63 - __builtin_clzll((uint64_t)ef_max(count, 1));
}

/* The greatest power of two, up to `most`, that divides `count`. */
static inline int64_t ef_alignment(int64_t count, int64_t most) {
    return INT64_C(1) << __builtin_ctzll((uint64_t)(count | most));
}

/* The least number from `least` on that is congruent to `like`, modulo a power of two. */
static inline int64_t ef_congruent(int64_t least, int64_t like, int64_t modulus) {
    return least + ((like - least) & (modulus - 1));
}

/* Sets the slot's entry of `ends`, for an operand of these extents whose columns are dense. */
void ef_find_end(ef_row_parameters *parameters, int slot, ef_extents whole);

/* First: chooses the direction of the lines, and the leader. */
void ef_orient_tiles(ef_row_planner *it);

/* Then, as often as need be: all that follows from a tile's extents. Returns its shared memory. */
int64_t ef_lay_out_tile(ef_row_planner *it, int64_t batch, int64_t rows, int64_t columns);

/* Last: which operands are copied, and by which threads. */
void ef_plan_transfers(ef_row_planner *it);

/* Whether the GPU is filled by splitting the columns of only a few row blocks. A row block is the
 * rows of one tile, over all their columns. */
static inline bool ef_spreads_row_blocks(const ef_row_parameters *parameters) {
    return parameters->cross_cta == EF_CROSS_CTA_POST && !parameters->merges;
}

#endif
