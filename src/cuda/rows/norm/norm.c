/* The norms and RoPE, as walks of the row engine. */
#include "cuda/primitives.h"
#include "cuda/rows/engine/walk.h"
#include "cuda/rows/norm/rope_parameters.h"
#include "cuda/runtime/context.h"

extern ef_cuda_image ef_image_rows_norm_norm, ef_image_rows_norm_rope;

#define NORM_KERNELS(general, typed)                                                               \
    {                                                                                              \
        EF_WALK_KERNELS(ef_image_rows_norm_norm, general, typed),                                  \
            EF_WALK_KERNEL(LONG, ef_image_rows_norm_norm, general "_long")                         \
    }

static ef_walk_survey survey_rule(const ef_norm_rule *rule, int64_t columns) {
    ef_walk_survey survey = {.is_irregular = columns % EF_CHUNK != 0,
                             .is_unusual = ef_present(rule->bias) && !rule->centered};
    ef_survey_operand(&survey, rule->weight.data, 0, rule->weight.dtype);
    ef_survey_operand(&survey, rule->bias.data, 0, rule->bias.dtype);
    return survey;
}

static void survey_matrices(ef_walk_survey *survey, int64_t rows,
                            const ef_matrix *const *matrices) {
    for (; *matrices; matrices++)
        ef_survey_operand(survey, (*matrices)->data, rows > 1 ? (*matrices)->row_stride : 0,
                          (*matrices)->dtype);
}

void ef_cuda_norm(ef_call *call, const ef_norm_problem *norm) {
    static ef_walk_operation operations[] = {{NORM_KERNELS("ef_norm", "ef_rms_norm"), false},
                                             {NORM_KERNELS("ef_norm", "ef_layer_norm"), false}};
    struct {
        ef_row_walk walk;
        ef_norm_problem options;
    } all = {{norm->rows, norm->columns, .epsilon = ef_factor_of(norm->rule.epsilon)}, *norm};
    ef_walk_survey survey = survey_rule(&norm->rule, norm->columns);
    survey.is_unusual |= ef_present(norm->x_bias) || norm->residual_after;
    ef_survey_operand(&survey, norm->x_bias.data, 0, norm->x_bias.dtype);
    survey_matrices(&survey, norm->rows,
                    (const ef_matrix *[]){&norm->x, &norm->residual, &norm->sum, &norm->y, NULL});
    ef_run_walk(call, &operations[norm->rule.centered], &all.walk,
                ef_divide_up(norm->columns, EF_WALK_PIECE), survey, NULL);
}

void ef_cuda_norm_gradient(ef_call *call, const ef_norm_gradient *norm) {
    static ef_walk_operation operations[] = {
        {NORM_KERNELS("ef_norm_gradient", "ef_rms_norm_gradient"), true},
        {NORM_KERNELS("ef_norm_gradient", "ef_layer_norm_gradient"), true}};
    struct {
        ef_row_walk walk;
        ef_norm_gradient options;
    } all = {{norm->rows, norm->columns, .epsilon = ef_factor_of(norm->rule.epsilon)}, *norm};
    ef_walk_survey survey = survey_rule(&norm->rule, norm->columns);
    survey.is_unusual |= norm->dx_bias || norm->residual_after || norm->add_dx ||
                         norm->add_dresidual || !ef_present(norm->dy);
    survey_matrices(&survey, norm->rows,
                    (const ef_matrix *[]){&norm->sum, &norm->dy, &norm->dsum, &norm->dx,
                                          &norm->dresidual, &norm->y, NULL});
    ef_run_walk(call, &operations[norm->rule.centered], &all.walk,
                ef_divide_up(norm->columns, EF_WALK_PIECE), survey,
                (const ef_epilogue *[]){norm->sums.dweight, norm->sums.dbias, norm->dx_bias});
}

/* A few heads repay the reading of their tables, as long as the GPU stays full. */
static int32_t choose_run(const ef_call *call, const ef_rotation *rotation) {
    enum { LONGEST_RUN = 4, WIDEST_HEAD = 1024, WAVES = 2 };
    const ef_heads_shape shape = rotation->shape;
    if (rotation->cos.head_stride || rotation->sin.head_stride || shape.columns > WIDEST_HEAD)
        return 1;
    const int64_t pieces = shape.batch * shape.rows * shape.heads * shape.columns / EF_WALK_PIECE;
    const int64_t enough =
        (int64_t)WAVES * EF_WALK_THREADS * ef_cuda_device_of(call)->multiprocessors;
    int32_t run = (int32_t)ef_min(ef_max(pieces / enough, 1), LONGEST_RUN);
    while (shape.heads % run != 0) run--;
    return run;
}

static void rotate(ef_call *call, ef_walk_operation *operation, const ef_rope_problem *rope,
                   ef_heads dy, const ef_epilogue *const *sums) {
    const ef_rotation *rotation = &rope->rotation;
    const ef_heads_shape shape = rotation->shape;
    const int32_t run = choose_run(call, rotation);
    const int64_t rotated = rotation->rotated,
                  rotated_pieces = ef_divide_up(rotated, EF_WALK_PIECE);
    struct {
        ef_row_walk walk;
        ef_rope_options options;
    } all = {{shape.batch * shape.rows * shape.heads / run, shape.columns,
              .epsilon = ef_factor_of(rotation->rule.epsilon)},
             {*rope, dy.dtype ? dy : rope->x, run, ef_divisor_of(shape.heads / run),
              ef_divisor_of(shape.rows), rotated_pieces}};

    ef_walk_survey survey = survey_rule(&rotation->rule, shape.columns);
    survey.is_irregular |= rotated % (rotation->interleaved ? EF_CHUNK : EF_WALK_PIECE) != 0;
    survey.is_irregular |= rope->capacity > INT32_MAX || shape.heads > INT32_MAX;
    survey.is_unusual |= rotation->interleaved || rope->positions.dtype || rotation->rule.centered;
    const ef_heads operands[] = {rope->x, rope->y, dy, rotation->cos, rotation->sin};
    for (size_t i = 0; i < sizeof operands / sizeof *operands; i++) {
        const ef_heads own = operands[i];
        ef_survey_operand(&survey, own.data, own.row_stride, own.dtype);
        ef_survey_stride(&survey, own.head_stride, own.dtype);
        ef_survey_stride(&survey, own.batch_stride, own.dtype);
    }
    ef_run_walk(call, operation, &all.walk,
                rotated_pieces + ef_divide_up(shape.columns - rotated, EF_WALK_PIECE), survey,
                sums);
}

void ef_cuda_rope(ef_call *call, const ef_rope_problem *rope) {
    static ef_walk_operation operation = {
        {EF_WALK_KERNELS(ef_image_rows_norm_rope, "ef_rope", "ef_rope")}, true};
    rotate(call, &operation, rope, (ef_heads){0}, NULL);
}

void ef_cuda_rope_gradient(ef_call *call, const ef_rope_gradient *gradient) {
    static ef_walk_operation operation = {
        {EF_WALK_KERNELS(ef_image_rows_norm_rope, "ef_rope_gradient", "ef_rope_gradient")}, true};
    const ef_rope_problem rope = {gradient->rotation,
                                  gradient->rotation.normalizes ? gradient->x : (ef_heads){0},
                                  .y = gradient->dx};
    rotate(call, &operation, &rope, gradient->dy,
           (const ef_epilogue *[]){gradient->sums.dweight, gradient->sums.dbias, NULL});
}
