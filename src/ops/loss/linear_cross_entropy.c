/* ef_linear_cross_entropy and its backward: their checks. head.c has their plans. */
#include <inttypes.h>

#include "ops/loss/head.h"

enum { X = EF_LOSS_SLOTS, WEIGHT, BIAS, DX, DWEIGHT, DBIAS, SAVED, SLOTS };

_Static_assert((int)SLOTS <= (int)EF_MAX_VIEWS, "the checks need room for each slot");

/* The rows of the table that both entry points have, besides those of ef_start_loss. V is the
 * weight's classes, and N all of them. */
#define HEAD_OPERANDS(args, result)                                                                \
    [X] = {"x", (args).x, "MK", EF_REQUIRED | EF_DEFINES},                                         \
    [WEIGHT] = {"weight", (args).weight, "VK", EF_REQUIRED | EF_DEFINES},                          \
    [BIAS] = {"bias", (args).bias, "V", 0}, [DX] = ef_gradient_operand("dx", (args).dx, "MK", 0),  \
    [DWEIGHT] = ef_gradient_operand("dweight", (args).dweight, "VK", 0),                           \
    [DBIAS] = ef_gradient_operand("dbias", (args).dbias, "V", 0),                                  \
    [EF_TOKEN_ENTROPY] = {"entropy", (args).entropy, "M", EF_STATISTIC | (result)},                \
    [EF_TOKEN_DLSE] = {"dlse", (args).dlse, "M", EF_STATISTIC},                                    \
    [EF_TOKEN_DENTROPY] = {"dentropy", (args).dentropy, "M", EF_STATISTIC}

static bool bind_tensors(ef_call *call, ef_head *head, ef_operand *operands, const void *saved,
                         size_t saved_size, ef_named_axes *named) {
    const ef_tensor *x = operands[X].tensor;
    ef_require(call, !x || x->rank == 2, "x needs a rank of 2");
    head->saved = (char *)saved;
    head->saved_bytes = (int64_t)saved_size;

    const ef_tensor bytes = ef_read_saved(call, saved, saved_size, x);
    const uint32_t flags = EF_BOOLEAN | (head->loss.backward ? 0 : EF_OUTPUT);
    if (saved_size > 0) operands[SAVED] = (ef_operand){"saved", &bytes, "S", flags};
    const bool bound = ef_bind_named(call, operands, SLOTS, named);
    operands[SAVED].tensor = NULL;
    return bound && ef_check_unmixed_f64(call, operands, SLOTS);
}

static bool set_extents(ef_call *call, ef_head *head, const ef_operand *operands,
                        const ef_named_axes *named, int64_t first, int64_t count) {
    head->tokens = named->rows[0];
    head->k = named->extents['K'];
    head->classes = named->extents['V'];
    head->first_class = first;
    head->loss.rule.class_count = count = count ? count : head->classes;
    /* Rows and columns are counted in 32 bits. */
    ef_require(call, ef_max(ef_max(head->tokens, head->k), head->classes) <= 1 << 30,
               "x and weight need extents of at most 2^30");
    ef_require(call, count <= INT32_MAX, "class_count is over 2^31");
    if (first < 0 || count < head->classes || first > count - head->classes)
        return ef_refuse(call,
                         "weight has %" PRId64 " classes from a class_offset of %" PRId64
                         ", which do not fit a class_count of %" PRId64,
                         head->classes, first, count);
    if (named->sources['N'] && named->extents['N'] != count)
        ef_refuse(call, "class_weights has shape [%" PRId64 "], but must be [%" PRId64 "]",
                  named->extents['N'], count);

    head->x = ef_matrix_of(operands[X].tensor);
    head->weight = ef_matrix_of(operands[WEIGHT].tensor);
    head->bias = ef_matrix_of(operands[BIAS].tensor);
    ef_target *gradients[] = {&head->dx, &head->dweight, &head->dbias};
    for (int slot = DX; slot <= DBIAS; slot++)
        *gradients[slot - DX] =
            (ef_target){ef_matrix_of(operands[slot].tensor), ef_adds(&operands[slot])};
    return ef_lay_out(call, operands, EF_LOSS_SLOTS, named, count, &head->loss.space);
}

/* Plans a call that has no target as if every label were 0, which none of its outputs shows. */
static void plan_without_labels(ef_call *call, const void *problem) {
    ef_head head = *(const ef_head *)problem;
    const ef_matrix zero =
        ef_copy(call, (ef_extents){1, 1, 1}, (ef_matrix){0}, ef_take_vector(call, 1, EF_F32));
    head.loss.space.views[EF_TOKEN_TARGET] = (ef_view){zero.data, EF_I32, .form = EF_FORM_MN};
    ef_plan_head(call, &head);
}

ef_status ef_linear_cross_entropy(const ef_linear_cross_entropy_args *given, const ef_exec *exec) {
    ef_call call;
    ef_linear_cross_entropy_args args;
    ef_begin(&call, __func__, exec, given, &args, sizeof args);
    const uint32_t output = EF_OUTPUT | EF_STATISTIC;
    ef_operand operands[SLOTS] = {
        HEAD_OPERANDS(args, EF_OUTPUT),
        [EF_TOKEN_PREDICTION] = {"prediction", args.prediction, "M", EF_OUTPUT | EF_INDICES},
        [EF_TOKEN_TOP_SCORE] = {"top_score", args.top_score, "M", output},
        [EF_TOKEN_TARGET_SCORE] = {"target_score", args.target_score, "M", output},
        [EF_TOKEN_SCORE_SUM] = {"score_sum", args.score_sum, "M", output},
    };
    ef_head head;
    ef_named_axes named;
    ef_start_loss(&call, &head.loss, operands, EF_LOSS_OPTIONS(args), args.loss, false);
    if (!(args.loss || args.target_score || args.dx.tensor || args.dweight.tensor ||
          args.dbias.tensor || args.save || args.ignore_index.given))
        operands[EF_TOKEN_TARGET].flags &= ~(uint32_t)EF_REQUIRED;
    if (!bind_tensors(&call, &head, operands, args.saved, args.saved_size, &named) ||
        !set_extents(&call, &head, operands, &named, args.class_offset, args.class_count))
        return call.status;

    const bool has_gradients = ef_head_has_gradients(&head);
    const bool is_shard = head.classes < head.loss.rule.class_count;
    bool has_outputs = has_gradients;
    for (int slot = EF_TOKEN_LOSS; slot <= EF_TOKEN_SCORE_SUM; slot++)
        has_outputs = has_outputs || operands[slot].tensor;
    head.save = args.save && !is_shard;
    ef_require(&call, has_outputs, "all the outputs and gradients are null");
    ef_require(&call, has_gradients || !(args.dloss || args.dlse || args.dentropy),
               "dloss, dlse and dentropy need dx, dweight or dbias");
    ef_require(&call, args.save || args.saved_size == 0, "saved needs save");
    ef_require(&call, !is_shard || !(args.loss || has_gradients),
               "weight is a shard of class_count, so there can be no loss or gradient");
    ef_require(&call, args.target || head.loss.rule.class_count > 0,
               "weight has no classes, so there must be a target");
    return ef_run(&call, args.target ? ef_plan_head : plan_without_labels, &head);
}

ef_status ef_linear_cross_entropy_backward(const ef_linear_cross_entropy_backward_args *given,
                                           const ef_exec *exec) {
    ef_call call;
    ef_linear_cross_entropy_backward_args args;
    ef_begin(&call, __func__, exec, given, &args, sizeof args);
    ef_check_reserved(&call, args.reserved);
    ef_require(&call, args.dloss || args.dlse || args.dentropy,
               "dloss, dlse and dentropy are all null");
    ef_require(&call, args.entropy || !args.dentropy, "dentropy needs entropy");
    ef_operand operands[SLOTS] = {HEAD_OPERANDS(args, 0)};
    ef_head head;
    ef_named_axes named;
    ef_start_loss(&call, &head.loss, operands, EF_LOSS_OPTIONS(args), NULL, true);
    if (!bind_tensors(&call, &head, operands, args.saved, args.saved_size, &named) ||
        !set_extents(&call, &head, operands, &named, args.class_offset, args.class_count))
        return call.status;
    head.save = head.saved_bytes > 0 && head.classes == head.loss.rule.class_count;
    return ef_run_with_lse(&call, ef_plan_head, &head, &head.loss.space, EF_TOKEN_LSE);
}
