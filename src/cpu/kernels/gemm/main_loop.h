/* The main loop of every GEMM: a * b^T, handed to a sink a few rows at a time.
 *
 * A worker takes a region of the result and goes through K in blocks. It holds one block of
 * b in its second-level cache and runs each group of a's rows past it, prefetching meanwhile what
 * comes next. The sums stay f32 in the worker's scratch until the last block, so the sink sees each
 * of them once, complete and in cache. Workers share nothing, and the order of a sum depends on the
 * method and the block of K alone. */
#ifndef EF_CPU_KERNELS_GEMM_MAIN_LOOP_H
#define EF_CPU_KERNELS_GEMM_MAIN_LOOP_H

#include "cpu/kernels/block.h"

/* How b reaches the registers. With few rows, packing would cost more than the GEMM. */
typedef enum ef_method {
    EF_PACKED,   /* copied to f32 panels */
    EF_STREAMED, /* in place, if it is dense along the result's columns */
    EF_DOTTED,   /* in place, if it is contiguous along K */
    EF_QUADS,    /* copied to f32 quads, if it is narrow and a is contiguous along K */
} ef_method;

/* Chosen from the shape, the layout and call->block_bytes; never from the thread count. */
typedef struct ef_blocking {
    /* Whether to compute b * a^T instead, and transpose the sums for the sink. That puts the short
     * side where it is cheap. The rest of this struct describes the GEMM after the exchange. */
    bool exchanged;
    ef_method method;
    bool turns_a;             /* a's columns are dense, so a group is copied as [K, group] */
    bool is_paired;           /* packed operands stay bf16; see pairs.h */
    int64_t rows, columns, k; /* of the largest region, and of a block */
    int64_t group;            /* rows that are multiplied together */

    /* A worker's scratch, in floats: b's panels, a group of a if it needs converting, the sums. */
    int64_t a_start, a_stride, sums_start, sums_stride, scratch;
} ef_blocking;

/* Takes a padded block of sums, which it may overwrite. */
typedef void ef_sink(const void *context, const ef_region *region, ef_floats sums);

typedef struct ef_loop {
    ef_extents extents;
    int64_t k;
    ef_matrix a, b;
    ef_sink *sink;
    const void *context;
    const ef_epilogue *touched; /* what the sink will read or write, to prefetch */
    /* If `touched` only adds a block and stores a block, tiles may do that in place of the sink.
     * The optional `reader` then gets the block that they stored. */
    bool only_adds;
    ef_sink *reader;
    bool fixed_segments; /* the sink needs its rows cut at ef_segment_columns exactly */
    const ef_team *team; /* optional: taken beforehand, with ef_most_loop_scratch for each */
} ef_loop;

static inline int64_t ef_segment_columns(const ef_blocking *blocking) {
    return blocking->exchanged ? blocking->group : blocking->columns;
}

/* The floats that so much of K takes once it is packed. */
static inline int64_t ef_packed_k(const ef_blocking *blocking, int64_t k) {
    return blocking->is_paired ? (k + 1) / 2 : k;
}

static inline ef_loop ef_exchanged(ef_loop loop) {
    const ef_matrix a = loop.a;
    loop.a = loop.b;
    loop.b = a;
    loop.extents = ef_transposed_extents(loop.extents);
    return loop;
}

/* The bytes of scratch that no blocking exceeds. */
static inline int64_t ef_most_loop_scratch(const ef_call *call) {
    return ef_max(EF_STACK_SCRATCH, call->block_bytes / 8);
}

/* About the time of a loop on one thread. */
int64_t ef_loop_cycles(ef_extents extents, int64_t k);

ef_blocking ef_plan_loop(const ef_call *call, const ef_loop *loop);

/* The regions for this many threads, of a loop that has had its exchange. It is a grid of the
 * transposed result, so that consecutive regions share their b. */
ef_grid ef_share_loop(const ef_loop *loop, const ef_blocking *blocks, int64_t threads);

/* The batch and the rows may have been reduced since planning. */
void ef_run_loop(ef_call *call, const ef_loop *loop, const ef_blocking *blocking);

/* An elementwise GEMM as one loop, with an optional `team`. */
void ef_multiply(ef_call *call, const ef_gemm *problem, const ef_team *team);

#endif
