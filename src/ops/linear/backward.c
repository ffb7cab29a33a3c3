#include "ops/linear/backward.h"

#include <string.h>

#include "ops/bare_lse.h"
#include "ops/gradients.h"
#include "ops/shares.h"

void ef_start_backward(ef_backward *backward, const ef_tensor *x, const ef_tensor *weight,
                       const ef_tensor *bias, bool recomputes) {
    memset(backward->operands, 0, sizeof backward->operands);
    backward->x_activation = EF_IDENTITY;
    backward->recomputes = recomputes;
    backward->stores_dz = true;
    backward->scratch_matrices = 0;
    ef_layer_inputs(backward->operands, x, weight, bias, recomputes ? EF_REQUIRED : 0);
}

void ef_add_gradient(ef_backward *backward, int slot, const char *name, ef_gradient gradient,
                     int input) {
    const ef_operand *like = &backward->operands[input];
    backward->operands[slot] =
        ef_gradient_operand(name, gradient, like->form, like->flags & ~EF_REQUIRED);
}

void ef_add_gradients(ef_backward *backward, ef_gradient dx, ef_gradient dweight,
                      ef_gradient dbias) {
    ef_add_gradient(backward, EF_DX, "dx", dx, EF_X);
    ef_add_gradient(backward, EF_DWEIGHT, "dweight", dweight, EF_WEIGHT);
    ef_add_gradient(backward, EF_DBIAS, "dbias", dbias, EF_BIAS);
}

bool ef_bind_backward(ef_call *call, ef_backward *backward, ef_number scale) {
    static const int same_shapes[][2] = {
        {EF_X, EF_DX},   {EF_WEIGHT, EF_DWEIGHT},    {EF_BIAS, EF_DBIAS},         {EF_D0, EF_DD0},
        {EF_D1, EF_DD1}, {EF_X, EF_X_PREACTIVATION}, {EF_DX, EF_X_PREACTIVATION}, {EF_LSE, EF_DLSE},
    };
    ef_operand *operands = backward->operands;
    const bool has_x = operands[EF_X].tensor, has_weight = operands[EF_WEIGHT].tensor;
    if (!ef_require(call, has_weight || !operands[EF_DX].tensor,
                    "weight is null, but dx needs it") ||
        !ef_require(call, has_x || !operands[EF_DWEIGHT].tensor, "x is null, but dweight needs it"))
        return false;
    if (!has_x || !has_weight) operands[operands[EF_DY].tensor ? EF_DY : EF_Y].flags |= EF_DEFINES;

    if (!ef_bind_layer(call, &backward->layer, operands, EF_BACKWARD_SLOTS, scale)) return false;
    for (size_t i = 0; i < sizeof same_shapes / sizeof same_shapes[0]; i++)
        if (!ef_check_same_shape(call, &operands[same_shapes[i][0]], &operands[same_shapes[i][1]]))
            return false;
    return true;
}

static bool wants_gemms(const ef_layer *layer) {
    return ef_has(layer, EF_DX) || ef_has(layer, EF_DWEIGHT);
}

/* For tensor cores, dz is rounded to the dtype of its partners. */
static ef_dtype dz_dtype(const ef_call *call, const ef_layer *layer) {
    const ef_view *views = layer->space.views;
    const ef_dtype for_dx = ef_has(layer, EF_DX) ? views[EF_WEIGHT].dtype : 0;
    const ef_dtype for_dweight = ef_has(layer, EF_DWEIGHT) ? views[EF_X].dtype : 0;
    if (!call->backend->multiplies_narrow || !wants_gemms(layer) ||
        (for_dx && for_dweight && for_dx != for_dweight))
        return layer->space.arithmetic;
    return for_dx ? for_dx : for_dweight;
}

ef_matrix ef_map_to_scratch(ef_pass *pass, ef_map *map, ef_dtype dtype) {
    map->extents = pass->block.extents;
    map->epilogue.scale = 1;
    map->epilogue.y = ef_take_matrix(pass->call, map->extents, dtype);
    pass->call->backend->map(pass->call, map);
    return map->epilogue.y;
}

ef_matrix ef_recompute_exp_times(ef_pass *pass, ef_matrix factor) {
    const ef_matrix dz = ef_take_matrix(pass->call, pass->block.extents, pass->dz_dtype);
    ef_gemm gemm;
    ef_start_logits(&pass->backward->layer, &pass->block, &gemm);
    ef_add_exp_ops(&gemm.epilogue, &pass->block);
    ef_add_op(&gemm.epilogue, EF_OP_MULTIPLY, factor);
    gemm.epilogue.y = dz;
    ef_run_gemm(pass->call, &gemm);
    return dz;
}

/* Where this block's share of a gradient goes. */
static void aim_at_gradient(const ef_pass *pass, int slot, double scale, ef_epilogue *epilogue) {
    const ef_backward *backward = pass->backward;
    const ef_block *block = &pass->block;
    const ef_view *view = &block->space->views[slot], *total = &pass->totals[slot];
    const ef_share share = {.target = ef_part_of(block, view),
                            .total = total->dtype ? ef_part_of(block, total) : (ef_matrix){0},
                            .add = ef_adds(&backward->operands[slot]),
                            .first = ef_is_first_visit(block, view),
                            .last = ef_is_last_visit(block, view)};
    const ef_epilogue_op slope = {ef_part(block, EF_X_PREACTIVATION), EF_OP_SLOPE,
                                  backward->x_activation};
    const bool has_slope = slot == EF_DX && backward->x_activation != EF_IDENTITY;
    ef_aim_share(&share, scale, has_slope ? &slope : NULL, epilogue);
}

void ef_deposit(ef_pass *pass, int slot, ef_matrix source, double scale) {
    if (!ef_has(&pass->backward->layer, slot)) return;
    const ef_extents extents = pass->block.extents;
    ef_sum sum = {.map = {.extents = extents, .source = source}};
    aim_at_gradient(pass, slot, scale, &sum.map.epilogue);
    const ef_matrix y = sum.map.epilogue.y;
    sum.over_batch = extents.batch > 1 && y.batch_stride == 0;
    sum.over_rows = extents.rows > 1 && y.row_stride == 0;
    sum.over_columns = extents.columns > 1 && y.column_stride == 0;
    ef_sum_or_map(pass->call, &sum);
}

/* The gradient [batch, rows, K] in `slot`, from dz [batch, rows, k] and the other input of the
 * forward GEMM, [batch, k, K]. */
static void multiply_into(ef_pass *pass, int slot, ef_matrix dz, int64_t rows, int64_t k, int other,
                          const ef_epilogue *dz_sums) {
    const ef_layer *layer = &pass->backward->layer;
    if (!ef_has(layer, slot)) return;
    ef_gemm gemm = {.extents = {pass->block.extents.batch, rows, layer->space.extents[EF_AXIS_K]},
                    .k = k,
                    .a = dz,
                    .b = ef_transposed(ef_part(&pass->block, other)),
                    .a_sums = dz_sums};
    aim_at_gradient(pass, slot, layer->scale, &gemm.epilogue);
    ef_run_gemm(pass->call, &gemm);
}

/* Whether the block's dbias is the sums of dz's columns, which dweight's GEMM can give. */
static bool sums_with_dweight(const ef_pass *pass) {
    const ef_layer *layer = &pass->backward->layer;
    if (!ef_has(layer, EF_DBIAS) || !ef_has(layer, EF_DWEIGHT)) return false;
    const int64_t *strides = layer->space.views[EF_DBIAS].strides;
    return strides[EF_AXIS_ROWS] == 0 && strides[EF_AXIS_COLUMNS] != 0 &&
           (strides[EF_AXIS_BATCH] != 0 || pass->block.extents.batch == 1);
}

static void run_block(ef_pass *pass) {
    ef_call *call = pass->call;
    const ef_extents extents = pass->block.extents;
    const int64_t used = call->used;
    const ef_matrix dz = pass->backward->derive(pass);
    /* If the GEMMs need a copy of dz, they share one. So does dbias, unless it rounded. */
    const ef_matrix operand = wants_gemms(&pass->backward->layer)
                                  ? ef_usable_operand(call, dz, extents, pass->dz_dtype)
                                  : dz;
    const bool exact = operand.dtype == dz.dtype, together = exact && sums_with_dweight(pass);
    ef_epilogue dbias;
    if (together) aim_at_gradient(pass, EF_DBIAS, 1, &dbias);
    multiply_into(pass, EF_DWEIGHT, ef_transposed(operand), extents.columns, extents.rows, EF_X,
                  together ? &dbias : NULL);
    if (!together) ef_deposit(pass, EF_DBIAS, exact ? operand : dz, 1);
    multiply_into(pass, EF_DX, operand, extents.rows, extents.columns, EF_WEIGHT, NULL);
    call->used = used;
}

/* Blocks cost extra passes over dweight, so they are used only where dz has to be stored. Whether
 * dy is copied also depends on its address, but the choice must not, or a query would bound
 * nothing; so a misaligned dy is copied whole, unless memory is short. */
static ef_extents choose_step(const ef_pass *pass) {
    const ef_call *call = pass->call;
    const ef_layer *layer = &pass->backward->layer;
    const ef_view *views = layer->space.views;
    ef_extents step = ef_space_extents(&layer->space);

    bool stores_dz = pass->backward->stores_dz;
    if (!stores_dz && call->backend->needs_aligned_operands && wants_gemms(layer)) {
        const ef_block whole = ef_first_block(&layer->space, step);
        stores_dz = call->block_bytes < call->runtime->block_bytes ||
                    views[EF_DY].dtype != pass->dz_dtype ||
                    !ef_has_usable_strides(call, ef_part(&whole, EF_DY), step);
    }
    const int64_t bytes =
        pass->backward->scratch_matrices * ef_element_size(layer->space.arithmetic) +
        (stores_dz ? ef_element_size(pass->dz_dtype) : 0);
    if (bytes > 0) step = ef_fitting_block(step, bytes, call->block_bytes);

    /* A GEMM cannot sum over its batch, so such a gradient gets one matrix at a time. */
    for (int slot = EF_DX; slot <= EF_DWEIGHT; slot++)
        if (ef_has(layer, slot) && views[slot].strides[EF_AXIS_BATCH] == 0) step.batch = 1;
    return step;
}

/* With no z at all, every gradient is a sum of nothing. */
static void clear_gradients(ef_call *call, const ef_backward *backward) {
    for (int slot = 0; slot < EF_BACKWARD_SLOTS; slot++)
        if (backward->operands[slot].flags & EF_OUTPUT)
            ef_clear_gradient(call, &backward->operands[slot]);
}

static void plan_backward(ef_call *call, const void *problem) {
    const ef_backward *backward = problem;
    const ef_space *space = &backward->layer.space;
    if (ef_has_no_elements(space)) {
        clear_gradients(call, backward);
        return;
    }

    ef_pass pass;
    pass.call = call;
    pass.backward = backward;
    pass.dz_dtype = dz_dtype(call, &backward->layer);
    pass.block = ef_first_block(space, choose_step(&pass));
    for (int slot = 0; slot < EF_BACKWARD_SLOTS; slot++) {
        const ef_view *view = &space->views[slot];
        pass.totals[slot].dtype = 0;
        if (view->dtype && view->output && view->dtype != space->arithmetic &&
            !ef_is_last_visit(&pass.block, view))
            pass.totals[slot] = ef_take_total(call, space, view);
    }
    for (; pass.block.valid; ef_next_block(call, &pass.block)) run_block(&pass);
}

ef_status ef_run_backward(ef_call *call, ef_backward *backward) {
    if (!backward->recomputes) return ef_run(call, plan_backward, backward);
    return ef_run_with_lse(call, plan_backward, backward, &backward->layer.space, EF_LSE);
}
