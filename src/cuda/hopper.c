#include "cuda/hopper.h"

#include "core/space.h"
#include "cuda/driver.h"
#include "cuda/hopper_plan.h"
#include "cuda/rows.h"

extern ef_cuda_image ef_image_hopper_finish;

static bool is_per_column(ef_matrix operand, ef_extents extents) {
    return operand.row_stride == 0 || extents.rows == 1;
}

static bool is_per_row(ef_matrix operand, ef_extents extents) {
    return operand.column_stride == 0 || extents.columns == 1;
}

/* Reads an epilogue's steps from the front. */
typedef struct step_reader {
    const ef_step *next, *end;
    ef_extents extents;
} step_reader;

/* Takes the next step as a vector, if it is of this kind and varies along the one axis at most. */
static bool take_vector(step_reader *steps, ef_step_kind kind, bool per_column, ef_matrix *vector) {
    if (steps->next == steps->end || steps->next->kind != kind ||
        !(per_column ? is_per_column : is_per_row)(steps->next->operand, steps->extents))
        return false;
    *vector = steps->next++->operand;
    return true;
}

static bool take_exp(step_reader steps, bool per_column, ef_hopper_parameters *parameters) {
    ef_matrix vectors[EF_HOPPER_VECTORS] = {{0}};
    if (!take_vector(&steps, EF_STEP_SUBTRACT_LSE, per_column, &vectors[EF_HOPPER_LSE]))
        return false;
    take_vector(&steps, EF_STEP_SUBTRACT, per_column, &vectors[EF_HOPPER_REMAINDER]);
    if (steps.next == steps.end || steps.next++->kind != EF_STEP_EXP) return false;
    take_vector(&steps, EF_STEP_MULTIPLY, false, &vectors[EF_HOPPER_FACTOR]);
    if (steps.next != steps.end) return false;
    for (int i = EF_HOPPER_LSE; i < EF_HOPPER_VECTORS; i++) parameters->vectors[i] = vectors[i];
    parameters->lse_per_column = per_column;
    return true;
}

/* Picks the most specialised epilogue that does the product's steps, and fills in its parameters.
 * Only a normalisation can leave none. */
static bool match_epilogue(const ef_product *product, ef_hopper_parameters *parameters,
                           ef_hopper_epilogue *epilogue) {
    const ef_epilogue *wanted = &product->epilogue;
    step_reader steps = {wanted->steps, wanted->steps + wanted->step_count, product->extents};
    take_vector(&steps, EF_STEP_ADD, true, &parameters->vectors[EF_HOPPER_BIAS]);
    parameters->scale = (float)wanted->scale;
    parameters->epilogue.y = wanted->y;

    const bool only_bias = steps.next == steps.end;
    const bool plain_y = wanted->y.dtype == product->a.dtype &&
                         (wanted->y.column_stride == 1 || product->extents.columns == 1);
    if (product->normalizes) {
        parameters->softmax.normalization = product->normalization;
        *epilogue = EF_EPILOGUE_softmax;
        return only_bias && (plain_y || !ef_present(wanted->y));
    }
    if (plain_y && only_bias) {
        *epilogue = EF_EPILOGUE_bias;
    } else if (plain_y &&
               (take_exp(steps, false, parameters) || take_exp(steps, true, parameters))) {
        *epilogue = EF_EPILOGUE_exp;
    } else {
        *epilogue = EF_EPILOGUE_steps;
        while (steps.next != steps.end)
            parameters->epilogue.steps[parameters->epilogue.step_count++] = *steps.next++;
    }
    return true;
}

/* A map of a matrix with dense rows, whose boxes are one slab wide and `box_rows` high. */
static void encode_map(ef_call *call, CUtensorMap *map, ef_matrix matrix, ef_extents extents,
                       int box_rows) {
    const cuuint64_t shape[] = {(cuuint64_t)extents.columns, (cuuint64_t)extents.rows,
                                matrix.batch_stride ? (cuuint64_t)extents.batch : 1};
    /* An axis of extent 1 needs a valid stride all the same. */
    const cuuint64_t strides[] = {shape[1] > 1 ? (cuuint64_t)matrix.row_stride * 2 : 16,
                                  shape[2] > 1 ? (cuuint64_t)matrix.batch_stride * 2 : 16};
    const cuuint32_t box[] = {EF_HOPPER_SLAB, (cuuint32_t)box_rows, 1}, unit_steps[] = {1, 1, 1};
    ef_cuda_check(
        call,
        ef_driver.cuTensorMapEncodeTiled(
            map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 3, matrix.data, shape, strides, box, unit_steps,
            CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
            (CUtensorMapL2promotion)ef_tuning("promotion", CU_TENSOR_MAP_L2_PROMOTION_L2_256B),
            CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "describing a matrix to the TMA");
}

/* A regular operand [batch, extent, depth], of which a block loads one of `parts` parts of a tile.
 */
static ef_hopper_operand encode_operand(ef_call *call, CUtensorMap *map, ef_matrix operand,
                                        ef_extents extents, int tile_extent, int parts) {
    const bool transposed = operand.column_stride != 1;
    if (transposed)
        encode_map(call, map, ef_transposed(operand),
                   (ef_extents){extents.batch, extents.columns, extents.rows},
                   EF_HOPPER_SLAB / parts);
    else
        encode_map(call, map, operand, extents, tile_extent / parts);
    return (ef_hopper_operand){extents.batch > 1 && operand.batch_stride != 0, transposed};
}

static bool suits_tma(int64_t stride, int64_t extent) {
    return extent == 1 || (stride > 0 && stride % 8 == 0 && stride < INT64_C(1) << 39);
}

static void launch_product(ef_call *call, const ef_product *product, const ef_hopper_plan *plan,
                           ef_hopper_parameters *parameters) {
    const ef_extents extents = product->extents;
    const ef_matrix y = parameters->epilogue.y;
    if (ef_running(call)) {
        parameters->schedule = plan->schedule;
        parameters->dtype = product->a.dtype;
        parameters->rows = (int32_t)extents.rows;
        parameters->columns = (int32_t)extents.columns;
        parameters->store_policy = ef_tuning("evict", 0) ? 0x12F0000000000000 : 0x1000000000000000;
        parameters->a = encode_operand(call, &parameters->a_map, product->a,
                                       (ef_extents){extents.batch, extents.rows, product->depth},
                                       plan->tile_rows, 1);
        parameters->b = encode_operand(call, &parameters->b_map, product->b,
                                       (ef_extents){extents.batch, extents.columns, product->depth},
                                       plan->tile_columns, plan->schedule.cluster);
        parameters->has_y_map = y.dtype == product->a.dtype && y.column_stride == 1 &&
                                (uintptr_t)y.data % 16 == 0 &&
                                suits_tma(y.row_stride, extents.rows) &&
                                suits_tma(y.batch_stride, extents.batch) && ef_tuning("tma", 1);
        if (parameters->has_y_map)
            encode_map(call, &parameters->y_map, y, extents, EF_HOPPER_STORE_ROWS);
    }
    const bool exchanges = parameters->softmax.mode == EF_HOPPER_EXCHANGE;
    ef_cuda_launch(call, plan->kernel,
                   (ef_cuda_grid){.blocks = plan->blocks,
                                  .threads = EF_HOPPER_THREADS,
                                  .shared_bytes = EF_HOPPER_SHARED_BYTES,
                                  .cluster = plan->schedule.cluster,
                                  .cooperative = exchanges && ef_tuning("cooperative", 1),
                                  .early = !exchanges && ef_tuning("early", 1)},
                   parameters);
}

/* Each range of K gives an f32 matrix; they are added in order, and the epilogue follows. */
static void run_split(ef_call *call, const ef_product *product, const ef_hopper_plan *plan) {
    const ef_extents parts = {plan->splits, product->extents.rows, product->extents.columns};
    ef_hopper_parameters parameters = {.scale = 1,
                                       .epilogue.y = ef_take_matrix(call, parts, EF_F32)};
    launch_product(call, product, plan, &parameters);
    ef_cuda_sum(call,
                &(ef_sum){{parts, parameters.epilogue.y, product->epilogue}, .over_batch = true});
}

static void launch_finish(ef_call *call, ef_cuda_kernel *kernel, int64_t blocks,
                          const ef_hopper_finish *finish) {
    const ef_cuda_grid grid = {
        .blocks = blocks, .threads = EF_HOPPER_FINISH_THREADS, .early = ef_tuning("early", 1)};
    ef_cuda_launch(call, kernel, grid, finish);
}

static void run_softmax(ef_call *call, const ef_product *product, const ef_hopper_plan *plan,
                        ef_hopper_parameters *parameters) {
    static ef_cuda_kernel merge = {.image = &ef_image_hopper_finish, .name = "merge_tiles"};
    static ef_cuda_kernel rescale = {.image = &ef_image_hopper_finish, .name = "rescale_tiles"};
    const int64_t rows = product->extents.batch * product->extents.rows;
    const int64_t bytes = rows * plan->schedule.column_tiles * 2 * (int64_t)sizeof(float);
    const ef_matrix y = product->epilogue.y;
    ef_hopper_softmax *softmax = &parameters->softmax;
    if (plan->mode != EF_HOPPER_WHOLE) softmax->statistics = ef_take(call, bytes);
    if (plan->mode == EF_HOPPER_EXCHANGE) ef_cuda_fill(call, softmax->statistics, 0xff, bytes);

    const bool replays = plan->mode == EF_HOPPER_REPLAY;
    softmax->mode = replays ? EF_HOPPER_DEFER : plan->mode;
    if (replays) parameters->epilogue.y = (ef_matrix){0};
    launch_product(call, product, plan, parameters);
    if (softmax->mode != EF_HOPPER_DEFER) return;

    const ef_hopper_finish finish = {product->extents, plan->tile_columns,
                                     plan->schedule.column_tiles, *softmax, y};
    launch_finish(call, &merge, ef_divide_up(rows, EF_HOPPER_FINISH_THREADS / 32), &finish);
    if (replays) {
        softmax->mode = EF_HOPPER_REPLAY;
        parameters->epilogue.y = y;
        launch_product(call, product, plan, parameters);
    } else if (ef_present(y)) {
        /* A row's spans start up to 7 elements before it. */
        const int64_t spans = ef_divide_up(product->extents.columns + 7, EF_HOPPER_RESCALE_SPAN);
        launch_finish(call, &rescale, rows * spans, &finish);
    }
}

static bool run(ef_call *call, const ef_product *product) {
    ef_hopper_parameters parameters = {0};
    ef_hopper_epilogue epilogue;
    if (!match_epilogue(product, &parameters, &epilogue)) return false;

    const ef_hopper_plan plan = ef_plan_hopper(call, product, epilogue);
    const int64_t used = call->used;
    if (plan.splits > 1)
        run_split(call, product, &plan);
    else if (product->normalizes)
        run_softmax(call, product, &plan, &parameters);
    else
        launch_product(call, product, &plan, &parameters);
    call->used = used;
    return true;
}

bool ef_hopper_product(ef_call *call, const ef_product *product) {
    /* The kernels count rows, columns, steps and tiles in 32 bits. */
    const int64_t limit = INT64_C(1) << 30;
    const ef_extents whole = product->extents;
    const int64_t column_tiles = ef_divide_up(whole.columns, 128);
    if (ef_element_size(product->a.dtype) != 2 || whole.rows > limit || whole.columns > limit ||
        product->depth > limit || whole.batch * ef_divide_up(whole.rows, 64) * column_tiles > limit)
        return false;
    if (!product->normalizes || column_tiles == 1) return run(call, product);

    /* A softmax keeps two floats for each row of each tile, so it goes in blocks of rows. If the
     * first is refused, nothing has been done. */
    const ef_extents step = ef_fitting_block((ef_extents){whole.batch, whole.rows, column_tiles},
                                             2 * sizeof(float), call->block_bytes);
    for (int64_t batch = 0; batch < whole.batch; batch += step.batch)
        for (int64_t row = 0; row < whole.rows; row += step.rows) {
            const ef_product block = ef_product_rows(product, batch, row, step);
            if (!run(call, &block)) return false;
        }
    return true;
}
