/* What the host passes to the kernels of the row engine; engine.cuh describes an operation.
 *
 * A row is reduced along its columns. In general, a block brings a tile of the problem into shared
 * memory, works on it there, and writes it back. A tile is a batch of lines, and a line runs along
 * the contiguous axis: the columns or, if the tile lies `across` the rows, the rows. The matrices
 * are transposed to match, so that their rows are the lines.
 *
 * The threads that reduce one row are its row group, and each has a slice of it. A tile is plain if
 * every operand is copied as it is and no thread has more than one slice. The kernels for rows in
 * registers, staged rows and mixed operands need few of these parameters. */
#ifndef EF_CUDA_ROWS_ENGINE_PARAMETERS_H
#define EF_CUDA_ROWS_ENGINE_PARAMETERS_H

#include "cuda/common/parameters.h"

/* The slots of the operand table that the engine moves itself. x2 is a second input with the shape
 * of x. The other slots belong to the operation. */
enum { EF_ROW_X, EF_ROW_BIAS, EF_ROW_MASK, EF_ROW_RESULT, EF_ROW_X2 = 6 };

enum {
    EF_ROW_MAX_THREADS = 256,
    EF_ROW_BLOCK_THREADS = 128, /* in a block of whole rows, unless one needs more */
    EF_ROW_MIXED_THREADS = 512, /* the most, for mixed operands */
    EF_ROW_MERGING_THREADS = 1024,
    EF_ROW_RESIDENT_THREADS = 768, /* on a multiprocessor, as far as registers go */
    EF_ROW_HELD = 32,              /* elements in a thread's registers, over all the inputs */
    EF_ROW_HELD_FROM_TILE = 16,    /* of each input, if they come from a tile */
    EF_ROW_ABREAST = 4,            /* rows of a lane in EF_SWEEP_ACROSS */
    EF_ROW_MIXED_BITS = 2,         /* of the elements in a vector of mixed operands */
    EF_ROW_CONVERTED = 16,         /* elements that a thread converts at once, over all inputs */
};

/* A store that fills a sector in part costs as much as several whole ones. */
enum { EF_SECTOR_BYTES = 32 };

/* How a row group goes through its row. A sweep is one pass over shared memory. A group that holds
 * its row has all of it in registers, within one warp. */
typedef enum ef_row_method {
    EF_SWEEP_SINGLES, /* along the row */
    EF_SWEEP_ALONG,   /* aligned vectors of the row, padded at its ends */
    EF_SWEEP_ACROSS,  /* vectors of neighbouring rows */
    EF_HOLD_SINGLES,
    EF_HOLD_VECTORS,
    EF_HOLD_ROWS, /* staged ones of a few 16-bit elements: each thread takes several */
} ef_row_method;

/* The cross-CTA reduction: how blocks that each have a part of a row get each other's sums. */
typedef enum ef_cross_cta {
    EF_CROSS_CTA_NONE,
    EF_CROSS_CTA_CLUSTER,
    /* Through global memory in two launches, since more blocks than a cluster's may never run
     * together. The first only posts its sums, and the second gathers them and reads the tiles
     * again. A third may merge the sums in between. */
    EF_CROSS_CTA_POST,
    EF_CROSS_CTA_GATHER,
} ef_cross_cta;

/* The blocks of a long plain row mostly do run together. So the first launch waits a bounded time
 * for the others' sums, and a block that gets them writes its result from the tile that it still
 * holds. Once one gives up, none waits. The second launch does the work items that are left, with
 * the same bits. */
typedef struct ef_row_shortcut {
    uint32_t *has_given_up; /* null: there is no shortcut. This and the counts start at 0 */
    uint32_t *posted;       /* for each row, how many parts have posted */
    bool *is_done;          /* for each work item */
} ef_row_shortcut;

/* Of a thread's index, the lowest bits choose a place in a line, the next a line, and the rest a
 * batch entry. */
typedef struct ef_line_threads {
    int32_t place_bits, line_bits;
} ef_line_threads;

typedef struct ef_row_layout {
    int32_t batch, lines, length;    /* of a full tile */
    int32_t batch_pitch, line_pitch; /* in elements of shared memory */
    int32_t size;                    /* likewise: from the tile of x to that of x2 */
    int32_t joined; /* 1: a batch entry's lines follow each other; 2: so do the entries */

    /* The slots in `copied` move as they are, 16 bytes at a time. For that, each element lies as
     * far into a vector in shared memory as it does in the leader. The others are converted. */
    int32_t leader;
    uint32_t copied;

    /* Neighbouring tiles across the rows both compute this many of them. Each can then store whole
     * sectors only, wherever a line starts. */
    int32_t overlap;

    ef_line_threads copiers, converters;
    bool ragged; /* some line starts or ends within 16 bytes */
    bool led;    /* there is a leader */
    bool across;
    bool direct; /* whole vectors of the result are stored from registers, not through the tile */
} ef_row_layout;

/* How threads map to rows. There are 2^group_bits neighbouring threads per row, and these row
 * groups take the tile's rows in turn.
 *
 * In EF_SWEEP_ACROSS a vector spans several rows instead. The first `partial_sums` lines of a batch
 * entry, with their padding, are cut into vectors, which are called lanes. A thread takes one lane,
 * and then the same place every `partial_sums` lines. All its vectors thus cover the same rows,
 * wherever the lines start. In a plain tile whose lines lie apart, each of those first lines has
 * 2^group_bits threads. */
typedef struct ef_row_mapping {
    ef_row_method method;
    int32_t group_bits;
    int32_t rows;               /* in a full tile */
    ef_small_divisor per_entry; /* the rows in one batch entry of it */
    ef_small_divisor lanes, line_pitch;
    int32_t held;         /* the most elements of a row that a thread holds */
    int32_t spacing_bits; /* between the staged rows of a warp */
    int32_t partial_sums; /* of each row, within the block */
    int32_t merge_bits;   /* 2^this threads merge them */
} ef_row_mapping;

/* For mixed operands. Blocks go through a `run` of rows in each batch entry, then the next run. */
typedef struct ef_mixed_layout {
    ef_divisor run, batch;
    int32_t sizes[EF_TABLE_SLOTS]; /* of each operand's elements */
    int32_t rooms[EF_TABLE_SLOTS]; /* each input's offset in a row's buffer, in bytes */
    int32_t line_bytes;
    int32_t warps; /* of a row group */
} ef_mixed_layout;

/* A kernel's argument is this, followed by the operation's own options. */
typedef struct ef_row_parameters {
    ef_extents extents;
    ef_row_layout layout;
    ef_row_mapping mapping;
    ef_mixed_layout mixed;

    /* A work item is one part of the columns of one tile's rows, and is `turns` tiles long. */
    int64_t work_items, turns;
    int32_t blocks,
        threads; /* ptxas would keep gridDim and blockDim in registers, and spill them */
    ef_divisor parts, row_tiles;
    ef_cross_cta cross_cta;
    void *global_sums; /* for two launches: each work item's sum of each row */
    bool merges;       /* a third launch merges those */
    ef_row_shortcut shortcut;

    const char *ends[EF_TABLE_SLOTS]; /* past the highest element of each input that is copied */

    /* In bytes of shared memory: the starts of batch entries, if there are further axes; each
     * row's terms; its partial sums; and those of the blocks of a cluster. */
    int32_t starts_at, terms_at, warp_sums_at, block_sums_at;

    ef_factor scale;
    bool needs_f64;    /* though no operand may be */
    bool prepares;     /* the operation reads inputs per row, before it reduces */
    bool reduces;      /* the result or an output per row depends on a reduction */
    bool records;      /* there is an output per row */
    bool add;          /* the result is added to what its operand holds */
    bool transforms_x; /* x is read as scale * x + bias, and as -inf where the mask is false */
    bool masks_result; /* the result is 0 where the mask is false */
    ef_operand_table operands;
} ef_row_parameters;

#endif
