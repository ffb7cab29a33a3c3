/* The host need not know any length. The boxes of a pass have the same extents; the stages copy
 * what its sequences really hold into the workspace, with zeros for the rest, and the GEMMs see
 * only those copies. So nothing past a length, and nothing of another sequence, can reach a result.
 */
#include "ops/attention/general.h"

#include <math.h>

#include "ops/gemm.h"

/* Larger boxes gain nothing, and smaller ones are mostly overhead. */
enum { MAX_BOX_BYTES = 256 << 20, MIN_BOX_SIDE = 16 };

/* A gradient that boxes add to. If several add to one 16-bit element, they do so in a wide copy. */
typedef struct total {
    ef_heads gradient, sums; /* optional */
    ef_heads_shape extents;
    bool add, copied;
} total;

typedef struct plan {
    ef_call *call;
    ef_attention_stage stage;
    const ef_attention_problem *problem; /* the stage's */
    ef_dtype arithmetic, factor_dtype;
    int64_t units, query_rows; /* the batch of a box's matrices, and their rows of queries */
    ef_matrix q, k, v, dy;     /* gathered */
    ef_matrix query_terms, key_terms;
    total dq, dk, dv, dbias;
} plan;

static void start_plan(plan *work, ef_call *call, const ef_attention_gradient *gradient) {
    *work = (plan){.call = call, .stage.gradient = *gradient};
    const ef_attention_problem *problem = work->problem = &work->stage.gradient.forward;
    const ef_dtype dtype = problem->q.dtype;
    work->arithmetic = ef_attention_arithmetic(problem);
    const bool shared = problem->k.dtype == dtype && problem->v.dtype == dtype &&
                        (!gradient->dy.dtype || gradient->dy.dtype == dtype);
    work->factor_dtype = shared ? dtype : work->arithmetic;
}

static void run_stage(plan *work, ef_attention_stage_kind kind, int64_t rows, int64_t columns) {
    work->stage.kind = kind;
    work->stage.rows = rows;
    work->stage.columns = columns;
    if (rows > 0) work->call->backend->attention_stage(work->call, &work->stage);
}

/* ---- Whole tensors --------------------------------------------------------------------------- */

static ef_heads take_tensor(plan *work, ef_heads_shape extents) {
    return ef_take_heads(work->call, extents, work->arithmetic, 1);
}

static void assign(plan *work, ef_heads tensor, ef_heads_shape extents, ef_heads source, bool add) {
    work->stage.tensor = tensor;
    work->stage.source = source;
    work->stage.heads = extents.heads;
    work->stage.height = extents.rows;
    work->stage.add = add;
    if (tensor.dtype) run_stage(work, EF_ATTENTION_ASSIGN, ef_count_rows(extents), extents.columns);
}

static void fill(plan *work, ef_heads tensor, ef_heads_shape extents, double number) {
    work->stage.number = number;
    assign(work, tensor, extents, (ef_heads){0}, false);
}

static total open_total(plan *work, ef_heads gradient, ef_heads_shape extents, bool add,
                        bool revisited) {
    const bool copied = revisited && ef_element_size(gradient.dtype) == 2;
    const ef_heads sums = copied ? take_tensor(work, extents) : gradient;
    if (copied || !add) fill(work, sums, extents, 0);
    return (total){gradient, sums, extents, add, copied};
}

static void close_total(plan *work, const total *open) {
    if (open->copied) assign(work, open->gradient, open->extents, open->sums, open->add);
}

/* ---- Boxes ----------------------------------------------------------------------------------- */

static bool has_queries(const ef_attention_problem *problem) {
    return problem->sequences > 0 && problem->heads > 0 && problem->max_queries > 0;
}

/* A bound on the keys that these queries of any sequence see. */
static int64_t bound_keys(const ef_attention_problem *problem, int64_t first_query,
                          int64_t queries) {
    ef_sequence longest = {.keys = problem->max_keys, .diagonal = problem->causal_offset};
    if (problem->bottom_right)
        longest.diagonal +=
            problem->max_keys - (problem->query_starts.dtype ? 0 : problem->queries);
    ef_range keys = ef_visible_keys(problem, &longest, first_query, first_query + queries);
    if (!problem->bottom_right || !ef_has_lengths(problem)) return keys.end - keys.first;
    return problem->window ? ef_min(keys.end, queries + problem->window - 1) : keys.end;
}

/* The size of the fewest equal parts of `whole` that have at most `most`. At least 1. */
static int64_t equal_part(int64_t whole, int64_t most) {
    return whole > 1 ? ef_divide_up(whole, ef_divide_up(whole, ef_max(most, 1))) : 1;
}

/* A bound on a box's workspace for each sequence and key head. */
static int64_t bytes_per_unit(const plan *work, int64_t queries, int64_t keys) {
    const ef_attention_problem *problem = work->problem;
    const int64_t rows = ef_group_size(problem) * queries;
    const int64_t head_dims = problem->head_dim + problem->value_head_dim;
    const int64_t largest = ef_max(ef_times(rows, keys), ef_times(rows + keys, head_dims));
    return ef_times(largest, 6 * ef_element_size(work->arithmetic));
}

/* A causal rule hides more of small boxes, so those are at most an eighth of a long sequence. */
static void choose_box(plan *work) {
    const ef_attention_problem *problem = work->problem;
    const int64_t budget = ef_min(work->call->block_bytes, MAX_BOX_BYTES);
    int64_t queries =
        equal_part(problem->max_queries, ef_confine(problem->max_queries / 8, 256, 4096));
    const int64_t widest = problem->window ? queries + problem->window - 1 : problem->max_keys;
    int64_t keys = equal_part(ef_min(widest, problem->max_keys),
                              problem->causal ? ef_confine(65536 / queries, queries, 8192) : 8192);
    while (bytes_per_unit(work, queries, keys) > budget && ef_max(queries, keys) > MIN_BOX_SIDE) {
        int64_t *longer = queries > keys ? &queries : &keys;
        *longer = ef_divide_up(*longer, 2);
    }

    const int64_t units = budget / bytes_per_unit(work, queries, keys);
    ef_score_box *box = &work->stage.box;
    box->key_heads = equal_part(problem->key_heads, units);
    box->sequences = equal_part(box->end_rank - box->first_rank, units / box->key_heads);
    box->queries = queries;
    box->keys = keys;
    work->units = box->sequences * box->key_heads;
    work->query_rows = ef_group_size(problem) * queries;
}

/* These two move the box on, and return false at the end. One box measures them all. */
static bool next_keys(plan *work) {
    ef_score_box *box = &work->stage.box;
    box->key_offset += box->keys;
    return ef_running(work->call) &&
           box->key_offset < bound_keys(work->problem, box->first_query, box->queries);
}

static bool next_queries(plan *work) {
    ef_score_box *box = &work->stage.box;
    if (!ef_running(work->call)) return false;
    box->key_offset = 0;
    box->first_query += box->queries;
    if (box->first_query < work->problem->max_queries) return true;
    box->first_query = 0;
    box->first_key_head += box->key_heads;
    if (box->first_key_head < work->problem->key_heads) return true;
    box->first_key_head = 0;
    box->first_rank += box->sequences;
    return box->first_rank < box->end_rank;
}

static ef_matrix take_for_queries(plan *work, int64_t columns, ef_dtype dtype) {
    return ef_take_matrix(work->call, (ef_extents){work->units, work->query_rows, columns}, dtype);
}

static ef_matrix take_for_keys(plan *work, int64_t columns, ef_dtype dtype) {
    return ef_take_matrix(work->call, (ef_extents){work->units, work->stage.box.keys, columns},
                          dtype);
}

/* Chooses the box, and takes what both directions need. */
static void take_box(plan *work) {
    choose_box(work);
    work->call->general = true;
    work->q = take_for_queries(work, work->problem->head_dim, work->factor_dtype);
    work->k = take_for_keys(work, work->problem->head_dim, work->factor_dtype);
    work->v = take_for_keys(work, work->problem->value_head_dim, work->factor_dtype);
    work->stage.scores = take_for_queries(work, work->stage.box.keys, work->arithmetic);
    work->stage.weights = take_for_queries(work, work->stage.box.keys, work->factor_dtype);
}

static void run_on_queries(plan *work, ef_attention_stage_kind kind) {
    run_stage(work, kind, work->units * work->query_rows, work->stage.box.keys);
}

/* A gather, or a scatter of `factor` times the matrix. */
static void move(plan *work, ef_attention_stage_kind kind, ef_heads tensor, ef_matrix matrix,
                 int64_t columns, double factor) {
    const bool of_keys = kind == EF_ATTENTION_GATHER_KEYS || kind == EF_ATTENTION_SCATTER_KEYS;
    work->stage.tensor = tensor;
    work->stage.matrix = matrix;
    work->stage.number = factor;
    run_stage(work, kind, work->units * (of_keys ? work->stage.box.keys : work->query_rows),
              columns);
}

/* y [queries, keys] = a b^T. */
static void multiply_pairs(plan *work, ef_matrix y, ef_matrix a, ef_matrix b, int64_t head_dim) {
    const ef_extents extents = {work->units, work->query_rows, work->stage.box.keys};
    ef_run_gemm(work->call, &(ef_gemm){extents, head_dim, a, b, .epilogue = ef_into(y)});
}

/* y [queries, columns] = a b, added to what the boxes of earlier keys left there. */
static void sum_over_keys(plan *work, ef_matrix y, ef_matrix a, ef_matrix b, int64_t columns) {
    const ef_extents extents = {work->units, work->query_rows, columns};
    /* The one box that is measured stands for the later ones too. */
    const int continues = work->stage.box.key_offset > 0;
    for (int adds = continues; adds <= (continues || work->call->measuring); adds++) {
        ef_gemm gemm = {extents, work->stage.box.keys, a, ef_transposed(b), .epilogue = ef_into(y)};
        if (adds) ef_add_op(&gemm.epilogue, EF_OP_ADD, y);
        ef_run_gemm(work->call, &gemm);
    }
}

/* gradient [keys, columns] += factor a^T b. */
static void sum_over_queries(plan *work, ef_heads gradient, double factor, ef_matrix a, ef_matrix b,
                             int64_t columns) {
    if (!gradient.dtype) return;
    ef_run_gemm(work->call, &(ef_gemm){.extents = {work->units, work->stage.box.keys, columns},
                                       .k = work->query_rows,
                                       .a = ef_transposed(a),
                                       .b = ef_transposed(b),
                                       .epilogue = ef_into(work->key_terms)});
    move(work, EF_ATTENTION_SCATTER_KEYS, gradient, work->key_terms, columns, factor);
}

/* Gathers the box's keys and values, and multiplies the former with its queries. */
static void start_keys(plan *work) {
    const ef_attention_problem *problem = work->problem;
    move(work, EF_ATTENTION_GATHER_KEYS, problem->k, work->k, problem->head_dim, 1);
    move(work, EF_ATTENTION_GATHER_KEYS, problem->v, work->v, problem->value_head_dim, 1);
    multiply_pairs(work, work->stage.scores, work->q, work->k, problem->head_dim);
}

/* ---- Forward --------------------------------------------------------------------------------- */

static void attend_boxes(void *untyped) {
    plan *work = untyped;
    const ef_attention_problem *problem = work->problem;
    take_box(work);
    work->stage.sums = take_for_queries(work, problem->value_head_dim, work->arithmetic);
    work->stage.statistics = take_for_queries(work, 2, work->arithmetic);
    do {
        move(work, EF_ATTENTION_GATHER_QUERIES, problem->q, work->q, problem->head_dim, 1);
        do {
            start_keys(work);
            run_on_queries(work, EF_ATTENTION_SOFTMAX);
            sum_over_keys(work, work->stage.sums, work->stage.weights, work->v,
                          problem->value_head_dim);
        } while (next_keys(work));
        run_on_queries(work, EF_ATTENTION_FINISH);
    } while (next_queries(work));
}

void ef_compose_attention(ef_call *call, const ef_attention_problem *problem) {
    plan work;
    start_plan(&work, call, &(ef_attention_gradient){.forward = *problem});
    if (problem->query_starts.dtype) {
        fill(&work, problem->y, ef_query_shape(problem, problem->value_head_dim), 0);
        fill(&work, problem->lse, ef_query_shape(problem, 1), -INFINITY);
        fill(&work, problem->lse_remainder, ef_query_shape(problem, 1), 0);
    }
    if (!has_queries(problem)) return;

    const int64_t used = call->used;
    ef_run_attention_passes(call, &work.stage, attend_boxes, &work);
    call->used = used;
}

/* ---- Backward -------------------------------------------------------------------------------- */

static void add_to_dbias(plan *work, ef_heads dbias) {
    const ef_score_box *box = &work->stage.box;
    const int64_t heads = box->key_heads * ef_group_size(work->problem), used = work->call->used;
    const ef_extents kept = {box->sequences * heads, dbias.row_stride ? box->queries : 1,
                             dbias.column_stride ? box->keys : 1};
    ef_matrix terms = work->stage.matrix = work->stage.scores;
    terms.batch_stride = box->queries * terms.row_stride;
    if (kept.rows < box->queries || kept.columns < box->keys) {
        work->stage.matrix = ef_take_matrix(work->call, kept, work->arithmetic);
        ef_reduce(work->call, (ef_extents){kept.batch, box->queries, box->keys}, kept, terms,
                  ef_into(work->stage.matrix));
    }
    work->stage.tensor = dbias;
    run_stage(work, EF_ATTENTION_SCATTER_BIAS,
              (dbias.batch_stride ? box->sequences : 1) * (dbias.head_stride ? heads : 1) *
                  kept.rows,
              kept.columns);
    work->call->used = used;
}

static void find_row_terms(plan *work) {
    run_stage(work, EF_ATTENTION_ROW_TERMS, ef_count_rows(ef_query_shape(work->problem, 1)),
              work->problem->value_head_dim);
}

static void differentiate_boxes(void *untyped) {
    plan *work = untyped;
    const ef_heads dq = work->dq.sums, dk = work->dk.sums, dv = work->dv.sums,
                   dbias = work->dbias.sums;
    const ef_attention_problem *problem = work->problem;
    const int64_t head_dim = problem->head_dim, value_head_dim = problem->value_head_dim;
    ef_attention_stage *stage = &work->stage;
    if (problem->max_keys == 0) return;

    take_box(work);
    work->dy = take_for_queries(work, value_head_dim, work->factor_dtype);
    work->query_terms = take_for_queries(work, head_dim, work->arithmetic);
    work->key_terms = take_for_keys(work, ef_max(head_dim, value_head_dim), work->arithmetic);
    stage->dweights = take_for_queries(work, stage->box.keys, work->arithmetic);
    stage->dproducts = take_for_queries(work, stage->box.keys, work->factor_dtype);
    do {
        move(work, EF_ATTENTION_GATHER_QUERIES, problem->q, work->q, head_dim, 1);
        move(work, EF_ATTENTION_GATHER_QUERIES, stage->gradient.dy, work->dy, value_head_dim, 1);
        do {
            start_keys(work);
            multiply_pairs(work, stage->dweights, work->dy, work->v, value_head_dim);
            run_on_queries(work, EF_ATTENTION_GRADIENT);
            sum_over_queries(work, dv, problem->dropout_scale, stage->weights, work->dy,
                             value_head_dim);
            sum_over_queries(work, dk, problem->scale, stage->dproducts, work->q, head_dim);
            if (dq.dtype)
                sum_over_keys(work, work->query_terms, stage->dproducts, work->k, head_dim);
            if (dbias.dtype) add_to_dbias(work, dbias);
        } while (next_keys(work));
        if (dq.dtype)
            move(work, EF_ATTENTION_SCATTER_QUERIES, dq, work->query_terms, head_dim,
                 problem->scale);
    } while (next_queries(work));
}

void ef_compose_attention_gradient(ef_call *call, const ef_attention_gradient *gradient) {
    const ef_attention_problem *problem = &gradient->forward;
    const int64_t used = call->used;
    plan work;
    start_plan(&work, call, gradient);
    const ef_heads_shape biases = ef_bias_shape(problem, gradient->dbias);
    const bool broadcast = ef_count_rows(biases) * biases.columns <
                           ef_count_rows(ef_query_shape(problem, 1)) * problem->keys;
    work.dq = open_total(&work, gradient->dq, ef_query_shape(problem, problem->head_dim),
                         gradient->add_dq, false);
    work.dk = open_total(&work, gradient->dk, ef_key_shape(problem, problem->head_dim),
                         gradient->add_dk, true);
    work.dv = open_total(&work, gradient->dv, ef_key_shape(problem, problem->value_head_dim),
                         gradient->add_dv, true);
    work.dbias = open_total(&work, gradient->dbias, biases, gradient->add_dbias, broadcast);
    if (has_queries(problem) && problem->max_keys > 0) {
        work.stage.row_terms = take_tensor(&work, ef_query_shape(problem, 1));
        find_row_terms(&work);
        ef_run_attention_passes(call, &work.stage, differentiate_boxes, &work);
    }
    close_total(&work, &work.dk);
    close_total(&work, &work.dv);
    close_total(&work, &work.dbias);
    call->used = used;
}

void ef_compose_sink_gradient(ef_call *call, const ef_attention_gradient *gradient, ef_heads dsinks,
                              bool add) {
    const ef_attention_problem *problem = &gradient->forward;
    const int64_t used = call->used;
    plan work;
    start_plan(&work, call, gradient);
    const ef_matrix y = {dsinks.data, .column_stride = dsinks.head_stride, .dtype = dsinks.dtype};
    ef_epilogue epilogue = ef_into(y);
    if (add) ef_add_op(&epilogue, EF_OP_ADD, y);
    const ef_heads terms = work.stage.sink_terms = take_tensor(&work, ef_query_shape(problem, 1));
    find_row_terms(&work);
    ef_reduce(call, (ef_extents){problem->batch, problem->queries, problem->heads},
              (ef_extents){1, 1, problem->heads},
              (ef_matrix){terms.data, terms.batch_stride, terms.row_stride, terms.head_stride,
                          terms.dtype},
              epilogue);
    call->used = used;
}
