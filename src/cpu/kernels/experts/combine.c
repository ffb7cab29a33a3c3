/* Sums each token's sorted rows, in the order of its choices. */
#include "cpu/kernels/epilogue.h"

typedef struct combine_plan {
    const ef_combination *problem;
    ef_grid grid;
} combine_plan;

/* For row i of the region, and sorted rows of this dtype. */
EF_INLINE void sum_choices(ef_dtype dtype, const ef_combination *problem, const ef_region *region,
                           int64_t i, ef_real *sums) {
    const int64_t token = region->row + i;
    const int32_t *rows =
        problem->pair_rows + (region->batch * problem->extents.rows + token) * problem->choices;
    for (int64_t j = 0; j < region->columns; j += EF_LANES) ef_store(sums + j, ef_zero());
    for (int64_t choice = 0; choice < problem->choices; choice++) {
        if (rows[choice] == EF_NO_ROW) continue;
        const ef_matrix *weights = &problem->weights;
        const ef_vector weight = ef_splat(
            ef_present(*weights)
                ? ef_get(ef_element(weights, region->batch, token, choice), weights->dtype, 0)
                : 1);
        const char *row = ef_element(&problem->sorted, 0, rows[choice], region->column);
        for (int64_t j = 0; j < region->columns; j += EF_LANES) {
            const ef_vector terms =
                ef_read(row + j * ef_element_size(dtype), dtype, region->columns - j);
            ef_store(sums + j, ef_fma(terms, weight, ef_load(sums + j)));
        }
    }
}

static void work(const void *context, ef_worker *worker) {
    const combine_plan *plan = context;
    while (ef_next_item(worker)) {
        const ef_region region = ef_region_of(&plan->grid, worker->item);
        const ef_floats sums = ef_block_in(worker->scratch, region.columns);
        for (int64_t i = 0; i < region.rows; i++)
            EF_WITH_DTYPE(sum_choices, plan->problem->sorted.dtype, plan->problem, &region, i,
                          ef_row_of(sums, i));
        ef_deposit_block(&plan->problem->y, plan->problem->add, &region, sums);
    }
}

void ef_cpu_combine(ef_call *call, const ef_combination *problem) {
    ef_name_kernel(call, "combine_" EF_ISA_NAME);
    const int64_t columns = ef_min(ef_padded(problem->extents.columns), EF_BUFFER_FLOATS);
    const combine_plan plan = {problem,
                               ef_make_grid(problem->extents, EF_BUFFER_FLOATS / columns, columns)};
    ef_run_items(call, ef_times(ef_count_elements(problem->extents), 1 + problem->choices) / 4,
                 ef_count_regions(&plan.grid), work, &plan);
}
