/* ef_embedding: a gather by `move_rows`. */
#include <inttypes.h>

#include "backend/backend.h"
#include "core/operands.h"

enum { INDICES, Y, WEIGHT, SLOTS };

typedef struct problem {
    ef_space space; /* of the slots before the weight */
    ef_matrix weight;
    int64_t words;
} problem;

/* A move has no batch, and no more rows than a grid is sure to cover. */
static ef_block first_block(const ef_space *space) {
    enum { MOST_ROWS = 1 << 24 };
    const ef_extents whole = ef_space_extents(space);
    return ef_first_block(space, (ef_extents){1, ef_min(whole.rows, MOST_ROWS), whole.columns});
}

static ef_row_move move_of(const ef_call *call, const problem *all, const ef_block *block) {
    const ef_matrix indices = ef_part_of(block, &all->space.views[INDICES]);
    return (ef_row_move){.rows = block->extents.rows,
                         .columns = block->extents.columns,
                         .source = all->weight,
                         .destination = ef_part(block, Y),
                         .lookup = {{indices.data, indices.row_stride, indices.dtype},
                                    all->words,
                                    ef_alarm_of(call)}};
}

static void check_indices(ef_call *call, const problem *all) {
    for (ef_block block = first_block(&all->space); block.valid; ef_next_block(call, &block)) {
        const ef_row_move move = move_of(call, all, &block);
        for (int64_t i = 0; i < move.rows; i++) {
            const int64_t index = ef_integer_at(move.lookup.indices, i);
            if (index >= 0 && index < all->words) continue;
            ef_refuse(call, "indices has %" PRId64 ", but weight has %" PRId64 " rows", index,
                      all->words);
            return;
        }
    }
}

static void plan(ef_call *call, const void *untyped) {
    const problem *all = untyped;
    if (ef_has_no_elements(&all->space)) return;
    for (ef_block block = first_block(&all->space); block.valid; ef_next_block(call, &block)) {
        const ef_row_move move = move_of(call, all, &block);
        call->backend->move_rows(call, &move);
    }
}

ef_status ef_embedding(const ef_embedding_args *given, const ef_exec *exec) {
    ef_call call;
    ef_embedding_args args;
    ef_begin(&call, __func__, exec, given, &args, sizeof args);
    const ef_operand operands[SLOTS] = {
        [INDICES] = {"indices", args.indices, "M", EF_REQUIRED | EF_DEFINES | EF_INDICES},
        [Y] = {"y", args.y, "MK", EF_REQUIRED | EF_OUTPUT},
        [WEIGHT] = {"weight", args.weight, "VK", EF_REQUIRED | EF_DEFINES},
    };
    ef_named_axes named;
    problem all;
    if (!ef_bind_named(&call, operands, SLOTS, &named) ||
        !ef_lay_out(&call, operands, WEIGHT, &named, named.extents['K'], &all.space))
        return call.status;
    ef_fold_by_strides(&all.space, Y, false);
    all.weight = ef_matrix_of(args.weight);
    all.words = named.extents['V'];
    if (ef_host_reads(&call) && !ef_has_no_elements(&all.space)) check_indices(&call, &all);
    return ef_run(&call, plan, &all);
}
