/* ef_cross_entropy and its backward. */
#include "ops/loss/loss.h"

enum { LOGITS = EF_LOSS_SLOTS, DLOGITS, SLOTS };

typedef struct problem {
    ef_loss loss;
    bool add;
} problem;

static ef_loss_rows rows_of(const problem *asked, const ef_loss_pass *pass, const ef_block *block,
                            int64_t before) {
    return (ef_loss_rows){.tokens = ef_tokens_of(pass, block, before),
                          .extents = block->extents,
                          .logits = ef_part(block, LOGITS),
                          .dlogits = ef_part(block, DLOGITS),
                          .lse_is_given = asked->loss.backward,
                          .add = asked->add};
}

/* Where one block holds all the tokens, a backend may sum over them without a term for each. */
static bool try_reducing(ef_call *call, const problem *asked, const ef_loss_pass *pass,
                         const ef_block *block) {
    if (!call->backend->reduced_cross_entropy || asked->loss.reduction == EF_REDUCE_NONE ||
        !block->valid || block->extents.batch * block->extents.rows < pass->token_count)
        return false;
    const ef_loss_rows rows = rows_of(asked, pass, block, 0);
    return call->backend->reduced_cross_entropy(call, &rows, ef_lacks_divisor(pass));
}

static void plan(ef_call *call, const void *untyped) {
    const problem *asked = untyped;
    const ef_space *space = &asked->loss.space;
    const bool has_output = !asked->loss.backward || space->views[DLOGITS].dtype;
    ef_block block = ef_whole_block(space);
    ef_loss_pass pass;
    ef_prepare_loss(&pass, call, &asked->loss);
    if (has_output && try_reducing(call, asked, &pass, &block)) return;
    ef_survey_loss(&pass, false);
    if (!has_output) return;

    for (int64_t before = 0; block.valid; ef_next_block(call, &block)) {
        const ef_loss_rows rows = rows_of(asked, &pass, &block, before);
        call->backend->cross_entropy(call, &rows);
        before += block.extents.batch * block.extents.rows;
    }
    ef_end_loss(&pass);
}

static ef_status run(ef_call *call, problem *asked, ef_operand *operands, const ef_tensor *logits,
                     ef_gradient dlogits, ef_integer axis) {
    ef_space *space = &asked->loss.space;
    asked->add = dlogits.add;
    operands[LOGITS] = (ef_operand){"logits", logits, "MN", EF_REQUIRED | EF_DEFINES | EF_IN_PLACE};
    operands[DLOGITS] = ef_gradient_operand("dlogits", dlogits, "MN", EF_IN_PLACE);
    if (!ef_bind_along(call, operands, SLOTS, axis, space)) return call->status;
    ef_fold_by_strides(space, LOGITS, false);
    asked->loss.rule.class_count = space->extents[EF_AXIS_COLUMNS];
    if (!asked->loss.backward) return ef_run(call, plan, asked);
    return ef_run_with_lse(call, plan, asked, space, EF_TOKEN_LSE);
}

ef_status ef_cross_entropy(const ef_cross_entropy_args *given, const ef_exec *exec) {
    ef_call call;
    ef_cross_entropy_args args;
    ef_begin(&call, __func__, exec, given, &args, sizeof args);
    ef_operand operands[SLOTS] = {0};
    problem asked;
    ef_check_reserved(&call, args.reserved);
    ef_require(&call, args.dlogits.tensor || !args.dloss, "dloss needs dlogits");
    ef_start_loss(&call, &asked.loss, operands, EF_LOSS_OPTIONS(args), args.loss, false);
    operands[EF_TOKEN_LOSS].flags |= EF_REQUIRED;
    return run(&call, &asked, operands, args.logits, args.dlogits, args.axis);
}

ef_status ef_cross_entropy_backward(const ef_cross_entropy_backward_args *given,
                                    const ef_exec *exec) {
    ef_call call;
    ef_cross_entropy_backward_args args;
    ef_begin(&call, __func__, exec, given, &args, sizeof args);
    ef_operand operands[SLOTS] = {[EF_TOKEN_DLSE] = {"dlse", args.dlse, "M", EF_STATISTIC}};
    problem asked;
    ef_check_reserved(&call, args.reserved);
    ef_require(&call, args.dloss || args.dlse, "dloss and dlse are both null");
    ef_start_loss(&call, &asked.loss, operands, EF_LOSS_OPTIONS(args), NULL, true);
    return run(&call, &asked, operands, args.logits, args.dlogits, args.axis);
}
