/* Launches a softmax, or its gradient. */
#include "cuda/rows.h"
#include "cuda/softmax_plan.h"
#include "cuda/tiling.h"

extern ef_cuda_image ef_image_softmax, ef_image_softmax_gradient;

#define KERNEL(operation, element)                                                                 \
    {                                                                                              \
        .image = &ef_image_##operation, .name = "ef_" #operation "_" #element,                     \
        .shared_bytes = EF_SOFTMAX_SHARED_BYTES                                                    \
    }

/* By the dtype of the tile, then forward and backward. */
static ef_cuda_kernel kernels[][2] = {
    [EF_F32] = {KERNEL(softmax, f32), KERNEL(softmax_gradient, f32)},
    [EF_BF16] = {KERNEL(softmax, bf16), KERNEL(softmax_gradient, bf16)},
    [EF_F16] = {KERNEL(softmax, f16), KERNEL(softmax_gradient, f16)},
    [EF_F64] = {KERNEL(softmax, f64), KERNEL(softmax_gradient, f64)},
};

static ef_factor factor_of(double value) { return (ef_factor){value, (float)value}; }

/* A positive scale of ordinary size keeps the maximum where it is, and overflows nothing that is
 * derived from it. So the tile can hold x itself. */
static bool may_scale_late(double scale) { return scale >= 0x1p-20 && scale <= 0x1p20; }

static void set_scale(ef_softmax_parameters *parameters, double scale, bool late) {
    late = late && may_scale_late(scale) && !ef_present(parameters->operands.at[EF_SOFTMAX_BIAS]);
    parameters->scale = factor_of(late ? 1 : scale);
    parameters->late_scale = factor_of(late ? scale : 1);
}

/* The tile has 16 bits only if that rounds no input, and the result just once. */
static ef_dtype choose_element(const ef_softmax_parameters *parameters) {
    const ef_matrix *operands = parameters->operands.at;
    const ef_dtype own = operands[EF_SOFTMAX_X].dtype;
    bool exact =
        parameters->scale.f64 == 1 && !ef_present(operands[EF_SOFTMAX_BIAS]) && !parameters->add;
    for (int slot = 0; slot < EF_SOFTMAX_SLOTS; slot++) {
        const ef_dtype dtype = operands[slot].dtype;
        if (dtype == EF_F64) return EF_F64;
        if (slot == EF_SOFTMAX_RESULT || slot == EF_SOFTMAX_DY)
            exact = exact && (!dtype || dtype == own);
    }
    return exact ? own : EF_F32;
}

static void launch(ef_call *call, ef_softmax_parameters *parameters, const struct ef_space *space,
                   bool backward) {
    ef_finish_table(&parameters->operands, space, &parameters->extents);
    const ef_matrix *operands = parameters->operands.at;
    ef_softmax_plan plan = {.element = choose_element(parameters),
                            .inputs = backward && ef_present(operands[EF_SOFTMAX_DY]) ? 2 : 1,
                            .copyable = 1U << EF_SOFTMAX_DY};
    parameters->scores = parameters->scores &&
                         (parameters->scale.f64 != 1 || ef_present(operands[EF_SOFTMAX_BIAS]) ||
                          ef_present(operands[EF_SOFTMAX_MASK]));
    if (!parameters->scores) plan.copyable |= 1U << EF_SOFTMAX_X;
    if (!parameters->masks_result && !parameters->add) plan.copyable |= 1U << EF_SOFTMAX_RESULT;
    ef_plan_softmax(call, parameters, &plan);

    const int64_t used = call->used;
    if (parameters->meeting == EF_MEET_IN_MEMORY) {
        const int64_t counter_bytes =
            plan.grid.blocks / parameters->parts.value * (int64_t)sizeof(uint32_t);
        parameters->counters = ef_take(call, counter_bytes);
        parameters->mailboxes = ef_take(call, plan.mailbox_bytes);
        ef_cuda_fill(call, parameters->counters, 0, counter_bytes);
    }
    ef_cuda_launch(call, &kernels[plan.element][backward], plan.grid, parameters);
    call->used = used;
}

void ef_cuda_softmax(ef_call *call, const ef_softmax_problem *softmax) {
    const ef_normalization *options = &softmax->normalization;
    const bool given = softmax->lse_is_given;
    ef_softmax_parameters parameters = {
        .extents = softmax->extents,
        .prepares = given,
        .sums = !given,
        .records = !given && ef_present(options->lse),
        .log = options->log,
        .zero_masked_rows = options->zero_masked_rows,
        .lse_is_given = given,
        .scores = true,
        .operands.at = {[EF_SOFTMAX_X] = softmax->x,
                        [EF_SOFTMAX_BIAS] = softmax->scoring.bias,
                        [EF_SOFTMAX_MASK] = softmax->scoring.mask,
                        [EF_SOFTMAX_RESULT] = softmax->y,
                        [EF_SOFTMAX_LSE] = options->lse,
                        [EF_SOFTMAX_LSE_REMAINDER] = options->lse_remainder},
    };
    /* A given lse is in the units of z. A log-softmax must not overflow before it is scaled down.
     */
    const double scale = softmax->scoring.scale;
    set_scale(&parameters, scale, !given && (scale >= 1 || !options->log));
    launch(call, &parameters, softmax->space, false);
}

void ef_cuda_softmax_gradient(ef_call *call, const ef_softmax_gradient *gradient) {
    const bool given = gradient->lse_is_given, has_dlse = ef_present(gradient->dlse);
    ef_softmax_parameters parameters = {
        .extents = gradient->extents,
        .dx_scale = factor_of(gradient->dx_scale),
        .prepares = given || has_dlse || ef_present(gradient->lse),
        .sums = given ? has_dlse : ef_present(gradient->dy),
        .records = given && has_dlse,
        .log = gradient->log,
        .lse_is_given = given,
        .add = gradient->add,
        .add_dlse = gradient->add_dlse,
        .scores = ef_present(gradient->lse),
        .masks_result = ef_present(gradient->scoring.mask),
        .operands.at = {[EF_SOFTMAX_X] = gradient->source,
                        [EF_SOFTMAX_BIAS] = gradient->scoring.bias,
                        [EF_SOFTMAX_MASK] = gradient->scoring.mask,
                        [EF_SOFTMAX_RESULT] = gradient->dx,
                        [EF_SOFTMAX_LSE] = gradient->lse,
                        [EF_SOFTMAX_LSE_REMAINDER] = gradient->lse_remainder,
                        [EF_SOFTMAX_DY] = gradient->dy,
                        [EF_SOFTMAX_DLSE] = gradient->dlse},
    };
    set_scale(&parameters, gradient->scoring.scale, true);
    launch(call, &parameters, gradient->space, true);
}
