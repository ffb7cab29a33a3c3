/* ef_linear_cross_entropy and its backward: their checks. head.c has their plans. */
#include <inttypes.h>

#include "core/error.h"
#include "ops/bare_lse.h"
#include "ops/loss/head.h"

enum { X = EF_LOSS_SLOTS, WEIGHT, BIAS, DX, DWEIGHT, DBIAS, SAVED, SLOTS };

_Static_assert((int)SLOTS <= (int)EF_MAX_VIEWS, "the checks need room for each slot");

/* The fields that both argument structs have, besides those of ef_loss_options. */
typedef struct head_options {
    const ef_tensor *x, *weight, *bias;
    const ef_tensor *entropy, *dlse, *dentropy;
    ef_gradient dx, dweight, dbias;
    const void *saved;
    size_t saved_size;
    int64_t class_offset, class_count;
} head_options;

#define HEAD_OPTIONS(args)                                                                         \
    (&(head_options){(args).x, (args).weight, (args).bias, (args).entropy, (args).dlse,            \
                     (args).dentropy, (args).dx, (args).dweight, (args).dbias, (args).saved,       \
                     (args).saved_size, (args).class_offset, (args).class_count})

static bool check_tensors(ef_call *call, ef_head *head, ef_operand *operands,
                          const head_options *options) {
    const uint32_t output = head->loss.backward ? 0 : EF_OUTPUT;
    operands[X] = (ef_operand){"x", options->x, EF_FORM_MK, EF_REQUIRED};
    operands[WEIGHT] = (ef_operand){"weight", options->weight, EF_FORM_NK, EF_REQUIRED};
    operands[BIAS] = (ef_operand){"bias", options->bias, EF_FORM_N, 0};
    operands[DX] = (ef_operand){"dx", options->dx.tensor, EF_FORM_MK, EF_OUTPUT};
    operands[DWEIGHT] = (ef_operand){"dweight", options->dweight.tensor, EF_FORM_NK, EF_OUTPUT};
    operands[DBIAS] = (ef_operand){"dbias", options->dbias.tensor, EF_FORM_N, EF_OUTPUT};
    operands[EF_TOKEN_ENTROPY] =
        (ef_operand){"entropy", options->entropy, EF_FORM_M, EF_STATISTIC | output};
    operands[EF_TOKEN_DLSE] = (ef_operand){"dlse", options->dlse, EF_FORM_M, EF_STATISTIC};
    operands[EF_TOKEN_DENTROPY] =
        (ef_operand){"dentropy", options->dentropy, EF_FORM_M, EF_STATISTIC};
    if (!ef_require(call, options->saved_size <= (size_t)EF_MAX_BYTES,
                    "saved_size is larger than any memory") ||
        !ef_require(call, (uintptr_t)options->saved % 16 == 0, "saved is not aligned to 16 bytes"))
        return false;

    /* As a tensor of bytes, the buffer takes part in the check for overlaps. */
    const ef_tensor saved =
        EF_TENSOR((void *)options->saved, EF_BOOL, options->x ? options->x->device : EF_CPU,
                  (int64_t)options->saved_size);
    if (options->saved_size > 0)
        operands[SAVED] = (ef_operand){"saved", &saved, EF_FORM_N, EF_BOOLEAN | output};
    head->loss.space.arithmetic = ef_check_operands(call, operands, SLOTS);
    operands[SAVED].tensor = NULL;
    head->saved = (char *)options->saved;
    head->saved_bytes = (int64_t)options->saved_size;
    return head->loss.space.arithmetic && ef_check_unmixed_f64(call, operands, SLOTS);
}

static bool read_extents(ef_call *call, ef_head *head, const ef_operand *operands,
                         const head_options *options) {
    const int64_t limit = INT64_C(1) << 30; /* rows and columns are counted in 32 bits */
    for (int slot = X; slot <= WEIGHT; slot++) {
        const ef_tensor *tensor = operands[slot].tensor;
        if (tensor->rank != 2 || tensor->shape[0] > limit || tensor->shape[1] > limit)
            return ef_fail(call, EF_INVALID_ARGUMENT, "%s has shape %s, but needs %s",
                           operands[slot].name, ef_shape_of(tensor).text,
                           tensor->rank != 2 ? "a rank of 2" : "extents of at most 2^30");
    }
    if (options->x->shape[1] != options->weight->shape[1])
        return ef_fail(call, EF_INVALID_ARGUMENT, "weight has shape %s, which does not fit x's %s",
                       ef_shape_text(2, options->weight->shape).text,
                       ef_shape_text(2, options->x->shape).text);
    head->tokens = options->x->shape[0];
    head->k = options->x->shape[1];
    head->classes = options->weight->shape[0];
    head->first_class = options->class_offset;
    const int64_t count = options->class_count ? options->class_count : head->classes;
    head->loss.rule.class_count = count;
    if (count > INT32_MAX)
        return ef_fail(call, EF_INVALID_ARGUMENT, "class_count is %" PRId64 ", which is over 2^31",
                       count);
    if (head->first_class < 0 || count < head->classes || head->first_class > count - head->classes)
        return ef_fail(call, EF_INVALID_ARGUMENT,
                       "weight has %" PRId64 " classes from a class_offset of %" PRId64
                       ", which do not fit a class_count of %" PRId64,
                       head->classes, head->first_class, count);
    return true;
}

static bool check_shapes(ef_call *call, const ef_head *head, const ef_operand *operands) {
    for (int slot = 0; slot < SAVED; slot++) {
        const ef_form form = operands[slot].form;
        int64_t shape[] = {form & EF_FORM_M ? head->tokens : head->classes, head->k};
        if (slot == EF_LOSS_CLASS_WEIGHTS) shape[0] = head->loss.rule.class_count;
        if (!ef_check_shape(call, &operands[slot], __builtin_popcount(form), shape)) return false;
    }
    return true;
}

/* A tensor of rank 2, or one of rank 1 as a single row. */
static ef_matrix matrix_of(const ef_tensor *tensor) {
    if (!tensor) return (ef_matrix){0};
    const int64_t last = tensor->rank - 1;
    return (ef_matrix){.data = ef_data_of(tensor),
                       .row_stride = last > 0 && tensor->shape[0] > 1 ? tensor->strides[0] : 0,
                       .column_stride = tensor->shape[last] > 1 ? tensor->strides[last] : 1,
                       .dtype = tensor->dtype};
}

/* The space of the tokens, with the slots that ef_loss needs. */
static void make_space(ef_head *head, const ef_operand *operands) {
    ef_space *space = &head->loss.space;
    space->rank = EF_AXIS_BATCH + 1;
    space->extents[EF_AXIS_K] = space->extents[EF_AXIS_BATCH] = 1;
    space->extents[EF_AXIS_COLUMNS] = head->loss.rule.class_count;
    space->extents[EF_AXIS_ROWS] = head->tokens;
    space->view_count = EF_LOSS_SLOTS;
    for (int slot = 0; slot < EF_LOSS_SLOTS; slot++) {
        const ef_tensor *tensor = operands[slot].tensor;
        ef_view *view = &space->views[slot];
        view->dtype = 0;
        if (!tensor) continue;
        *view = (ef_view){ef_data_of(tensor), tensor->dtype, .form = operands[slot].form};
        if (tensor->rank == 1 && tensor->shape[0] > 1)
            view->strides[view->form == EF_FORM_M ? EF_AXIS_ROWS : EF_AXIS_COLUMNS] =
                tensor->strides[0];
    }
}

static bool bind_head(ef_call *call, ef_head *head, ef_operand *operands,
                      const head_options *options) {
    if (!check_tensors(call, head, operands, options) ||
        !read_extents(call, head, operands, options) || !check_shapes(call, head, operands))
        return false;
    make_space(head, operands);
    head->x = matrix_of(options->x);
    head->weight = matrix_of(options->weight);
    head->bias = matrix_of(options->bias);
    head->dx = (ef_head_gradient){matrix_of(options->dx.tensor), options->dx.add};
    head->dweight = (ef_head_gradient){matrix_of(options->dweight.tensor), options->dweight.add};
    head->dbias = (ef_head_gradient){matrix_of(options->dbias.tensor), options->dbias.add};
    return true;
}

ef_status ef_linear_cross_entropy(const ef_linear_cross_entropy_args *given, const ef_exec *exec) {
    ef_call call;
    ef_linear_cross_entropy_args args;
    if (!ef_begin(&call, __func__, exec) || !ef_import(&call, "args", given, &args, sizeof args))
        return call.status;

    const uint32_t output = EF_OUTPUT | EF_STATISTIC;
    ef_operand operands[SLOTS] = {
        [EF_TOKEN_PREDICTION] = {"prediction", args.prediction, EF_FORM_M, EF_OUTPUT | EF_INDICES},
        [EF_TOKEN_TOP_SCORE] = {"top_score", args.top_score, EF_FORM_M, output},
        [EF_TOKEN_TARGET_SCORE] = {"target_score", args.target_score, EF_FORM_M, output},
        [EF_TOKEN_SCORE_SUM] = {"score_sum", args.score_sum, EF_FORM_M, output},
    };
    ef_head head;
    if (!ef_start_loss(&call, &head.loss, operands, EF_LOSS_OPTIONS(args), args.loss, false) ||
        !bind_head(&call, &head, operands, HEAD_OPTIONS(args)))
        return call.status;

    const bool has_gradients = ef_head_has_gradients(&head);
    const bool is_shard = head.classes < head.loss.rule.class_count;
    bool has_outputs = has_gradients;
    for (int slot = EF_TOKEN_LOSS; slot <= EF_TOKEN_SCORE_SUM; slot++)
        has_outputs = has_outputs || operands[slot].tensor;
    head.save = args.save && !is_shard;
    if (!ef_require(&call, has_outputs, "all the outputs and gradients are null") ||
        !ef_require(&call, has_gradients || !(args.dloss || args.dlse || args.dentropy),
                    "dloss, dlse and dentropy need dx, dweight or dbias") ||
        !ef_require(&call, args.save || args.saved_size == 0, "saved needs save") ||
        !ef_require(&call, !is_shard || !(args.loss || has_gradients),
                    "weight is a shard of class_count, so there can be no loss or gradient"))
        return call.status;
    return ef_run(&call, ef_plan_head, &head);
}

ef_status ef_linear_cross_entropy_backward(const ef_linear_cross_entropy_backward_args *given,
                                           const ef_exec *exec) {
    ef_call call;
    ef_linear_cross_entropy_backward_args args;
    if (!ef_begin(&call, __func__, exec) || !ef_import(&call, "args", given, &args, sizeof args))
        return call.status;

    ef_operand operands[SLOTS] = {0};
    ef_head head;
    if (!ef_check_reserved(&call, args.reserved) ||
        !ef_require(&call, args.dloss || args.dlse || args.dentropy,
                    "dloss, dlse and dentropy are all null") ||
        !ef_require(&call, args.entropy || !args.dentropy, "dentropy needs entropy") ||
        !ef_start_loss(&call, &head.loss, operands, EF_LOSS_OPTIONS(args), NULL, true) ||
        !bind_head(&call, &head, operands, HEAD_OPTIONS(args)))
        return call.status;
    head.save = head.saved_bytes > 0 && head.classes == head.loss.rule.class_count;
    return ef_run_with_lse(&call, ef_plan_head, &head, &head.loss.space, EF_TOKEN_LSE);
}
