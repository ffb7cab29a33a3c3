#include "ops/linear/projections.h"

#include <inttypes.h>

#include "core/tensor.h"

static const ef_projection_part *end_of(const ef_projections *group) {
    return group->parts + group->count;
}

/* ---- Checks ---------------------------------------------------------------------------------- */

static void list_parameter(ef_table *table, const char *name, const ef_tensor *tensor,
                           const char *gradient_name, ef_gradient gradient, bool required) {
    ef_list(table, (ef_operand){name, tensor, NULL, required || gradient.tensor ? EF_REQUIRED : 0});
    ef_list(table, ef_gradient_operand(gradient_name, gradient, NULL, 0));
}

void ef_list_projection(ef_call *call, ef_table *table, ef_projections *group,
                        const ef_projection_names *names, const ef_projection *given, uint32_t site,
                        bool backward) {
    ef_projection_part *part = &group->parts[group->count++];
    ef_projection *own = &part->given;
    part->names = names;
    part->site = site;
    ef_import(call, names->projection, given, own, sizeof *own);
    if (!backward) own->dweight = own->dbias = own->dlora_a = own->dlora_b = (ef_gradient){0};
    list_parameter(table, names->weight, own->weight, names->dweight, own->dweight, true);
    list_parameter(table, names->bias, own->bias, names->dbias, own->dbias, false);
    list_parameter(table, names->lora_a, own->lora_a, names->dlora_a, own->dlora_a, own->lora_b);
    list_parameter(table, names->lora_b, own->lora_b, names->dlora_b, own->dlora_b, own->lora_a);
}

/* The rows of an optional matrix that must have so many columns. */
static int64_t count_rows(ef_call *call, const char *name, const ef_tensor *tensor,
                          int64_t columns) {
    if (!tensor) return 0;
    if (tensor->rank == 2 && tensor->shape[1] == columns) return tensor->shape[0];
    ef_refuse(call, "%s has shape %s, but needs a rank of 2 and %" PRId64 " columns to fit x", name,
              ef_shape_of(tensor).text, columns);
    return 0;
}

static void check_part(ef_call *call, ef_projections *group, ef_projection_part *part,
                       const ef_tensor *dropout_state) {
    const ef_projection *own = &part->given;
    const ef_projection_names *names = part->names;
    const int64_t k = group->inputs, n = count_rows(call, names->weight, own->weight, k);
    const int64_t rank = count_rows(call, names->lora_a, own->lora_a, k);
    if (own->lora_a && rank == 0) ef_refuse(call, "%s needs at least one row", names->lora_a);
    ef_check_shape(call, names->dweight, own->dweight.tensor, 2, (int64_t[]){n, k});
    ef_check_shape(call, names->bias, own->bias, 1, &n);
    ef_check_shape(call, names->dbias, own->dbias.tensor, 1, &n);
    if (own->lora_b &&
        (own->lora_b->rank != 2 || own->lora_b->shape[0] != n || own->lora_b->shape[1] != rank))
        ef_refuse(call, "%s has shape %s, but must be [%" PRId64 ", %" PRId64 "] to fit %s and %s",
                  names->lora_b, ef_shape_of(own->lora_b).text, n, rank, names->weight,
                  names->lora_a);
    ef_check_shape(call, names->dlora_a, own->dlora_a.tensor, 2, (int64_t[]){rank, k});
    ef_check_shape(call, names->dlora_b, own->dlora_b.tensor, 2, (int64_t[]){n, rank});
    part->lora_scale = ef_read_number(call, names->lora_scale, own->lora_scale, 1);
    part->dropout =
        ef_read_dropout(call, names->lora_dropout, own->lora_dropout, dropout_state, part->site);
    part->outputs = (ef_columns){group->outputs, n};
    part->ranks = (ef_columns){group->rank, rank};
    group->outputs += n;
    group->rank += rank;
    group->drops |= rank > 0 && part->dropout.state.dtype;
}

void ef_check_projections(ef_call *call, ef_projections *group, ef_extents x,
                          const ef_tensor *dropout_state) {
    group->inputs = x.columns;
    group->outputs = group->rank = 0;
    group->drops = false;
    for (int i = 0; i < group->count; i++) check_part(call, group, &group->parts[i], dropout_state);
    /* A plan's matrices have a few times these columns, of up to 8 bytes. */
    const int64_t longest = ef_max(ef_max(x.rows, group->outputs), 1);
    const int64_t widest = ef_max(ef_max(group->inputs, group->rank), group->outputs);
    ef_require(call, ef_times(ef_times(longest, widest), 64) <= EF_MAX_BYTES,
               "x and a weight give a product whose byte count overflows");
}

bool ef_needs_input(const ef_projections *group) {
    bool needs = false;
    for (const ef_projection_part *part = group->parts; part < end_of(group); part++)
        needs |= part->given.dweight.tensor || part->given.dlora_a.tensor;
    return needs;
}

bool ef_learns_projections(const ef_projections *group) {
    bool learns = ef_needs_input(group);
    for (const ef_projection_part *part = group->parts; part < end_of(group); part++)
        learns |= part->given.dbias.tensor || part->given.dlora_b.tensor;
    return learns;
}

/* ---- Operands -------------------------------------------------------------------------------- */

static ef_matrix take(const ef_product *product, int64_t rows, int64_t columns, ef_dtype dtype) {
    return ef_take_matrix(product->call, (ef_extents){1, rows, columns}, dtype);
}

/* Whether the first weight is column-major, as GPT-2's are. What joins it in a GEMM must be too. */
static bool lies_transposed(const ef_projections *group) {
    const ef_matrix weight = ef_matrix_of(group->parts[0].given.weight);
    return weight.column_stride != 1 && weight.row_stride == 1;
}

static ef_matrix take_operand(const ef_product *product, int64_t rows, int64_t columns,
                              bool transposed) {
    return transposed ? ef_transposed(take(product, columns, rows, product->dtype))
                      : take(product, rows, columns, product->dtype);
}

static ef_matrix from_column(ef_matrix matrix, ef_columns columns) {
    return ef_matrix_at(matrix, 0, 0, columns.first);
}

/* Fills `weights` with one matrix for each part, or with one for all. Gives their number. A rounded
 * copy keeps the major axis of the first. */
static int gather_weights(const ef_product *product, ef_matrix *weights) {
    const ef_projections *group = product->group;
    bool rounds = false;
    for (int i = 0; i < group->count; i++) {
        weights[i] = ef_matrix_of(group->parts[i].given.weight);
        rounds |= product->rounds && weights[i].dtype != product->dtype;
    }
    if (!rounds) return group->count;
    const ef_matrix all =
        take_operand(product, group->outputs, group->inputs, lies_transposed(group));
    for (int i = 0; i < group->count; i++) {
        const ef_columns rows = group->parts[i].outputs;
        ef_copy(product->call, (ef_extents){1, rows.count, group->inputs}, weights[i],
                ef_matrix_at(all, 0, rows.first, 0));
    }
    weights[0] = all;
    return 1;
}

/* Adapters and biases are small, so their copies are listed, and then made together. */
_Static_assert(4 * EF_MAX_PARTS <= EF_MAX_COPIES, "a part has one copy for A and three for B");

static void list_copy(ef_copies *copies, ef_scaled_copy copy) {
    if (copy.rows > 0 && copy.columns > 0) copies->at[copies->count++] = copy;
}

static void make_copies(ef_call *call, const ef_copies *copies) {
    const ef_backend *backend = call->backend;
    if (copies->count == 0 || (backend->copy_several && backend->copy_several(call, copies)))
        return;
    for (const ef_scaled_copy *copy = copies->at; copy < copies->at + copies->count; copy++)
        backend->map(
            call,
            &(ef_map){{1, copy->rows, copy->columns}, copy->source, {copy->scale, .y = copy->y}});
}

static ef_matrix stack_a(const ef_product *product, bool transposed, ef_copies *copies) {
    const ef_projections *group = product->group;
    ef_matrix all = {0};
    for (const ef_projection_part *part = group->parts; part < end_of(group); part++) {
        const ef_matrix a = ef_matrix_of(part->given.lora_a);
        if (part->ranks.count == group->rank && a.dtype == product->dtype && !transposed) return a;
        if (!ef_present(a)) continue;
        if (!ef_present(all)) all = take_operand(product, group->rank, group->inputs, transposed);
        list_copy(copies, (ef_scaled_copy){part->ranks.count, group->inputs, a,
                                           ef_matrix_at(all, 0, part->ranks.first, 0), 1});
    }
    return all;
}

/* Each part's rows of `b` get its scaled lora_b, with zeros on both sides. */
static void stack_b(const ef_projections *group, ef_matrix b, ef_copies *copies) {
    for (const ef_projection_part *part = group->parts; part < end_of(group); part++) {
        const ef_matrix own = ef_matrix_at(b, 0, part->outputs.first, 0);
        const int64_t rows = part->outputs.count, end = part->ranks.first + part->ranks.count;
        list_copy(copies, (ef_scaled_copy){rows, part->ranks.first, .y = own, .scale = 1});
        list_copy(copies,
                  (ef_scaled_copy){rows, part->ranks.count, ef_matrix_of(part->given.lora_b),
                                   from_column(own, part->ranks), part->lora_scale});
        list_copy(copies, (ef_scaled_copy){rows, group->rank - end,
                                           .y = ef_matrix_at(own, 0, 0, end), .scale = 1});
    }
}

/* The input of the part's adapter. */
static ef_matrix drop(const ef_product *product, const ef_projection_part *part, ef_matrix x) {
    const int64_t columns = product->group->inputs;
    if (!part->dropout.state.dtype || columns == 0) return x;
    const ef_norm_problem problem = {product->rows,
                                     columns,
                                     x,
                                     .sum = take(product, product->rows, columns, product->dtype),
                                     .dropout = part->dropout,
                                     .scale = 1};
    product->call->backend->norm(product->call, &problem);
    return problem.sum;
}

/* y [rows, columns] = a b^T. */
static void multiply(const ef_product *product, ef_matrix y, int64_t columns, ef_matrix a,
                     ef_matrix b, int64_t k) {
    ef_run_gemm(product->call,
                &(ef_gemm){{1, product->rows, columns}, k, a, b, .epilogue = ef_into(y)});
}

/* ---- Forward --------------------------------------------------------------------------------- */

ef_gemm_term ef_adapt(const ef_product *product, ef_matrix x) {
    ef_call *call = product->call;
    const ef_projections *group = product->group;
    const ef_matrix b = take_operand(product, group->outputs, group->rank, lies_transposed(group));
    const int64_t before = call->used;
    ef_copies copies = {0};
    const ef_matrix a = stack_a(product, false, &copies);
    stack_b(group, b, &copies);
    make_copies(call, &copies);
    const int64_t used = call->used;
    if (!group->drops) multiply(product, product->t, group->rank, x, a, group->inputs);
    for (const ef_projection_part *part = group->parts; part < end_of(group); part++) {
        if (!group->drops || part->ranks.count == 0) continue;
        multiply(product, from_column(product->t, part->ranks), part->ranks.count,
                 drop(product, part, x), ef_matrix_at(a, 0, part->ranks.first, 0), group->inputs);
        call->used = used;
    }
    call->used = before;
    return (ef_gemm_term){group->rank, product->t, .b = b};
}

ef_gemm ef_describe_product(ef_product *product, ef_matrix x) {
    const ef_projections *group = product->group;
    if (group->rank > 0) product->terms[0] = ef_adapt(product, x);
    ef_matrix weights[EF_MAX_PARTS];
    const int count = gather_weights(product, weights);
    for (int i = 1; i < count; i++)
        product->pieces[i - 1] = (ef_gemm_piece){group->parts[i].outputs.first, weights[i]};
    return (ef_gemm){.extents = {1, product->rows, group->outputs},
                     .k = group->inputs,
                     .a = x,
                     .b = weights[0],
                     .epilogue.scale = product->scale,
                     .term_count = group->rank > 0,
                     .piece_count = count - 1,
                     .terms = product->terms,
                     .pieces = product->pieces};
}

ef_matrix ef_join_biases(const ef_product *product) {
    const ef_projections *group = product->group;
    bool any = false;
    for (const ef_projection_part *part = group->parts; part < end_of(group); part++)
        any |= part->given.bias != NULL;
    if (group->count == 1 || !any) return ef_matrix_of(group->parts[0].given.bias);
    ef_matrix all = take(product, 1, group->outputs, product->dtype == EF_F64 ? EF_F64 : EF_F32);
    all.batch_stride = all.row_stride = 0;
    ef_copies copies = {0};
    for (const ef_projection_part *part = group->parts; part < end_of(group); part++)
        list_copy(&copies, (ef_scaled_copy){1, part->outputs.count, ef_matrix_of(part->given.bias),
                                            from_column(all, part->outputs), 1});
    make_copies(product->call, &copies);
    return all;
}

/* ---- Backward -------------------------------------------------------------------------------- */

/* Whether the backend has made dt and all of dB in one pass over dz. */
static bool try_one_pass(const ef_product *product, ef_matrix dz) {
    const ef_projections *group = product->group;
    if (!product->call->backend->adapter_gradients) return false;
    ef_adapter_gradient all[EF_MAX_PARTS];
    int count = 0;
    for (const ef_projection_part *part = group->parts; part < end_of(group); part++) {
        if (part->ranks.count == 0) continue;
        if (!part->given.dlora_b.tensor) return false;
        all[count] = (ef_adapter_gradient){product->rows,
                                           part->outputs.count,
                                           part->ranks.count,
                                           from_column(dz, part->outputs),
                                           from_column(product->t, part->ranks),
                                           ef_matrix_of(part->given.lora_b),
                                           from_column(product->dt, part->ranks),
                                           part->lora_scale,
                                           .db.scale = product->scale * part->lora_scale};
        ef_aim(&all[count++].db, ef_target_of(part->given.dlora_b));
    }
    return product->call->backend->adapter_gradients(product->call, all, count);
}

void ef_start_gradients(ef_product *product, ef_matrix dz) {
    const ef_projections *group = product->group;
    if (group->rank == 0) return;
    product->dt = take(product, product->rows, group->rank, product->dtype);
    ef_copies copies = {0};
    product->a = stack_a(product, lies_transposed(group), &copies);
    product->has_db = try_one_pass(product, dz);
    if (product->has_db) {
        make_copies(product->call, &copies);
        return;
    }
    const int64_t used = product->call->used;
    /* B lies transposed, since a GPU narrows its tiles only for operands that are dense along K. */
    const ef_matrix b = take_operand(product, group->outputs, group->rank, true);
    stack_b(group, b, &copies);
    make_copies(product->call, &copies);
    multiply(product, product->dt, group->rank, dz, ef_transposed(b), group->outputs);
    product->call->used = used;
}

/* What adapters that drop add to dx. Each has a mask of its own, so they cannot be terms of its
 * GEMM. */
static ef_matrix sum_dropped(const ef_product *product) {
    ef_call *call = product->call;
    const ef_projections *group = product->group;
    ef_norm_gradient masked = {product->rows, group->inputs, .scale = product->scale};
    masked.dx =
        take(product, product->rows, group->inputs, product->dtype == EF_F64 ? EF_F64 : EF_F32);
    const int64_t used = call->used;
    masked.dsum = take(product, product->rows, group->inputs, product->dtype);
    for (const ef_projection_part *part = group->parts; part < end_of(group); part++) {
        if (part->ranks.count == 0 || group->inputs == 0) continue;
        multiply(product, masked.dsum, group->inputs, from_column(product->dt, part->ranks),
                 ef_transposed(ef_matrix_at(product->a, 0, part->ranks.first, 0)),
                 part->ranks.count);
        masked.dropout = part->dropout;
        call->backend->norm_gradient(call, &masked);
        masked.add_dx = true;
    }
    call->used = used;
    return masked.dx;
}

ef_gemm ef_describe_input_gradient(ef_product *product, ef_matrix dz) {
    const ef_projections *group = product->group;
    ef_matrix weights[EF_MAX_PARTS];
    const int count = gather_weights(product, weights);
    ef_gemm gemm = {.extents = {1, product->rows, group->inputs},
                    .k = count == 1 ? group->outputs : group->parts[0].outputs.count,
                    .a = dz,
                    .b = ef_transposed(weights[0]),
                    .epilogue.scale = product->scale,
                    .terms = product->terms};
    for (int i = 1; i < count; i++) {
        const ef_columns own = group->parts[i].outputs;
        product->terms[gemm.term_count++] =
            (ef_gemm_term){own.count, from_column(dz, own), .b = ef_transposed(weights[i])};
    }
    if (group->drops)
        ef_add_op(&gemm.epilogue, EF_OP_ADD, sum_dropped(product));
    else if (group->rank > 0)
        product->terms[gemm.term_count++] =
            (ef_gemm_term){group->rank, product->dt, .b = ef_transposed(product->a)};
    return gemm;
}

/* The gradients of a matrix [columns.count, k] and of its bias, from those columns of `dz`. */
typedef struct learner {
    ef_columns columns;
    ef_target matrix, bias;
} learner;

/* A column-major gradient transposes its GEMM, which then cannot sum dz for the bias. With many
 * tokens, a transposing copy of the gradient costs less than a pass over dz. */
static bool is_faster_copied(const ef_call *call, const ef_gemm *gemm) {
    enum { TOKENS_PER_INPUT = 4 };
    return call->backend->fuses_sums && gemm->a_sums && ef_element_size(gemm->a.dtype) == 2 &&
           ef_is_column_major(gemm->epilogue.y, gemm->extents) &&
           gemm->k >= TOKENS_PER_INPUT * gemm->extents.columns;
}

static void learn(const ef_product *product, learner own, ef_matrix dz, ef_matrix x, int64_t k,
                  double scale) {
    if (!ef_present(own.matrix.matrix) && !ef_present(own.bias.matrix)) return;
    ef_call *call = product->call;
    ef_epilogue dbias;
    ef_gemm gemm = {.extents = {1, own.columns.count, ef_present(own.matrix.matrix) ? k : 0},
                    .k = product->rows,
                    .a = ef_transposed(from_column(dz, own.columns)),
                    .b = ef_transposed(x),
                    .epilogue.scale = scale,
                    .a_sums = ef_aim_anew(&dbias, own.bias)};
    ef_aim(&gemm.epilogue, own.matrix);
    if (!is_faster_copied(call, &gemm)) {
        ef_run_gemm(call, &gemm);
        return;
    }
    const int64_t used = call->used;
    ef_map copy = {
        gemm.extents,
        ef_take_matrix(call, gemm.extents, own.matrix.add ? EF_F32 : own.matrix.matrix.dtype),
        .epilogue.scale = 1};
    ef_aim(&copy.epilogue, own.matrix);
    gemm.epilogue = (ef_epilogue){scale, .y = copy.source};
    ef_run_gemm(call, &gemm);
    call->backend->map(call, &copy);
    call->used = used;
}

/* Whether the two could be parts of one gradient, if their addresses let them. */
static bool may_continue(ef_target first, ef_target next) {
    return first.matrix.dtype == next.matrix.dtype && first.add == next.add &&
           first.matrix.row_stride == next.matrix.row_stride &&
           first.matrix.column_stride == next.matrix.column_stride;
}

/* One GEMM serves gradients that lie one after another, and fills the device better than several. A
 * query measures both ways, since its answer must hold for any addresses. */
static void learn_all(const ef_product *product, const learner *all, int count, ef_matrix dz,
                      ef_matrix x) {
    const int64_t k = product->group->inputs;
    learner joined = all[0];
    bool alike = count > 1 && ef_present(joined.matrix.matrix), adjacent = true;
    for (int i = 1; i < count; i++) {
        const int64_t at = joined.columns.count;
        alike &=
            may_continue(joined.matrix, all[i].matrix) && may_continue(joined.bias, all[i].bias);
        adjacent &=
            ef_matrix_at(joined.matrix.matrix, 0, at, 0).data == all[i].matrix.matrix.data &&
            ef_matrix_at(joined.bias.matrix, 0, 0, at).data == all[i].bias.matrix.data;
        joined.columns.count += all[i].columns.count;
    }
    const bool is_query = product->call->exec.query;
    if (alike && (adjacent || is_query)) learn(product, joined, dz, x, k, product->scale);
    for (int i = 0; i < count && (!alike || !adjacent || is_query); i++)
        learn(product, all[i], dz, x, k, product->scale);
}

void ef_finish_gradients(const ef_product *product, ef_matrix x, ef_matrix dz) {
    const ef_projections *group = product->group;
    const int64_t used = product->call->used;
    learner weights[EF_MAX_PARTS], adapters[EF_MAX_PARTS];
    int adapter_count = 0;
    for (int i = 0; i < group->count; i++) {
        const ef_projection_part *part = &group->parts[i];
        const ef_projection *own = &part->given;
        const learner a = {part->ranks, .matrix = ef_target_of(own->dlora_a)},
                      b = {part->outputs, .matrix = ef_target_of(own->dlora_b)};
        weights[i] = (learner){part->outputs, ef_target_of(own->dweight), ef_target_of(own->dbias)};
        if (part->ranks.count == 0) continue;
        if (!product->has_db)
            learn(product, b, dz, from_column(product->t, part->ranks), part->ranks.count,
                  product->scale * part->lora_scale);
        if (!group->drops)
            adapters[adapter_count++] = a;
        else if (own->dlora_a.tensor)
            learn(product, a, product->dt, drop(product, part, x), group->inputs, product->scale);
        product->call->used = used;
    }
    if (adapter_count > 0) learn_all(product, adapters, adapter_count, product->dt, x);
    if (group->count > 0) learn_all(product, weights, group->count, dz, x);
}
