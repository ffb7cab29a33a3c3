/* Gathers and scatters the rows of tokens, and scales them on the way. */
#include "cpu/kernels/epilogue.h"
#include "math/loss_formula.h"

/* Of the rows from `first` on, as many as have consecutive tokens, or none of which has one. */
static int64_t count_run(const ef_row_move *move, int64_t first, int64_t end) {
    const int64_t token = ef_moved_token(move, first);
    int64_t i = first + 1;
    while (i < end && ef_moved_token(move, i) == (token < 0 ? token : token + (i - first))) i++;
    return i - first;
}

/* `run` is such a run. */
static void move_run(const ef_row_move *move, ef_region run, ef_floats spare) {
    const int64_t first = run.row, token = ef_moved_token(move, first);
    const bool reads = token >= 0 && ef_present(move->source);
    const ef_real unit = move->unit ? *move->unit : 1;
    ef_region from = run, to = run;
    (move->scatters ? &to : &from)->row = token;
    const ef_floats values = reads ? ef_view_block(&move->source, &from, spare) : spare;
    const ef_floats results = move->add ? spare : ef_block_or(&move->destination, &to, spare);
    for (int64_t i = run.rows - 1; i >= 0; i--) { /* a broadcast source is in the first row */
        const ef_vector own = ef_splat(token >= 0 ? ef_row_scale(move, first + i) : 0);
        const ef_real upstream = token >= 0 ? ef_token_scale(move, first + i) / unit : 0;
        for (int64_t j = 0, left = run.columns; left > 0; j += EF_LANES, left -= EF_LANES)
            ef_store_up_to(ef_row_of(results, i) + j, left,
                           (reads ? ef_load_up_to(ef_row_of(values, i) + j, left) * own : own) *
                               upstream);
    }
    if (results.data == spare.data) ef_deposit_block(&move->destination, move->add, &to, spare);
}

typedef struct move_plan {
    const ef_row_move *move;
    ef_grid grid;
} move_plan;

static void work(const void *context, ef_worker *worker) {
    const move_plan *plan = context;
    const ef_row_move *move = plan->move;
    while (ef_next_item(worker)) {
        ef_region run = ef_region_of(&plan->grid, worker->item);
        for (const int64_t end = run.row + run.rows; run.row < end; run.row += run.rows) {
            run.rows = count_run(move, run.row, end);
            if (!move->scatters || move->order[run.row] >= 0)
                move_run(move, run, ef_block_in(worker->scratch, run.columns));
        }
    }
}

/* Scales that are not finite have no say, since nothing can save their rows. */
static float find_unit(const ef_row_move *move) {
    ef_real largest = 0;
    for (int64_t i = 0; i < move->rows && move->order[i] >= 0; i++) {
        const ef_real scale = EF_REAL(fabs)(ef_token_scale(move, i));
        if (isfinite(scale) && scale > largest) largest = scale;
    }
    return ef_unit_for((float)largest, 0);
}

void ef_cpu_move_rows(ef_call *call, const ef_row_move *move) {
    enum { CYCLES_PER_ROW = 16 };
    if (move->rows == 0 || move->columns == 0) return;
    if (move->unit && ef_running(call)) *move->unit = find_unit(move);
    const int64_t columns = ef_min(ef_padded(move->columns), EF_BUFFER_FLOATS);
    const move_plan plan = {move, ef_make_grid((ef_extents){1, move->rows, move->columns},
                                               EF_BUFFER_FLOATS / columns, columns)};
    ef_run_items(call, move->rows * (CYCLES_PER_ROW + move->columns / 4),
                 ef_count_regions(&plan.grid), work, &plan);
}
