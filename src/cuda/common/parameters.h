/* What the host passes to the kernels that run on every GPU. */
#ifndef EF_CUDA_COMMON_PARAMETERS_H
#define EF_CUDA_COMMON_PARAMETERS_H

#include "backend/elementwise.h"
#include "backend/softmax.h"
#include "cuda/common/divisor.h"

enum { EF_BATCH_AXIS, EF_ROW_AXIS, EF_COLUMN_AXIS, EF_AXES };

enum {
    EF_TILE_BITS = 8,
    EF_TILE_THREADS = 1 << EF_TILE_BITS,
    EF_CHUNK = 8,       /* neighbouring columns that a thread handles at once */
    EF_THREAD_ROWS = 4, /* in a copy or a map, so that enough loads are in flight */
    EF_SUM_BLOCKS_PER_MULTIPROCESSOR = 3,
};

/* In both precisions, since a conversion from f64 is slow. */
typedef struct ef_factor {
    double f64;
    float f32;
} ef_factor;

/* A block's threads form a box with 2^bits[axis] of them along each axis, columns fastest. A tile
 * is one placement of that box. */
typedef struct ef_tiling {
    int64_t tiles[EF_AXES];
    int32_t bits[EF_AXES];
} ef_tiling;

/* Dense rows of whole 16-bit words. Strides are in bytes. */
typedef struct ef_copy_parameters {
    const char *source;
    char *destination;
    int64_t source_batch_stride, source_row_stride;
    int64_t destination_batch_stride, destination_row_stride;
    int64_t batch, rows, row_bytes;
    ef_tiling tiling;
} ef_copy_parameters;

typedef struct ef_map_parameters {
    ef_map map;
    ef_tiling tiling;
    bool peels; /* each row's first chunk is cut short, so that the others are aligned in y */
} ef_map_parameters;

/* Each source row is `chunks` aligned chunks and then single columns; a thread takes one or the
 * other. If the columns are kept, the first `chunk_tiles` tiles along them hold the chunks.
 *
 * Along a summed axis the tiles take turns, and each writes its own result at its own index. So
 * there is one tile along such an axis unless the results are partial. */
typedef struct ef_sum_parameters {
    ef_sum sum;
    ef_tiling tiling;
    int64_t chunks, chunk_tiles;
} ef_sum_parameters;

enum { EF_TABLE_SLOTS = 8, EF_MAX_OUTER_AXES = EF_MAX_RANK - EF_AXES };

/* The matrices of a problem, by slot. A batch index counts through the problem's batch axis first,
 * and then through the further axes of its space. */
typedef struct ef_operand_table {
    ef_matrix at[EF_TABLE_SLOTS];
    int32_t outer_axes;
    struct {
        ef_divisor inner_extent; /* of the axis before this one */
        int64_t strides[EF_TABLE_SLOTS];
    } outer[EF_MAX_OUTER_AXES];
} ef_operand_table;

/* A thread takes one chunk of one row. */
typedef struct ef_glu_parameters {
    int64_t columns, chunks; /* of a row, and of all rows */
    ef_divisor row_chunks, rows;
    ef_activation activation;
    int32_t leader; /* the slot of an output */
    bool peels;     /* as in a map, for the leader */
    bool add_dvalue, add_dgate;
    ef_operand_table operands;
} ef_glu_parameters;

#endif
