#include "cuda/gemm/dispatch.h"
#include <stdlib.h>

static bool is_per_column(ef_matrix operand, ef_extents extents) {
    return operand.row_stride == 0 || extents.rows == 1;
}

static bool is_per_row(ef_matrix operand, ef_extents extents) {
    return operand.column_stride == 0 || extents.columns == 1;
}

/* Reads an epilogue's ops from the front. */
typedef struct op_reader {
    const ef_epilogue_op *next, *end;
    ef_extents extents;
} op_reader;

/* Takes the next op's operand, if the op is of this kind and varies along the one axis at most. */
static bool take_vector(op_reader *ops, ef_epilogue_op_kind kind, bool per_column,
                        ef_matrix *vector) {
    if (ops->next == ops->end || ops->next->kind != kind ||
        !(per_column ? is_per_column : is_per_row)(ops->next->operand, ops->extents))
        return false;
    *vector = ops->next++->operand;
    return true;
}

/* Whether the architecture's store can take it. */
static bool has_rows_of(ef_matrix matrix, const ef_gemm *gemm) {
    return matrix.dtype == gemm->a.dtype &&
           (matrix.column_stride == 1 || gemm->extents.columns == 1);
}

static bool match_bias(const ef_gemm *gemm, op_reader ops, const ef_logits *logits,
                       ef_bias_params *params) {
    ef_matrix factor = {0};
    if (take_vector(&ops, EF_OP_MULTIPLY, true, &factor) &&
        (factor.dtype != EF_F32 || factor.batch_stride != 0 || !is_per_row(factor, ops.extents)))
        return false;
    *params = (ef_bias_params){factor, .logits = *logits};
    if (ops.next + 1 != ops.end || ops.next->kind != EF_OP_ADD) return ops.next == ops.end;
    const ef_matrix addend = params->addend = ops.next->operand;
    return has_rows_of(addend, gemm) &&
           (addend.batch_stride | addend.row_stride | ops.extents.columns) % 8 == 0;
}

static bool match_exp(op_reader ops, const ef_logits *logits, bool per_column,
                      ef_exp_params *params) {
    *params = (ef_exp_params){.logits = *logits};
    ef_matrix *columns = params->logits.vectors, *rows = params->row_vectors;
    if (!take_vector(&ops, EF_OP_SUBTRACT_LSE, per_column,
                     per_column ? &columns[EF_COLUMN_LSE] : &rows[EF_ROW_LSE]))
        return false;
    take_vector(&ops, EF_OP_SUBTRACT, per_column,
                per_column ? &columns[EF_COLUMN_REMAINDER] : &rows[EF_ROW_REMAINDER]);
    if (ops.next == ops.end || ops.next++->kind != EF_OP_EXP) return false;
    take_vector(&ops, EF_OP_MULTIPLY, false, &rows[EF_ROW_FACTOR]);
    return ops.next == ops.end;
}

/* Picks the architecture's most specialised epilogue for an elementwise or softmax GEMM, and fills
 * in its parameters. Returns false if it has none. */
static bool match_epilogue(const ef_gemm_architecture *architecture, const ef_gemm *gemm,
                           ef_kernel_epilogue *epilogue) {
    const ef_epilogue *wanted = &gemm->epilogue;
    const ef_matrix y = wanted->y;
    op_reader ops = {wanted->ops, wanted->ops + wanted->op_count, gemm->extents};
    ef_logits logits = {.scale = (float)wanted->scale};
    take_vector(&ops, EF_OP_ADD, true, &logits.vectors[EF_COLUMN_BIAS]);
    *epilogue = (ef_kernel_epilogue){.y = y};
    ef_epilogue_params *params = &epilogue->params;

    const bool suits_store = has_rows_of(y, gemm);
    if (gemm->fusion == EF_FUSE_SOFTMAX) {
        epilogue->kind = EF_EPILOGUE_softmax;
        params->softmax = (ef_softmax_params){logits, {.normalization = gemm->normalization}};
        return ops.next == ops.end && (suits_store || !ef_present(y)) &&
               architecture->supports(gemm, epilogue->kind);
    }
    if (suits_store && match_bias(gemm, ops, &logits, &params->bias) &&
        architecture->supports(gemm, EF_EPILOGUE_bias)) {
        epilogue->kind = EF_EPILOGUE_bias;
    } else if (suits_store &&
               (match_exp(ops, &logits, false, &params->exp) ||
                match_exp(ops, &logits, true, &params->exp)) &&
               architecture->supports(gemm, EF_EPILOGUE_exp)) {
        epilogue->kind = EF_EPILOGUE_exp;
    } else {
        epilogue->kind = EF_EPILOGUE_ops;
        params->ops = (ef_ops_params){.logits = logits, .rest.y = y};
        if (suits_store && ops.next + 2 == ops.end && ops.next[0].kind == EF_OP_STORE &&
            ops.next[1].kind == EF_OP_ACTIVATE && has_rows_of(ops.next->operand, gemm))
            epilogue->second_y = ops.next++->operand;
        if (suits_store && ops.next + 1 == ops.end && ops.next->kind == EF_OP_ACTIVATE)
            params->ops.activation = ops.next++->activation;
        while (ops.next != ops.end) params->ops.rest.ops[params->ops.rest.op_count++] = *ops.next++;
        return architecture->supports(gemm, epilogue->kind);
    }
    return true;
}

bool ef_suits_totals(const ef_gemm *gemm) {
    const ef_epilogue *epilogue = &gemm->epilogue;
    const ef_epilogue_op *op = epilogue->ops, *end = op + epilogue->op_count;
    if (op < end && op->kind == EF_OP_MULTIPLY && op->operand.dtype == EF_F32 &&
        !(op->operand.batch_stride | op->operand.row_stride | op->operand.column_stride))
        op++;
    if (op < end && op->kind == EF_OP_ADD && op->operand.dtype == EF_F32 &&
        op->operand.column_stride == 1 && op->operand.row_stride != 0)
        op++;
    return op == end && gemm->extents.rows > 1 && !gemm->a_sums &&
           gemm->term_count + gemm->piece_count == 0 && epilogue->y.dtype == EF_F32 &&
           epilogue->y.column_stride == 1;
}

/* With split-K, each range gives an f32 matrix. A second kernel adds those in order, and applies
 * the epilogue. The partial sums of A end the same way. */
static void run_elementwise(ef_call *call, const ef_gemm_architecture *architecture,
                            const ef_gemm *gemm, ef_kernel_epilogue *epilogue) {
    const ef_gemm_plan plan = architecture->plan(call, gemm, epilogue->kind);
    const ef_extents extents = gemm->extents;
    const int64_t ranges = plan.schedule.split_k;
    const ef_extents of_ranges = {ranges, extents.rows, extents.columns};
    const ef_extents of_a = {extents.batch, ranges * plan.n_tiles, extents.rows};
    const ef_matrix partials =
        ranges > 1 ? ef_take_matrix(call, of_ranges, EF_F32) : (ef_matrix){0};
    const ef_matrix a_partials = gemm->a_sums ? ef_take_matrix(call, of_a, EF_F32) : (ef_matrix){0};
    if (ranges > 1)
        *epilogue = (ef_kernel_epilogue){.kind = EF_EPILOGUE_ops,
                                         .params.ops = {.logits.scale = 1, .rest.y = partials}};
    epilogue->a_sums = (ef_a_sums){(float *)a_partials.data, a_partials.row_stride};

    architecture->launch(call, gemm, &plan, epilogue);
    if (ranges > 1) ef_reduce(call, of_ranges, extents, partials, gemm->epilogue);
    if (gemm->a_sums)
        ef_reduce(call, of_a, (ef_extents){extents.batch, 1, extents.rows}, a_partials,
                  *gemm->a_sums);
}

/* The least tile of any kernel, for bounds on the number of tiles. */
enum { LEAST_TILE_M = 64, LEAST_TILE_N = 128 };

/* The kernels take 16-bit operands, and count M, N, K and tiles in 32 bits. */
static bool is_in_range(const ef_gemm *gemm) {
    const int64_t limit = INT64_C(1) << 30;
    const int64_t m = gemm->extents.rows, n = gemm->extents.columns;
    int64_t k = gemm->k;
    for (int i = 0; i < gemm->term_count; i++)
        k += gemm->terms[i].k + EF_SUBTILE_N; /* and its padding */
    return ef_element_size(gemm->a.dtype) == 2 && gemm->k > 0 && m <= limit && n <= limit &&
           k <= limit &&
           gemm->extents.batch * ef_divide_up(m, LEAST_TILE_M) * ef_divide_up(n, LEAST_TILE_N) <=
               limit;
}

static bool run_matched(ef_call *call, const ef_gemm_architecture *architecture,
                        const ef_gemm *gemm) {
    ef_kernel_epilogue epilogue;
    if (!match_epilogue(architecture, gemm, &epilogue)) return false;
    const int64_t used = call->used;
    if (gemm->fusion == EF_FUSE_SOFTMAX)
        ef_run_softmax_gemm(call, architecture, gemm, &epilogue);
    else
        run_elementwise(call, architecture, gemm, &epilogue);
    call->used = used;
    return true;
}

/* The gradient of a narrow weight, such as lora_b, only streams its A. No tile is narrow along an N
 * that is contiguous, so most of each stage would be zeros; but one is along M. */
static bool is_faster_transposed(const ef_gemm *gemm) {
    enum { LEAST_K = 1024 }; /* beside which the scattered stores do not count */
    return !ef_is_k_major(gemm->a) && !ef_is_k_major(gemm->b) && gemm->k >= LEAST_K &&
           gemm->extents.columns <= LEAST_TILE_M && gemm->extents.rows >= LEAST_TILE_N &&
           !gemm->a_sums && !gemm->live_rows && !gemm->a_rows &&
           gemm->term_count + gemm->piece_count == 0;
}

static bool run_either_way(ef_call *call, const ef_gemm_architecture *architecture,
                           const ef_gemm *gemm) {
    if (!is_faster_transposed(gemm)) return run_matched(call, architecture, gemm);
    ef_gemm transposed = *gemm;
    ef_transpose_gemm(&transposed);
    return run_matched(call, architecture, &transposed);
}

/* A few tiles with a long K leave most of the GPU idle, where a plain GEMM would narrow and split
 * them. Its logits then hardly leave L2. */
static bool is_faster_apart(const ef_gemm *gemm) {
    enum { MOST_TILES = 8, LEAST_K = 512 };
    const ef_extents extents = gemm->extents;
    return gemm->k >= LEAST_K && extents.batch * ef_divide_up(extents.rows, LEAST_TILE_M) *
                                         ef_divide_up(extents.columns, LEAST_TILE_N) <=
                                     MOST_TILES;
}

static bool run_apart(ef_call *call, const ef_gemm_architecture *architecture,
                      const ef_gemm *gemm) {
    const ef_extents extents = gemm->extents;
    const int64_t used = call->used;
    if (extents.batch * extents.rows * extents.columns * (int64_t)sizeof(float) > call->block_bytes)
        return false;
    ef_gemm plain = {extents, gemm->k, gemm->a, gemm->b, .epilogue = gemm->epilogue};
    plain.epilogue.y = ef_take_matrix(call, extents, EF_F32);
    run_matched(call, architecture, &plain);
    ef_cuda_softmax(call, &(ef_softmax_problem){extents, .x = plain.epilogue.y, .scoring.scale = 1,
                                                .y = gemm->epilogue.y,
                                                .normalization = gemm->normalization});
    call->used = used;
    return true;
}

/* A softmax keeps two floats for each row of each tile, so it goes in blocks of rows whose
 * statistics fit the workspace. If the first is declined, nothing has been done. */
static bool run_softmax(ef_call *call, const ef_gemm_architecture *architecture,
                        const ef_gemm *gemm) {
    const ef_extents whole = gemm->extents;
    const int64_t n_tiles = ef_divide_up(whole.columns, LEAST_TILE_N);
    if (n_tiles == 1) return run_matched(call, architecture, gemm);
    if (is_faster_apart(gemm) && run_apart(call, architecture, gemm)) return true;
    const ef_extents block = ef_fitting_block((ef_extents){whole.batch, whole.rows, n_tiles},
                                              2 * sizeof(float), call->block_bytes);
    for (int64_t batch = 0; batch < whole.batch;
         batch = ef_next_start(call, batch, block.batch, whole.batch, EF_ALIGNMENT_PERIOD))
        for (int64_t row = 0; row < whole.rows;
             row = ef_next_start(call, row, block.rows, whole.rows, EF_ALIGNMENT_PERIOD)) {
            const ef_gemm part = ef_gemm_rows(gemm, batch, row, block);
            if (!run_matched(call, architecture, &part)) return false;
        }
    return true;
}

/* One instruction multiplies by a gate's two weights, so they need the same layout. */
static void match_layouts(ef_call *call, ef_gemm *gemm) {
    if (ef_is_k_major(gemm->b) == ef_is_k_major(gemm->second_b)) return;
    ef_matrix *odd = ef_is_k_major(gemm->b) ? &gemm->second_b : &gemm->b;
    *odd = ef_copy_of(call, *odd, (ef_extents){1, gemm->extents.columns, gemm->k}, odd->dtype);
}

/* `gate_gradient` counts the bytes between rows in 32 bits. */
static bool has_near_rows(ef_matrix matrix) { return llabs(matrix.row_stride) < INT32_MAX / 2; }

/* It reads its inputs in aligned runs of 8 elements of the operands' dtype. */
static void align_input(ef_call *call, const ef_gemm *gemm, ef_matrix *input) {
    if (!ef_present(*input)) return;
    if (input->dtype != gemm->a.dtype || input->column_stride != 1 || input->row_stride % 8 != 0 ||
        gemm->extents.columns % 8 != 0 || (uintptr_t)input->data % 16 != 0 ||
        !has_near_rows(*input))
        *input = ef_copy_of(call, *input, gemm->extents, gemm->a.dtype);
}

/* Two matrices as a batch, if the second lies whole 16 bytes behind the first. Otherwise absent. */
static ef_matrix as_batch(ef_matrix first, ef_matrix second) {
    const int64_t bytes = (int64_t)((uintptr_t)second.data - (uintptr_t)first.data);
    if (first.dtype != second.dtype || first.row_stride != second.row_stride ||
        first.column_stride != second.column_stride || bytes <= 0 || bytes % 16 != 0)
        return (ef_matrix){0};
    first.batch_stride = bytes / ef_element_size(first.dtype);
    return first;
}

/* Puts `swiglu` or its gradient in place of a gate's epilogue, if that can do its work. */
static void match_swiglu(const ef_gemm_architecture *architecture, const ef_gemm *gemm,
                         ef_kernel_epilogue *epilogue) {
    const ef_gating *gating = gemm->gating;
    const bool forward = gemm->fusion == EF_FUSE_GATE;
    const ef_epilogue_kind kind = forward ? EF_EPILOGUE_swiglu : EF_EPILOGUE_swiglu_gradient;
    const ef_matrix both =
        forward ? as_batch(gating->gate, gating->value) : as_batch(gating->dgate, gating->dvalue);
    const bool saves = ef_present(gating->gate) || ef_present(gating->value);
    const bool has_bias = ef_present(gating->gate_bias) || ef_present(gating->value_bias);
    const bool suits = forward ? !has_bias && has_rows_of(gating->hidden, gemm) &&
                                     (!saves || has_rows_of(both, gemm))
                               : ef_present(both) && gemm->extents.columns % EF_SUBTILE_N == 0;
    if (!suits || gating->activation != EF_SILU || !architecture->supports(gemm, kind)) return;
    epilogue->kind = kind;
    epilogue->y = gating->hidden;
    epilogue->second_y = both;
}

static bool run_gated(ef_call *call, const ef_gemm_architecture *architecture, ef_gemm gemm) {
    const bool forward = gemm.fusion == EF_FUSE_GATE;
    /* Forward, a tile has a subtile from each of the two weights. */
    ef_gemm tiled = {gemm.extents,
                     gemm.k,
                     gemm.a,
                     gemm.b,
                     .term_count = gemm.term_count,
                     .terms = gemm.terms,
                     .groups = gemm.groups};
    if (forward) tiled.extents.columns = 2 * ef_round_up(gemm.extents.columns, EF_SUBTILE_N);
    if (!is_in_range(&tiled) || (!forward && (gemm.gating->dgate.dtype != gemm.a.dtype ||
                                              !has_near_rows(gemm.gating->dgate))))
        return false;

    ef_kernel_epilogue epilogue = {.kind = forward ? EF_EPILOGUE_gated : EF_EPILOGUE_gate_gradient,
                                   .params.gated = *gemm.gating};
    match_swiglu(architecture, &gemm, &epilogue);
    if (!architecture->supports(&gemm, epilogue.kind)) return false;
    if (epilogue.kind == EF_EPILOGUE_swiglu) tiled.extents.columns = 2 * gemm.extents.columns;
    const ef_gemm_plan plan = architecture->plan(call, &tiled, epilogue.kind);
    const int64_t used = call->used;
    if (forward) {
        match_layouts(call, &gemm);
    } else {
        align_input(call, &gemm, &epilogue.params.gate_gradient.gate);
        align_input(call, &gemm, &epilogue.params.gate_gradient.value);
    }
    architecture->launch(call, &gemm, &plan, &epilogue);
    call->used = used;
    return true;
}

/* A is small beside the logits, so it is copied if only its layout stands in the way. */
static bool run_sampling(ef_call *call, const ef_gemm_architecture *architecture, ef_gemm gemm) {
    ef_kernel_epilogue epilogue = {.kind = EF_EPILOGUE_sampling,
                                   .params.sampling.sampling = gemm.sampling};
    if (gemm.epilogue.op_count > 0) epilogue.params.sampling.bias = gemm.epilogue.ops[0].operand;
    const int64_t used = call->used;
    if (!architecture->supports(&gemm, epilogue.kind))
        gemm.a = ef_copy_of(call, gemm.a, (ef_extents){1, gemm.extents.rows, gemm.k}, gemm.a.dtype);
    const ef_gemm_plan plan = architecture->plan(call, &gemm, epilogue.kind);
    architecture->launch(call, &gemm, &plan, &epilogue);
    call->used = used;
    return true;
}

bool ef_dispatch_gemm(ef_call *call, const ef_gemm_architecture *architecture,
                      const ef_gemm *gemm) {
    switch (gemm->fusion) {
    case EF_FUSE_ELEMENTWISE: return is_in_range(gemm) && run_either_way(call, architecture, gemm);
    case EF_FUSE_SOFTMAX: return is_in_range(gemm) && run_softmax(call, architecture, gemm);
    case EF_FUSE_GATE:
    case EF_FUSE_GATE_GRADIENT: return run_gated(call, architecture, *gemm);
    case EF_FUSE_ROTATION:
        return is_in_range(gemm) && ef_run_rotating_gemm(call, architecture, gemm);
    case EF_FUSE_SAMPLING: return is_in_range(gemm) && run_sampling(call, architecture, *gemm);
    case EF_FUSE_LOSS: ef_run_loss_gemm(call, architecture, gemm); return true;
    }
    return false;
}
