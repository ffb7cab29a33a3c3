/* A softmax and its gradient, as operations of the row engine. */

#include "cuda/primitives.h"
#include "cuda/rows/engine/engine.h"
#include "cuda/rows/softmax/options.h"

/* The table takes the further strides of each slot from the space's view with the same index. */
_Static_assert((int)EF_SOFTMAX_X == EF_ROW_X && (int)EF_SOFTMAX_BIAS == EF_ROW_BIAS &&
                   (int)EF_SOFTMAX_MASK == EF_ROW_MASK && (int)EF_SOFTMAX_RESULT == EF_ROW_RESULT &&
                   (int)EF_SOFTMAX_DY == EF_ROW_X2 && (int)EF_SOFTMAX_SLOTS == EF_TABLE_SLOTS,
               "a softmax's slots must be the engine's");

extern ef_cuda_image ef_image_rows_softmax_softmax, ef_image_rows_softmax_softmax_gradient;

static ef_row_operation forward = {
    .inputs = 1,
    .sum_reals = 2,
    .terms_reals = 2,
    EF_ROW_KERNELS(ef_image_rows_softmax_softmax, "ef_softmax"),
    EF_ROW_LONG_KERNELS(ef_image_rows_softmax_softmax, "ef_softmax")};
static ef_row_operation backward = {
    .inputs = 2,
    .sum_reals = 1,
    .terms_reals = 3,
    EF_ROW_KERNELS(ef_image_rows_softmax_softmax_gradient, "ef_softmax_gradient")};

typedef struct arguments {
    ef_row_parameters engine;
    ef_softmax_options options;
} arguments;

/* A positive scale of ordinary size keeps the maximum where it is, and overflows nothing that is
 * derived from it. So the tile can hold x itself. */
static bool may_scale_late(double scale) { return scale >= 0x1p-20 && scale <= 0x1p20; }

static void share_scale(arguments *all, double scale, bool late) {
    late = late && may_scale_late(scale) && !ef_present(all->engine.operands.at[EF_ROW_BIAS]);
    all->engine.scale = ef_factor_of(late ? 1 : scale);
    all->options.late_scale = ef_factor_of(late ? scale : 1);
}

void ef_cuda_softmax(ef_call *call, const ef_softmax_problem *softmax) {
    const ef_normalization *options = &softmax->normalization;
    const bool given = softmax->lse_is_given;
    arguments all = {.engine = {
                         .extents = softmax->extents,
                         .prepares = given,
                         .reduces = !given,
                         .records = !given && ef_present(options->lse),
                         .transforms_x = true,
                         .operands.at = {[EF_SOFTMAX_X] = softmax->x,
                                         [EF_SOFTMAX_BIAS] = softmax->scoring.bias,
                                         [EF_SOFTMAX_MASK] = softmax->scoring.mask,
                                         [EF_SOFTMAX_RESULT] = softmax->y,
                                         [EF_SOFTMAX_LSE] = options->lse,
                                         [EF_SOFTMAX_LSE_REMAINDER] = options->lse_remainder},
                     }};
    /* A given lse is in the units of z. A log-softmax must not overflow before it is scaled down.
     */
    const double scale = softmax->scoring.scale;
    all.options = (ef_softmax_options){
        .log = options->log, .zero_masked_rows = options->zero_masked_rows, .lse_is_given = given};
    share_scale(&all, scale, !given && (scale >= 1 || !options->log));
    ef_run_row_operation(call, &forward, &all.engine, softmax->space);
}

void ef_cuda_softmax_gradient(ef_call *call, const ef_softmax_gradient *gradient) {
    const bool given = gradient->lse_is_given, has_dlse = ef_present(gradient->dlse);
    arguments all = {.engine = {
                         .extents = gradient->extents,
                         .prepares = given || has_dlse || ef_present(gradient->lse),
                         .reduces = given ? has_dlse : ef_present(gradient->dy),
                         .records = given && has_dlse,
                         .add = gradient->add,
                         .transforms_x = ef_present(gradient->lse),
                         .masks_result = ef_present(gradient->scoring.mask),
                         .operands.at = {[EF_SOFTMAX_X] = gradient->source,
                                         [EF_SOFTMAX_BIAS] = gradient->scoring.bias,
                                         [EF_SOFTMAX_MASK] = gradient->scoring.mask,
                                         [EF_SOFTMAX_RESULT] = gradient->dx,
                                         [EF_SOFTMAX_LSE] = gradient->lse,
                                         [EF_SOFTMAX_LSE_REMAINDER] = gradient->lse_remainder,
                                         [EF_SOFTMAX_DY] = gradient->dy,
                                         [EF_SOFTMAX_DLSE] = gradient->dlse},
                     }};
    all.options = (ef_softmax_options){.dx_scale = ef_factor_of(gradient->dx_scale),
                                       .log = gradient->log,
                                       .lse_is_given = given,
                                       .add_dlse = gradient->add_dlse};
    share_scale(&all, gradient->scoring.scale, true);
    ef_run_row_operation(call, &backward, &all.engine, gradient->space);
}
