/* activation(gate) * value and its two gradients, in one pass. */
#include "cpu/kernels/epilogue.h"
#include "cpu/kernels/lookahead.h"
#include "cpu/kernels/map.h"
#include "cpu/vector/functions.h"

enum { BLOCK_FLOATS = 1024 };

_Static_assert(sizeof(float[EF_GLU_SLOTS][BLOCK_FLOATS]) <= EF_STACK_SCRATCH,
               "a worker's scratch holds a block for each operand");

typedef struct glu_plan {
    ef_matrix matrices[EF_GLU_SLOTS];
    bool adds[EF_GLU_SLOTS];
    ef_activation activation;
    ef_grid grid;
} glu_plan;

/* Each operand is in place or in its part of the scratch; an absent one is always in the scratch.
 */
typedef struct glu_blocks {
    ef_floats of[EF_GLU_SLOTS];
    ef_stream fetched[EF_GLU_SLOTS];
    int64_t rows, columns;
    bool writes_y;
} glu_blocks;

EF_INLINE ef_vector load(const glu_blocks *blocks, int slot, int64_t i, int64_t j) {
    ef_prefetch_at(blocks->fetched[slot], i, j);
    return ef_load_up_to(ef_row_of(blocks->of[slot], i) + j, EF_F32, blocks->columns - j);
}

EF_INLINE void store(const glu_blocks *blocks, int slot, int64_t i, int64_t j, ef_vector x) {
    ef_prefetch_at(blocks->fetched[slot], i, j);
    ef_store_up_to(ef_row_of(blocks->of[slot], i) + j, EF_F32, blocks->columns - j, x);
}

/* Every input is loaded before any output is stored, because they may be the same memory. */
EF_INLINE void sweep(ef_activation activation, bool differentiates, glu_blocks blocks) {
    for (int64_t i = 0; i < blocks.rows; i++)
        for (int64_t j = 0; j < blocks.columns; j += EF_LANES) {
            const ef_vector value = load(&blocks, EF_GLU_VALUE, i, j),
                            gate = load(&blocks, EF_GLU_GATE, i, j);
            const ef_vector activated = ef_activate(activation, gate);
            if (differentiates) {
                const ef_vector dy = load(&blocks, EF_GLU_DY, i, j);
                const ef_vector slope = ef_slope(activation, gate);
                store(&blocks, EF_GLU_DVALUE, i, j, dy * activated);
                store(&blocks, EF_GLU_DGATE, i, j, dy * (value * slope));
            }
            if (!differentiates || blocks.writes_y)
                store(&blocks, EF_GLU_Y, i, j, activated * value);
        }
}

EF_INLINE void sweep_activation(ef_activation activation, bool differentiates,
                                const glu_blocks *blocks) {
    switch (activation) {
    case EF_SIGMOID: sweep(EF_SIGMOID, differentiates, *blocks); break;
    case EF_TANH: sweep(EF_TANH, differentiates, *blocks); break;
    case EF_RELU: sweep(EF_RELU, differentiates, *blocks); break;
    case EF_SILU: sweep(EF_SILU, differentiates, *blocks); break;
    case EF_HARDSWISH: sweep(EF_HARDSWISH, differentiates, *blocks); break;
    case EF_GELU: sweep(EF_GELU, differentiates, *blocks); break;
    case EF_GELU_TANH: sweep(EF_GELU_TANH, differentiates, *blocks); break;
    default: sweep(EF_IDENTITY, differentiates, *blocks); break;
    }
}

static void gate_region(const glu_plan *plan, const ef_region *region, const ef_region *next,
                        float *scratch) {
    const ef_matrix *matrices = plan->matrices;
    const bool differentiates = ef_present(matrices[EF_GLU_DY]);
    glu_blocks blocks = {.rows = region->rows,
                         .columns = region->columns,
                         .writes_y = ef_present(matrices[EF_GLU_Y])};
    for (int64_t slot = 0; slot < EF_GLU_SLOTS; slot++) {
        const ef_matrix *matrix = &matrices[slot];
        const ef_floats spare = {scratch + slot * BLOCK_FLOATS, ef_padded(region->columns)};
        if (slot < (differentiates ? EF_GLU_Y : EF_GLU_DY))
            blocks.of[slot] = ef_view_block(matrix, region, spare);
        else
            blocks.of[slot] = plan->adds[slot] ? spare : ef_block_or(matrix, region, spare);
        blocks.fetched[slot] = ef_stream_of(matrix, next);
    }
    if (differentiates)
        sweep_activation(plan->activation, true, &blocks);
    else
        sweep_activation(plan->activation, false, &blocks);
    for (int slot = EF_GLU_Y; slot < EF_GLU_SLOTS; slot++)
        if (ef_present(matrices[slot]) && (plan->adds[slot] || !ef_is_block(&matrices[slot])))
            ef_deposit_block(&matrices[slot], plan->adds[slot], region, blocks.of[slot]);
}

static void glu_work(const void *context, ef_worker *worker) {
    const glu_plan *plan = context;
    while (ef_next_item(worker)) {
        const ef_region region = ef_region_of(&plan->grid, worker->item);
        const ef_region next = ef_region_of(&plan->grid, ef_min(worker->item + 1, worker->end - 1));
        gate_region(plan, &region, &next, worker->scratch);
    }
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
    ef_run_items(call, ef_count_elements(problem->extents), ef_count_regions(&plan.grid), glu_work,
                 &plan);
}
