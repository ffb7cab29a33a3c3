#include "cuda/gemm/sm90/gemm.h"

#include "core/space.h"
#include "cuda/gemm/sm90/heuristics.h"
#include "cuda/primitives.h"
#include "cuda/runtime/context.h"
#include "cuda/runtime/tensor_map.h"

extern ef_cuda_image ef_image_gemm_sm90_softmax_finish;

static bool is_per_column(ef_matrix operand, ef_extents extents) {
    return operand.row_stride == 0 || extents.rows == 1;
}

static bool is_per_row(ef_matrix operand, ef_extents extents) {
    return operand.column_stride == 0 || extents.columns == 1;
}

/* Reads an epilogue's steps from the front. */
typedef struct step_reader {
    const ef_epilogue_op *next, *end;
    ef_extents extents;
} step_reader;

/* Takes the next step as a vector, if it is of this kind and varies along the one axis at most. */
static bool take_vector(step_reader *steps, ef_epilogue_op_kind kind, bool per_column,
                        ef_matrix *vector) {
    if (steps->next == steps->end || steps->next->kind != kind ||
        !(per_column ? is_per_column : is_per_row)(steps->next->operand, steps->extents))
        return false;
    *vector = steps->next++->operand;
    return true;
}

static bool take_exp(step_reader steps, bool per_column, ef_hopper_parameters *parameters) {
    ef_matrix lse, remainder = {0}, factor = {0};
    if (!take_vector(&steps, EF_OP_SUBTRACT_LSE, per_column, &lse)) return false;
    take_vector(&steps, EF_OP_SUBTRACT, per_column, &remainder);
    if (steps.next == steps.end || steps.next++->kind != EF_OP_EXP) return false;
    take_vector(&steps, EF_OP_MULTIPLY, false, &factor);
    if (steps.next != steps.end) return false;
    ef_matrix *columns = parameters->vectors, *rows = parameters->row_vectors;
    *(per_column ? &columns[EF_HOPPER_LSE] : &rows[EF_HOPPER_ROW_LSE]) = lse;
    *(per_column ? &columns[EF_HOPPER_REMAINDER] : &rows[EF_HOPPER_ROW_REMAINDER]) = remainder;
    rows[EF_HOPPER_ROW_FACTOR] = factor;
    return true;
}

static bool take_number(step_reader steps, ef_hopper_parameters *parameters) {
    ef_matrix factor;
    if (!take_vector(&steps, EF_OP_MULTIPLY, true, &factor) || steps.next != steps.end ||
        factor.dtype != EF_F32 || factor.batch_stride != 0 || !is_per_row(factor, steps.extents))
        return false;
    parameters->row_vectors[EF_HOPPER_ROW_FACTOR] = factor;
    return true;
}

/* Picks the most specialised epilogue that does the product's steps, and fills in its parameters.
 * Only a normalisation can leave none. */
static bool match_epilogue(const ef_gemm *gemm, ef_hopper_parameters *parameters,
                           ef_hopper_epilogue *epilogue) {
    const ef_epilogue *wanted = &gemm->epilogue;
    step_reader steps = {wanted->ops, wanted->ops + wanted->op_count, gemm->extents};
    take_vector(&steps, EF_OP_ADD, true, &parameters->vectors[EF_HOPPER_BIAS]);
    parameters->scale = (float)wanted->scale;
    parameters->epilogue.y = wanted->y;

    const bool only_bias = steps.next == steps.end;
    const bool plain_y = wanted->y.dtype == gemm->a.dtype &&
                         (wanted->y.column_stride == 1 || gemm->extents.columns == 1);
    if (gemm->fusion == EF_FUSE_SOFTMAX) {
        parameters->softmax.normalization = gemm->normalization;
        *epilogue = EF_EPILOGUE_softmax;
        return only_bias && (plain_y || !ef_present(wanted->y));
    }
    if (plain_y && (only_bias || take_number(steps, parameters))) {
        *epilogue = EF_EPILOGUE_bias;
    } else if (plain_y &&
               (take_exp(steps, false, parameters) || take_exp(steps, true, parameters))) {
        *epilogue = EF_EPILOGUE_exp;
    } else {
        *epilogue = EF_EPILOGUE_ops;
        if (plain_y && steps.next + 1 == steps.end && steps.next->kind == EF_OP_ACTIVATE)
            parameters->activation = steps.next++->activation;
        while (steps.next != steps.end)
            parameters->epilogue.ops[parameters->epilogue.op_count++] = *steps.next++;
    }
    return true;
}

/* A map of a matrix with dense rows, whose boxes are `box_rows` high and one swizzled slab wide
 * unless there is a `plain_width`. */
static void encode_map(ef_call *call, CUtensorMap *map, ef_matrix matrix, ef_extents extents,
                       int box_rows, int plain_width) {
    const ef_mapped_tensor tensor = {
        matrix.data,
        matrix.dtype,
        extents.columns,
        {{extents.rows, matrix.row_stride, box_rows},
         {matrix.batch_stride ? extents.batch : 1, matrix.batch_stride, 1}},
        .plain_width = plain_width,
        /* A box that straddles cache lines touches two already. */
        .reads_ahead = extents.rows > 1 && matrix.row_stride % EF_HOPPER_SLAB == 0};
    ef_encode_tensor_map(call, map, &tensor);
}

static bool is_transposed(ef_matrix operand) { return operand.column_stride != 1; }

/* A regular operand [batch, extent, depth], whose tile arrives in `parts` boxes. Without an
 * `edge_map`, the last of several boxes is filled with zeros. */
static ef_hopper_operand encode_operand(ef_call *call, CUtensorMap *map, CUtensorMap *edge_map,
                                        ef_matrix operand, ef_extents extents, int tile_extent,
                                        int parts) {
    ef_hopper_operand result = {.batched = extents.batch > 1 && operand.batch_stride != 0,
                                .transposed = is_transposed(operand),
                                .edge = INT32_MAX};
    if (result.transposed) {
        encode_map(call, map, ef_transposed(operand),
                   (ef_extents){extents.batch, extents.columns, extents.rows},
                   EF_HOPPER_SLAB / parts, 0);
    } else {
        const int64_t rows = ef_round_up(extents.rows, 8);
        if (parts == 1) tile_extent = (int)ef_min(tile_extent, rows);
        const int box_rows = tile_extent / parts, edge_rows = (int)(rows % box_rows);
        encode_map(call, map, operand, extents, box_rows, 0);
        if (edge_map) {
            result.edge = (int32_t)rows - edge_rows;
            result.edge_bytes = edge_rows * EF_HOPPER_SLAB * 2;
            if (edge_rows > 0) encode_map(call, edge_map, operand, extents, edge_rows, 0);
        }
    }
    result.bytes = tile_extent * EF_HOPPER_SLAB * 2;
    return result;
}

/* The warps of a capped loss vote on their arithmetic, which stale rows must not sway. */
static bool allows_stale_rows(const ef_hopper_parameters *parameters) {
    return !parameters->loss.capped;
}

static bool suits_tma(int64_t stride, int64_t extent) {
    return extent == 1 || (stride > 0 && stride % 8 == 0 && stride < INT64_C(1) << 39);
}

/* Fills in all that the main loop needs but B. */
static void describe_loop(ef_call *call, const ef_gemm *gemm, const ef_hopper_plan *plan,
                          ef_hopper_parameters *parameters) {
    const ef_extents extents = gemm->extents;
    parameters->schedule = plan->schedule;
    parameters->dtype = gemm->a.dtype;
    parameters->rows = (int32_t)extents.rows;
    parameters->columns = (int32_t)extents.columns;
    parameters->a = encode_operand(
        call, &parameters->a_map, allows_stale_rows(parameters) ? &parameters->a_edge_map : NULL,
        gemm->a, (ef_extents){extents.batch, extents.rows, gemm->k}, plan->tile_rows, 1);
}

static void launch(ef_call *call, const ef_hopper_plan *plan,
                   const ef_hopper_parameters *parameters) {
    const ef_cuda_grid grid = {.blocks = plan->blocks,
                               .threads = EF_HOPPER_THREADS,
                               .shared_bytes = EF_HOPPER_SHARED_BYTES,
                               .cluster = plan->schedule.cluster * plan->schedule.team,
                               .pdl = true};
    ef_cuda_launch(call, plan->kernel, grid, parameters);
}

static void launch_product(ef_call *call, const ef_gemm *gemm, const ef_hopper_plan *plan,
                           ef_hopper_parameters *parameters) {
    const ef_extents extents = gemm->extents;
    const ef_matrix y = parameters->epilogue.y;
    describe_loop(call, gemm, plan, parameters);
    const bool joins = ef_present(gemm->second_b);
    const ef_extents b = {extents.batch, extents.columns, joins ? gemm->k / 2 : gemm->k};
    parameters->b =
        encode_operand(call, &parameters->b_map,
                       allows_stale_rows(parameters) && !joins ? &parameters->b_edge_map : NULL,
                       gemm->b, b, plan->schedule.width, plan->schedule.cluster);
    parameters->b.streams = plan->streams;
    parameters->stages = (int32_t)ef_min(
        plan->ring_bytes / (parameters->a.bytes + parameters->b.bytes), EF_HOPPER_MOST_STAGES);
    if (joins) {
        encode_operand(call, &parameters->extra_map, NULL, gemm->second_b, b, plan->schedule.width,
                       plan->schedule.cluster);
        parameters->b_depth = (int32_t)b.columns;
    }
    parameters->has_y_map = y.dtype == gemm->a.dtype && y.column_stride == 1 &&
                            (uintptr_t)y.data % 16 == 0 && suits_tma(y.row_stride, extents.rows) &&
                            suits_tma(y.batch_stride, extents.batch);
    if (parameters->has_y_map)
        encode_map(call, &parameters->y_map, y, extents, EF_HOPPER_STORE_ROWS, 0);
    const int tail = plan->schedule.width % EF_HOPPER_SLAB;
    if (parameters->has_y_map && tail > 0)
        encode_map(call, &parameters->y_tail_map, y, extents, EF_HOPPER_STORE_ROWS, tail);
    launch(call, plan, parameters);
}

void ef_hopper_launch(ef_call *call, const ef_gemm *gemm, ef_hopper_epilogue epilogue,
                      ef_hopper_parameters *parameters) {
    const ef_hopper_plan plan = ef_plan_hopper(call, gemm, epilogue);
    launch_product(call, gemm, &plan, parameters);
}

/* The loop changes from one B to the other between two steps. */
static bool can_join(const ef_gemm *gemm, ef_hopper_epilogue epilogue) {
    return (epilogue == EF_EPILOGUE_bias || epilogue == EF_EPILOGUE_ops) && !gemm->a_sums &&
           gemm->k / 2 % EF_HOPPER_SLAB == 0 &&
           is_transposed(gemm->b) == is_transposed(gemm->second_b);
}

static bool can_sum(const ef_gemm *gemm, ef_hopper_epilogue epilogue) {
    const ef_matrix weights = gemm->a_sum_weights;
    return (epilogue == EF_EPILOGUE_bias || epilogue == EF_EPILOGUE_ops) &&
           is_transposed(gemm->a) && is_transposed(gemm->b) && !gemm->live_rows &&
           (!ef_present(weights) ||
            (weights.dtype == gemm->a.dtype && weights.column_stride == 1 &&
             gemm->extents.batch == 1 && (uintptr_t)weights.data % 16 == 0));
}

/* A product that does not normalise. If K is split, each range gives an f32 matrix; those are added
 * in order, and the epilogue follows. The partial sums of a end the same way. */
static void run_pointwise(ef_call *call, const ef_gemm *gemm, const ef_hopper_plan *plan,
                          ef_hopper_parameters *parameters) {
    const ef_extents extents = gemm->extents;
    const int64_t splits = plan->schedule.splits;
    ef_sum of_ranges = {.map.extents = {splits, extents.rows, extents.columns}, .over_batch = true};
    if (splits > 1) {
        of_ranges.map.source = ef_take_matrix(call, of_ranges.map.extents, EF_F32);
        of_ranges.map.epilogue = gemm->epilogue;
        *parameters = (ef_hopper_parameters){.scale = 1, .epilogue.y = of_ranges.map.source};
    }
    ef_sum of_a = {
        .map.extents = {extents.batch, splits * plan->schedule.column_tiles, extents.rows},
        .over_rows = true};
    if (gemm->a_sums) {
        of_a.map.source = ef_take_matrix(call, of_a.map.extents, EF_F32);
        of_a.map.epilogue = *gemm->a_sums;
        parameters->sums =
            (ef_hopper_sums){(float *)of_a.map.source.data, of_a.map.source.row_stride,
                             ef_present(gemm->a_sum_weights)};
        if (parameters->sums.weighted)
            encode_map(call, &parameters->extra_map, gemm->a_sum_weights,
                       (ef_extents){1, 1, gemm->k}, 1, EF_HOPPER_SLAB);
    }

    launch_product(call, gemm, plan, parameters);
    if (splits > 1) ef_cuda_sum(call, &of_ranges);
    if (gemm->a_sums && of_a.map.extents.rows > 1) ef_cuda_sum(call, &of_a);
    if (gemm->a_sums && of_a.map.extents.rows == 1) ef_cuda_map(call, &of_a.map);
}

static void launch_finish(ef_call *call, ef_cuda_kernel *kernel, int64_t blocks,
                          const ef_hopper_finish *finish) {
    const ef_cuda_grid grid = {.blocks = blocks, .threads = EF_HOPPER_FINISH_THREADS, .pdl = true};
    ef_cuda_launch(call, kernel, grid, finish);
}

/* The slots are [column tile, row], so that neighbouring lanes read neighbours. */
static void run_exchange(ef_call *call, const ef_gemm *gemm, const ef_hopper_plan *plan,
                         ef_hopper_parameters *parameters) {
    /* A look takes about as long as a step of K, and a tile may wait for two others. */
    enum { LEAST_LOOKS = 256, LOOKS_PER_STEP = 8 };
    const int64_t rows = gemm->extents.batch * gemm->extents.rows;
    const int64_t words = 2 * rows * plan->schedule.column_tiles;
    uint32_t *const slots = ef_take(call, (words + 1) * (int64_t)sizeof *slots);
    ef_cuda_fill(call, slots, UINT32_MAX, words + 1);

    ef_hopper_softmax *softmax = &parameters->softmax;
    softmax->mode = EF_HOPPER_EXCHANGE;
    softmax->statistics = slots;
    softmax->row_stride = 1;
    softmax->tile_stride = (int32_t)rows;
    softmax->patience = LEAST_LOOKS + LOOKS_PER_STEP * plan->schedule.steps;
    softmax->rows_to_redo = (int32_t *)slots + words;
    launch_product(call, gemm, plan, parameters);
    parameters->schedule.live_rows = softmax->rows_to_redo;
    launch(call, plan, parameters);
}

static void run_softmax(ef_call *call, const ef_gemm *gemm, const ef_hopper_plan *plan,
                        ef_hopper_parameters *parameters) {
    static ef_cuda_kernel merge = {.image = &ef_image_gemm_sm90_softmax_finish,
                                   .name = "merge_tiles"};
    static ef_cuda_kernel rescale = {.image = &ef_image_gemm_sm90_softmax_finish,
                                     .name = "rescale_tiles"};
    const int64_t rows = gemm->extents.batch * gemm->extents.rows;
    const int64_t bytes = rows * plan->schedule.column_tiles * 2 * (int64_t)sizeof(float);
    const ef_matrix y = gemm->epilogue.y;
    ef_hopper_softmax *softmax = &parameters->softmax;
    if (plan->mode != EF_HOPPER_WHOLE) softmax->statistics = ef_take(call, bytes);
    softmax->row_stride = plan->schedule.column_tiles;
    softmax->tile_stride = 1;

    const bool replays = plan->mode == EF_HOPPER_REPLAY;
    softmax->mode = replays ? EF_HOPPER_DEFER : plan->mode;
    if (replays) parameters->epilogue.y = (ef_matrix){0};
    launch_product(call, gemm, plan, parameters);
    if (softmax->mode != EF_HOPPER_DEFER) return;

    const ef_hopper_finish finish = {gemm->extents, plan->schedule.width,
                                     plan->schedule.column_tiles, *softmax, y};
    /* A row gets a block if each of its threads has a tile, and otherwise a warp. */
    const bool is_wide = plan->schedule.column_tiles >= EF_HOPPER_FINISH_THREADS;
    launch_finish(call, &merge, is_wide ? rows : ef_divide_up(rows, EF_HOPPER_FINISH_THREADS / 32),
                  &finish);
    if (replays) {
        softmax->mode = EF_HOPPER_REPLAY;
        parameters->epilogue.y = y;
        launch_product(call, gemm, plan, parameters);
    } else if (ef_present(y)) {
        /* A row's spans start up to 7 elements before it. */
        const int64_t spans = ef_divide_up(gemm->extents.columns + 7, EF_HOPPER_RESCALE_SPAN);
        launch_finish(call, &rescale, rows * spans, &finish);
    }
}

static bool run(ef_call *call, const ef_gemm *gemm) {
    ef_hopper_parameters parameters = {0};
    ef_hopper_epilogue epilogue;
    if (!match_epilogue(gemm, &parameters, &epilogue)) return false;
    if (gemm->a_sums && !can_sum(gemm, epilogue)) return false;
    if (ef_present(gemm->second_b) && !can_join(gemm, epilogue)) return false;

    const ef_hopper_plan plan = ef_plan_hopper(call, gemm, epilogue);
    const int64_t used = call->used;
    if (plan.mode == EF_HOPPER_EXCHANGE)
        run_exchange(call, gemm, &plan, &parameters);
    else
        (gemm->fusion == EF_FUSE_SOFTMAX ? run_softmax : run_pointwise)(call, gemm, &plan,
                                                                        &parameters);
    call->used = used;
    return true;
}

/* The kernels take 16-bit operands, and count rows, columns, steps and tiles in 32 bits. */
static bool is_in_range(const ef_gemm *gemm) {
    const int64_t limit = INT64_C(1) << 30;
    const ef_extents whole = gemm->extents;
    return ef_element_size(gemm->a.dtype) == 2 && whole.rows <= limit && whole.columns <= limit &&
           gemm->k <= limit &&
           whole.batch * ef_divide_up(whole.rows, 64) * ef_divide_up(whole.columns, 128) <= limit;
}

static bool run_in_blocks(ef_call *call, const ef_gemm *gemm) {
    if (!is_in_range(gemm)) return false;
    const ef_extents whole = gemm->extents;
    const int64_t column_tiles = ef_divide_up(whole.columns, 128);
    if (gemm->fusion != EF_FUSE_SOFTMAX || column_tiles == 1) return run(call, gemm);

    /* A softmax keeps two floats for each row of each tile, so it goes in blocks of rows. If the
     * first is refused, nothing has been done. */
    const ef_extents step = ef_fitting_block((ef_extents){whole.batch, whole.rows, column_tiles},
                                             2 * sizeof(float), call->block_bytes);
    for (int64_t batch = 0; batch < whole.batch;
         batch = ef_next_start(call, batch, step.batch, whole.batch, EF_ALIGNMENT_PERIOD))
        for (int64_t row = 0; row < whole.rows;
             row = ef_next_start(call, row, step.rows, whole.rows, EF_ALIGNMENT_PERIOD)) {
            const ef_gemm block = ef_gemm_rows(gemm, batch, row, step);
            if (!run(call, &block)) return false;
        }
    return true;
}

/* A copy in the workspace, which has dense, aligned and padded rows. */
static ef_matrix copy_of(ef_call *call, ef_matrix matrix, ef_extents extents, ef_dtype dtype) {
    const ef_map copy = {extents, matrix, {.scale = 1, .y = ef_take_matrix(call, extents, dtype)}};
    ef_cuda_map(call, &copy);
    return copy.epilogue.y;
}

static void run_gate(ef_call *call, const ef_gemm *gemm, const ef_hopper_plan *plan) {
    const ef_extents weights = {1, gemm->extents.columns, gemm->k};
    ef_matrix pair[] = {gemm->b, gemm->second_b};
    /* One instruction multiplies by both, so they need the same layout. */
    if (is_transposed(pair[0]) != is_transposed(pair[1])) {
        ef_matrix *odd = &pair[is_transposed(pair[1])];
        *odd = copy_of(call, *odd, weights, odd->dtype);
    }
    ef_hopper_parameters parameters = {.gating = *gemm->gating};
    describe_loop(call, gemm, plan, &parameters);
    encode_operand(call, &parameters.extra_map, NULL, pair[1], weights, EF_HOPPER_SLAB, 1);
    parameters.b =
        encode_operand(call, &parameters.b_map, NULL, pair[0], weights, EF_HOPPER_SLAB, 1);
    parameters.b.bytes *= 2;
    parameters.b.streams = plan->streams;
    launch(call, plan, &parameters);
}

/* The kernel moves its five matrices in aligned runs of 8. The outputs are in the workspace. */
static void run_gate_gradient(ef_call *call, const ef_gemm *gemm, const ef_hopper_plan *plan) {
    ef_hopper_parameters parameters = {.gating = *gemm->gating};
    ef_matrix *const inputs[] = {&parameters.gating.gate, &parameters.gating.value};
    for (int i = 0; i < 2; i++) {
        const ef_matrix saved = *inputs[i];
        if (saved.dtype != gemm->a.dtype || saved.column_stride != 1 || saved.row_stride % 8 != 0 ||
            gemm->extents.columns % 8 != 0 || (uintptr_t)saved.data % 16 != 0)
            *inputs[i] = copy_of(call, saved, gemm->extents, gemm->a.dtype);
    }
    launch_product(call, gemm, plan, &parameters);
}

static bool run_gated(ef_call *call, const ef_gemm *gemm) {
    const bool forward = gemm->fusion == EF_FUSE_GATE;
    /* Forward, the tiles span the columns of both weights. */
    ef_gemm tiled = {.extents = gemm->extents, .k = gemm->k, .a = gemm->a, .b = gemm->b};
    if (forward) tiled.extents.columns = 2 * ef_round_up(gemm->extents.columns, EF_HOPPER_SLAB);
    if (!is_in_range(&tiled) || (!forward && gemm->gating->dgate.dtype != gemm->a.dtype))
        return false;

    const ef_hopper_plan plan =
        ef_plan_hopper(call, &tiled, forward ? EF_EPILOGUE_gated : EF_EPILOGUE_gate_gradient);
    const int64_t used = call->used;
    (forward ? run_gate : run_gate_gradient)(call, gemm, &plan);
    call->used = used;
    return true;
}

bool ef_hopper_gemm(ef_call *call, const ef_gemm *gemm) {
    switch (gemm->fusion) {
    case EF_FUSE_ELEMENTWISE:
    case EF_FUSE_SOFTMAX: return run_in_blocks(call, gemm);
    case EF_FUSE_GATE:
    case EF_FUSE_GATE_GRADIENT: return run_gated(call, gemm);
    case EF_FUSE_LOSS: ef_hopper_loss_gemm(call, gemm); return true;
    }
    return false;
}
