/* From a trial to the library's argument structs. */
#include "trial.h"

static const ef_tensor *view(const trial *t, role which) {
    return is_passed(t, which) ? &t->operands[which].view : NULL;
}

static ef_gradient gradient(const trial *t, role which) {
    return (ef_gradient){view(t, which), (t->operands[which].flags & ADDED_TO) != 0};
}

static void fill_forward(const trial *t, arguments *args) {
    switch (t->entry) {
    case LINEAR:
        args->linear =
            *EF_ARGS(ef_linear_args, .x = view(t, X), .weight = view(t, WEIGHT),
                     .bias = view(t, BIAS), .d0 = view(t, D0), .d1 = view(t, D1), .y = view(t, Y),
                     .product = view(t, PRODUCT), .preactivation = view(t, PREACTIVATION),
                     .scale = t->scale, .activation = t->activation, .d0_combine = t->d0_combine,
                     .d1_combine = t->d1_combine, .final_activation = t->final_activation);
        break;
    case LINEAR_SOFTMAX:
        args->linear_softmax =
            *EF_ARGS(ef_linear_softmax_args, .x = view(t, X), .weight = view(t, WEIGHT),
                     .bias = view(t, BIAS), .y = view(t, Y), .lse = view(t, LSE),
                     .lse_remainder = view(t, LSE_REMAINDER), .scale = t->scale, .log = t->log,
                     .zero_masked_rows = t->zero_masked_rows);
        break;
    case LINEAR_EXP:
        args->linear_exp = *EF_ARGS(ef_linear_exp_args, .x = view(t, X), .weight = view(t, WEIGHT),
                                    .bias = view(t, BIAS), .lse = view(t, LSE),
                                    .lse_remainder = view(t, LSE_REMAINDER), .y = view(t, Y),
                                    .scale = t->scale, .lse_per_column = t->lse_per_column);
        break;
    default:
        args->softmax = *EF_ARGS(ef_softmax_args, .x = view(t, X), .y = view(t, Y),
                                 .lse = view(t, LSE), .lse_remainder = view(t, LSE_REMAINDER),
                                 .log = t->log, .zero_masked_rows = t->zero_masked_rows);
    }
}

static void fill_backward(const trial *t, arguments *args) {
    switch (t->entry) {
    case LINEAR_BACKWARD:
        args->linear_backward = *EF_ARGS(
            ef_linear_backward_args, .x = view(t, X), .weight = view(t, WEIGHT),
            .bias = view(t, BIAS), .d0 = view(t, D0), .d1 = view(t, D1),
            .preactivation = view(t, PREACTIVATION), .dy = view(t, DY),
            .x_preactivation = view(t, X_PREACTIVATION), .dx = gradient(t, DX),
            .dweight = gradient(t, DWEIGHT), .dbias = gradient(t, DBIAS), .dd0 = gradient(t, DD0),
            .dd1 = gradient(t, DD1), .scale = t->scale, .activation = t->activation,
            .d0_combine = t->d0_combine, .d1_combine = t->d1_combine,
            .final_activation = t->final_activation, .x_activation = t->x_activation);
        break;
    case LINEAR_SOFTMAX_BACKWARD:
        args->linear_softmax_backward =
            *EF_ARGS(ef_linear_softmax_backward_args, .x = view(t, X), .weight = view(t, WEIGHT),
                     .bias = view(t, BIAS), .y = view(t, Y), .lse = view(t, LSE),
                     .lse_remainder = view(t, LSE_REMAINDER), .dy = view(t, DY),
                     .dlse = view(t, DLSE), .dx = gradient(t, DX), .dweight = gradient(t, DWEIGHT),
                     .dbias = gradient(t, DBIAS), .scale = t->scale, .log = t->log);
        break;
    case LINEAR_EXP_BACKWARD:
        args->linear_exp_backward = *EF_ARGS(
            ef_linear_exp_backward_args, .x = view(t, X), .weight = view(t, WEIGHT),
            .bias = view(t, BIAS), .lse = view(t, LSE), .lse_remainder = view(t, LSE_REMAINDER),
            .y = view(t, Y), .dy = view(t, DY), .dx = gradient(t, DX),
            .dweight = gradient(t, DWEIGHT), .dbias = gradient(t, DBIAS), .dlse = gradient(t, DLSE),
            .scale = t->scale, .lse_per_column = t->lse_per_column);
        break;
    default:
        args->softmax_backward = *EF_ARGS(
            ef_softmax_backward_args, .x = view(t, X), .y = view(t, Y), .lse = view(t, LSE),
            .lse_remainder = view(t, LSE_REMAINDER), .dy = view(t, DY), .dlse = view(t, DLSE),
            .dx = gradient(t, DX), .log = t->log);
    }
}

void fill_arguments(const trial *t, arguments *args) {
    memset(args, 0, sizeof *args);
    if (is_backward(t))
        fill_backward(t, args);
    else
        fill_forward(t, args);
}

ef_status call_entry_point(entry_point entry, const void *args, const ef_exec *exec) {
    switch (entry) {
    case LINEAR: return ef_linear(args, exec);
    case LINEAR_BACKWARD: return ef_linear_backward(args, exec);
    case LINEAR_SOFTMAX: return ef_linear_softmax(args, exec);
    case LINEAR_SOFTMAX_BACKWARD: return ef_linear_softmax_backward(args, exec);
    case LINEAR_EXP: return ef_linear_exp(args, exec);
    case LINEAR_EXP_BACKWARD: return ef_linear_exp_backward(args, exec);
    case SOFTMAX: return ef_softmax(args, exec);
    default: return ef_softmax_backward(args, exec);
    }
}

ef_status invoke(const trial *t, const ef_exec *exec) {
    arguments args;
    fill_arguments(t, &args);
    return call_entry_point(t->entry, &args, exec);
}
