/* Launches Hopper's GEMM kernel: describes the operands and y to the TMA. */
#include "cuda/gemm/sm90/heuristics.h"
#include "cuda/runtime/tensor_map.h"

/* A map of a matrix with contiguous rows. Its boxes are `box_rows` high, and one swizzle atom wide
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
        .reads_ahead = extents.rows > 1 && matrix.row_stride % EF_SM90_ATOM == 0};
    ef_encode_tensor_map(call, map, &tensor);
}

/* A TMA-aligned operand [batch, M or N, K], whose K tile arrives in `parts` boxes. Without an
 * `edge_map`, the last of several boxes is filled with zeros. */
static ef_tma_operand encode_operand(ef_call *call, CUtensorMap *map, CUtensorMap *edge_map,
                                     ef_matrix operand, ef_extents extents, int tile_extent,
                                     int parts) {
    enum { ROW_BYTES = EF_SM90_TILE_K * 2 };
    ef_tma_operand result = {.batched = extents.batch > 1 && operand.batch_stride != 0,
                             .mn_major = !ef_is_k_major(operand),
                             .edge = INT32_MAX};
    if (result.mn_major) {
        encode_map(call, map, ef_transposed(operand),
                   (ef_extents){extents.batch, extents.columns, extents.rows},
                   EF_SM90_TILE_K / parts, 0);
    } else {
        const int64_t rows = ef_round_up(extents.rows, 8);
        if (parts == 1) tile_extent = (int)ef_min(tile_extent, rows);
        const int box_rows = tile_extent / parts, edge_rows = (int)(rows % box_rows);
        encode_map(call, map, operand, extents, box_rows, 0);
        if (edge_map) {
            result.edge = (int32_t)rows - edge_rows;
            result.edge_bytes = edge_rows * ROW_BYTES;
            if (edge_rows > 0) encode_map(call, edge_map, operand, extents, edge_rows, 0);
        }
    }
    result.bytes = tile_extent * ROW_BYTES;
    return result;
}

static void encode_paired_b(ef_call *call, const ef_gemm *gemm, ef_tma_loader *loader) {
    const ef_extents extents = {1, gemm->extents.columns, gemm->k};
    encode_operand(call, &loader->value_map, NULL, gemm->second_b, extents, EF_SUBTILE_N, 1);
    loader->b = encode_operand(call, &loader->b_map, NULL, gemm->b, extents, EF_SUBTILE_N, 1);
    loader->b.bytes *= 2;
}

static void encode_b(ef_call *call, const ef_gemm *gemm, const ef_gemm_plan *plan, bool zero_fill,
                     ef_tma_loader *loader) {
    const bool has_second = ef_present(gemm->second_b);
    const ef_extents extents = {gemm->extents.batch, gemm->extents.columns,
                                has_second ? gemm->k / 2 : gemm->k};
    const int parts = plan->schedule.cluster_m;
    loader->b =
        encode_operand(call, &loader->b_map, zero_fill || has_second ? NULL : &loader->b_edge_map,
                       gemm->b, extents, plan->tile_n, parts);
    if (!has_second) return;
    encode_operand(call, &loader->second_b_map, NULL, gemm->second_b, extents, plan->tile_n, parts);
    loader->second_b_k = (int32_t)extents.columns;
}

static void encode_loader(ef_call *call, const ef_gemm *gemm, const ef_gemm_plan *plan,
                          bool zero_fill, ef_tma_loader *loader) {
    const ef_extents a = {gemm->extents.batch, gemm->extents.rows, gemm->k};
    loader->a = encode_operand(call, &loader->a_map, zero_fill ? NULL : &loader->a_edge_map,
                               gemm->a, a, plan->tile_m, 1);
    if (gemm->fusion == EF_FUSE_GATE)
        encode_paired_b(call, gemm, loader);
    else
        encode_b(call, gemm, plan, zero_fill, loader);
    loader->cluster_m = plan->schedule.cluster_m;
    loader->b.streams = plan->streams_b;
    loader->stages = (int32_t)ef_min(plan->pipeline_bytes / (loader->a.bytes + loader->b.bytes),
                                     EF_SM90_MOST_STAGES);
    loader->has_sum_weights = gemm->a_sums && ef_present(gemm->a_sum_weights);
    if (loader->has_sum_weights)
        encode_map(call, &loader->sum_weights_map, gemm->a_sum_weights, (ef_extents){1, 1, gemm->k},
                   1, EF_SM90_TILE_K);
}

static bool suits_tma(int64_t stride, int64_t extent) {
    return extent == 1 || (stride > 0 && stride % 8 == 0 && stride < INT64_C(1) << 39);
}

static void encode_store(ef_call *call, const ef_gemm *gemm, int tile_n, ef_matrix y,
                         ef_tma_store *store) {
    const ef_extents extents = gemm->extents;
    store->y = y;
    store->has_map = y.dtype == gemm->a.dtype && y.column_stride == 1 &&
                     (uintptr_t)y.data % 16 == 0 && suits_tma(y.row_stride, extents.rows) &&
                     suits_tma(y.batch_stride, extents.batch);
    if (!store->has_map) return;
    encode_map(call, &store->map, y, extents, EF_SM90_STORE_ROWS, 0);
    const int tail = tile_n % EF_SM90_ATOM;
    if (tail > 0) encode_map(call, &store->tail_map, y, extents, EF_SM90_STORE_ROWS, tail);
}

static void launch(ef_call *call, const ef_gemm *gemm, const ef_gemm_plan *plan,
                   const ef_kernel_epilogue *epilogue) {
    ef_sm90_params params = {.schedule = plan->schedule,
                             .shape = {(int32_t)gemm->extents.rows, (int32_t)gemm->extents.columns,
                                       plan->tile_n, plan->n_tiles, gemm->a.dtype},
                             .mma = {!ef_is_k_major(gemm->a), !ef_is_k_major(gemm->b),
                                     plan->schedule.cluster_m, epilogue->a_sums},
                             .epilogue = epilogue->params};
    encode_loader(call, gemm, plan, epilogue->needs_zero_fill, &params.loader);
    encode_store(call, gemm, plan->tile_n, epilogue->y, &params.store);
    const ef_cuda_grid grid = {.blocks = plan->ctas,
                               .threads = EF_SM90_THREADS,
                               .shared_bytes = EF_HOPPER_SHARED_BYTES,
                               .cluster = plan->schedule.cluster_m * plan->schedule.cluster_k,
                               .pdl = true};
    ef_cuda_launch(call, plan->kernel, grid, &params);
    if (!epilogue->rows_to_redo) return;
    params.schedule.live_rows = epilogue->rows_to_redo;
    ef_cuda_launch(call, plan->kernel, grid, &params);
}

/* The loader changes from one B to the other between two K tiles. */
static bool can_load_second_b(const ef_gemm *gemm) {
    return !gemm->a_sums && gemm->k / 2 % EF_SM90_TILE_K == 0 &&
           ef_is_k_major(gemm->b) == ef_is_k_major(gemm->second_b);
}

/* The loop that sums A is built for the layouts of a weight gradient alone. */
static bool can_sum_a(const ef_gemm *gemm) {
    const ef_matrix weights = gemm->a_sum_weights;
    return !ef_is_k_major(gemm->a) && !ef_is_k_major(gemm->b) && !gemm->live_rows &&
           (!ef_present(weights) ||
            (weights.dtype == gemm->a.dtype && weights.column_stride == 1 &&
             gemm->extents.batch == 1 && (uintptr_t)weights.data % 16 == 0));
}

static bool supports(const ef_gemm *gemm, ef_epilogue_kind kind) {
    if (gemm->a_sums && !(ef_sm90_has(kind, EF_SM90_A_SUMS) && can_sum_a(gemm))) return false;
    return !ef_present(gemm->second_b) ||
           (ef_sm90_has(kind, EF_SM90_SECOND_B) && can_load_second_b(gemm));
}

const ef_gemm_architecture ef_sm90_gemm = {supports, ef_sm90_plan, launch};
