/* Plans an elementwise map. */
#include "cuda/common/tiling.h"
#include "cuda/primitives.h"

extern ef_cuda_image ef_image_elementwise_copy, ef_image_elementwise_map;
static ef_cuda_kernel copy_rows = {.image = &ef_image_elementwise_copy, .name = "ef_copy_rows"};
static ef_cuda_kernel map_f32 = {.image = &ef_image_elementwise_map, .name = "ef_map_f32"};
static ef_cuda_kernel map_f64 = {.image = &ef_image_elementwise_map, .name = "ef_map_f64"};

/* Shorter rows are mostly edges, or leave much of a warp idle. */
enum { SHORT_ROW = 256, MIN_COPIED_BYTES = 128 };

/* Makes one axis of `outer` and `inner`, if every operand allows it. */
static void join_axes(ef_map *map, int outer, int inner) {
    ef_matrix *operands[EF_MAX_OPERANDS];
    const int count = ef_list_operands(map, operands);
    int64_t *inner_extent = ef_extent(&map->extents, inner);
    if (*ef_extent(&map->extents, outer) == 1) return;
    if (*inner_extent == 1) {
        ef_exchange_axes(map, outer, inner);
        return;
    }
    for (int i = 0; i < count; i++)
        if (ef_present(*operands[i]) &&
            *ef_stride(operands[i], outer) != *ef_stride(operands[i], inner) * *inner_extent)
            return;
    *inner_extent *= *ef_extent(&map->extents, outer);
    *ef_extent(&map->extents, outer) = 1;
}

/* A stride that means nothing must not make the kernel think that its rows are misaligned. */
static void clear_row_strides(ef_map *map) {
    ef_matrix *operands[EF_MAX_OPERANDS];
    const int count = ef_list_operands(map, operands);
    for (int i = 0; i < count; i++) operands[i]->row_stride = 0;
}

/* Puts y's densest axis along the columns and the longer of the others along the rows. */
static void arrange_axes(ef_map *map) {
    const ef_extents *extents = &map->extents;
    ef_exchange_axes(map, ef_densest_axis(map->epilogue.y, *extents), EF_COLUMN_AXIS);
    join_axes(map, EF_BATCH_AXIS, EF_ROW_AXIS);
    if (extents->columns < SHORT_ROW || extents->columns % EF_CHUNK != 0)
        join_axes(map, EF_ROW_AXIS, EF_COLUMN_AXIS);
    if (extents->batch > extents->rows) ef_exchange_axes(map, EF_BATCH_AXIS, EF_ROW_AXIS);
    if (extents->rows == 1) clear_row_strides(map);
}

/* Tiles are `width` threads wide, or wider if there are too few rows to fill them. */
static ef_tiling lay_out(ef_extents extents, int64_t column_threads, int64_t width) {
    const int64_t threads[] = {extents.batch, ef_divide_up(extents.rows, EF_THREAD_ROWS),
                               column_threads};
    ef_tiling tiling = {0};
    ef_widen_tile(&tiling, EF_COLUMN_AXIS, ef_min(column_threads, width));
    ef_widen_tile(&tiling, EF_ROW_AXIS, threads[EF_ROW_AXIS]);
    ef_widen_tile(&tiling, EF_COLUMN_AXIS, column_threads);
    ef_finish_tiling(&tiling, threads);
    return tiling;
}

static bool is_row_copy(const ef_map *map) {
    const ef_matrix source = map->source, y = map->epilogue.y;
    return map->epilogue.op_count == 0 && map->epilogue.scale == 1 && source.dtype == y.dtype &&
           source.column_stride == 1 && y.column_stride == 1 &&
           map->extents.columns * ef_element_size(y.dtype) >= MIN_COPIED_BYTES;
}

static void copy(ef_call *call, const ef_map *map) {
    const ef_matrix source = map->source, y = map->epilogue.y;
    const ef_extents extents = map->extents;
    const int64_t size = ef_element_size(y.dtype);
    const int64_t vectors =
        ef_divide_up(extents.columns * size, EF_VECTOR_BYTES) + !ef_rows_are_aligned(y, extents);
    const ef_copy_parameters parameters = {
        .source = source.data,
        .destination = y.data,
        .source_batch_stride = extents.batch > 1 ? source.batch_stride * size : 0,
        .source_row_stride = source.row_stride * size,
        .destination_batch_stride = extents.batch > 1 ? y.batch_stride * size : 0,
        .destination_row_stride = y.row_stride * size,
        .batch = extents.batch,
        .rows = extents.rows,
        .row_bytes = extents.columns * size,
        .tiling = lay_out(extents, vectors, 1 << EF_WARP_BITS),
    };
    ef_cuda_launch(call, &copy_rows,
                   ef_pdl_grid_for(ef_count_tiles(&parameters.tiling), EF_TILE_THREADS),
                   &parameters);
}

void ef_cuda_map(ef_call *call, const ef_map *map) {
    ef_map_parameters parameters = {.map = *map};
    ef_map *arranged = &parameters.map;
    arrange_axes(arranged);
    if (is_row_copy(arranged)) {
        copy(call, arranged);
        return;
    }

    /* A tile one warp wide puts a thread's rows 8 apart, so they share their alignment. To
     * transpose, a warp covers 8 rows of 4 chunks instead, and L1 gathers the source's sectors. */
    const ef_extents extents = arranged->extents;
    const bool transposes =
        ef_present(arranged->source) && ef_densest_axis(arranged->source, extents) == EF_ROW_AXIS;
    parameters.peels = ef_should_peel(arranged->epilogue.y, extents);
    parameters.tiling = lay_out(extents, ef_count_chunks(extents.columns, parameters.peels),
                                transposes ? 4 : 1 << EF_WARP_BITS);
    ef_cuda_launch(call, ef_map_is_f64(arranged) ? &map_f64 : &map_f32,
                   ef_pdl_grid_for(ef_count_tiles(&parameters.tiling), EF_TILE_THREADS),
                   &parameters);
}
