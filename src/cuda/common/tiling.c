#include "cuda/common/tiling.h"

#include <stdlib.h>

#include "core/space.h"

bool ef_rows_are_aligned(ef_matrix matrix, ef_extents extents) {
    const uint64_t size = (uint64_t)ef_element_size(matrix.dtype);
    uint64_t bits = (uintptr_t)matrix.data;
    if (extents.batch > 1) bits |= (uint64_t)matrix.batch_stride * size;
    if (extents.rows > 1) bits |= (uint64_t)matrix.row_stride * size;
    return matrix.column_stride == 1 && bits % EF_VECTOR_BYTES == 0;
}

int ef_densest_axis(ef_matrix matrix, ef_extents extents) {
    int densest = EF_COLUMN_AXIS;
    uint64_t least = UINT64_MAX;
    for (int axis = EF_COLUMN_AXIS; axis >= 0; axis--) {
        if (*ef_extent(&extents, axis) == 1) continue;
        const int64_t stride = *ef_stride(&matrix, axis);
        const uint64_t distance = stride ? (uint64_t)llabs(stride) : INT64_MAX;
        if (distance < least) {
            least = distance;
            densest = axis;
        }
    }
    return densest;
}

int ef_list_operands(ef_map *map, ef_matrix *operands[EF_MAX_OPERANDS]) {
    int count = 0;
    operands[count++] = &map->source;
    operands[count++] = &map->epilogue.y;
    for (int i = 0; i < map->epilogue.op_count; i++)
        operands[count++] = &map->epilogue.ops[i].operand;
    return count;
}

bool ef_map_is_f64(ef_map *map) {
    ef_matrix *operands[EF_MAX_OPERANDS];
    const int count = ef_list_operands(map, operands);
    for (int i = 0; i < count; i++)
        if (operands[i]->dtype == EF_F64) return true;
    return false;
}

static void exchange(int64_t *first, int64_t *second) {
    const int64_t value = *first;
    *first = *second;
    *second = value;
}

void ef_exchange_axes(ef_map *map, int first, int second) {
    ef_matrix *operands[EF_MAX_OPERANDS];
    const int count = ef_list_operands(map, operands);
    exchange(ef_extent(&map->extents, first), ef_extent(&map->extents, second));
    for (int i = 0; i < count; i++)
        exchange(ef_stride(operands[i], first), ef_stride(operands[i], second));
}

ef_divisor ef_divisor_of(int64_t value) {
    __extension__ typedef unsigned __int128 wide;
    const int shift = ef_bits_for(value);
    const wide excess = (UINT64_C(1) << shift) - (uint64_t)value;
    return (ef_divisor){value, excess ? (uint64_t)((excess << 64) / (uint64_t)value) + 1 : 0,
                        shift};
}

ef_small_divisor ef_small_divisor_of(int64_t value) {
    return (ef_small_divisor){(int32_t)value, (uint32_t)ef_divide_up(INT64_C(1) << 31, value)};
}

void ef_finish_table(ef_operand_table *table, const ef_space *space, ef_extents *extents) {
    for (int slot = 0; slot < EF_TABLE_SLOTS; slot++)
        for (int axis = 0; axis < EF_AXES; axis++)
            if (*ef_extent(extents, axis) <= 1) *ef_stride(&table->at[slot], axis) = 0;

    table->outer_axes = 0;
    int64_t inner_extent = extents->batch;
    for (int axis = EF_AXIS_BATCH + 1; space && axis < space->rank; axis++) {
        if (space->extents[axis] == 1) continue;
        const int outer = table->outer_axes++;
        table->outer[outer].inner_extent = ef_divisor_of(inner_extent);
        for (int slot = 0; slot < EF_TABLE_SLOTS; slot++)
            table->outer[outer].strides[slot] =
                ef_present(table->at[slot]) ? space->views[slot].strides[axis] : 0;
        inner_extent = space->extents[axis];
        extents->batch *= inner_extent;
    }
}

uint64_t ef_batch_stride_bits(const ef_operand_table *table, int slot) {
    uint64_t bits = (uint64_t)table->at[slot].batch_stride;
    for (int outer = 0; outer < table->outer_axes; outer++)
        bits |= (uint64_t)table->outer[outer].strides[slot];
    return bits;
}

void ef_widen_tile(ef_tiling *tiling, int axis, int64_t threads) {
    int32_t *bits = tiling->bits;
    const int spare = EF_TILE_BITS - bits[EF_BATCH_AXIS] - bits[EF_ROW_AXIS] - bits[EF_COLUMN_AXIS];
    bits[axis] += (int32_t)ef_min(spare, ef_max(ef_bits_for(threads) - bits[axis], 0));
}

void ef_finish_tiling(ef_tiling *tiling, const int64_t threads[EF_AXES]) {
    ef_widen_tile(tiling, EF_BATCH_AXIS, EF_TILE_THREADS);
    for (int axis = 0; axis < EF_AXES; axis++)
        tiling->tiles[axis] = ef_divide_up(threads[axis], INT64_C(1) << tiling->bits[axis]);
}
