/* The row engine, for operations that reduce each row and then rewrite it. whole_rows.h has
 * a second form, for those that sum columns too.
 *
 * It cuts the rows into bands. A band that fits a buffer is done whole. A longer one is cut into
 * segments and gone through twice, first for its totals and then to write. If there are few bands,
 * the shape also groups the segments into parts, which threads can share without changing a bit.
 *
 * Vectors run along the rows, or else across them, with a row in each lane. The operation then
 * works on its matrices transposed, so that only the loops of formula.h need to know the
 * difference.
 *
 * Matrices too small to repay a visit each are gathered side by side in the scratch, and the
 * operation sees one wide matrix there. */
#ifndef EF_CPU_KERNELS_ROWS_ROWS_H
#define EF_CPU_KERNELS_ROWS_ROWS_H

#include "cpu/kernels/lookahead.h"

enum { EF_BAND_ROWS = EF_BUFFER_FLOATS / 16 };

/* A band or one of its segments. The regions are those of the matrices as they were oriented. */
typedef struct ef_row_tile {
    ef_region region;
    ef_region next; /* the one to prefetch */
    bool across;
    const ef_stream *ahead; /* if the job's first operands have been gathered: theirs, instead */
} ef_row_tile;

enum { EF_STREAMED_OPERANDS = 3 };

/* What to prefetch of the job's operand that has this index and matrix. */
static inline ef_stream ef_stream_for(const ef_row_tile *tile, int operand, const ef_matrix *matrix,
                                      const ef_region *region) {
    return tile->ahead ? tile->ahead[operand] : ef_stream_of(matrix, region);
}

/* The region in the operation's own rows and columns. */
static inline ef_region ef_upright_region(const ef_row_tile *tile) {
    return tile->across ? ef_transposed_region(tile->region) : tile->region;
}

static inline int64_t ef_rows_in(const ef_row_tile *tile) { return ef_upright_region(tile).rows; }

/* A number for each row of a band. */
typedef struct ef_per_row {
    alignas(EF_CACHE_LINE) ef_real of[EF_BAND_ROWS];
} ef_per_row;

/* Between an oriented [batch, rows] operand and the numbers for a tile's rows. */
void ef_read_per_row(const ef_row_tile *tile, ef_matrix matrix, ef_per_row *numbers);
void ef_write_per_row(const ef_row_tile *tile, ef_matrix matrix, ef_per_row *numbers);

/* An operation on rows. `buffers` points to two.
 *
 * What it reduces is its own affair: the engine only keeps `totals`, a struct of the operation's
 * with an entry for each row of a band, and `found`, which the rows are then written with. Both may
 * take up to EF_ROW_STATE_BYTES. It may write any number of outputs. */
typedef struct ef_row_operation {
    void (*whole)(const void *problem, const ef_row_tile *band, ef_buffer *buffers);
    /* The rest is null if the operation reduces nothing; `whole` then gets segments too. */
    size_t totals_bytes;
    /* `earlier` is null, or the totals of columns before these, for what need not be found again.
     */
    void (*summarize)(const void *problem, const ef_row_tile *segment, ef_buffer *buffers,
                      const void *earlier, void *totals);
    /* `more` is of the columns after those of `totals`. */
    void (*combine)(const void *problem, void *totals, const void *more, int64_t rows);
    /* With `reports`, which is so once for each band, it also writes the outputs that are per row.
     */
    void (*conclude)(const void *problem, const ef_row_tile *tile, bool reports, const void *totals,
                     void *found);
    void (*rewrite)(const void *problem, const ef_row_tile *segment, const void *found,
                    ef_buffer *buffers);
} ef_row_operation;

enum { EF_ROW_STATE_BYTES = 12 << 10 };

enum { EF_READ = 1, EF_WRITTEN = 2, EF_PER_ROW = 4 };

typedef struct ef_row_operand {
    ef_matrix *matrix; /* within the problem; null in a place that is not used */
    int use;
} ef_row_operand;

enum { EF_ROW_OPERANDS = 8, EF_ROW_PROBLEM_BYTES = 512 };

/* The order of the lanes in which small matrices are gathered. */
typedef enum ef_gathering { EF_NOT_GATHERED, EF_BY_MATRIX, EF_BY_ROW } ef_gathering;

typedef struct ef_row_job {
    const ef_row_operation *operation;
    const void *problem; /* the operation's own, which holds its matrices */
    size_t
        problem_bytes; /* to copy for gathering: up to EF_ROW_PROBLEM_BYTES, or 0 to forbid that */
    ef_row_operand operands[EF_ROW_OPERANDS];
    bool rewrites;      /* false if all outputs are per row */
    bool exponentiates; /* and finds maxima first */
    int64_t row_cycles; /* of any scalar work for each row */

    /* Set by ef_orient_rows. */
    ef_extents extents; /* never transposed */
    bool across;
    int64_t band_rows, segment_columns;
    ef_gathering gathering;
    int64_t gathered; /* matrices at a time */
} ef_row_job;

/* Chooses the direction and the tiles from the layout of the first operand, and turns all of them
 * to suit. */
void ef_orient_rows(ef_row_job *job, ef_extents extents);

void ef_run_rows(ef_call *call, const ef_row_job *job);

/* The parts of those two that gather. The first returns whether it has chosen to. */
bool ef_plan_gathering(ef_row_job *job);
void ef_run_gathered(const ef_call *call, const ef_row_job *job, int64_t cycles);

#endif
