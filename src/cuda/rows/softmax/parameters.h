/* What the host passes to the kernels of a softmax and of its gradient.
 *
 * A block brings a tile of the problem into shared memory, works on it there, and writes it back.
 * A tile is a batch of lines, and a line runs along the axis that is densest in memory: the
 * columns, or the rows if the tile lies `across` them. The matrices are transposed to match, so
 * that their rows are the lines.
 *
 * A tile is plain if every operand is copied and no thread has more than one share of it. The
 * kernels for rows in registers, staged or not, and for mixed operands need little of this, and
 * take each row as a job. */
#ifndef EF_CUDA_ROWS_SOFTMAX_PARAMETERS_H
#define EF_CUDA_ROWS_SOFTMAX_PARAMETERS_H

#include "cuda/common/parameters.h"

enum {
    EF_SOFTMAX_MAX_THREADS = 256,
    EF_SOFTMAX_ROW_THREADS = 128,   /* in a block of whole rows, unless a team needs more */
    EF_SOFTMAX_MIXED_THREADS = 512, /* the most, for mixed operands */
    EF_SOFTMAX_MERGING_THREADS = 1024,
    EF_SOFTMAX_RESIDENT_THREADS = 768, /* on a multiprocessor, as far as registers go */
    EF_SOFTMAX_HELD = 32,              /* elements in a thread's registers, over all the inputs */
    EF_SOFTMAX_HELD_FROM_TILE = 16,    /* of each input, if they come from a tile */
    EF_SOFTMAX_ABREAST = 4,            /* rows of a lane in EF_SWEEP_ACROSS */
    EF_SOFTMAX_MIXED_BITS = 2,         /* of the elements in a vector of mixed operands */
    EF_SOFTMAX_CONVERTED = 16, /* elements that a thread converts at once, over all inputs */
    EF_SOFTMAX_TERMS = 3,      /* numbers per row that its results are computed from */
};

/* A store that fills a sector in part costs as much as several whole ones. */
enum { EF_SECTOR_BYTES = 32 };

/* How a team of threads goes through its row. A sweep reads shared memory once per pass. Otherwise
 * the team, which is then within a warp, holds the whole row in its registers. */
typedef enum ef_softmax_method {
    EF_SWEEP_SINGLES, /* along the row */
    EF_SWEEP_ALONG,   /* aligned vectors of the row, padded at its ends */
    EF_SWEEP_ACROSS,  /* vectors of neighbouring rows */
    EF_HOLD_SINGLES,
    EF_HOLD_VECTORS,
    EF_HOLD_ROWS, /* staged ones of a few 16-bit elements: each thread takes several */
} ef_softmax_method;

/* How the blocks that share a row, each with a part of it, learn each other's sums. */
typedef enum ef_softmax_meeting {
    EF_MEET_NEVER,
    EF_MEET_IN_CLUSTER,
    /* In two launches, since more blocks than a cluster's may never run together. The first only
     * posts its sums, and the second reads the tiles again. A third may merge the sums between. */
    EF_MEET_LATER,
    EF_MET_EARLIER,
} ef_softmax_meeting;

/* The blocks of a long plain row mostly do run together. So the first launch waits a little for the
 * others' sums, and a job that gets them writes its result from the tile that it still holds. Once
 * one gives up, none waits. The second launch does the jobs that are left, with the same bits. */
typedef struct ef_softmax_shortcut {
    uint32_t *has_given_up; /* null: there is no shortcut. This and the counts start at 0 */
    uint32_t *posted;       /* for each row, its parts that have */
    bool *is_done;          /* for each job */
} ef_softmax_shortcut;

/* Of a thread's index, the lowest bits choose a place in a line, the next a line, and the rest a
 * batch entry. */
typedef struct ef_line_threads {
    int32_t place_bits, line_bits;
} ef_line_threads;

typedef struct ef_softmax_layout {
    int32_t batch, lines, length;    /* of a full tile */
    int32_t batch_pitch, line_pitch; /* in elements of shared memory */
    int32_t size;                    /* likewise: from the tile of x to that of dy */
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
} ef_softmax_layout;

/* For dividends whose product with the value is under 2^31. */
typedef struct ef_small_divisor {
    int32_t value;
    uint32_t reciprocal; /* 2^31 / value, rounded up */
} ef_small_divisor;

/* A team is 2^rank_bits neighbouring threads. Teams take the tile's rows in turn.
 *
 * EF_SWEEP_ACROSS has no teams. The first `partial_sums` lines of a batch entry, with the gaps
 * between them, are a whole number of vectors, called lanes. A thread takes one of those and all
 * that are that many lines further on. They lie across the same rows, wherever the lines start.
 * In a plain tile whose lines lie apart, each of those lines has 2^rank_bits threads. */
typedef struct ef_softmax_teams {
    ef_softmax_method method;
    int32_t rank_bits;
    int32_t count;              /* of rows in a full tile */
    ef_small_divisor per_entry; /* and in a batch entry of it */
    ef_small_divisor lanes, line_pitch;
    int32_t held;         /* the most elements of a row that a thread holds */
    int32_t spacing_bits; /* between the staged rows of a warp */
    int32_t partial_sums; /* of each row, within the block */
    int32_t merge_bits;   /* 2^this threads merge them */
} ef_softmax_teams;

/* For mixed operands. Jobs go through a `run` of rows in each batch entry, then the next run. */
typedef struct ef_mixed_layout {
    ef_divisor run, batch;
    int32_t sizes[EF_SOFTMAX_SLOTS]; /* of each operand's elements */
    int32_t rooms[EF_SOFTMAX_SLOTS]; /* where each input is copied to, in bytes of a team's line */
    int32_t line_bytes;
    int32_t warps; /* of a team */
} ef_mixed_layout;

/* In both precisions, since a conversion from f64 is slow. */
typedef struct ef_factor {
    double f64;
    float f32;
} ef_factor;

typedef struct ef_softmax_parameters {
    ef_extents extents;
    ef_softmax_layout layout;
    ef_softmax_teams teams;
    ef_mixed_layout mixed;

    /* A job is a part of the columns, `turns` tiles long, of one tile's rows. */
    int64_t jobs, turns;
    int32_t blocks,
        threads; /* ptxas would keep gridDim and blockDim in registers, and spill them */
    ef_divisor parts, row_tiles;
    ef_softmax_meeting meeting;
    void *mailboxes; /* for EF_MEET_LATER: each job's sum of each row */
    bool merges;     /* there is such a third launch */
    ef_softmax_shortcut shortcut;

    const char *ends[EF_SOFTMAX_SLOTS]; /* past the highest element of each input that is copied */

    /* In bytes of shared memory: the starts of batch entries, if there are further axes; each
     * row's terms; its partial sums; and those of the blocks of a cluster. */
    int32_t starts_at, terms_at, warp_sums_at, block_sums_at;

    ef_factor scale;      /* applied as x is converted */
    ef_factor late_scale; /* or else this one as the tile is read; it is positive */
    ef_factor dx_scale;
    bool prepares; /* the terms start from inputs */
    bool sums;     /* they, or an output, depend on a sum over the row */
    bool records;  /* there is an output per row */
    bool log, zero_masked_rows, lse_is_given, add, add_dlse;
    bool scores; /* the bias and the mask apply to x */
    bool masks_result;
    ef_operand_table operands;
} ef_softmax_parameters;

#endif
