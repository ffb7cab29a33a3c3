/* Elementwise work: a block of the source goes through the epilogue while it is in cache. */
#include <stdlib.h>

#include "cpu/kernels/epilogue.h"

enum { BLOCK_FLOATS = 2048, TRANSPOSING_COLUMNS = 64 };

typedef struct map_plan {
    ef_map map;
    ef_grid grid;
} map_plan;

static void map_work(const void *context, ef_worker *worker) {
    const map_plan *plan = context;
    while (ef_next_item(worker)) {
        const ef_region region = ef_region_of(&plan->grid, worker->item);
        const ef_floats values = {worker->scratch, ef_padded(region.columns)};
        ef_read_block(&plan->map.source, &region, values);
        ef_finish_block(&plan->map.epilogue, &region, values);
    }
}

static bool lies_along_rows(ef_matrix matrix) {
    return matrix.row_stride == 1 && llabs(matrix.column_stride) > 1;
}

static bool transposes(const ef_map *map) {
    bool found = lies_along_rows(map->source) || lies_along_rows(map->epilogue.y);
    for (int i = 0; i < map->epilogue.step_count; i++)
        found = found || lies_along_rows(map->epilogue.steps[i].operand);
    return found && map->extents.rows > 1;
}

void ef_cpu_map(ef_call *call, const ef_map *problem) {
    ef_name_kernel(call, "map_" EF_ISA_NAME);
    if (!ef_running(call)) return;
    map_plan plan = {.map = *problem};
    const ef_map *map = &plan.map;
    if (map->extents.rows > 1 && (map->extents.columns == 1 || lies_along_rows(map->epilogue.y)))
        ef_transpose_map(&plan.map);
    const int64_t columns = ef_min(ef_padded(map->extents.columns),
                                   transposes(map) ? TRANSPOSING_COLUMNS : BLOCK_FLOATS);
    plan.grid = ef_make_grid(map->extents, BLOCK_FLOATS / columns, columns);
    ef_run_items(call, ef_count_elements(map->extents) / 2, ef_count_regions(&plan.grid), map_work,
                 &plan);
}
