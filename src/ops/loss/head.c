/* Chooses the plan with the fewest GEMMs that fits the memory, and the sizes of its steps. */
#include "ops/loss/head.h"

#include <inttypes.h>

#include "ops/gemm.h"
#include "ops/loss/head_loops.h"

#define MEBIBYTE (INT64_C(1) << 20)

/* ---- Fitting the memory ---------------------------------------------------------------------- */

static int64_t x_bytes(const ef_head_pass *at) { return at->head->k * ef_element_size(at->dtype); }

/* What the plan's own matrices may take. The rest of a limit is for the GEMMs' scratch. */
static int64_t find_budget(const ef_head_pass *at) {
    const ef_call *call = at->call;
    const int64_t usual = call->runtime->block_bytes;
    if (!call->exec.max_workspace) return call->backend->tuning->head_bytes;
    const size_t limit = call->exec.max_workspace;
    const int64_t left =
        (limit < (size_t)EF_MAX_BYTES ? (int64_t)limit : EF_MAX_BYTES) - call->used -
        call->saved_bytes -
        (at->gemm_classes < at->head->classes ? at->gemm_classes * x_bytes(at) : 0);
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
static int64_t fit_rows(const ef_head_pass *at, int64_t budget, int64_t row_bytes) {
    return even_step(at->rows, budget / ef_max(row_bytes, 1), EF_LIVE_ROWS, 4);
}

/* Chunks are whole tiles of any width, or at least start where the weight is aligned. */
enum { LEAST_COLUMNS = 32 };

static int64_t fit_columns(int64_t columns, int64_t budget, int64_t column_bytes) {
    return even_step(columns, budget / ef_max(column_bytes, 1), EF_LOSS_TILES, LEAST_COLUMNS);
}

static int64_t total_bytes(const ef_head_pass *at) {
    return at->head->k * ef_element_size(at->tokens.arithmetic);
}

/* What a sweep holds for each row, whatever its classes. */
static int64_t row_bytes(const ef_head_pass *at, const ef_sweep *walk) {
    return x_bytes(at) * (1 + (walk->for_layer && ef_has_scales(at, walk->origin))) +
           (walk->for_x ? total_bytes(at) : 0) + ef_logit_bytes(at, 0, true);
}

static int64_t element_bytes(const ef_head_pass *at) {
    return ef_element_size(at->dtype) + (at->fused ? 0 : ef_logit_bytes(at, 1, true));
}

static ef_sweep whole_sweep(const ef_head_pass *at, ef_origin from) {
    const ef_head *head = at->head;
    return (ef_sweep){.origin = from,
                      .columns = head->classes,
                      .row_step = at->rows,
                      .column_step = head->classes,
                      .for_x = ef_present(head->dx.matrix) && head->k > 0,
                      .for_layer =
                          ef_present(head->dweight.matrix) || ef_present(head->dbias.matrix)};
}

/* For the totals of a sweep of several blocks, for each class. */
static int64_t class_bytes(const ef_head_pass *at) {
    return (ef_needs_total(at, at->head->dweight) ? total_bytes(at) : 0) +
           (ef_needs_total(at, at->head->dbias) ? (int64_t)sizeof(float) : 0);
}

/* Whether blocks of whole rows fit that are tall enough to repay their passes over dweight. */
static bool try_with_loss(const ef_head_pass *at) {
    const int64_t classes = at->head->classes, budget = find_budget(at);
    /* A fused D of 16 bits holds exponentials, where a wider one can hold the scores. */
    if (at->fused && at->dtype != at->tokens.arithmetic &&
        (ef_has_vector(&at->tokens, EF_TOKEN_DENTROPY) ||
         !ef_keeps_exponentials(&at->tokens.rule, at->dtype)))
        return false;
    ef_sweep walk = whole_sweep(at, EF_WITH_LOSS);
    const int64_t bytes = row_bytes(at, &walk) +
                          ef_stored_columns(at) * ef_element_size(at->dtype) +
                          ef_logit_bytes(at, classes, true);
    if (ef_times(at->rows, bytes) > budget) {
        const int64_t left = budget - classes * class_bytes(at);
        if (left / bytes < at->call->backend->tuning->repaying_rows) return false;
        walk.row_step = fit_rows(at, left, bytes);
    }
    ef_run_sweep(at, &walk);
    return true;
}

/* Whether one block of all rows leaves room for chunks that repay their passes over dx. */
static bool fits_one_block(const ef_head_pass *at, const ef_sweep *walk, int64_t budget) {
    const int64_t chunk_bytes = ef_min(walk->columns, EF_LOSS_TILES) * element_bytes(at);
    return ef_times(at->rows, row_bytes(at, walk) + chunk_bytes) <= budget;
}

static int64_t cost_of_chunks(const ef_head_pass *at, int64_t columns, int64_t step) {
    const ef_call *call = at->call;
    const int64_t k = at->head->k, rest = columns % step;
    return columns / step * call->backend->chunk_cost(call, step, k) +
           (rest ? call->backend->chunk_cost(call, rest, k) : 0);
}

/* A somewhat narrower chunk, if the backend expects that to take less time. */
static int64_t cheapest_chunk(const ef_head_pass *at, const ef_sweep *walk) {
    int64_t best = walk->column_step;
    if (!at->fused || !at->call->backend->chunk_cost || !walk->for_layer || best >= walk->columns)
        return best;
    for (int64_t step = best - EF_LOSS_TILES; step > walk->column_step / 2; step -= EF_LOSS_TILES)
        if (cost_of_chunks(at, walk->columns, step) < cost_of_chunks(at, walk->columns, best))
            best = step;
    return best;
}

/* Blocks get at most half of what the totals leave, and chunks the rest or as much as helps. */
static void fit_and_run(const ef_head_pass *at, ef_sweep walk, int64_t budget) {
    const int64_t bytes = row_bytes(at, &walk);
    if (!fits_one_block(at, &walk, budget)) {
        if (walk.for_layer) budget -= walk.columns * class_bytes(at);
        walk.row_step = fit_rows(at, budget / 2, bytes + LEAST_COLUMNS * element_bytes(at));
    }
    const int64_t column_bytes = walk.row_step * element_bytes(at);
    const int64_t ample = ef_max(at->call->runtime->block_bytes, 8 * column_bytes * EF_LOSS_TILES);
    walk.column_step =
        fit_columns(walk.columns, ef_min(budget - walk.row_step * bytes, ample), column_bytes);
    walk.column_step = cheapest_chunk(at, &walk);
    ef_run_sweep(at, &walk);
}

/* One block writes each chunk of dweight once. Several blocks need its total; if that does not fit
 * either, dweight goes range by range in sweeps of its own, which costs a fifth GEMM. */
static void recompute(const ef_head_pass *at) {
    const int64_t classes = at->head->classes, budget = find_budget(at);
    ef_sweep walk = whole_sweep(at, EF_RECOMPUTED);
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
         walk.first_column =
             ef_next_start(at->call, walk.first_column, range, classes, EF_MEASURED_HEAD_STEPS)) {
        walk.columns = ef_min(range, classes - walk.first_column);
        fit_and_run(at, walk, budget);
    }
}

/* ---- The forward, and what it saves ---------------------------------------------------------- */

static void run_forward(const ef_head_pass *at) {
    ef_call *call = at->call;
    const int64_t classes = at->head->classes;
    const int64_t ample =
        at->fused ? ef_max(60 * MEBIBYTE, call->saved_bytes / 12) : call->runtime->block_bytes;
    const int64_t step = fit_rows(at, ef_min(find_budget(at), ample),
                                  x_bytes(at) + ef_logit_bytes(at, classes, ef_present(at->saved)));
    ef_run_blocks(at, step);
}

/* Whether the backward can do all the rows at once beside this much saved. */
static bool has_room_beside(const ef_head_pass *at, int64_t saved_bytes) {
    const int64_t bytes = ef_times(at->head->tokens, total_bytes(at) + (int64_t)sizeof(double));
    return bytes <= find_budget(at) - saved_bytes;
}

/* `saved` holds the rows' scales, any residuals, and D. Each part starts on a cache line. */
enum { SAVED_LINE = 128 };

static ef_dtype dtype_of_d(const ef_backend *backend, ef_dtype x, ef_dtype weight,
                           ef_dtype arithmetic) {
    return backend->multiplies_narrow && x == weight ? x : arithmetic;
}

ef_saved_bound ef_bound_saved(ef_device device, ef_dtype x, ef_dtype weight,
                              int64_t max_workspace) {
    /* A row has a scale and a residual, 16 bytes for smoothing's column, and the rest of a line. */
    enum { ROW_PADDING = sizeof(double) + 16 + SAVED_LINE };
    const ef_runtime *runtime = ef_runtime_of(device);
    if (!runtime) return (ef_saved_bound){.fixed_bytes = 1};
    const ef_dtype arithmetic = x == EF_F64 ? EF_F64 : EF_F32;
    const int64_t scratch = ef_max(max_workspace / 8, 128 * MEBIBYTE);
    return (ef_saved_bound){
        .class_bytes = ef_element_size(dtype_of_d(runtime->backend, x, weight, arithmetic)),
        .token_bytes = ROW_PADDING,
        .fixed_bytes = 2 * (int64_t)ROW_PADDING,
        .total_bytes = ef_element_size(arithmetic),
        .limit = max_workspace ? ef_max(max_workspace - scratch, 0)
                               : runtime->backend->tuning->head_bytes};
}

/* Decides whether this call uses `saved`. A query decides for the forward, which then follows the
 * buffer that it is given. A buffer means the same whichever path wrote it. */
static void place_saved(ef_head_pass *at) {
    ef_call *call = at->call;
    const ef_head *head = at->head;
    const ef_dtype arithmetic = at->tokens.arithmetic;
    const bool only_dloss = !ef_has_vector(&at->tokens, EF_TOKEN_DLSE) &&
                            !ef_has_vector(&at->tokens, EF_TOKEN_DENTROPY);
    if (!head->save || head->classes == 0 || (head->loss.backward && !only_dloss)) return;
    if (head->classes < call->backend->tuning->least_saved_classes) return;
    /* This holds on the general path too, since a backward may take another than its forward. */
    if (!ef_keeps_exponentials(&at->tokens.rule, at->dtype)) return;

    const int64_t size = ef_element_size(at->dtype);
    const int64_t stride =
        ef_round_up(ef_stored_columns(at), (head->classes >= 512 ? SAVED_LINE : 16) / size);
    const int64_t vector_bytes = head->tokens * ef_element_size(arithmetic);
    const int64_t scale_bytes =
        ef_round_up(vector_bytes * (1 + ef_has_residuals(at, EF_FROM_SAVED)), SAVED_LINE);
    const int64_t bytes = scale_bytes + ef_min(ef_times(head->tokens, stride * size), EF_MAX_BYTES);
    if (head->loss.backward || call->exec.query) {
        if (!has_room_beside(at, head->loss.backward && !call->exec.max_workspace ? 0 : bytes))
            return;
    } else if (head->saved_bytes == 0) {
        return;
    }
    if (head->saved_bytes > 0 && head->saved_bytes < bytes) {
        ef_refuse(call, "saved_size is %" PRId64 ", but the call needs %" PRId64, head->saved_bytes,
                  bytes);
        return;
    }

    char *start = head->saved ? head->saved : ef_stand_in(0);
    call->saved_bytes = bytes;
    at->saved_scales = (ef_matrix){.data = start, .row_stride = 1, .dtype = arithmetic};
    if (ef_has_residuals(at, EF_FROM_SAVED))
        at->saved_residuals = ef_matrix_at(at->saved_scales, 0, head->tokens, 0);
    at->saved = (ef_matrix){start + scale_bytes, 0, stride, 1, at->dtype};
}

/* ---- The whole call -------------------------------------------------------------------------- */

static void run_rows(ef_head_pass at) {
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
        const ef_sweep walk = whole_sweep(&at, EF_FROM_SAVED);
        ef_run_sweep(&at, &walk);
    } else if (has_gradients) {
        recompute(&at);
    }
    call->used = used;
}

/* The host can read how many tokens count, and does only those. It rounds the count to one of a
 * few, since the workspace was measured without it. */
static void run_counted_rows(ef_head_pass at) {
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

static void clear(ef_call *call, ef_target gradient, int64_t rows, int64_t columns) {
    if (ef_present(gradient.matrix) && !gradient.add)
        ef_copy(call, (ef_extents){1, rows, columns}, (ef_matrix){0}, gradient.matrix);
}

/* A weight that the backend cannot use as it is gets copied: once if there is room, and otherwise
 * a few classes at a time, for each GEMM. */
static void prepare_weight(ef_head_pass *at) {
    ef_call *call = at->call;
    const ef_extents extents = {1, at->head->classes, at->head->k};
    const int64_t room = find_budget(at) / 4;
    if (!call->exec.max_workspace || ef_times(extents.rows, x_bytes(at)) <= room ||
        extents.rows <= EF_LOSS_TILES || ef_is_usable(call, &at->weight, extents, at->dtype))
        at->weight = ef_usable_operand(call, at->weight, extents, at->dtype);
    else
        at->gemm_classes =
            even_step(extents.rows, room / x_bytes(at), EF_LOSS_TILES, EF_LOSS_TILES);
}

static void prepare_layer(ef_head_pass *at) {
    ef_call *call = at->call;
    const ef_head *head = at->head;
    const bool has_terms = head->classes > 0 && head->k > 0;
    at->dtype = dtype_of_d(call->backend, head->x.dtype, head->weight.dtype, at->tokens.arithmetic);
    at->fused = has_terms && call->backend->loss_scratch &&
                call->backend->loss_scratch(call, &at->tokens, at->dtype, 0) > 0;
    if (!at->fused) call->general = true;
    at->bias = ef_dense_vector(call, head->bias, head->classes, at->tokens.arithmetic);
    at->weight = head->weight;
    at->gemm_classes = ef_max(head->classes, 1);
    if (has_terms) prepare_weight(at);
    if (at->fused && !call->backend->is_synchronous) at->live = ef_take(call, sizeof *at->live);
}

void ef_plan_head(ef_call *call, const void *problem) {
    const ef_head *head = problem;
    const ef_space *space = &head->loss.space;
    ef_head_pass at = {.call = call, .head = head, .rows = head->tokens};
    ef_prepare_loss(&at.loss, call, &head->loss);
    ef_survey_loss(&at.loss, true);
    if (head->tokens == 0) {
        clear(call, head->dweight, head->classes, head->k);
        clear(call, head->dbias, 1, head->classes);
    } else {
        const ef_block all = ef_whole_block(space);
        at.tokens = ef_tokens_of(&at.loss, &all, 0);
        if (at.tokens.rule.ignores || head->classes == 0)
            clear(call, head->dx, head->tokens, head->k);
        prepare_layer(&at);
        place_saved(&at);
        (call->backend->is_synchronous ? run_counted_rows : run_rows)(at);
    }
    ef_end_loss(&at.loss);
}
