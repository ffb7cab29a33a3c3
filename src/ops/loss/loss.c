#include "ops/loss/loss.h"

static ef_loss_rule read_rule(ef_call *call, const ef_loss_options *options) {
    const double smoothing = options->label_smoothing,
                 softcap = ef_read_softcap(call, options->softcap);
    const double temperature = ef_read_positive(call, "temperature", options->temperature, 1);
    const double z_loss = ef_read_number(call, "z_loss", (ef_number)EF_NUMBER(options->z_loss), 0);
    const int64_t ignored = ef_read_integer(call, "ignore_index", options->ignore_index, 0);
    if (!(smoothing >= 0 && smoothing <= 1))
        ef_refuse(call, "label_smoothing is %g; it must be in [0, 1]", smoothing);
    const bool capped = softcap > 0;
    return (ef_loss_rule){.inner_scale = capped ? 1 / softcap : 0,
                          .outer_scale = (capped ? softcap : 1) / temperature,
                          .inverse_cap = capped ? temperature / softcap : 0,
                          .inverse_temperature = 1 / temperature,
                          .smoothing = smoothing,
                          .z_loss = z_loss,
                          .ignore_index = ignored,
                          .alarm = ef_alarm_of(call),
                          .capped = capped,
                          .ignores = options->ignore_index.given != 0,
                          .marks_empty = options->reduction == EF_REDUCE_MEAN_OR_NAN};
}

void ef_start_loss(ef_call *call, ef_loss *loss, ef_operand *operands,
                   const ef_loss_options *options, const ef_tensor *output, bool backward) {
    const ef_reduction reduction = options->reduction;
    loss->reduction = reduction == EF_REDUCE_MEAN_OR_NAN ? EF_REDUCE_MEAN : reduction;
    loss->backward = backward;
    const char *axes = reduction == EF_REDUCE_NONE ? "M" : "";
    const uint32_t narrows = reduction == EF_REDUCE_NONE ? 0 : EF_MAY_NARROW;
    const uint32_t statistic = EF_STATISTIC | (backward ? 0 : EF_OUTPUT);
    operands[EF_TOKEN_TARGET] =
        (ef_operand){"target", options->target, "M", EF_REQUIRED | EF_INDICES};
    operands[EF_TOKEN_LOSS] = (ef_operand){"loss", output, axes, statistic | narrows};
    operands[EF_TOKEN_LSE] =
        (ef_operand){"lse", options->lse, "M", statistic | (backward ? EF_REQUIRED : 0)};
    operands[EF_TOKEN_LSE_REMAINDER] =
        (ef_operand){"lse_remainder", options->lse_remainder, "M", statistic};
    operands[EF_TOKEN_DLOSS] = (ef_operand){"dloss", options->dloss, axes, EF_STATISTIC | narrows};
    operands[EF_LOSS_CLASS_WEIGHTS] = (ef_operand){"class_weights", options->class_weights, "N", 0};
    operands[EF_LOSS_DIVISOR] = (ef_operand){"divisor", options->divisor, "", EF_NUMERIC};

    if (reduction < EF_REDUCE_MEAN || reduction > EF_REDUCE_MEAN_OR_NAN)
        ef_refuse(call, "reduction is %d, which is no reduction", reduction);
    ef_require(call, !options->divisor || reduction == EF_REDUCE_MEAN,
               "divisor needs a reduction of EF_REDUCE_MEAN");
    ef_check_remainder(call, options->lse, options->lse_remainder);
    loss->rule = read_rule(call, options);
}

ef_matrix ef_dense_vector(ef_call *call, ef_matrix vector, int64_t count, ef_dtype dtype) {
    if (!ef_present(vector) || count == 0) return (ef_matrix){0};
    if (count == 1) vector.column_stride = 1;
    if (vector.dtype == dtype && vector.column_stride == 1) return vector;
    return ef_copy(call, (ef_extents){1, 1, count}, vector,
                   ef_transposed(ef_take_vector(call, count, dtype)));
}

/* Of a [1, count] vector. */
static ef_matrix add_up(ef_call *call, ef_matrix vector, int64_t count, ef_matrix total) {
    ef_reduce(call, (ef_extents){1, 1, count}, (ef_extents){1, 1, 1}, vector, ef_into(total));
    return total;
}

/* A view that has no axis but perhaps the columns. */
static ef_matrix shared_by_tokens(const ef_space *space, int slot) {
    const ef_view *view = &space->views[slot];
    if (!view->dtype) return (ef_matrix){0};
    return (ef_matrix){
        .data = view->data, .column_stride = view->strides[EF_AXIS_COLUMNS], .dtype = view->dtype};
}

static bool reduces(const ef_loss *loss) {
    return loss->reduction != EF_REDUCE_NONE && loss->space.views[EF_TOKEN_LOSS].dtype;
}

static ef_matrix terms_of(const ef_loss_pass *pass, const ef_block *block, int64_t before) {
    ef_matrix terms = ef_matrix_at(pass->terms, 0, before, 0);
    terms.batch_stride = block->extents.rows;
    return terms;
}

ef_tokens ef_tokens_of(const ef_loss_pass *pass, const ef_block *block, int64_t before) {
    ef_tokens tokens;
    tokens.rule = pass->rule;
    tokens.arithmetic = block->space->arithmetic;
    for (int which = 0; which < EF_TOKEN_VECTORS; which++)
        tokens.vectors[which] = ef_part(block, which);
    if (reduces(pass->loss) && ef_present(pass->terms))
        tokens.vectors[EF_TOKEN_LOSS] = terms_of(pass, block, before);
    if (ef_present(pass->dloss)) tokens.vectors[EF_TOKEN_DLOSS] = pass->dloss;
    return tokens;
}

static void survey_labels(const ef_loss_pass *pass, bool weighs, ef_matrix total_weight) {
    const ef_space *space = &pass->loss->space;
    int64_t before = 0;
    for (ef_block block = ef_whole_block(space); block.valid; ef_next_block(pass->call, &block)) {
        ef_label_survey survey = {.tokens = ef_tokens_of(pass, &block, before),
                                  .batch = block.extents.batch,
                                  .rows = block.extents.rows,
                                  .order = pass->order,
                                  .live = pass->live,
                                  .total_weight = total_weight};
        for (int which = EF_TOKEN_LSE; pass->loss->backward && which <= EF_TOKEN_ENTROPY; which++)
            survey.tokens.vectors[which] = (ef_matrix){0}; /* they are inputs */
        if (weighs) survey.weights = terms_of(pass, &block, before);
        pass->call->backend->survey_labels(pass->call, &survey);
        before += survey.batch * survey.rows;
    }
}

void ef_prepare_loss(ef_loss_pass *pass, ef_call *call, const ef_loss *loss) {
    const ef_space *space = &loss->space;
    const ef_dtype arithmetic = space->arithmetic;
    *pass = (ef_loss_pass){.call = call, .loss = loss, .rule = loss->rule, .token_count = 1};
    for (int axis = EF_AXIS_ROWS; axis < space->rank; axis++)
        pass->token_count *= space->extents[axis];

    ef_loss_rule *rule = &pass->rule;
    rule->class_weights = ef_dense_vector(call, shared_by_tokens(space, EF_LOSS_CLASS_WEIGHTS),
                                          rule->class_count, arithmetic);
    if (ef_present(rule->class_weights) && rule->smoothing > 0)
        rule->weight_sum = add_up(call, rule->class_weights, rule->class_count,
                                  ef_take_vector(call, 1, arithmetic));
    const ef_matrix divisor = shared_by_tokens(space, EF_LOSS_DIVISOR);
    rule->divisor =
        ef_is_integer(divisor.dtype) ? divisor : ef_dense_vector(call, divisor, 1, arithmetic);

    const ef_matrix dloss = shared_by_tokens(space, EF_TOKEN_DLOSS);
    if (ef_present(dloss) && dloss.dtype != arithmetic) {
        pass->dloss = ef_dense_vector(call, dloss, 1, arithmetic);
        pass->dloss.column_stride = 0;
    }
}

void ef_survey_loss(ef_loss_pass *pass, bool orders) {
    ef_call *call = pass->call;
    const ef_dtype arithmetic = pass->loss->space.arithmetic;
    /* Whoever orders the tokens sees them all, and needs no terms to sum their weights. */
    const bool averages = ef_lacks_divisor(pass);
    const bool weighs = averages && !(orders && pass->token_count > 0);
    if (weighs || reduces(pass->loss))
        pass->terms = ef_take_vector(call, pass->token_count, arithmetic);
    if (orders) {
        pass->order = ef_take(call, pass->token_count * (int64_t)sizeof(int32_t));
        pass->live = ef_take(call, sizeof(int32_t));
    }
    const ef_matrix divisor = averages ? ef_take_vector(call, 1, arithmetic) : (ef_matrix){0};
    survey_labels(pass, weighs, weighs ? (ef_matrix){0} : divisor);
    if (weighs) add_up(call, ef_transposed(pass->terms), pass->token_count, divisor);
    if (averages) pass->rule.divisor = divisor;
}

void ef_end_loss(const ef_loss_pass *pass) {
    if (!reduces(pass->loss)) return;
    ef_call *call = pass->call;
    ef_loss_sum sum = {.count = pass->token_count,
                       .terms = ef_transposed(pass->terms),
                       .weight = pass->rule.marks_empty ? pass->rule.divisor : (ef_matrix){0},
                       .loss = shared_by_tokens(&pass->loss->space, EF_TOKEN_LOSS)};
    if (sum.count > call->backend->tuning->most_loss_terms) {
        sum.terms = add_up(call, sum.terms, sum.count, ef_take_vector(call, 1, sum.terms.dtype));
        sum.count = 1;
    }
    call->backend->sum_losses(call, &sum);
}
