/* Elementwise work: a block of the source goes through the epilogue while it is in cache. */
#include "cpu/kernels/elementwise/map.h"

#include "cpu/isa.h"
#include "cpu/kernels/epilogue.h"

enum { BLOCK_FLOATS = 2048, TRANSPOSING_COLUMNS = 64 };

ef_grid ef_tile_elementwise(ef_extents extents, ef_matrix *const *matrices, int count,
                            int64_t floats) {
    int dense_rows = 0, dense_columns = 0;
    for (int i = 0; i < count; i++) {
        const ef_matrix *matrix = matrices[i];
        if (!ef_present(*matrix)) continue;
        dense_rows += extents.columns > 1 && matrix->column_stride == 1 && matrix->row_stride != 0;
        dense_columns += extents.rows > 1 && matrix->row_stride == 1 && matrix->column_stride != 0;
    }
    if (extents.rows > 1 && (extents.columns == 1 || dense_columns > dense_rows)) {
        extents = ef_transposed_extents(extents);
        for (int i = 0; i < count; i++) *matrices[i] = ef_transposed(*matrices[i]);
    }
    const bool mixed = dense_rows > 0 && dense_columns > 0;
    const int64_t columns =
        ef_min(ef_padded(extents.columns), mixed ? TRANSPOSING_COLUMNS : floats);
    return ef_make_grid(extents, floats / columns, columns);
}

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

void ef_cpu_map(ef_call *call, const ef_map *problem) {
    /* A loss's divisor is the one operand that can be f64 in a call that is not. */
    if (problem->source.dtype == EF_F64 && sizeof(ef_real) < sizeof(double)) {
        ef_kernels_f64.primitives.map(call, problem);
        return;
    }
    ef_name_kernel(call, "map_" EF_ISA_NAME);
    if (!ef_running(call)) return;
    map_plan plan = {.map = *problem};
    ef_epilogue *epilogue = &plan.map.epilogue;
    ef_matrix *matrices[2 + EF_MAX_EPILOGUE_OPS] = {&plan.map.source, &epilogue->y};
    for (int i = 0; i < epilogue->op_count; i++) matrices[2 + i] = &epilogue->ops[i].operand;
    plan.grid =
        ef_tile_elementwise(problem->extents, matrices, 2 + epilogue->op_count, BLOCK_FLOATS);
    ef_run_items(call, ef_count_elements(problem->extents) / 2, ef_count_regions(&plan.grid),
                 map_work, &plan);
}
