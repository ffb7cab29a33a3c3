/* The QKV GEMM that rotates its own queries and keys. It takes the form that most decoders have,
 * and leaves the others to the row engine. */
#include "cuda/gemm/dispatch.h"
#include "cuda/runtime/context.h"

enum { WARP_ROWS = 16 }; /* which may lie in two sequences at most */

static bool suits_table(ef_heads table, ef_dtype dtype) {
    return table.dtype == dtype && (table.batch_stride | table.row_stride) % 8 == 0;
}

static bool suits_rules(const ef_norm_rule *queries, const ef_norm_rule *keys) {
    return ef_present(queries->weight) && queries->weight.dtype == keys->weight.dtype &&
           queries->epsilon == keys->epsilon && queries->unit_offset == keys->unit_offset &&
           ef_is_plain_rms(queries) && ef_is_plain_rms(keys);
}

static bool suits(const ef_rotated_heads *heads, ef_dtype dtype) {
    const ef_rotation *queries = &heads->queries, *keys = &heads->keys;
    const int64_t head_dim = queries->shape.columns;
    return (head_dim == EF_ROTATED_TILE_N || head_dim == EF_ROTATED_TILE_N / 2) &&
           (queries->shape.heads | keys->shape.heads) * head_dim % EF_ROTATED_TILE_N == 0 &&
           queries->shape.rows >= WARP_ROWS && queries->rotated == head_dim &&
           !queries->interleaved && suits_table(queries->cos, dtype) &&
           suits_table(queries->sin, dtype) &&
           (!queries->normalizes || suits_rules(&queries->rule, &keys->rule));
}

/* A plain GEMM would narrow or split tiles that are too few, which gains more than this saves. */
static bool fills_device(const ef_call *call, ef_extents extents) {
    const int64_t tiles =
        ef_divide_up(extents.rows, EF_ROTATED_TILE_N) * extents.columns / EF_ROTATED_TILE_N;
    return 4 * tiles >= 3 * (int64_t)ef_cuda_device_of(call)->multiprocessors;
}

static ef_matrix matrix_of(ef_heads table) {
    return (ef_matrix){table.data, table.batch_stride, table.row_stride, 1, table.dtype};
}

bool ef_run_rotating_gemm(ef_call *call, const ef_gemm_architecture *architecture,
                          const ef_gemm *gemm) {
    const ef_rotated_heads *heads = gemm->heads;
    if (!suits(heads, gemm->a.dtype) || !fills_device(call, gemm->extents) ||
        !architecture->supports(gemm, EF_EPILOGUE_rotation))
        return false;

    const ef_rotation *queries = &heads->queries;
    const int64_t head_dim = queries->shape.columns, first_key = queries->shape.heads * head_dim;
    ef_rotation_params params = {.logits.scale = (float)gemm->epilogue.scale,
                                 .key_gain = heads->keys.rule.weight,
                                 .cos = matrix_of(queries->cos),
                                 .sin = matrix_of(queries->sin),
                                 .tokens = ef_divisor_of(queries->shape.rows),
                                 .head_dim = (int32_t)head_dim,
                                 .first_key = (int32_t)first_key,
                                 .first_value =
                                     (int32_t)(first_key + heads->keys.shape.heads * head_dim),
                                 .epsilon = (float)queries->rule.epsilon,
                                 .gain_offset = queries->rule.unit_offset};
    params.logits.vectors[EF_COLUMN_GAIN] = queries->rule.weight;
    if (gemm->epilogue.op_count > 0)
        params.logits.vectors[EF_COLUMN_BIAS] = gemm->epilogue.ops[0].operand;
    const ef_kernel_epilogue epilogue = {EF_EPILOGUE_rotation, .params.rotation = params,
                                         .y = gemm->epilogue.y, .second_y = heads->y};
    const ef_gemm_plan plan = architecture->plan(call, gemm, epilogue.kind);
    architecture->launch(call, gemm, &plan, &epilogue);
    return true;
}
