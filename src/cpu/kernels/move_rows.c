/* Gathers and scatters the rows of tokens, and scales them on the way. */
#include "core/loss_formula.h"
#include "cpu/kernels/epilogue.h"

static void move_piece(const ef_row_move *move, int64_t i, ef_region piece, ef_floats values) {
    const int64_t token = move->order[i];
    const bool reads = token >= 0 && ef_present(move->source);
    const float factor = token >= 0 ? ef_move_factor(move, i) : 0;
    piece.row = move->scatters ? i : token;
    if (reads) ef_read_block(&move->source, &piece, values);
    for (int64_t j = 0; j < piece.columns && (!reads || factor != 1); j += EF_LANES)
        ef_store(values.data + j, EF_F32,
                 reads ? ef_load(values.data + j, EF_F32) * factor : ef_splat(factor));
    piece.row = move->scatters ? token : i;
    ef_deposit_block(&move->destination, move->add, &piece, values);
}

static void work(const void *context, ef_worker *worker) {
    const ef_row_move *move = context;
    while (ef_next_item(worker)) {
        if (move->scatters && move->order[worker->item] < 0) continue;
        for (int64_t column = 0; column < move->columns; column += EF_BUFFER_FLOATS) {
            const ef_region piece = {.column = column,
                                     .rows = 1,
                                     .columns = ef_min(EF_BUFFER_FLOATS, move->columns - column)};
            move_piece(move, worker->item, piece, ef_block_in(worker->scratch, piece.columns));
        }
    }
}

void ef_cpu_move_rows(ef_call *call, const ef_row_move *move) {
    enum { CYCLES_PER_ROW = 64 };
    ef_run_items(call, move->rows * (CYCLES_PER_ROW + move->columns / 4), move->rows, work, move);
}
