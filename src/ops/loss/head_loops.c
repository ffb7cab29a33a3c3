#include "ops/loss/head_loops.h"

#include "ops/gemm.h"
#include "ops/gradients.h"

/* Some rows, and some classes. */
typedef struct tile {
    int64_t row, rows, column, columns;
} tile;

static ef_matrix take_rows(const ef_head_pass *at, int64_t rows, int64_t columns, ef_dtype dtype) {
    return ef_take_matrix(at->call, (ef_extents){1, rows, columns}, dtype);
}

enum { BULK_MULTIPLE = 64 };

/* How many of the classes that are left go into the next GEMM. The last few may get one of their
 * own; see ef_tuning.least_ragged_extent. */
static int64_t next_gemm_classes(const ef_head_pass *at, int64_t left) {
    const int64_t least = at->call->backend->tuning->least_ragged_extent;
    const bool splits = !at->fused && least > 0 && left >= least && left % 8 != 0;
    return ef_min(at->gemm_classes, splits ? left / BULK_MULTIPLE * BULK_MULTIPLE : left);
}

/* ---- The logits of a tile -------------------------------------------------------------------- */

static ef_row_move move_of(const ef_head_pass *at, tile part) {
    return (ef_row_move){
        .rows = part.rows, .columns = at->head->k, .order = at->loss.order + part.row};
}

/* Whether the host sees that every token counts, so that each row is the token of its own number. A
 * plan that then spares a copy still takes its workspace. */
static bool is_in_order(const ef_head_pass *at) {
    return at->call->backend->is_synchronous && ef_running(at->call) &&
           *at->loss.live == at->head->tokens;
}

static bool is_as_gathered(const ef_head_pass *at, ef_matrix copy) {
    const ef_matrix x = at->head->x;
    return is_in_order(at) && x.dtype == copy.dtype && x.column_stride == 1 &&
           x.row_stride == at->head->k && x.row_stride == copy.row_stride &&
           (uintptr_t)x.data % 16 == 0;
}

/* The rows may stay narrower than D, for the GEMM that gives the logits. */
static ef_matrix gather_x(const ef_head_pass *at, tile part) {
    const ef_dtype own = at->head->x.dtype;
    const bool stays = own == at->weight.dtype && ef_rounds_beside(at->call, own);
    ef_row_move move = move_of(at, part);
    move.source = at->head->x;
    move.destination = take_rows(at, part.rows, move.columns, stays ? own : at->dtype);
    if (is_as_gathered(at, move.destination)) {
        move.destination.data = ef_matrix_at(move.source, 0, part.row, 0).data;
        return move.destination;
    }
    move.live = at->live;
    move.all_live = at->loss.live;
    move.first_row = part.row;
    if (move.columns > 0) at->call->backend->move_rows(at->call, &move);
    return move.destination;
}

int64_t ef_logit_bytes(const ef_head_pass *at, int64_t columns, bool has_d) {
    if (at->fused)
        return at->call->backend->loss_scratch(at->call, &at->tokens, at->dtype, columns);
    const ef_dtype arithmetic = at->tokens.arithmetic;
    return has_d && at->dtype == arithmetic ? 0 : columns * ef_element_size(arithmetic);
}

/* Completes and runs `rows`, of which the tokens and what concerns the gradient are set. */
static void score(const ef_head_pass *at, tile part, ef_matrix x, ef_loss_rows *rows) {
    ef_call *call = at->call;
    const int64_t before = call->used, k = at->head->k;
    const ef_dtype arithmetic = at->tokens.arithmetic;
    rows->extents = (ef_extents){1, part.rows, part.columns};
    rows->first_class = at->head->first_class + part.column;
    rows->order = at->loss.order + part.row;
    rows->bias = ef_matrix_at(at->bias, 0, 0, part.column);
    ef_fused_loss fused = {.rows = *rows, .weight = ef_matrix_at(at->weight, 0, part.column, 0)};
    if (at->fused)
        fused.scratch = ef_take(
            call, part.rows * ef_logit_bytes(at, rows->lse_is_given ? 0 : part.columns, true));
    else
        rows->logits = rows->dlogits.dtype == arithmetic
                           ? rows->dlogits
                           : take_rows(at, part.rows, part.columns, arithmetic);

    const int64_t used = call->used;
    for (int64_t done = 0, columns; done < part.columns; done += columns) {
        columns = next_gemm_classes(at, part.columns - done);
        ef_gemm gemm = {{1, part.rows, columns}, k, x, .b = ef_matrix_at(fused.weight, 0, done, 0)};
        if (at->fused) {
            fused.first_column = done;
            gemm.b = ef_usable_operand(call, gemm.b, (ef_extents){1, columns, k}, at->dtype);
            gemm.fusion = EF_FUSE_LOSS;
            gemm.loss = &fused;
            gemm.live_rows = at->live;
            call->backend->gemm(call, &gemm);
        } else {
            gemm.epilogue = ef_into(ef_matrix_at(rows->logits, 0, 0, done));
            ef_run_gemm(call, &gemm);
        }
        call->used = used;
    }
    if (!at->fused) call->backend->cross_entropy(call, rows);
    call->used = before;
}

static ef_matrix uniform_column_of(const ef_head_pass *at, ef_matrix d) {
    return ef_matrix_at(d, 0, 0, ef_uniform_column(at->head->classes));
}

static void clear_column(ef_call *call, ef_matrix column, int64_t rows) {
    ef_copy(call, (ef_extents){1, rows, 1}, (ef_matrix){0}, column);
}

void ef_run_blocks(const ef_head_pass *at, int64_t step) {
    ef_call *call = at->call;
    const int64_t used = call->used;
    ef_loss_rows rows = {.tokens = at->tokens};
    for (int which = EF_TOKEN_DLOSS; which < EF_TOKEN_VECTORS; which++)
        rows.tokens.vectors[which] = (ef_matrix){0};
    for (int64_t row = 0; row < at->rows;
         row = ef_next_start(call, row, step, at->rows, EF_MEASURED_HEAD_STEPS)) {
        const tile part = {row, ef_min(step, at->rows - row), 0, at->head->classes};
        rows.dlogits = ef_matrix_at(at->saved, 0, row, 0);
        rows.scales = ef_matrix_at(at->saved_scales, 0, row, 0);
        const ef_matrix residuals = ef_matrix_at(at->saved_residuals, 0, row, 0);
        if (at->fused) rows.residuals = residuals;
        score(at, part, gather_x(at, part), &rows);
        /* Only a fused forward writes these, but a fused backward may read them. */
        if (!at->fused && ef_has_uniform_column(&at->tokens.rule, rows.dlogits.dtype))
            clear_column(call, uniform_column_of(at, rows.dlogits), part.rows);
        if (!at->fused && ef_present(residuals)) clear_column(call, residuals, part.rows);
        call->used = used;
    }
}

/* ---- Gradients ------------------------------------------------------------------------------- */

/* r times the rows of x, or times ones, divided by a unit that keeps them in range. */
typedef struct scaled_rows {
    ef_matrix rows;    /* optional */
    const float *unit; /* null: 1 */
} scaled_rows;

/* What a sweep holds while it is in a block. */
typedef struct block {
    const ef_sweep *walk;
    ef_matrix d;
    ef_matrix uniform;   /* D's uniform column, if it may not be all 0 */
    ef_matrix residuals; /* optional; see ef_target_residuals */
    ef_row_move scaling; /* a move of the block's rows that applies r */
    scaled_rows x, ones; /* for dweight and for dbias */
    const int32_t *live;
    ef_matrix dx_total, dweight_total, dbias_total;
} block;

/* f16 always needs a unit. So do the upstream gradients of saved exponentials: their rows have tiny
 * scales, whose product with a tiny gradient would underflow. If all share one, that is the unit.
 */
static scaled_rows gather_scaled(const ef_head_pass *at, const block *held, ef_matrix source,
                                 ef_matrix destination, int64_t columns) {
    ef_row_move move = held->scaling;
    move.source = source;
    move.destination = destination;
    move.columns = columns;
    const bool has_tiny_scales = ef_present(move.token_scales) && at->dtype != EF_F64 &&
                                 (at->fused || at->call->backend->is_synchronous);
    scaled_rows scaled = {destination, NULL};
    if (at->dtype == EF_F16 || (has_tiny_scales && move.token_scales.row_stride != 0)) {
        scaled.unit = move.unit = ef_take(at->call, sizeof *move.unit);
    } else if (has_tiny_scales) {
        scaled.unit = (const float *)(void *)move.token_scales.data;
        move.token_scales = (ef_matrix){0};
    }
    at->call->backend->move_rows(at->call, &move);
    return scaled;
}

/* Once the block's scales are known. `x` is its rows as they were gathered, if they were. */
static void scale_layer_inputs(const ef_head_pass *at, block *held, tile part, ef_matrix x) {
    const ef_head *head = at->head;
    if (ef_present(head->dweight.matrix) && head->k > 0)
        held->x = !ef_present(held->scaling.scales)
                      ? (scaled_rows){x, NULL}
                      : gather_scaled(at, held, head->x,
                                      take_rows(at, part.rows, head->k, at->dtype), head->k);
    if (ef_present(head->dbias.matrix))
        held->ones = gather_scaled(at, held, (ef_matrix){0},
                                   ef_take_vector(at->call, part.rows, at->dtype), 1);
}

/* Blocks have units of their own, so each share is multiplied by its unit before it is added.
 * `common` is an optional term of each of the share's classes, which only a GPU has. */
static ef_epilogue aim_at(const ef_head_pass *at, tile part, ef_matrix target, bool add,
                          ef_matrix total, ef_matrix common, const float *unit) {
    ef_epilogue share, epilogue;
    ef_aim_share(&(ef_share){target, total, add, part.row == 0, part.row + part.rows == at->rows},
                 1, NULL, &share);
    epilogue = ef_into(share.y);
    ef_add_op(&epilogue, EF_OP_ADD, common);
    if (unit && !at->call->backend->is_synchronous)
        ef_add_op(&epilogue, EF_OP_MULTIPLY, (ef_matrix){.data = (char *)unit, .dtype = EF_F32});
    else if (unit && ef_running(at->call))
        epilogue.scale = *unit;
    ef_append_epilogue(&epilogue, &share);
    return epilogue;
}

/* uniform^T factors, which every class gets, as a broadcast row. Absent if either is. */
static ef_matrix uniform_share(const ef_head_pass *at, const block *held, tile part,
                               ef_matrix factors, int64_t columns) {
    if (!ef_present(held->uniform) || !ef_present(factors)) return (ef_matrix){0};
    const ef_matrix share = take_rows(at, 1, columns, at->tokens.arithmetic);
    const ef_matrix a = ef_transposed(held->uniform), b = ef_transposed(factors);
    ef_run_gemm(at->call,
                &(ef_gemm){{1, 1, columns}, part.rows, a, b, ef_into(share), .live_k = held->live});
    return (ef_matrix){.data = share.data, .column_stride = columns > 1, .dtype = share.dtype};
}

static void add_to_layer(const ef_head_pass *at, const block *held, tile part) {
    const ef_head *head = at->head;
    const int64_t used = at->call->used;
    const int64_t k = ef_present(head->dweight.matrix) ? head->k : 0;
    const ef_matrix x = held->x.rows, ones = held->ones.rows;
    const ef_matrix common_dweight = uniform_share(at, held, part, x, k);
    const ef_matrix common_dbias = uniform_share(at, held, part, ones, 1);

    for (int64_t done = 0, columns; done < part.columns; done += columns) {
        columns = next_gemm_classes(at, part.columns - done);
        const int64_t column = part.column + done, in_sweep = column - held->walk->first_column;
        const ef_epilogue sums =
            aim_at(at, part, ef_matrix_at(head->dbias.matrix, 0, 0, column), head->dbias.add,
                   ef_matrix_at(held->dbias_total, 0, 0, in_sweep), common_dbias, held->ones.unit);
        ef_gemm gemm = {
            .extents = {1, columns, k},
            .k = part.rows,
            .a = ef_transposed(ef_matrix_at(held->d, 0, 0, done)),
            .b = ef_transposed(x),
            .epilogue = aim_at(at, part, ef_matrix_at(head->dweight.matrix, 0, column, 0),
                               head->dweight.add, ef_matrix_at(held->dweight_total, 0, in_sweep, 0),
                               common_dweight, held->x.unit),
            .live_k = held->live,
            .a_sums = ef_present(ones) ? &sums : NULL,
            .a_sum_weights = ef_transposed(ones)};
        /* The ragged end is slow too, unless it is contiguous along the tokens. */
        if (done > 0 && columns < BULK_MULTIPLE && !at->fused)
            gemm.a = ef_copy_of(at->call, gemm.a, (ef_extents){1, columns, part.rows}, at->dtype);
        ef_run_gemm(at->call, &gemm);
    }
    at->call->used = used;
}

/* Starts the total with the uniform column times the sum of the weight's rows. */
static void start_with_uniform(const ef_head_pass *at, const block *held, tile part) {
    ef_call *call = at->call;
    const int64_t used = call->used, classes = at->head->classes, k = at->head->k;
    ef_matrix sum = take_rows(at, 1, k, at->tokens.arithmetic), uniform = held->uniform;
    ef_reduce(call, (ef_extents){1, classes, k}, (ef_extents){1, 1, k}, at->weight, ef_into(sum));
    sum.row_stride = uniform.column_stride = 0;
    ef_map outer = {{1, part.rows, k}, sum, ef_into(held->dx_total)};
    ef_add_op(&outer.epilogue, EF_OP_MULTIPLY, uniform);
    call->backend->map(call, &outer);
    call->used = used;
}

static void add_to_dx(const ef_head_pass *at, block *held, tile part) {
    const ef_head *head = at->head;
    if (!ef_present(held->dx_total))
        held->dx_total = take_rows(at, part.rows, head->k, at->tokens.arithmetic);
    if (ef_present(held->uniform)) start_with_uniform(at, held, part);
    /* The general GEMM's workspace would depend on where it writes. */
    const bool needs_move = !is_in_order(at) || !at->fused || ef_present(held->scaling.scales);
    for (int64_t done = 0, columns; done < part.columns; done += columns) {
        columns = next_gemm_classes(at, part.columns - done);
        const int64_t column = part.column + done;
        ef_gemm gemm = {.extents = {1, part.rows, head->k},
                        .k = columns,
                        .a = ef_matrix_at(held->d, 0, 0, done),
                        .b = ef_transposed(ef_matrix_at(at->weight, 0, column, 0)),
                        .epilogue = ef_into(held->dx_total),
                        .live_rows = held->live};
        if (column > 0 || ef_present(held->uniform))
            ef_add_op(&gemm.epilogue, EF_OP_ADD, held->dx_total);
        if (!needs_move && column + columns == head->classes)
            ef_aim(&gemm.epilogue,
                   (ef_target){ef_matrix_at(head->dx.matrix, 0, part.row, 0), head->dx.add});
        ef_run_gemm(at->call, &gemm);
    }
    if (!needs_move || part.column + part.columns < head->classes) return;

    ef_row_move move = held->scaling;
    move.source = held->dx_total;
    move.destination = head->dx.matrix;
    move.scatters = true;
    move.add = head->dx.add;
    move.target = (ef_target_residuals){held->residuals, at->tokens.vectors[EF_TOKEN_TARGET],
                                        at->weight,      head->first_class,
                                        head->classes,   {0}};
    if (held->walk->origin != EF_RECOMPUTED && ef_present(move.scales)) move.target.d = held->d;
    at->call->backend->move_rows(at->call, &move);
}

/* Gives the block the D that the forward has saved. A fused one skips the rows of ignored tokens,
 * so they may hold anything. Under force_general they meet GEMMs that cannot skip them. */
static void hold_saved(const ef_head_pass *at, block *held) {
    held->d = at->saved;
    held->scaling.scales = at->saved_scales;
    held->scaling.token_scales = at->tokens.vectors[EF_TOKEN_DLOSS];
    held->residuals = at->saved_residuals;
    held->live = at->live ? at->loss.live : NULL;
    if (!at->tokens.rule.ignores || at->call->backend->is_synchronous ||
        !at->call->exec.force_general)
        return;
    ef_row_move clearing = {at->rows, at->head->classes, at->loss.order, .destination = held->d,
                            .only_clears = true};
    at->call->backend->move_rows(at->call, &clearing);
    if (!ef_has_uniform_column(&at->tokens.rule, at->dtype)) return;
    clearing.destination = uniform_column_of(at, held->d);
    clearing.columns = 1;
    at->call->backend->move_rows(at->call, &clearing);
}

/* Gives it room for a D that is yet to be computed. */
static void hold_room(const ef_head_pass *at, block *held, int64_t rows) {
    const ef_sweep *walk = held->walk;
    const int64_t columns =
        walk->origin == EF_WITH_LOSS ? ef_stored_columns(at) : walk->column_step;
    held->d = take_rows(at, rows, columns, at->dtype);
    if (ef_has_scales(at, walk->origin))
        held->scaling.scales = ef_take_vector(at->call, rows, at->tokens.arithmetic);
    if (walk->for_x && ef_has_residuals(at, walk->origin)) {
        held->residuals = ef_take_vector(at->call, rows, EF_F32);
        if (!at->fused || walk->origin == EF_RECOMPUTED)
            clear_column(at->call, held->residuals, rows);
    }
    held->live = at->live;
}

static void run_block(const ef_head_pass *at, block held, tile part) {
    const ef_sweep *walk = held.walk;
    ef_matrix x = {0};
    held.scaling = move_of(at, part);
    if (walk->origin == EF_FROM_SAVED) {
        hold_saved(at, &held);
    } else {
        x = gather_x(at, part);
        hold_room(at, &held, part.rows);
    }
    const bool may_be_split =
        walk->origin == EF_FROM_SAVED || (walk->origin == EF_WITH_LOSS && at->fused);
    if (may_be_split && ef_splits_uniform(&at->tokens.rule, at->dtype, part.rows, at->head->k))
        held.uniform = uniform_column_of(at, held.d);

    for (int64_t done = 0; done < walk->columns;
         done = ef_next_start(at->call, done, walk->column_step, walk->columns,
                              EF_MEASURED_HEAD_STEPS)) {
        part.column = walk->first_column + done;
        part.columns = ef_min(walk->column_step, walk->columns - done);
        if (walk->origin != EF_FROM_SAVED)
            score(at, part, x,
                  &(ef_loss_rows){.tokens = at->tokens,
                                  .dlogits = held.d,
                                  .scales = held.scaling.scales,
                                  .residuals = held.residuals,
                                  .lse_is_given = walk->origin == EF_RECOMPUTED});
        const int64_t used = at->call->used;
        if (walk->for_layer && done == 0) scale_layer_inputs(at, &held, part, x);
        if (walk->for_layer) add_to_layer(at, &held, part);
        /* With a single chunk, dx can have their room. */
        if (part.columns == walk->columns) at->call->used = used;
        if (walk->for_x) add_to_dx(at, &held, part);
    }
}

void ef_run_sweep(const ef_head_pass *at, const ef_sweep *walk) {
    const ef_head *head = at->head;
    const int64_t before = at->call->used;
    const bool sums_blocks = walk->for_layer && walk->row_step < at->rows;
    block held = {.walk = walk};
    if (sums_blocks && ef_needs_total(at, head->dweight))
        held.dweight_total = take_rows(at, walk->columns, head->k, at->tokens.arithmetic);
    if (sums_blocks && ef_needs_total(at, head->dbias))
        held.dbias_total = take_rows(at, 1, walk->columns, at->tokens.arithmetic);

    const int64_t used = at->call->used;
    for (int64_t row = 0; row < at->rows;
         row = ef_next_start(at->call, row, walk->row_step, at->rows, EF_MEASURED_HEAD_STEPS)) {
        run_block(at, held, (tile){.row = row, .rows = ef_min(walk->row_step, at->rows - row)});
        at->call->used = used;
    }
    at->call->used = before;
}
