/* activation(gate) * value and its two gradients, in one pass. */
#include <string.h>

#include "cpu/kernels/elementwise/map.h"
#include "cpu/kernels/epilogue.h"
#include "cpu/kernels/lookahead.h"
#include "cpu/vector/functions.h"

enum {
    BLOCK_FLOATS = EF_BUFFER_FLOATS / 4,
    TALL_ROWS = 16,
    AHEAD_BYTES = 4096,
};

_Static_assert(sizeof(ef_real[EF_GLU_SLOTS][BLOCK_FLOATS]) <= EF_STACK_SCRATCH,
               "a worker's scratch holds a block for each operand");

typedef struct glu_plan {
    ef_matrix matrices[EF_GLU_SLOTS];
    bool adds[EF_GLU_SLOTS];
    ef_activation activation;
    ef_dtype dtype;    /* in which the loop loads and stores */
    bool joins_rows;   /* lays short rows end to end, so that they fill the vectors */
    bool shares_gates; /* they are broadcast, and there is one output */
    ef_grid grid;
} glu_plan;

/* Operands are in place if they all have dense rows of one dtype. Otherwise the dtype is f32, and
 * those that are not go through the scratch, as absent ones always do. */
typedef struct glu_blocks {
    ef_lines of[EF_GLU_SLOTS];
    int64_t rows, columns;
    int64_t gate_columns; /* a mask: 0 if one vector of an activated gate serves its whole row */
    bool writes_y;
} glu_blocks;

/* `vectors` vectors of `count` elements each, from row i and column j on. */
typedef struct place {
    int64_t i, j;
    int vectors, count;
} place;

/* The address of the place's vector k. What follows it is prefetched. */
EF_INLINE char *visit(ef_lines lines, ef_dtype dtype, place at, int64_t k) {
    char *address = ef_address(lines, dtype, at.i, at.j + k * EF_LANES);
    if (ef_starts_line(k)) ef_prefetch((uintptr_t)address + AHEAD_BYTES);
    return address;
}

EF_INLINE void load(ef_lines lines, ef_dtype dtype, place at, ef_vector *x) {
    EF_UNROLL for (int k = 0; k < at.vectors; k++) {
        x[k] = ef_read(visit(lines, dtype, at, k), dtype, at.count);
    }
}

EF_INLINE void store(ef_lines lines, ef_dtype dtype, place at, const ef_vector *x) {
    EF_UNROLL for (int k = 0; k < at.vectors; k++) {
        ef_write(visit(lines, dtype, at, k), dtype, at.count, x[k]);
    }
}

/* Every input is loaded before any output is stored, because they may be the same memory. */
EF_INLINE void advance(ef_activation activation, bool differentiates, ef_dtype dtype,
                       const glu_blocks *blocks, place at) {
    ef_vector value[EF_BUNDLE], gate[EF_BUNDLE], dy[EF_BUNDLE];
    ef_vector y[EF_BUNDLE], dvalue[EF_BUNDLE], dgate[EF_BUNDLE];
    load(blocks->of[EF_GLU_GATE], dtype, at, gate);
    load(blocks->of[EF_GLU_VALUE], dtype, at, value);
    if (differentiates) load(blocks->of[EF_GLU_DY], dtype, at, dy);
    EF_UNROLL for (int k = 0; k < at.vectors; k++) {
        const ef_vector activated = ef_activate(activation, gate[k]);
        y[k] = activated * value[k];
        if (!differentiates) continue;
        dvalue[k] = dy[k] * activated;
        dgate[k] = dy[k] * (value[k] * ef_slope(activation, gate[k]));
    }
    if (differentiates) store(blocks->of[EF_GLU_DVALUE], dtype, at, dvalue);
    if (differentiates) store(blocks->of[EF_GLU_DGATE], dtype, at, dgate);
    if (!differentiates || blocks->writes_y) store(blocks->of[EF_GLU_Y], dtype, at, y);
}

EF_INLINE void run_glu(ef_activation activation, bool differentiates, ef_dtype dtype,
                       glu_blocks blocks) {
    for (int64_t i = 0; i < blocks.rows; i++) {
        int64_t j = 0;
        for (; j + EF_BUNDLE_FLOATS <= blocks.columns; j += EF_BUNDLE_FLOATS)
            advance(activation, differentiates, dtype, &blocks, (place){i, j, EF_BUNDLE, EF_LANES});
        for (; j < blocks.columns; j += EF_LANES)
            advance(activation, differentiates, dtype, &blocks,
                    (place){i, j, 1, (int)ef_min(EF_LANES, blocks.columns - j)});
    }
}

EF_INLINE void dispatch_activation(ef_activation activation, bool differentiates, ef_dtype dtype,
                                   const glu_blocks *blocks) {
    switch (activation) {
#define RUN(constant)                                                                              \
    case constant: run_glu(constant, differentiates, dtype, *blocks); break;
        EF_ACTIVATIONS(RUN)
        RUN(EF_IDENTITY)
    default: __builtin_trap();
    }
}

/* A product of the place's vectors, times a shared gate or slope. */
EF_INLINE void multiply_at(ef_dtype dtype, const ef_lines *factors, int count, ef_vector shared,
                           ef_lines product, place at) {
    EF_UNROLL for (int k = 0; k < count; k++) {
        shared *= ef_read(ef_address(factors[k], dtype, at.i, at.j), dtype, at.count);
    }
    ef_write(ef_address(product, dtype, at.i, at.j), dtype, at.count, shared);
}

/* There is no latency to hide, so this leaves the order and the prefetching to the processor. */
EF_INLINE void multiply_shared(ef_dtype dtype, const glu_blocks *given, int output) {
    const glu_blocks blocks = *given;
    const ef_floats shared = ef_block_of_lines(blocks.of[EF_GLU_GATE]);
    const ef_lines factors[] = {blocks.of[output == EF_GLU_DVALUE ? EF_GLU_DY : EF_GLU_VALUE],
                                blocks.of[EF_GLU_DY]};
    const int count = output == EF_GLU_DGATE ? 2 : 1;
    for (int64_t i = 0; i < blocks.rows; i++) {
        const ef_real *const row = ef_row_of(shared, i);
        int64_t j = 0;
        for (; j + EF_LANES <= blocks.columns; j += EF_LANES)
            multiply_at(dtype, factors, count, ef_load(row + (j & blocks.gate_columns)),
                        blocks.of[output], (place){i, j, 1, EF_LANES});
        if (j < blocks.columns)
            multiply_at(dtype, factors, count, ef_load(row + (j & blocks.gate_columns)),
                        blocks.of[output], (place){i, j, 1, (int)(blocks.columns - j)});
    }
}

static bool is_in_place(const glu_plan *plan, int64_t slot) {
    const ef_matrix *matrix = &plan->matrices[slot];
    if (plan->joins_rows && matrix->row_stride != plan->grid.extents.columns) return false;
    return matrix->dtype == plan->dtype && matrix->column_stride == 1 && !plan->adds[slot];
}

/* Activates a broadcast gate at its own size or, for its gradient, takes its slopes. That gradient
 * is a sum, whose terms are a problem of their own, so no problem needs both. `held` is the part of
 * the gate that the scratch has. */
static void activate_gates(const glu_plan *plan, const ef_region *region,
                           ef_real (*scratch)[BLOCK_FLOATS], ef_region *held, glu_blocks *blocks) {
    const ef_matrix *gate = &plan->matrices[EF_GLU_GATE];
    const bool varies_down = gate->row_stride != 0, varies_along = gate->column_stride != 0;
    const ef_region own = {gate->batch_stride ? region->batch : 0, varies_down ? region->row : 0,
                           varies_along ? region->column : 0, varies_down ? region->rows : 1,
                           varies_along ? region->columns : 1};
    ef_real *const gates = scratch[EF_GLU_GATE];
    const int64_t stride = ef_padded(own.columns);
    blocks->of[EF_GLU_GATE] = ef_lines_of_floats((ef_floats){gates, varies_down ? stride : 0});
    blocks->gate_columns = varies_along ? -1 : 0;
    if (memcmp(&own, held, sizeof own) == 0) return;
    *held = own;
    ef_read_block(gate, &own, (ef_floats){gates, stride});
    const bool differentiates = ef_present(plan->matrices[EF_GLU_DGATE]);
    for (int64_t j = 0; j < own.rows * stride; j += EF_LANES) {
        const ef_vector x = varies_along ? ef_load(gates + j) : ef_splat(gates[j]);
        ef_store(gates + j,
                 differentiates ? ef_slope(plan->activation, x) : ef_activate(plan->activation, x));
    }
}

static void gate_region(const glu_plan *plan, const ef_region *region,
                        ef_real (*scratch)[BLOCK_FLOATS], ef_region *held) {
    const ef_matrix *matrices = plan->matrices;
    glu_blocks blocks = {.rows = region->rows,
                         .columns = region->columns,
                         .writes_y = ef_present(matrices[EF_GLU_Y])};
    if (plan->joins_rows) {
        blocks.columns *= blocks.rows;
        blocks.rows = 1;
    }
    const int64_t stride = plan->joins_rows ? region->columns : ef_padded(region->columns);
    ef_floats spares[EF_GLU_SLOTS];
    for (int64_t slot = 0; slot < EF_GLU_SLOTS; slot++) {
        spares[slot] = (ef_floats){scratch[slot], ef_present(matrices[slot]) ? stride : 0};
        blocks.of[slot] = ef_lines_of_floats(spares[slot]);
        if (slot == EF_GLU_GATE && plan->shares_gates)
            activate_gates(plan, region, scratch, held, &blocks);
        else if (is_in_place(plan, slot))
            blocks.of[slot] = ef_lines_of_matrix(&matrices[slot], region);
        else if (slot < EF_GLU_Y && ef_present(matrices[slot]) && plan->joins_rows)
            ef_read_block(&matrices[slot], region, spares[slot]);
        else if (slot < EF_GLU_Y && ef_present(matrices[slot]))
            blocks.of[slot] =
                ef_lines_of_floats(ef_view_block(&matrices[slot], region, spares[slot]));
    }
    if (plan->shares_gates && blocks.writes_y)
        EF_WITH_DTYPE(multiply_shared, plan->dtype, &blocks, EF_GLU_Y);
    else if (plan->shares_gates && ef_present(matrices[EF_GLU_DVALUE]))
        EF_WITH_DTYPE(multiply_shared, plan->dtype, &blocks, EF_GLU_DVALUE);
    else if (plan->shares_gates)
        EF_WITH_DTYPE(multiply_shared, plan->dtype, &blocks, EF_GLU_DGATE);
    else if (ef_present(matrices[EF_GLU_DY]))
        dispatch_activation(plan->activation, true, plan->dtype, &blocks);
    else
        dispatch_activation(plan->activation, false, plan->dtype, &blocks);
    for (int slot = EF_GLU_Y; slot < EF_GLU_SLOTS; slot++)
        if (ef_present(matrices[slot]) && !is_in_place(plan, slot))
            ef_deposit_block(&matrices[slot], plan->adds[slot], region, spares[slot]);
}

static void glu_work(const void *context, ef_worker *worker) {
    const glu_plan *plan = context;
    ef_region held = {0};
    while (ef_next_item(worker)) {
        const ef_region region = ef_region_of(&plan->grid, worker->item);
        gate_region(plan, &region, worker->scratch, &held);
    }
}

static bool gains_by_joining(const glu_plan *plan) {
    const ef_extents extents = plan->grid.extents;
    for (int slot = 0; slot < EF_GLU_SLOTS; slot++)
        if (ef_present(plan->matrices[slot]) && (uint64_t)plan->matrices[slot].column_stride > 1)
            return false;
    return extents.rows >= EF_LANES && extents.columns < 2 * (int64_t)EF_LANES &&
           4 * extents.columns <= 3 * ef_padded(extents.columns);
}

/* Whether any operand goes through it at its full size. */
static bool uses_scratch(const glu_plan *plan) {
    for (int slot = 0; slot < EF_GLU_SLOTS; slot++)
        if (ef_present(plan->matrices[slot]) && !is_in_place(plan, slot) &&
            !(slot == EF_GLU_GATE && plan->shares_gates))
            return true;
    return false;
}

void ef_cpu_glu(ef_call *call, const ef_glu_problem *problem) {
    ef_name_kernel(call, "glu_" EF_ISA_NAME);
    if (!ef_running(call)) return;
    glu_plan plan = {
        .matrices = {[EF_GLU_VALUE] = problem->value,
                     [EF_GLU_GATE] = problem->gate,
                     [EF_GLU_DY] = problem->dy,
                     [EF_GLU_Y] = problem->y,
                     [EF_GLU_DVALUE] = problem->dvalue,
                     [EF_GLU_DGATE] = problem->dgate},
        .adds = {[EF_GLU_DVALUE] = problem->add_dvalue, [EF_GLU_DGATE] = problem->add_dgate},
        .activation = problem->activation};
    ef_matrix *matrices[EF_GLU_SLOTS];
    for (int slot = 0; slot < EF_GLU_SLOTS; slot++) matrices[slot] = &plan.matrices[slot];
    plan.grid = ef_tile_elementwise(problem->extents, matrices, EF_GLU_SLOTS, BLOCK_FLOATS);
    const ef_extents extents = plan.grid.extents;
    plan.joins_rows = gains_by_joining(&plan);
    if (plan.joins_rows) /* the last row is stored as whole vectors */
        plan.grid =
            ef_make_grid(extents, (BLOCK_FLOATS - EF_LANES) / extents.columns, extents.columns);
    const ef_matrix *gate = &plan.matrices[EF_GLU_GATE];
    const int outputs =
        ef_present(problem->y) + ef_present(problem->dvalue) + ef_present(problem->dgate);
    plan.shares_gates = outputs == 1 && !plan.joins_rows &&
                        (gate->column_stride == 0 || (gate->row_stride == 0 && extents.rows > 1));
    plan.dtype = problem->value.dtype;
    if (uses_scratch(&plan)) plan.dtype = EF_REAL_DTYPE;
    /* Taller regions spread the set-up of a visit over more elements. */
    const bool wants_tall = !plan.joins_rows && (plan.shares_gates || plan.grid.across == 1);
    if (wants_tall && !uses_scratch(&plan))
        plan.grid = ef_make_grid(extents, ef_max(plan.grid.rows, TALL_ROWS), plan.grid.columns);
    ef_run_items(call, ef_count_elements(problem->extents), ef_count_regions(&plan.grid), glu_work,
                 &plan);
}
