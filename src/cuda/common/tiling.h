/* Host-side helpers for laying threads over the three axes of a problem. */
#ifndef EF_CUDA_COMMON_TILING_H
#define EF_CUDA_COMMON_TILING_H

#include "cuda/common/parameters.h"
#include "cuda/runtime/launch.h"

enum { EF_WARP_BITS = 5, EF_VECTOR_BYTES = 16 };

static inline int64_t *ef_extent(ef_extents *extents, int axis) {
    if (axis == EF_BATCH_AXIS) return &extents->batch;
    return axis == EF_ROW_AXIS ? &extents->rows : &extents->columns;
}

static inline int64_t *ef_stride(ef_matrix *matrix, int axis) {
    if (axis == EF_BATCH_AXIS) return &matrix->batch_stride;
    return axis == EF_ROW_AXIS ? &matrix->row_stride : &matrix->column_stride;
}

static inline ef_factor ef_factor_of(double value) { return (ef_factor){value, (float)value}; }

/* The least b for which 2^b is at least `count`. */
static inline int ef_bits_for(int64_t count) {
    return count > 1 ? 64 - __builtin_clzll((uint64_t)count - 1) : 0;
}

/* Whether every row is dense and starts on EF_VECTOR_BYTES. */
bool ef_rows_are_aligned(ef_matrix matrix, ef_extents extents);

/* Whether to cut each row's first chunk short, so that the others are aligned in this matrix. */
static inline bool ef_should_peel(ef_matrix matrix, ef_extents extents) {
    return extents.columns > 8 * (int64_t)EF_CHUNK && matrix.column_stride == 1 &&
           !ef_rows_are_aligned(matrix, extents);
}

/* The most chunks that a row can have. */
static inline int64_t ef_count_chunks(int64_t columns, bool peels) {
    return ef_divide_up(columns + (peels ? EF_CHUNK - 1 : 0), EF_CHUNK);
}

/* The axis longer than 1 along which the matrix moves least without standing still. The columns
 * win ties. */
int ef_densest_axis(ef_matrix matrix, ef_extents extents);

/* Points to the source, y and the operand of every op, present or not. Returns their number. */
enum { EF_MAX_OPERANDS = EF_MAX_EPILOGUE_OPS + 2 };
int ef_list_operands(ef_map *map, ef_matrix *operands[EF_MAX_OPERANDS]);

/* Whether the map's arithmetic is f64. */
bool ef_map_is_f64(ef_map *map);

void ef_exchange_axes(ef_map *map, int first, int second);

/* Finishes a table whose matrices are filled in: clears the strides that mean nothing, and adds the
 * further axes of the space, if there is one. They multiply the batch extent. */
void ef_finish_table(ef_operand_table *table, const struct ef_space *space, ef_extents *extents);

/* The bitwise or of the slot's batch strides. */
uint64_t ef_batch_stride_bits(const ef_operand_table *table, int slot);

/* Widens the box along `axis` until it has `threads` there, or has the whole block. */
void ef_widen_tile(ef_tiling *tiling, int axis, int64_t threads);

/* Gives the batch axis the threads that are left, and counts the tiles that cover `threads`. */
void ef_finish_tiling(ef_tiling *tiling, const int64_t threads[EF_AXES]);

static inline int64_t ef_count_tiles(const ef_tiling *tiling) {
    return tiling->tiles[EF_BATCH_AXIS] * tiling->tiles[EF_ROW_AXIS] *
           tiling->tiles[EF_COLUMN_AXIS];
}

/* A block for each piece of work if a grid can hold that many; the kernels loop over the rest. */
static inline ef_cuda_grid ef_grid_for(int64_t pieces, int32_t threads) {
    return (ef_cuda_grid){.blocks = ef_min(pieces, INT32_MAX), .threads = threads};
}

/* The same for a kernel that calls griddepcontrol_launch_and_wait before it touches memory. */
static inline ef_cuda_grid ef_pdl_grid_for(int64_t pieces, int32_t threads) {
    ef_cuda_grid grid = ef_grid_for(pieces, threads);
    grid.pdl = true;
    return grid;
}

#endif
