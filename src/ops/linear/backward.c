/* The backward pass of every linear operator. */
#include "ops/gradients.h"
#include "ops/linear/layer.h"

static bool wants_gemms(const ef_pass *pass) {
    return ef_has(pass, EF_DX) || ef_has(pass, EF_DWEIGHT);
}

/* For tensor cores and their like, dz is rounded to the dtype of its partners. */
static ef_dtype dz_dtype(const ef_pass *pass) {
    const ef_view *views = pass->space->views;
    const ef_dtype for_dx = ef_has(pass, EF_DX) ? views[EF_WEIGHT].dtype : 0;
    const ef_dtype for_dweight = ef_has(pass, EF_DWEIGHT) ? views[EF_X].dtype : 0;
    const ef_dtype partner = for_dx ? for_dx : for_dweight;
    if (!wants_gemms(pass) || (for_dweight && for_dweight != partner) ||
        !ef_rounds_beside(pass->call, partner))
        return pass->space->arithmetic;
    return partner;
}

ef_matrix ef_map_to_scratch(const ef_pass *pass, ef_map *map, ef_dtype dtype) {
    map->extents = pass->block.extents;
    map->epilogue.scale = 1;
    map->epilogue.y = ef_take_matrix(pass->call, map->extents, dtype);
    pass->call->backend->map(pass->call, map);
    return map->epilogue.y;
}

ef_matrix ef_recompute_logits(const ef_pass *pass) {
    ef_gemm gemm;
    ef_start_gemm(pass, &gemm);
    ef_add_op(&gemm.epilogue, EF_OP_ADD, ef_part(&pass->block, EF_BIAS));
    const ef_matrix z = gemm.epilogue.y =
        ef_take_matrix(pass->call, gemm.extents, pass->space->arithmetic);
    ef_run_gemm(pass->call, &gemm);
    return z;
}

/* Where this block's share of a gradient goes. */
static void aim_at_gradient(const ef_pass *pass, int slot, double scale, ef_epilogue *epilogue) {
    const ef_block *block = &pass->block;
    const ef_view *view = &block->space->views[slot], *total = &pass->totals[slot];
    const ef_share share = {.target = ef_part_of(block, view),
                            .total = total->dtype ? ef_part_of(block, total) : (ef_matrix){0},
                            .add = ef_adds(&pass->layer->operands[slot]),
                            .first = ef_is_first_visit(block, view),
                            .last = ef_is_last_visit(block, view)};
    const ef_epilogue_op slope = {ef_part(block, EF_X_PREACTIVATION), EF_OP_SLOPE,
                                  pass->layer->x_activation};
    const bool has_slope = slot == EF_DX && pass->layer->x_activation != EF_IDENTITY;
    ef_aim_share(&share, scale, has_slope ? &slope : NULL, epilogue);
}

void ef_deposit(const ef_pass *pass, int slot, ef_matrix source, double scale) {
    if (!ef_has(pass, slot)) return;
    const ef_extents extents = pass->block.extents;
    ef_epilogue epilogue;
    aim_at_gradient(pass, slot, scale, &epilogue);
    ef_reduce(pass->call, extents, ef_own_extents(epilogue.y, extents), source, epilogue);
}

/* The gradient [batch, rows, K] in `slot`, from dz [batch, rows, k] and the other input of the
 * forward GEMM, [batch, k, K]. */
static void multiply_into(ef_pass *pass, int slot, ef_matrix dz, int64_t rows, int64_t k, int other,
                          const ef_epilogue *dz_sums) {
    if (!ef_has(pass, slot)) return;
    ef_gemm gemm = {.extents = {pass->block.extents.batch, rows, pass->space->extents[EF_AXIS_K]},
                    .k = k,
                    .a = dz,
                    .b = ef_transposed(ef_part(&pass->block, other)),
                    .a_sums = dz_sums};
    aim_at_gradient(pass, slot, pass->scale, &gemm.epilogue);
    ef_run_gemm(pass->call, &gemm);
}

/* Whether the block's dbias is the sums of dz's columns, which dweight's GEMM can give. */
static bool sums_with_dweight(const ef_pass *pass) {
    if (!ef_has(pass, EF_DBIAS) || !ef_has(pass, EF_DWEIGHT)) return false;
    const int64_t *strides = pass->space->views[EF_DBIAS].strides;
    return strides[EF_AXIS_ROWS] == 0 && strides[EF_AXIS_COLUMNS] != 0 &&
           (strides[EF_AXIS_BATCH] != 0 || pass->block.extents.batch == 1);
}

/* `kept` is an optional matrix for the dz of all blocks. */
static void run_block(ef_pass *pass, ef_matrix kept) {
    ef_call *call = pass->call;
    const ef_extents extents = pass->block.extents;
    const int64_t used = call->used;
    const ef_matrix dz = pass->layer->derive(pass);
    if (ef_present(kept)) ef_copy(call, extents, dz, ef_rows_in(pass, kept));
    /* If the GEMMs need a copy of dz, they share one. So does dbias, unless it rounded. */
    const ef_matrix operand =
        wants_gemms(pass) ? ef_usable_operand(call, dz, extents, pass->dz_dtype) : dz;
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
    const ef_view *views = pass->space->views;
    ef_extents step = ef_space_extents(pass->space);

    bool stores_dz = !pass->layer->dz_is_dy;
    if (!stores_dz && call->backend->needs_aligned_operands && wants_gemms(pass)) {
        const ef_block whole = ef_first_block(pass->space, step);
        stores_dz = call->block_bytes < call->runtime->block_bytes ||
                    views[EF_DY].dtype != pass->dz_dtype ||
                    !ef_has_usable_strides(call, ef_part(&whole, EF_DY), step);
    }
    const int64_t bytes = pass->layer->scratch_matrices * ef_element_size(pass->space->arithmetic) +
                          (stores_dz ? ef_element_size(pass->dz_dtype) : 0);
    if (bytes > 0) step = ef_fitting_block(step, bytes, call->block_bytes);

    /* A GEMM cannot sum over its batch, so such a gradient gets one matrix at a time. */
    for (int slot = EF_DX; slot <= EF_DWEIGHT; slot++)
        if (ef_has(pass, slot) && views[slot].strides[EF_AXIS_BATCH] == 0) step.batch = 1;
    if (pass->layer->adapter) step.batch = 1;
    return step;
}

static void run_blocks(ef_pass pass, ef_matrix kept) {
    ef_call *call = pass.call;
    const ef_space *space = pass.space;
    ef_view totals[EF_BACKWARD_SLOTS];
    pass.totals = totals;
    pass.dz_dtype = dz_dtype(&pass);
    pass.block = ef_first_block(space, choose_step(&pass));
    for (int slot = 0; slot < EF_BACKWARD_SLOTS; slot++) {
        const ef_view *view = &space->views[slot];
        pass.totals[slot].dtype = 0;
        if (view->dtype && view->output && view->dtype != space->arithmetic &&
            !ef_is_last_visit(&pass.block, view))
            pass.totals[slot] = ef_take_total(call, space, view);
    }
    for (; pass.block.valid; ef_next_block(call, &pass.block)) run_block(&pass, kept);
}

/* The blocks give all of dz, and the gradients that are sums of it. The projection does the GEMMs.
 */
static void run_with_adapter(ef_pass pass) {
    ef_call *call = pass.call;
    const ef_layer *layer = pass.layer;
    const ef_tensor *dy = layer->operands[EF_DY].tensor;
    const ef_gradient dx = ef_gradient_in(&layer->operands[EF_DX]);
    const ef_matrix x = ef_flat_input(call, layer->operands[EF_X].tensor);
    const bool needs_term = layer->recomputes || layer->adapter->parts[0].given.dlora_b.tensor;
    ef_product product = ef_start_adapter(&pass, x, needs_term);
    const ef_matrix kept =
        layer->dz_is_dy ? (ef_matrix){0} : ef_take_matrix(call, ef_flat_extents(dy), x.dtype);

    ef_space rest = *pass.space;
    rest.views[EF_DX].dtype = rest.views[EF_DWEIGHT].dtype = 0;
    pass.space = &rest;
    run_blocks(pass, kept);

    const ef_matrix dz = layer->dz_is_dy ? ef_flat_input(call, dy) : kept;
    ef_start_gradients(&product, dz);
    ef_finish_gradients(&product, x, dz);
    if (!dx.tensor) return;
    const ef_target flat = ef_flat_output(call, dx);
    ef_gemm gemm = ef_describe_input_gradient(&product, dz);
    ef_aim(&gemm.epilogue, flat);
    ef_run_gemm(call, &gemm);
    ef_finish_flat(call, dx, flat);
}

static void plan_backward(ef_call *call, const void *problem) {
    const ef_pass *pass = problem;
    const ef_projections *adapter = pass->layer->adapter;
    if (ef_has_no_elements(pass->space)) { /* every gradient is a sum of nothing */
        ef_clear_gradients(call, pass->layer->operands, EF_BACKWARD_SLOTS);
        if (adapter) ef_clear_gradient(call, adapter->parts[0].given.dlora_a);
        if (adapter) ef_clear_gradient(call, adapter->parts[0].given.dlora_b);
    } else if (adapter) {
        run_with_adapter(*pass);
    } else {
        run_blocks(*pass, (ef_matrix){0});
    }
}

ef_status ef_run_backward(ef_call *call, const ef_layer *layer) {
    ef_operand *operands = layer->operands;
    const bool has_x = operands[EF_X].tensor, has_weight = operands[EF_WEIGHT].tensor;
    ef_require(call, has_weight || !operands[EF_DX].tensor, "weight is null, but dx needs it");
    ef_require(call, has_x || !operands[EF_DWEIGHT].tensor, "x is null, but dweight needs it");
    if (!has_x || !has_weight) operands[operands[EF_DY].tensor ? EF_DY : EF_Y].flags |= EF_DEFINES;
    return ef_run_layer(call, layer, EF_BACKWARD_SLOTS, plan_backward);
}
