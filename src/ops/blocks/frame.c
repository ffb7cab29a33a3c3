#include "ops/blocks/frame.h"

#include <inttypes.h>
#include <string.h>

#include "core/tensor.h"

_Static_assert(sizeof(ef_frame_args) == offsetof(ef_mlp_block_args, gate) &&
                   sizeof(ef_frame_args) == offsetof(ef_attention_block_args, q),
               "both structs start with the frame's fields");

/* ---- Checks ---------------------------------------------------------------------------------- */

static void list_saved(ef_call *call, ef_frame *frame) {
    const ef_frame_args *args = &frame->args;
    ef_require(call, args->save || !frame->backward,
               "the backward needs a block that has save set");
    ef_require(call, args->save || args->saved_size == 0, "saved needs save");
    frame->saved = ef_read_saved(call, args->saved, args->saved_size, args->x);
    if (args->saved_size > 0)
        ef_list(&frame->table, (ef_operand){"saved", &frame->saved, NULL,
                                            EF_BOOLEAN | (frame->backward ? 0 : EF_OUTPUT)});
}

void ef_list_frame(ef_call *call, ef_frame *frame, const void *args, const ef_tensor *dy,
                   const ef_gradient *dx) {
    const ef_frame_args *own = memcpy(&frame->args, args, sizeof frame->args);
    ef_table *table = &frame->table;
    const bool backward = frame->backward = dx != NULL;
    frame->dy = dy;
    frame->dx = dx ? *dx : (ef_gradient){0};
    table->count = frame->first.count = frame->last.count = 0;
    ef_list(table, (ef_operand){"x", own->x, "MK", EF_REQUIRED | (own->save ? 0 : EF_IN_PLACE)});
    ef_list(table, backward
                       ? (ef_operand){"dy", dy, "MK", EF_REQUIRED | EF_IN_PLACE}
                       : (ef_operand){"y", own->y, "MK", EF_REQUIRED | EF_OUTPUT | EF_IN_PLACE});
    ef_list(table, ef_gradient_operand("dx", frame->dx, "MK", EF_IN_PLACE));
    ef_list(table, ef_dropout_operand(own->dropout_state));
    list_saved(call, frame);
    frame->before =
        ef_list_norm(call, table, EF_NORM_NAMES("norm_before"), own->norm_before, "K", backward);
    frame->branch =
        ef_list_norm(call, table, EF_NORM_NAMES("norm_branch"), own->norm_branch, "K", backward);
    frame->after =
        ef_list_norm(call, table, EF_NORM_NAMES("norm_after"), own->norm_after, "K", backward);
}

static void check_widths(ef_call *call, const ef_projections *group) {
    for (int i = 0; i < group->count; i++)
        if (ef_is_empty(group->parts[i].given.weight))
            ef_refuse(call, "%s is empty", group->parts[i].names->weight);
}

bool ef_bind_frame(ef_call *call, ef_frame *frame, ef_named_axes *named) {
    const ef_frame_args *args = &frame->args;
    if (!ef_bind_named(call, frame->table.operands, frame->table.count, named)) return false;
    ef_check_unmixed_f64(call, frame->table.operands, frame->table.count);
    frame->extents = ef_flat_extents(args->x);
    frame->arithmetic = named->arithmetic;
    frame->dtype = args->dtype ? args->dtype : args->x->dtype;
    ef_require(call,
               ef_valid_dtype(frame->dtype) && ef_is_float(frame->dtype) &&
                   (frame->dtype == EF_F64) == (named->arithmetic == EF_F64),
               "dtype must be a floating one, and f64 only if x is");
    frame->scale = ef_read_number(call, "branch_scale", args->branch_scale, 1);
    frame->dropout =
        ef_read_dropout(call, "branch_dropout", args->branch_dropout, args->dropout_state, 0);
    ef_check_projections(call, &frame->first, frame->extents, args->dropout_state);
    check_widths(call, &frame->first);
    return call->status == EF_OK;
}

void ef_check_last(ef_call *call, ef_frame *frame, int64_t columns) {
    const ef_projection_part *last = frame->last.parts;
    ef_check_shape(call, last->names->weight, last->given.weight, 2,
                   (int64_t[]){frame->extents.columns, columns});
    ef_check_projections(call, &frame->last, (ef_extents){1, frame->extents.rows, columns},
                         frame->args.dropout_state);
}

/* ---- Memory ---------------------------------------------------------------------------------- */

void ef_start_frame(ef_frame_pass *pass, ef_call *call, const ef_frame *frame) {
    const ef_product product = {call,         &frame->first,  frame->extents.rows,
                                frame->dtype, .rounds = true, .scale = 1};
    *pass = (ef_frame_pass){call, frame, product, .last = product};
    pass->last.group = &frame->last;
}

ef_matrix ef_take_rows(const ef_frame_pass *pass, int64_t columns) {
    return ef_take_matrix(pass->call, (ef_extents){1, pass->frame->extents.rows, columns},
                          pass->frame->dtype);
}

/* Matrices follow each other with no gaps, so the size is the same for each token. */
ef_matrix ef_keep(const ef_frame_pass *pass, int64_t columns, ef_dtype dtype) {
    ef_call *call = pass->call;
    const ef_frame_args *args = &pass->frame->args;
    const int64_t rows = pass->frame->extents.rows, stride = ef_padded_row(columns, dtype);
    if (!args->save) return ef_take_matrix(call, (ef_extents){1, rows, columns}, dtype);
    char *start = (call->exec.query || !args->saved ? ef_stand_in(0) : (char *)args->saved) +
                  call->saved_bytes;
    call->saved_bytes += rows * stride * ef_element_size(dtype);
    return (ef_matrix){start, 0, stride, 1, dtype};
}

bool ef_keep_frame(ef_frame_pass *pass) {
    ef_call *call = pass->call;
    const ef_frame *frame = pass->frame;
    if (frame->branch.present) pass->branch = ef_keep(pass, frame->extents.columns, frame->dtype);
    if (frame->after.present)
        pass->sum = ef_keep(pass, frame->extents.columns, frame->args.x->dtype);
    pass->first.t = ef_keep(pass, frame->first.rank, frame->dtype);
    pass->last.t = ef_keep(pass, frame->last.rank, frame->dtype);
    if (!call->exec.query && (size_t)call->saved_bytes > frame->args.saved_size)
        return ef_refuse(call, "saved_size is %zu, but the call needs %" PRId64,
                         frame->args.saved_size, call->saved_bytes);
    if (frame->extents.rows == 0 && frame->backward)
        ef_clear_gradients(call, frame->table.operands, frame->table.count);
    pass->x = ef_flat_input(call, frame->args.x);
    return frame->extents.rows > 0;
}

/* ---- Forward --------------------------------------------------------------------------------- */

/* Completes the problem with the extents and the layer's rule, and runs it. */
static void normalize(const ef_frame_pass *pass, const ef_listed_norm *norm,
                      ef_norm_problem problem) {
    problem.rows = pass->frame->extents.rows;
    problem.columns = pass->frame->extents.columns;
    problem.rule = ef_rule_of(pass->call, norm);
    pass->call->backend->norm(pass->call, &problem);
}

static const ef_dropout no_dropout = {.scale = 1};

static ef_matrix in_dtype(const ef_frame_pass *pass, ef_matrix matrix) {
    const ef_frame *frame = pass->frame;
    return matrix.dtype == frame->dtype
               ? matrix
               : ef_copy_of(pass->call, matrix, frame->extents, frame->dtype);
}

ef_matrix ef_enter_branch(const ef_frame_pass *pass) {
    const ef_frame *frame = pass->frame;
    if (!frame->before.present) return in_dtype(pass, pass->x);
    const ef_matrix normed = ef_take_rows(pass, frame->extents.columns);
    normalize(pass, &frame->before,
              (ef_norm_problem){.x = pass->x, .y = normed, .dropout = no_dropout, .scale = 1});
    return normed;
}

/* Completes the problem with a group of projections. Under a gate, a joined weight is two parts. */
static bool offer_few_rows(const ef_frame_pass *pass, const ef_projections *group,
                           ef_few_rows *problem) {
    ef_call *call = pass->call;
    if (!call->backend->few_rows || group->rank > 0) return false;
    problem->rows = pass->frame->extents.rows;
    problem->k = group->inputs;
    problem->dtype = pass->frame->dtype;
    problem->part_count = group->count;
    ef_few_rows_part *const parts = problem->parts;
    for (int i = 0; i < group->count; i++) {
        const ef_projection_part *part = &group->parts[i];
        parts[i] = (ef_few_rows_part){part->outputs.count, ef_matrix_of(part->given.weight),
                                      ef_matrix_of(part->given.bias)};
    }
    if (problem->gated && group->count == 1) {
        const int64_t half = parts[0].columns /= 2;
        parts[problem->part_count++] =
            (ef_few_rows_part){half, ef_matrix_at(parts[0].weight, 0, half, 0),
                               ef_matrix_at(parts[0].bias, 0, 0, half)};
    }
    return call->backend->few_rows(call, problem);
}

bool ef_try_few_rows(ef_frame_pass *pass, ef_few_rows output) {
    ef_call *call = pass->call;
    const ef_frame *frame = pass->frame;
    if (!call->backend->few_rows || frame->args.save) return false;
    const int64_t used = call->used;
    output.x = pass->x;
    output.normalizes = frame->before.present;
    output.rule = ef_rule_of(call, &frame->before);
    output.scale = 1;
    pass->has_few_rows = offer_few_rows(pass, &frame->first, &output);
    call->used = used;
    return pass->has_few_rows;
}

/* y = residual + scale * the last projection. With a bias, the scale is 1. */
static void project_last(ef_frame_pass *pass, ef_matrix input, double scale, ef_matrix residual,
                         ef_matrix y) {
    ef_few_rows few = {.x = input,
                       .scale = scale,
                       .residual = residual,
                       .y = y,
                       .follows_another = pass->has_few_rows};
    if (!pass->frame->args.save && offer_few_rows(pass, &pass->frame->last, &few)) return;
    ef_gemm gemm = ef_describe_product(&pass->last, input);
    gemm.epilogue.scale = scale;
    ef_add_op(&gemm.epilogue, EF_OP_ADD, ef_join_biases(&pass->last));
    ef_add_op(&gemm.epilogue, EF_OP_ADD, residual);
    gemm.epilogue.y = y;
    ef_run_gemm(pass->call, &gemm);
}

/* The passes that add the residual, where the last GEMM cannot. */
static void add_residual(const ef_frame_pass *pass, ef_matrix branch, ef_matrix y) {
    const ef_frame *frame = pass->frame;
    const ef_matrix stream = frame->after.present ? pass->sum : y;
    ef_norm_problem problem = {
        .x = branch, .residual = pass->x, .dropout = frame->dropout, .scale = frame->scale};
    if (!frame->branch.present) {
        problem.sum = stream;
        if (frame->after.present) problem.y = y;
        normalize(pass, &frame->after, problem);
        return;
    }
    if (frame->dropout.state.dtype) problem.sum = branch;
    problem.y = stream;
    problem.residual_after = true;
    normalize(pass, &frame->branch, problem);
    if (frame->after.present)
        normalize(pass, &frame->after,
                  (ef_norm_problem){.x = stream, .y = y, .dropout = no_dropout, .scale = 1});
}

void ef_leave_branch(ef_frame_pass *pass, ef_matrix input) {
    ef_call *call = pass->call;
    const ef_frame *frame = pass->frame;
    const ef_gradient output = EF_OVERWRITE(frame->args.y);
    const ef_target y = ef_flat_output(call, output);
    if (frame->branch.present || frame->after.present || frame->dropout.state.dtype ||
        (frame->scale != 1 && frame->last.parts[0].given.bias)) {
        const ef_matrix branch =
            frame->branch.present ? pass->branch : ef_take_rows(pass, frame->extents.columns);
        project_last(pass, input, 1, (ef_matrix){0}, branch);
        add_residual(pass, branch, y.matrix);
    } else {
        project_last(pass, input, frame->scale, pass->x, y.matrix);
    }
    ef_finish_flat(call, output, y);
}

/* ---- Backward -------------------------------------------------------------------------------- */

static ef_norm_gradient start_gradient(const ef_frame *frame) {
    return (ef_norm_gradient){frame->extents.rows, frame->extents.columns, .dropout = no_dropout,
                              .scale = 1};
}

/* The same, through the branch's scale and dropout and into workspace. */
static ef_norm_gradient toward_branch(const ef_frame_pass *pass) {
    const ef_frame *frame = pass->frame;
    return (ef_norm_gradient){frame->extents.rows, frame->extents.columns,
                              .dx = ef_take_rows(pass, frame->extents.columns),
                              .dropout = frame->dropout, .scale = frame->scale};
}

/* Sets dstream, and gives the branch's gradient. */
static ef_matrix pass_residual(ef_frame_pass *pass) {
    ef_call *call = pass->call;
    const ef_frame *frame = pass->frame;
    const bool is_plain = !frame->dropout.state.dtype && frame->scale == 1;
    pass->dstream = ef_flat_input(call, frame->dy);
    if (frame->after.present) {
        const bool gives_branch =
            !frame->branch.present && !(is_plain && pass->x.dtype == frame->dtype);
        ef_norm_gradient after = gives_branch ? toward_branch(pass) : start_gradient(frame);
        after.sum = pass->sum;
        after.dy = pass->dstream;
        after.dresidual = pass->dstream = ef_take_matrix(call, frame->extents, pass->x.dtype);
        ef_differentiate_norm(call, &frame->after, after);
        if (gives_branch) return after.dx;
    }
    if (is_plain && !frame->branch.present) return in_dtype(pass, pass->dstream);

    ef_norm_gradient branch = toward_branch(pass);
    branch.sum = pass->branch;
    branch.residual_after = frame->branch.present;
    *(frame->branch.present ? &branch.dy : &branch.dsum) = pass->dstream;
    ef_differentiate_norm(call, &frame->branch, branch);
    return branch.dx;
}

ef_matrix ef_enter_branch_backward(ef_frame_pass *pass) {
    const ef_frame *frame = pass->frame;
    const ef_matrix dbranch =
        ef_usable_operand(pass->call, pass_residual(pass), frame->extents, frame->dtype);
    ef_start_gradients(&pass->last, dbranch);
    return dbranch;
}

bool ef_needs_first_gradient(const ef_frame *frame) {
    return frame->dx.tensor || ef_learns_norm(&frame->before) ||
           ef_learns_projections(&frame->first);
}

/* Writes dx and the gradients of norm_before. Gives the branch's input, if it has found that on the
 * way. */
static ef_matrix reach_x(ef_frame_pass *pass, ef_matrix dz) {
    ef_call *call = pass->call;
    const ef_frame *frame = pass->frame;
    const ef_matrix normed =
        frame->before.present ? ef_take_rows(pass, frame->extents.columns) : (ef_matrix){0};
    const int64_t used = call->used;
    const ef_target dx = ef_flat_output(call, frame->dx);
    ef_gemm gemm = ef_describe_input_gradient(&pass->first, dz);
    if (!frame->before.present) ef_add_op(&gemm.epilogue, EF_OP_ADD, pass->dstream);
    ef_aim(&gemm.epilogue, frame->before.present ? (ef_target){normed, false} : dx);
    ef_run_gemm(call, &gemm);
    if (frame->before.present) {
        ef_norm_gradient before = start_gradient(frame);
        before.sum = pass->x;
        before.dy = normed;
        before.dx = dx.matrix;
        before.add_dx = dx.add;
        if (frame->dx.tensor) before.dsum = pass->dstream;
        if (ef_needs_input(&frame->first)) before.y = normed;
        ef_differentiate_norm(call, &frame->before, before);
    }
    ef_finish_flat(call, frame->dx, dx);
    call->used = used;
    return normed;
}

void ef_leave_branch_backward(ef_frame_pass *pass, ef_matrix dz) {
    const ef_frame *frame = pass->frame;
    if (!ef_needs_first_gradient(frame)) return;
    ef_start_gradients(&pass->first, dz);
    ef_matrix input = {0};
    if (frame->dx.tensor || ef_learns_norm(&frame->before)) input = reach_x(pass, dz);
    if (!ef_present(input) && ef_needs_input(&frame->first)) input = ef_enter_branch(pass);
    ef_finish_gradients(&pass->first, input, dz);
}
