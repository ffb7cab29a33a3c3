/* Plans and launches the GEMM kernel on mma.sync. */
#include "cuda/common/tiling.h"
#include "cuda/gemm/planning.h"
#include "cuda/gemm/sm80/parameters.h"
#include "cuda/runtime/context.h"

extern ef_cuda_image ef_image_gemm_sm80_ops, ef_image_gemm_sm80_gated,
    ef_image_gemm_sm80_gate_gradient, ef_image_gemm_sm80_loss, ef_image_gemm_sm80_loss_gradient,
    ef_image_gemm_sm80_sampling;
extern ef_cuda_image ef_image_gemm_sm80_grouped_ops, ef_image_gemm_sm80_grouped_gated,
    ef_image_gemm_sm80_grouped_gate_gradient;

/* An epilogue and a tile for which kernels are built. */
typedef struct variant {
    ef_epilogue_kind kind;
    bool groups;
    int32_t tile_m, tile_n, tile_k;
    ef_cuda_kernel bf16, f16;
} variant;

#define KERNEL(suffix, epilogue, m, n, k, stages)                                                  \
    {                                                                                              \
        .image = &ef_image_gemm_sm80_##epilogue, .name = "mma_" #epilogue "_" #m "x" #n suffix,    \
        .shared_bytes = EF_SM80_SHARED_BYTES(m, n, k, stages)                                      \
    }
#define VARIANT(family, groups, bf16, f16, epilogue, m, n, k, stages)                              \
    {EF_EPILOGUE_##epilogue,                                                                       \
     groups,                                                                                       \
     m,                                                                                            \
     n,                                                                                            \
     k,                                                                                            \
     KERNEL(bf16, family, m, n, k, stages),                                                        \
     KERNEL(f16, family, m, n, k, stages)},
#define PAIR(epilogue, ...) VARIANT(epilogue, false, "_bf16", "_f16", epilogue, __VA_ARGS__)
#define SINGLE(epilogue, ...) VARIANT(epilogue, false, "", "", epilogue, __VA_ARGS__)
#define GROUPED_PAIR(epilogue, ...)                                                                \
    VARIANT(grouped_##epilogue, true, "_bf16", "_f16", epilogue, __VA_ARGS__)
#define GROUPED_SINGLE(epilogue, ...)                                                              \
    VARIANT(grouped_##epilogue, true, "", "", epilogue, __VA_ARGS__)

/* Each epilogue's lowest tile comes first. */
/* clang-format off */
static variant variants[] = {
    EF_SM80_OPS_TILES(SINGLE)
    EF_SM80_GATED_TILES(SINGLE)
    EF_SM80_GATE_GRADIENT_TILES(PAIR)
    EF_SM80_LOSS_TILES(PAIR)
    EF_SM80_LOSS_GRADIENT_TILES(PAIR)
    EF_SM80_SAMPLING_TILES(SINGLE)
    EF_SM80_GROUPED_OPS_TILES(GROUPED_SINGLE)
    EF_SM80_GROUPED_GATED_TILES(GROUPED_SINGLE)
    EF_SM80_GROUPED_GATE_GRADIENT_TILES(GROUPED_PAIR)
};
/* clang-format on */

enum {
    GROUP_M = 8,         /* tiles in the height of a raster group */
    MOST_LOW_TILES = 2,  /* above each other, each of which reads all of B */
    MOST_RESIDENT = 2,   /* CTAs for which a multiprocessor has registers */
    LEAST_SPLIT_K = 256, /* in each range */
};

/* The lowest tile that suits the GEMM. Null if no kernel has this epilogue and A's layout. */
static variant *find_variant(const ef_gemm *gemm, ef_epilogue_kind kind) {
    variant *found = NULL;
    for (variant *built = variants; built < variants + sizeof variants / sizeof *built; built++) {
        if (built->kind != kind || built->groups != (gemm->groups != NULL) ||
            !(ef_is_k_major(gemm->a) || EF_SM80_TAKES_M_MAJOR_A(kind, built->tile_m)))
            continue;
        found = built;
        if (gemm->extents.batch * gemm->extents.rows <= (int64_t)MOST_LOW_TILES * built->tile_m)
            break;
    }
    return found;
}

static bool supports(const ef_gemm *gemm, ef_epilogue_kind kind) {
    if (gemm->a_sums || !find_variant(gemm, kind)) return false;
    return (gemm->term_count + gemm->piece_count == 0 && !gemm->groups) ||
           (ef_has_one_layout(gemm) && ef_fits_pieces(gemm, EF_SM80_PANEL));
}

static ef_gemm_plan make_plan(const ef_call *call, const ef_gemm *gemm, ef_epilogue_kind kind) {
    const ef_cuda_device *device = ef_cuda_device_of(call);
    variant *const built = find_variant(gemm, kind);
    const ef_extents extents = gemm->extents;
    const int64_t m_tiles = ef_divide_up(extents.rows, built->tile_m);
    const int64_t n_tiles = ef_divide_up(extents.columns, built->tile_n);
    const int64_t tiles = extents.batch * m_tiles * n_tiles;
    const int64_t resident =
        ef_min(ef_block_shared_bytes(device) / built->bf16.shared_bytes, MOST_RESIDENT);
    const int64_t ctas = resident * device->multiprocessors;

    /* Split-K fills a GPU that the tiles would leave at least half idle. */
    const int64_t k = ef_joined_k(gemm, built->tile_k), total = ef_divide_up(k, built->tile_k);
    const int64_t most =
        kind == EF_EPILOGUE_ops && !gemm->groups ? ef_most_partials(call, extents) : 1;
    const int64_t wanted = ef_max(ef_min(ef_min(ctas / tiles, k / LEAST_SPLIT_K), most), 1);
    const int64_t k_tiles = ef_divide_up(total, wanted), ranges = ef_divide_up(total, k_tiles);

    ef_gemm_plan plan = {.kernel = gemm->a.dtype == EF_BF16 ? &built->bf16 : &built->f16,
                         .tile_m = built->tile_m,
                         .tile_n = built->tile_n,
                         .n_tiles = (int32_t)n_tiles,
                         .ctas = (int32_t)ef_min(ctas, tiles * ranges),
                         .schedule = {.cluster_m = 1,
                                      .cluster_k = 1,
                                      .split_k = (int32_t)ranges,
                                      .m_clusters = (int32_t)m_tiles,
                                      .group_m.value = (uint32_t)ef_min(GROUP_M, m_tiles),
                                      .count = (int32_t)(tiles * ranges),
                                      .k_tiles = (int32_t)k_tiles,
                                      .total_k_tiles = (int32_t)total}};
    ef_finish_schedule(gemm, &plan);
    return plan;
}

static ef_cp_async_loader describe_operands(const ef_gemm *gemm) {
    ef_cp_async_loader loader = {.terms = {{gemm->k, gemm->a, gemm->b, gemm->second_b}},
                                 .term_count = 1 + gemm->term_count,
                                 .piece_count = gemm->piece_count,
                                 .m_major_a = !ef_is_k_major(gemm->a),
                                 .n_major_b = !ef_is_k_major(gemm->b),
                                 .a_rows = gemm->a_rows};
    for (int i = 0; i < gemm->term_count; i++) loader.terms[1 + i] = gemm->terms[i];
    for (int i = 0; i < gemm->piece_count; i++) loader.pieces[i] = gemm->pieces[i];
    return loader;
}

static ef_staged_store store_for(ef_matrix y, ef_extents extents) {
    return (ef_staged_store){y, ef_present(y) && ef_rows_are_aligned(y, extents)};
}

static void launch(ef_call *call, const ef_gemm *gemm, const ef_gemm_plan *plan,
                   const ef_kernel_epilogue *epilogue) {
    const ef_extents extents = gemm->extents;
    const ef_sm80_params params = {
        .stores = {store_for(epilogue->y, extents), store_for(epilogue->second_y, extents)},
        .loader = describe_operands(gemm),
        .schedule = plan->schedule,
        .shape = {(int32_t)extents.rows, (int32_t)extents.columns, plan->tile_n, plan->n_tiles,
                  gemm->a.dtype},
        .epilogue = epilogue->params};
    const ef_cuda_grid grid = {plan->ctas, EF_SM80_THREADS, plan->kernel->shared_bytes,
                               .pdl = true};
    ef_cuda_launch(call, plan->kernel, grid, &params);
}

const ef_gemm_architecture ef_sm80_gemm = {supports, make_plan, launch, .loss_tile_n = 128};
