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

enum { ROW_BYTES = EF_SM90_TILE_K * 2 };

/* A TMA-aligned operand of so many rows, whose K tile arrives in `parts` boxes. Unless it
 * `has_edge`, the last of several boxes is filled with zeros. */
static ef_tma_operand describe(ef_matrix operand, int64_t batch, int64_t rows, int tile_extent,
                               int parts, bool has_edge) {
    ef_tma_operand result = {.batched = batch > 1 && operand.batch_stride != 0,
                             .mn_major = !ef_is_k_major(operand),
                             .edge = INT32_MAX};
    rows = ef_round_up(rows, 8);
    if (!result.mn_major && parts == 1) tile_extent = (int)ef_min(tile_extent, rows);
    if (!result.mn_major && has_edge) {
        const int edge_rows = (int)(rows % (tile_extent / parts));
        result.edge = (int32_t)rows - edge_rows;
        result.edge_bytes = edge_rows * ROW_BYTES;
    }
    result.bytes = tile_extent * ROW_BYTES;
    return result;
}

/* Of a matrix [batch, M or N, K] that is loaded `like` an operand. Any edge map follows its map. */
static void encode_operand(ef_call *call, CUtensorMap *map, ef_matrix matrix, ef_extents extents,
                           ef_tma_operand like, int parts) {
    if (like.mn_major)
        encode_map(call, map, ef_transposed(matrix),
                   (ef_extents){extents.batch, extents.columns, extents.rows},
                   EF_SM90_TILE_K / parts, 0);
    else
        encode_map(call, map, matrix, extents, like.bytes / ROW_BYTES / parts, 0);
    if (like.edge_bytes) encode_map(call, map + 1, matrix, extents, like.edge_bytes / ROW_BYTES, 0);
}

static void encode_operands(ef_call *call, const ef_gemm *gemm, const ef_gemm_plan *plan,
                            bool zero_fill, ef_tma_loader *loader) {
    const int64_t batch = gemm->extents.batch, m = gemm->extents.rows, n = gemm->extents.columns;
    const bool paired = gemm->fusion == EF_FUSE_GATE;
    const int64_t b_batch = ef_batch_of_b(gemm);
    const int parts = paired ? 1 : plan->schedule.cluster_m;
    loader->a = describe(gemm->a, batch, m, plan->tile_m, 1,
                         !zero_fill && 2 * (1 + gemm->term_count) <= EF_SM90_MAPS);
    if (gemm->a_rows) loader->a = (ef_tma_operand){.bytes = loader->a.bytes, .edge = -1};
    /* A CTA that may load both parts of B takes them from one map. */
    const bool loads_both = parts > 1 && gemm->groups && !gemm->groups_k;
    loader->b =
        describe(gemm->b, b_batch, n, plan->tile_n >> paired, parts,
                 !zero_fill && !paired && !loads_both && gemm->term_count + gemm->piece_count == 0);

    int64_t end = n;
    for (int i = EF_MAX_GEMM_PIECES - 1; i >= 0; i--) {
        loader->piece_starts[i] = INT32_MAX;
        if (i >= gemm->piece_count) continue;
        const ef_gemm_piece piece = gemm->pieces[i];
        encode_operand(call, &loader->b_maps[EF_SM90_MAPS - 1 - i], piece.b,
                       (ef_extents){1, end - piece.first_column, gemm->k}, loader->b, parts);
        end = loader->piece_starts[i] = (int32_t)piece.first_column;
    }

    for (int i = 0; i < EF_MAX_GEMM_TERMS; i++) loader->term_starts[i] = INT32_MAX;
    ef_gemm_term term = {gemm->k, gemm->a, gemm->b, gemm->second_b};
    for (int64_t i = 0, start = 0;; term = gemm->terms[i++]) {
        const ef_extents b = {b_batch, i == 0 ? end : n, term.k};
        if (!gemm->a_rows)
            encode_operand(call, &loader->a_maps[loader->a.edge_bytes ? 2 * i : i], term.a,
                           (ef_extents){batch, m, term.k}, loader->a, 1);
        encode_operand(call, &loader->b_maps[i], term.b, b, loader->b, parts);
        if (paired)
            encode_operand(call, &loader->b_maps[EF_SM90_MAPS - 1 - i], term.second_b, b, loader->b,
                           parts);
        if (i == gemm->term_count) break;
        start += ef_round_up(term.k, EF_SM90_TILE_K);
        loader->term_starts[i] = (int32_t)start;
    }
    if (paired) loader->b.bytes *= 2;
}

static ef_gathered_rows describe_gathered(const ef_gemm *gemm) {
    const int32_t m = (int32_t)gemm->extents.rows, k = (int32_t)gemm->k;
    const ef_matrix a = gemm->a;
    return gemm->groups_k
               ? (ef_gathered_rows){gemm->a_rows, a.data, k, m, (int32_t)(2 * a.column_stride)}
               : (ef_gathered_rows){gemm->a_rows, a.data, m, k, (int32_t)(2 * a.row_stride)};
}

static void encode_loader(ef_call *call, const ef_gemm *gemm, const ef_gemm_plan *plan,
                          bool zero_fill, ef_tma_loader *loader) {
    encode_operands(call, gemm, plan, zero_fill, loader);
    if (gemm->a_rows) loader->gathered = describe_gathered(gemm);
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

static void encode_store(ef_call *call, const ef_gemm *gemm, int tile_n, int64_t batch, ef_matrix y,
                         ef_tma_store *store) {
    const ef_extents extents = {batch, gemm->extents.rows, gemm->extents.columns};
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
    const int stored_n = plan->tile_n >> (gemm->fusion == EF_FUSE_GATE);
    const int64_t batch = gemm->extents.batch;
    encode_store(call, gemm, stored_n, batch, epilogue->y, &params.stores[0]);
    encode_store(call, gemm, stored_n, ef_is_swiglu(epilogue->kind) ? 2 : batch, epilogue->second_y,
                 &params.stores[1]);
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

/* A piece starts with a tile, which is narrowed only for K-major operands. */
static bool can_join(const ef_gemm *gemm) {
    const int b_maps =
        (1 + gemm->term_count) * (gemm->fusion == EF_FUSE_GATE ? 2 : 1) + gemm->piece_count;
    return b_maps <= EF_SM90_MAPS && ef_has_one_layout(gemm) &&
           ef_fits_pieces(gemm, ef_is_k_major(gemm->a) && ef_is_k_major(gemm->b) ? 64 : 128);
}

/* The loop that sums A is built for the layouts of a weight gradient alone. */
static bool can_sum_a(const ef_gemm *gemm) {
    const ef_matrix weights = gemm->a_sum_weights;
    return !ef_is_k_major(gemm->a) && !ef_is_k_major(gemm->b) && !gemm->live_rows &&
           (!ef_present(weights) ||
            (weights.dtype == gemm->a.dtype && weights.column_stride == 1 &&
             gemm->extents.batch == 1 && (uintptr_t)weights.data % 16 == 0));
}

/* Gathering slows the main loop by 8 to 15%, while a copy costs the same for any N. */
static bool gathers_well(const ef_gemm *gemm, int features) {
    enum { MOST_COLUMNS = 1024 };
    return features & EF_SM90_GATHERS && gemm->groups_k == ((features & EF_SM90_GROUPS_K) != 0) &&
           gemm->extents.columns <= MOST_COLUMNS &&
           ef_max(gemm->a.row_stride, gemm->a.column_stride) < INT32_MAX / 2;
}

static bool supports_groups(const ef_gemm *gemm, ef_epilogue_kind kind) {
    const int features = EF_SM90_GROUPED_FEATURES(kind);
    if (gemm->a_rows && !gathers_well(gemm, features)) return false;
    /* Along a contiguous N, each half of B would have to be one atom. */
    if (kind == EF_EPILOGUE_swiglu && !ef_is_k_major(gemm->b)) return false;
    return kind != EF_EPILOGUE_exp && can_join(gemm) &&
           (gemm->term_count == 0 || features & EF_SM90_TERMS);
}

static bool supports(const ef_gemm *gemm, ef_epilogue_kind kind) {
    if (gemm->groups) return supports_groups(gemm, kind);
    if (ef_is_swiglu(kind)) return false;
    if (gemm->a_sums && !(ef_sm90_has(kind, EF_SM90_A_SUMS) && can_sum_a(gemm))) return false;
    return gemm->term_count + gemm->piece_count == 0 ||
           (ef_sm90_has(kind, EF_SM90_TERMS) && can_join(gemm));
}

const ef_gemm_architecture ef_sm90_gemm = {supports, ef_sm90_plan, launch, .loss_tile_n = 192};
