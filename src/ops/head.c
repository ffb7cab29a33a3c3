/* The tokens that count are gathered into rows. Every plan for the gradients then finds a matrix D
 * and a scale r for each of its rows, such that the logits' gradient is r * D, and ends with
 *     dx = r * (D weight),     dweight = D^T (r * x),     dbias = D^T r.
 * D comes from `saved`, from the product that also gives the loss, or from one more product. */
#include "ops/head.h"

#include <inttypes.h>

#include "ops/multiply.h"
#include "ops/shares.h"

#define MEBIBYTE (INT64_C(1) << 20)

/* Where a plan stands. */
typedef struct pass {
    ef_call *call;
    const ef_head *head;
    ef_loss_pass loss;
    ef_tokens tokens;
    ef_matrix weight, bias;
    int64_t piece;  /* the classes in one product: all, unless it has to copy their weights */
    ef_dtype dtype; /* of the gathered rows and of D */
    bool fused;     /* the logits stay in the product's registers */
    int64_t rows;   /* those of the order that need looking at */
    int32_t *live;  /* if fused: how many of the current block do */
    float *unit;    /* for f16: what r * x has been divided by */
    ef_matrix saved, saved_scales;
} pass;

/* Some rows, and some classes. */
typedef struct tile {
    int64_t row, rows, column, columns;
} tile;

/* Measuring needs only a first, a middle and a last step. */
static int64_t next_start(const ef_call *call, int64_t start, int64_t step, int64_t end) {
    if (ef_running(call) || start == 0) return start + step;
    return ef_max(start + step, (end - 1) / step * step);
}

static ef_matrix take_rows(const pass *at, int64_t rows, int64_t columns, ef_dtype dtype) {
    return ef_take_matrix(at->call, (ef_extents){1, rows, columns}, dtype);
}

/* ---- The logits of a tile -------------------------------------------------------------------- */

static ef_row_move move_of(const pass *at, tile part) {
    return (ef_row_move){
        .rows = part.rows, .columns = at->head->depth, .order = at->loss.order + part.row};
}

static ef_matrix gather_x(const pass *at, tile part) {
    ef_row_move move = move_of(at, part);
    move.source = at->head->x;
    move.destination = take_rows(at, part.rows, move.columns, at->dtype);
    move.live = at->live;
    move.all_live = at->loss.live;
    move.first_row = part.row;
    if (move.columns > 0) at->call->backend->move_rows(at->call, &move);
    return move.destination;
}

/* For the logits of one token and `columns` classes, besides any D. */
static int64_t logit_bytes(const pass *at, int64_t columns, bool has_d) {
    if (at->fused)
        return at->call->backend->loss_scratch(at->call, &at->tokens, at->dtype, columns);
    const ef_dtype arithmetic = at->tokens.arithmetic;
    return has_d && at->dtype == arithmetic ? 0 : columns * ef_element_size(arithmetic);
}

/* Completes and runs `rows`, of which the tokens and what concerns the gradient are set. */
static void score(const pass *at, tile part, ef_matrix x, ef_loss_rows *rows) {
    ef_call *call = at->call;
    const int64_t before = call->used, depth = at->head->depth;
    const ef_dtype arithmetic = at->tokens.arithmetic;
    rows->extents = (ef_extents){1, part.rows, part.columns};
    rows->first_class = at->head->first_class + part.column;
    rows->order = at->loss.order + part.row;
    rows->bias = ef_matrix_at(at->bias, 0, 0, part.column);
    ef_loss_product fused = {*rows, depth, x, ef_matrix_at(at->weight, 0, part.column, 0),
                             .live = at->live};
    if (at->fused)
        fused.scratch =
            ef_take(call, part.rows * logit_bytes(at, rows->lse_is_given ? 0 : part.columns, true));
    else
        rows->logits = rows->dlogits.dtype == arithmetic
                           ? rows->dlogits
                           : take_rows(at, part.rows, part.columns, arithmetic);

    const int64_t used = call->used;
    for (int64_t done = 0; done < part.columns;
         done = next_start(call, done, at->piece, part.columns)) {
        const int64_t columns = ef_min(at->piece, part.columns - done);
        const ef_matrix piece = ef_matrix_at(fused.weight, 0, done, 0);
        if (at->fused) {
            fused.first_column = done;
            fused.columns = columns;
            fused.b = ef_usable_operand(call, piece, (ef_extents){1, columns, depth}, at->dtype);
            call->backend->loss_product(call, &fused);
        } else {
            const ef_epilogue plain = {.scale = 1, .y = ef_matrix_at(rows->logits, 0, 0, done)};
            ef_multiply(call,
                        &(ef_product){{1, part.rows, columns}, depth, x, piece, .epilogue = plain});
        }
        call->used = used;
    }
    if (!at->fused) call->backend->cross_entropy(call, rows);
    call->used = before;
}

/* ---- Gradients ------------------------------------------------------------------------------- */

typedef enum origin { SAVED, WITH_LOSS, RECOMPUTED } origin;

/* A walk over all rows and some classes: block of rows by block, and in each, chunk by chunk. */
typedef struct sweep {
    origin origin;
    int64_t first_column, columns;
    int64_t row_step, column_step;
    bool for_x, for_layer; /* dx; dweight and dbias */
} sweep;

/* What a sweep holds while it is in a block. */
typedef struct block {
    const sweep *walk;
    ef_matrix d;
    ef_row_move scaling; /* a move of the block's rows that applies r */
    const int32_t *live;
    ef_matrix dx_total, dweight_total, dbias_total;
} block;

static bool has_scales(const pass *at, origin from) {
    return from == SAVED || at->dtype == EF_F16 || (at->fused && from == WITH_LOSS);
}

static ef_matrix gather_scaled(const pass *at, const block *held, ef_matrix source,
                               ef_matrix destination, int64_t columns) {
    ef_row_move move = held->scaling;
    move.source = source;
    move.destination = destination;
    move.columns = columns;
    move.unit = at->unit;
    if (columns > 0) at->call->backend->move_rows(at->call, &move);
    return destination;
}

/* Blocks have units of their own, so each share is multiplied by its unit before it is added. */
static ef_epilogue aim_at(const pass *at, tile part, ef_matrix target, bool add, ef_matrix total) {
    ef_epilogue share, epilogue;
    ef_aim_share(&(ef_share){target, total, add, part.row == 0, part.row + part.rows == at->rows},
                 1, NULL, &share);
    epilogue = (ef_epilogue){.scale = 1, .y = share.y};
    if (at->unit)
        ef_add_step(&epilogue, EF_STEP_MULTIPLY,
                    (ef_matrix){.data = (char *)at->unit, .dtype = EF_F32});
    for (int i = 0; i < share.step_count; i++)
        epilogue.steps[epilogue.step_count++] = share.steps[i];
    return epilogue;
}

static void add_to_layer(const pass *at, const block *held, tile part, ef_matrix x) {
    const ef_head *head = at->head;
    const int64_t used = at->call->used, in_sweep = part.column - held->walk->first_column;
    ef_product product = {.extents = {1, part.columns, 0},
                          .depth = part.rows,
                          .a = ef_transposed(held->d),
                          .live_depth = held->live};
    if (ef_present(head->dweight.matrix)) {
        if (ef_present(held->scaling.scales))
            x = gather_scaled(at, held, head->x, take_rows(at, part.rows, head->depth, at->dtype),
                              head->depth);
        product.extents.columns = head->depth;
        product.b = ef_transposed(x);
        product.epilogue =
            aim_at(at, part, ef_matrix_at(head->dweight.matrix, 0, part.column, 0),
                   head->dweight.add, ef_matrix_at(held->dweight_total, 0, in_sweep, 0));
    }
    ef_epilogue sums;
    if (ef_present(head->dbias.matrix)) {
        sums = aim_at(at, part, ef_matrix_at(head->dbias.matrix, 0, 0, part.column),
                      head->dbias.add, ef_matrix_at(held->dbias_total, 0, 0, in_sweep));
        product.a_sums = &sums;
        product.a_sum_weights = ef_transposed(gather_scaled(
            at, held, (ef_matrix){0}, ef_take_vector(at->call, part.rows, at->dtype), 1));
    }
    ef_multiply(at->call, &product);
    at->call->used = used;
}

static void add_to_dx(const pass *at, block *held, tile part) {
    const ef_head *head = at->head;
    if (!ef_present(held->dx_total))
        held->dx_total = take_rows(at, part.rows, head->depth, at->tokens.arithmetic);
    for (int64_t done = 0; done < part.columns;
         done = next_start(at->call, done, at->piece, part.columns)) {
        const int64_t column = part.column + done;
        ef_product product = {.extents = {1, part.rows, head->depth},
                              .depth = ef_min(at->piece, part.columns - done),
                              .a = ef_matrix_at(held->d, 0, 0, done),
                              .b = ef_transposed(ef_matrix_at(at->weight, 0, column, 0)),
                              .epilogue = {.scale = 1, .y = held->dx_total},
                              .live_rows = held->live};
        if (column > 0) ef_add_step(&product.epilogue, EF_STEP_ADD, held->dx_total);
        ef_multiply(at->call, &product);
    }
    if (part.column + part.columns < head->classes) return;

    ef_row_move move = held->scaling;
    move.source = held->dx_total;
    move.destination = head->dx.matrix;
    move.scatters = true;
    move.add = head->dx.add;
    at->call->backend->move_rows(at->call, &move);
}

static void run_block(const pass *at, block held, tile part) {
    const sweep *walk = held.walk;
    ef_matrix x = {0};
    held.scaling = move_of(at, part);
    if (walk->origin == SAVED) {
        held.d = at->saved;
        held.scaling.scales = at->saved_scales;
        held.scaling.token_scales = at->tokens.vectors[EF_TOKEN_DLOSS];
        held.live = at->fused ? at->loss.live : NULL;
    } else {
        x = gather_x(at, part);
        held.d = take_rows(at, part.rows, walk->column_step, at->dtype);
        if (has_scales(at, walk->origin))
            held.scaling.scales = ef_take_vector(at->call, part.rows, at->tokens.arithmetic);
        held.live = at->live;
    }

    for (int64_t done = 0; done < walk->columns;
         done = next_start(at->call, done, walk->column_step, walk->columns)) {
        part.column = walk->first_column + done;
        part.columns = ef_min(walk->column_step, walk->columns - done);
        if (walk->origin != SAVED)
            score(at, part, x,
                  &(ef_loss_rows){.tokens = at->tokens,
                                  .dlogits = held.d,
                                  .scales = held.scaling.scales,
                                  .lse_is_given = walk->origin == RECOMPUTED});
        if (walk->for_layer) add_to_layer(at, &held, part, x);
        if (walk->for_x) add_to_dx(at, &held, part);
    }
}

static bool needs_total(const pass *at, ef_head_gradient gradient) {
    return ef_present(gradient.matrix) && gradient.matrix.dtype != at->tokens.arithmetic;
}

static void run_sweep(const pass *at, const sweep *walk) {
    const ef_head *head = at->head;
    const int64_t before = at->call->used;
    const bool sums_blocks = walk->for_layer && walk->row_step < at->rows;
    block held = {.walk = walk};
    if (sums_blocks && needs_total(at, head->dweight))
        held.dweight_total = take_rows(at, walk->columns, head->depth, at->tokens.arithmetic);
    if (sums_blocks && needs_total(at, head->dbias))
        held.dbias_total = take_rows(at, 1, walk->columns, at->tokens.arithmetic);

    const int64_t used = at->call->used;
    for (int64_t row = 0; row < at->rows;
         row = next_start(at->call, row, walk->row_step, at->rows)) {
        run_block(at, held, (tile){.row = row, .rows = ef_min(walk->row_step, at->rows - row)});
        at->call->used = used;
    }
    at->call->used = before;
}

/* ---- Fitting the memory ---------------------------------------------------------------------- */

static int64_t x_bytes(const pass *at) { return at->head->depth * ef_element_size(at->dtype); }

/* What the plan's own matrices may take. The rest of a limit is for the products' scratch. */
static int64_t find_budget(const pass *at) {
    const ef_call *call = at->call;
    const int64_t usual = call->backend->block_bytes;
    if (!call->exec.max_workspace) return ef_min(32 * usual, 5632 * MEBIBYTE);
    const size_t limit = call->exec.max_workspace;
    const int64_t left = (limit < (size_t)EF_MAX_BYTES ? (int64_t)limit : EF_MAX_BYTES) -
                         call->used - call->saved_bytes -
                         (at->piece < at->head->classes ? at->piece * x_bytes(at) : 0);
    const int64_t budget = ef_max(left - ef_min(left / 8, usual / 16), 0);
    return call->block_bytes < usual ? ef_min(budget, 64 * call->block_bytes) : budget;
}

/* The size of even steps through `extent` that are no longer than `most`, in whole units of the
 * larger size if those fit, and at least one of the smaller. */
static int64_t even_step(int64_t extent, int64_t most, int64_t large_unit, int64_t small_unit) {
    if (most >= extent) return extent;
    const int64_t unit = most >= large_unit ? large_unit : small_unit;
    const int64_t steps = ef_divide_up(extent, ef_max(most / unit, 1) * unit);
    return ef_min(ef_round_up(ef_divide_up(extent, steps), unit), extent);
}

/* Blocks are whole groups of live rows, or smaller than one. */
static int64_t fit_rows(const pass *at, int64_t budget, int64_t row_bytes) {
    return even_step(at->rows, budget / ef_max(row_bytes, 1), EF_LIVE_ROWS, 4);
}

/* Chunks are whole tiles of any width, or at least start where the weight is aligned. */
enum { LEAST_COLUMNS = 32 };

static int64_t fit_columns(int64_t columns, int64_t budget, int64_t column_bytes) {
    return even_step(columns, budget / column_bytes, EF_LOSS_TILES, LEAST_COLUMNS);
}

static int64_t total_bytes(const pass *at) {
    return at->head->depth * ef_element_size(at->tokens.arithmetic);
}

/* What a sweep holds for each row, whatever its classes. */
static int64_t row_bytes(const pass *at, const sweep *walk) {
    return x_bytes(at) * (1 + (walk->for_layer && has_scales(at, walk->origin))) +
           (walk->for_x ? total_bytes(at) : 0) + logit_bytes(at, 0, true);
}

static int64_t element_bytes(const pass *at) {
    return ef_element_size(at->dtype) + (at->fused ? 0 : logit_bytes(at, 1, true));
}

static sweep whole_sweep(const pass *at, origin from) {
    const ef_head *head = at->head;
    return (sweep){.origin = from,
                   .columns = head->classes,
                   .row_step = at->rows,
                   .column_step = head->classes,
                   .for_x = ef_present(head->dx.matrix) && head->depth > 0,
                   .for_layer = ef_present(head->dweight.matrix) || ef_present(head->dbias.matrix)};
}

/* For the totals of a sweep of several blocks, for each class. */
static int64_t class_bytes(const pass *at) {
    return (needs_total(at, at->head->dweight) ? total_bytes(at) : 0) +
           (needs_total(at, at->head->dbias) ? (int64_t)sizeof(float) : 0);
}

/* Whether blocks of whole rows fit that are tall enough to repay their passes over dweight. */
static bool try_with_loss(const pass *at) {
    const int64_t classes = at->head->classes, budget = find_budget(at);
    const int64_t least_rows = at->call->device == EF_CPU ? 64 : 1024;
    if (at->fused && (ef_has_vector(&at->tokens, EF_TOKEN_DENTROPY) ||
                      !ef_keeps_exponentials(&at->tokens.rule, at->dtype)))
        return false;
    sweep walk = whole_sweep(at, WITH_LOSS);
    const int64_t bytes = row_bytes(at, &walk) + classes * ef_element_size(at->dtype) +
                          logit_bytes(at, classes, true);
    if (ef_times(at->rows, bytes) > budget) {
        const int64_t left = budget - classes * class_bytes(at);
        if (left / bytes < least_rows) return false;
        walk.row_step = fit_rows(at, left, bytes);
    }
    run_sweep(at, &walk);
    return true;
}

/* Whether one block of all rows leaves room for chunks that repay their passes over dx. */
static bool fits_one_block(const pass *at, const sweep *walk, int64_t budget) {
    const int64_t chunk_bytes = ef_min(walk->columns, EF_LOSS_TILES) * element_bytes(at);
    return ef_times(at->rows, row_bytes(at, walk) + chunk_bytes) <= budget;
}

/* Blocks get at most half of what the totals leave, and chunks the rest or as much as helps. */
static void fit_and_run(const pass *at, sweep walk, int64_t budget) {
    const int64_t bytes = row_bytes(at, &walk);
    if (!fits_one_block(at, &walk, budget)) {
        if (walk.for_layer) budget -= walk.columns * class_bytes(at);
        walk.row_step = fit_rows(at, budget / 2, bytes + LEAST_COLUMNS * element_bytes(at));
    }
    const int64_t column_bytes = walk.row_step * element_bytes(at);
    const int64_t ample = ef_max(at->call->backend->block_bytes, 8 * column_bytes * EF_LOSS_TILES);
    walk.column_step =
        fit_columns(walk.columns, ef_min(budget - walk.row_step * bytes, ample), column_bytes);
    run_sweep(at, &walk);
}

/* One block writes each chunk of dweight once. Several blocks need its total; if that does not fit
 * either, dweight goes range by range in sweeps of its own, which costs a fifth product. */
static void recompute(const pass *at) {
    const int64_t classes = at->head->classes, budget = find_budget(at);
    sweep walk = whole_sweep(at, RECOMPUTED);
    if (fits_one_block(at, &walk, budget) || classes * class_bytes(at) <= budget / 2) {
        fit_and_run(at, walk, budget);
        return;
    }
    walk.for_layer = false;
    if (walk.for_x) fit_and_run(at, walk, budget);
    walk.for_x = false;
    walk.for_layer = true;
    const int64_t range = fit_columns(classes, budget / 2, class_bytes(at));
    for (; walk.first_column < classes;
         walk.first_column = next_start(at->call, walk.first_column, range, classes)) {
        walk.columns = ef_min(range, classes - walk.first_column);
        fit_and_run(at, walk, budget);
    }
}

/* ---- The forward, and what it saves ---------------------------------------------------------- */

/* Every output, and the gradient for a dloss of 1 if it is saved. */
static void run_forward(const pass *at) {
    ef_call *call = at->call;
    const int64_t classes = at->head->classes, used = call->used;
    const int64_t ample =
        at->fused ? ef_max(60 * MEBIBYTE, call->saved_bytes / 12) : call->backend->block_bytes;
    const int64_t step = fit_rows(at, ef_min(find_budget(at), ample),
                                  x_bytes(at) + logit_bytes(at, classes, ef_present(at->saved)));
    ef_loss_rows rows = {.tokens = at->tokens};
    for (int which = EF_TOKEN_DLOSS; which < EF_TOKEN_VECTORS; which++)
        rows.tokens.vectors[which] = (ef_matrix){0};
    for (int64_t row = 0; row < at->rows; row = next_start(call, row, step, at->rows)) {
        const tile part = {row, ef_min(step, at->rows - row), 0, classes};
        rows.dlogits = ef_matrix_at(at->saved, 0, row, 0);
        rows.scales = ef_matrix_at(at->saved_scales, 0, row, 0);
        score(at, part, gather_x(at, part), &rows);
        call->used = used;
    }
}

/* Whether the backward can do all the rows at once beside this much saved. */
static bool has_room_beside(const pass *at, int64_t saved_bytes) {
    const int64_t bytes = ef_times(at->head->tokens, total_bytes(at) + (int64_t)sizeof(double));
    return bytes <= find_budget(at) - saved_bytes;
}

/* Decides whether this call uses `saved`, which holds the scales and then D. A query decides for
 * the forward, which then follows the buffer that it is given. */
static void place_saved(pass *at) {
    enum { LINE = 128 };
    ef_call *call = at->call;
    const ef_head *head = at->head;
    const ef_dtype arithmetic = at->tokens.arithmetic;
    const bool only_dloss = !ef_has_vector(&at->tokens, EF_TOKEN_DLSE) &&
                            !ef_has_vector(&at->tokens, EF_TOKEN_DENTROPY);
    if (!head->save || head->classes == 0 || (head->loss.backward && !only_dloss)) return;
    /* This holds on the general path too, since a backward may take another than its forward. */
    if (call->backend->loss_product && !ef_keeps_exponentials(&at->tokens.rule, at->dtype)) return;

    const int64_t size = ef_element_size(at->dtype);
    const int64_t stride = ef_round_up(head->classes, (head->classes >= 512 ? LINE : 16) / size);
    const int64_t scale_bytes = ef_round_up(head->tokens * ef_element_size(arithmetic), LINE);
    const int64_t fused_bytes =
        scale_bytes + ef_min(ef_times(head->tokens, stride * size), EF_MAX_BYTES);
    /* A fused forward leaves rows unwritten that other products would read. The size tells. */
    const int64_t bytes = fused_bytes + (at->fused || !call->backend->loss_product ? 0 : LINE);
    if (head->loss.backward || call->exec.query) {
        if (!has_room_beside(at, head->loss.backward && !call->exec.max_workspace ? 0 : bytes))
            return;
    } else if (head->saved_bytes == 0) {
        return;
    }
    if (head->loss.backward && head->saved_bytes == fused_bytes && bytes > fused_bytes) return;
    if (head->saved_bytes > 0 && head->saved_bytes < bytes) {
        ef_fail(call, EF_INVALID_ARGUMENT, "saved_size is %" PRId64 ", but the call needs %" PRId64,
                head->saved_bytes, bytes);
        return;
    }

    char *start = head->saved ? head->saved : ef_stand_in(0);
    call->saved_bytes = bytes;
    at->saved_scales = (ef_matrix){.data = start, .row_stride = 1, .dtype = arithmetic};
    at->saved = (ef_matrix){start + scale_bytes, 0, stride, 1, at->dtype};
}

/* ---- The whole call -------------------------------------------------------------------------- */

static void run_rows(pass at) {
    ef_call *call = at.call;
    const ef_head *head = at.head;
    const bool has_gradients = ef_head_has_gradients(head) && head->classes > 0;
    const bool has_dentropy = ef_has_vector(&at.tokens, EF_TOKEN_DENTROPY);
    const int64_t used = call->used;
    if (!head->loss.backward) {
        if (has_gradients && !ef_present(at.saved) && try_with_loss(&at)) return;
        const int last_needed = has_dentropy ? EF_TOKEN_ENTROPY : EF_TOKEN_LSE_REMAINDER;
        for (int which = EF_TOKEN_LSE; has_gradients && which <= last_needed; which++)
            if (!ef_has_vector(&at.tokens, which))
                at.tokens.vectors[which] = ef_take_vector(call, head->tokens, at.tokens.arithmetic);
        run_forward(&at);
    }
    if (has_gradients && head->loss.backward && ef_present(at.saved)) {
        const sweep walk = whole_sweep(&at, SAVED);
        run_sweep(&at, &walk);
    } else if (has_gradients) {
        recompute(&at);
    }
    call->used = used;
}

/* The host can read how many tokens count, and does only those. It rounds the count to one of a
 * few, since the workspace was measured without it. */
static void run_counted_rows(pass at) {
    enum { COUNTS = 16, LEAST_ROWS = 16 };
    const int64_t tokens = at.head->tokens;
    const int64_t step = ef_round_up(ef_divide_up(tokens, COUNTS), LEAST_ROWS);
    int64_t first = tokens, last = tokens;
    if (at.tokens.rule.ignores && at.call->measuring) first = step;
    if (ef_running(at.call)) first = last = ef_round_up(ef_max(*at.loss.live, 1), step);
    for (int64_t count = first; count == first || count - step < last; count += step) {
        at.rows = ef_min(count, tokens);
        run_rows(at);
    }
}

static void clear(ef_call *call, ef_head_gradient gradient, int64_t rows, int64_t columns) {
    if (ef_present(gradient.matrix) && !gradient.add && rows > 0 && columns > 0)
        call->backend->map(
            call, &(ef_map){{1, rows, columns}, .epilogue = {.scale = 1, .y = gradient.matrix}});
}

/* A weight that the backend cannot use as it is gets copied: once if there is room, and otherwise
 * piece by piece for each product. */
static void prepare_weight(pass *at) {
    ef_call *call = at->call;
    const ef_extents extents = {1, at->head->classes, at->head->depth};
    const int64_t room = find_budget(at) / 4;
    const bool is_usable = !call->backend->needs_regular_operands ||
                           (at->weight.dtype == at->dtype && (uintptr_t)at->weight.data % 16 == 0 &&
                            ef_has_usable_strides(call, at->weight, extents));
    if (!call->exec.max_workspace || ef_times(extents.rows, x_bytes(at)) <= room ||
        extents.rows <= EF_LOSS_TILES || is_usable)
        at->weight = ef_usable_operand(call, at->weight, extents, at->dtype);
    else
        at->piece = even_step(extents.rows, room / x_bytes(at), EF_LOSS_TILES, EF_LOSS_TILES);
}

static void prepare_layer(pass *at) {
    ef_call *call = at->call;
    const ef_head *head = at->head;
    const bool has_terms = head->classes > 0 && head->depth > 0;
    const bool stays_narrow =
        call->backend->needs_regular_operands && head->x.dtype == head->weight.dtype;
    at->dtype = stays_narrow ? head->x.dtype : at->tokens.arithmetic;
    at->fused = has_terms && call->backend->loss_scratch &&
                call->backend->loss_scratch(call, &at->tokens, at->dtype, 0) > 0;
    if (!at->fused) call->general = true;
    at->bias = ef_dense_vector(call, head->bias, head->classes, at->tokens.arithmetic);
    at->weight = head->weight;
    at->piece = ef_max(head->classes, 1);
    if (has_terms) prepare_weight(at);
    if (at->fused) at->live = ef_take(call, sizeof *at->live);
    if (at->dtype == EF_F16) at->unit = ef_take(call, sizeof *at->unit);
}

void ef_plan_head(ef_call *call, const void *problem) {
    const ef_head *head = problem;
    const ef_space *space = &head->loss.space;
    pass at = {.call = call, .head = head, .rows = head->tokens};
    ef_begin_loss(&at.loss, call, &head->loss, true);
    if (head->tokens == 0) {
        clear(call, head->dweight, head->classes, head->depth);
        clear(call, head->dbias, 1, head->classes);
    } else {
        const ef_block all = ef_first_block(space, ef_space_extents(space));
        at.tokens = ef_tokens_of(&at.loss, &all, 0);
        if (at.tokens.rule.ignores || head->classes == 0)
            clear(call, head->dx, head->tokens, head->depth);
        prepare_layer(&at);
        place_saved(&at);
        (call->device == EF_CPU ? run_counted_rows : run_rows)(at);
    }
    ef_end_loss(&at.loss);
}
