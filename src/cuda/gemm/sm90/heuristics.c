/* Every kernel that fits is costed in SM cycles, and the cheapest wins. The constants come from
 * measurements on an H100 and an H200; only their ratios matter. */
#include "cuda/gemm/sm90/heuristics.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "cuda/runtime/context.h"

extern ef_cuda_image ef_image_gemm_sm90_bias, ef_image_gemm_sm90_exp, ef_image_gemm_sm90_softmax,
    ef_image_gemm_sm90_ops, ef_image_gemm_sm90_gated, ef_image_gemm_sm90_gate_gradient;
extern ef_cuda_image ef_image_gemm_sm90_loss, ef_image_gemm_sm90_loss_gradient,
    ef_image_gemm_sm90_totals, ef_image_gemm_sm90_rotation, ef_image_gemm_sm90_sampling;
extern ef_cuda_image ef_image_gemm_sm90_grouped_bias, ef_image_gemm_sm90_grouped_ops,
    ef_image_gemm_sm90_grouped_gated, ef_image_gemm_sm90_grouped_gate_gradient,
    ef_image_gemm_sm90_grouped_swiglu, ef_image_gemm_sm90_grouped_swiglu_gradient;

/* An epilogue and a tile for which kernels are built. */
typedef struct variant {
    ef_epilogue_kind kind;
    int32_t tile_m, tile_n;
    ef_cuda_kernel bf16, f16;
} variant;

#define KERNEL(epilogue, m, n, suffix)                                                             \
    {                                                                                              \
        .image = &ef_image_gemm_sm90_##epilogue, .name = "wgmma_" #epilogue "_" #m "x" #n suffix,  \
        .shared_bytes = EF_HOPPER_SHARED_BYTES                                                     \
    }
#define VARIANT(family, bf16, f16, epilogue, m, n)                                                 \
    {EF_EPILOGUE_##epilogue, m, n, KERNEL(family, m, n, bf16), KERNEL(family, m, n, f16)},
#define PAIR(epilogue, m, n) VARIANT(epilogue, "_bf16", "_f16", epilogue, m, n)
#define SINGLE(epilogue, m, n) VARIANT(epilogue, "", "", epilogue, m, n)
#define GROUPED_PAIR(epilogue, m, n) VARIANT(grouped_##epilogue, "_bf16", "_f16", epilogue, m, n)
#define GROUPED_SINGLE(epilogue, m, n) VARIANT(grouped_##epilogue, "", "", epilogue, m, n)

/* clang-format off */
static variant variants[] = {
    EF_SM90_BIAS_TILES(PAIR)
    EF_SM90_EXP_TILES(PAIR)
    EF_SM90_SOFTMAX_TILES(PAIR)
    EF_SM90_LOSS_TILES(PAIR)
    EF_SM90_LOSS_GRADIENT_TILES(PAIR)
    EF_SM90_TOTALS_TILES(SINGLE)
    EF_SM90_OPS_TILES(SINGLE)
    EF_SM90_GATED_TILES(SINGLE)
    EF_SM90_GATE_GRADIENT_TILES(PAIR)
    EF_SM90_ROTATION_TILES(PAIR)
    EF_SM90_SAMPLING_TILES(SINGLE)
};
static variant grouped_variants[] = {
    EF_SM90_GROUPED_BIAS_TILES(GROUPED_PAIR)
    EF_SM90_GROUPED_OPS_TILES(GROUPED_SINGLE)
    EF_SM90_GROUPED_GATED_TILES(GROUPED_SINGLE)
    EF_SM90_GROUPED_GATE_GRADIENT_TILES(GROUPED_PAIR)
    EF_SM90_GROUPED_SWIGLU_TILES(GROUPED_PAIR)
    EF_SM90_GROUPED_SWIGLU_GRADIENT_TILES(GROUPED_PAIR)
};
/* clang-format on */

/* In a development build, the value after "name=" in the variable EPIFUSE_TUNE, if it has one. */
static int tuning(const char *name, int otherwise) {
#ifdef EF_DEVELOPMENT
    const size_t length = strlen(name);
    for (const char *at = getenv("EPIFUSE_TUNE"); at && *at; at += strcspn(at, ", ")) {
        at += strspn(at, ", ");
        if (strncmp(at, name, length) == 0 && at[length] == '=')
            return (int)strtol(at + length + 1, NULL, 10);
    }
#endif
    (void)name;
    return otherwise;
}

/* The cost model, in SM cycles. A K tile of the main loop takes the longest of its wgmmas, its
 * latency and its loads. The overhead is the power that a small tile wastes on operands. */
static const double results_per_cycle = 32, k_tile_overhead = 110, k_tile_latency = 200;
/* A row of an operand. Unaligned, it starts within a sector. */
static const double aligned_row = 1.9, unaligned_row = 3.8;
/* An epilogue takes a latency, and a time for each result. */
static const double bias_latency = 1000, other_latency = 3000, exchange_latency = 4000;
static const double bias_result = 0.15, activated_result = 0.7, other_result = 0.4;
static const double operands_per_cycle = 1000; /* elements from HBM, for the whole GPU */
/* The part of the shorter of math and HBM that the longer leaves. */
static const double exposed = 0.28;
static const double multicast_latency = 400, cluster_k_latency = 1200, cluster_k_byte = 0.1;
/* The kernel that adds the ranges of split-K, and those after EF_SOFTMAX_DEFER. */
static const double split_k_latency = 12000, split_k_result = 4.0 / 1200;
static const double rescale_latency = 8000, rescale_result = 4.0 / 1800;

enum {
    GROUP_M = 16,          /* tiles in the height of a raster group; 8 to 32 do about as well */
    MOST_REPLAY_K = 192,   /* up to here, a second GEMM costs less than a second pass over y */
    LEAST_TOTALS_K = 4096, /* from here on, large tiles repay the slow stores of `totals` */
    MOST_CLUSTER_K = 4,
    MOST_SPLIT_K_WAVES = 4,
    LEAST_SPLIT_K_TILES = 4, /* in each range */
};

/* To exchange statistics, the tiles of a row must run at once, so every wave reads all of B. That
 * is cheap if a wave holds a few rows of tiles, fewer where B stays in L2, or is the only one. */
static ef_softmax_mode choose_mode(const ef_gemm *gemm, int64_t m_tiles, int64_t n_tiles,
                                   const ef_cuda_device *device) {
    if (gemm->fusion != EF_FUSE_SOFTMAX || n_tiles == 1) return EF_SOFTMAX_ONE_TILE;
    if (!ef_present(gemm->epilogue.y)) return EF_SOFTMAX_DEFER;
    const int sms = device->multiprocessors;
    const bool in_l2 = gemm->extents.columns * gemm->k * 2 <= device->l2_bytes / 3;
    const bool cheap =
        (in_l2 ? 2 : 4) * n_tiles <= sms || gemm->extents.batch * m_tiles * n_tiles <= sms;
    if (n_tiles <= sms && tuning("exchange", cheap)) return EF_SOFTMAX_EXCHANGE;
    return tuning("replay", gemm->k <= MOST_REPLAY_K) ? EF_SOFTMAX_REPLAY : EF_SOFTMAX_DEFER;
}

/* One way to cut up a GEMM. At most one of `cluster_k` and `split_k` is above 1. */
typedef struct candidate {
    variant *built;
    int tile_n, cluster_k, split_k;
} candidate;

/* A few rows of tiles read each part of a wide B at the same time, and never again. Keeping it out
 * of L2 then gains more than a multicast. */
static bool streams_b(const ef_gemm *gemm, const variant *built, int64_t m_tiles) {
    const bool is_layer =
        ef_sm90_has(built->kind, EF_SM90_RUNTIME_TILE_N) && ef_is_k_major(gemm->a);
    return tuning("stream", m_tiles <= (is_layer ? 8 : 2) && gemm->extents.batch == 1 &&
                                gemm->extents.rows < gemm->extents.columns);
}

/* Pairs of CTAs that multicast their B move fewer bytes, but must not cost a short GEMM a wave. */
static int choose_cluster_m(int64_t m_tiles, int64_t other_tiles, int sms) {
    enum { MANY_WAVES = 8, MANY_M_TILES = 16 };
    const int64_t waves = ef_divide_up(m_tiles * other_tiles, sms);
    if (m_tiles == 1) return 1;
    const bool fits = ef_round_up(m_tiles, 2) * other_tiles <= waves * sms;
    return tuning("cluster_m", fits || (waves > MANY_WAVES && m_tiles > MANY_M_TILES) ? 2 : 1);
}

/* Groups of under half a tile, on average, leave a pair of tiles no B to share. The rows allow for
 * nearly a tile of padding in each group. */
static bool has_low_groups(const ef_gemm *gemm) {
    return gemm->groups && !gemm->groups_k &&
           2 * gemm->extents.rows < 3 * gemm->groups->count * EF_GROUP_ROWS;
}

/* The rows that a stage has of A. */
static int64_t loaded_rows(const ef_gemm *gemm, int tile_m) {
    return ef_is_k_major(gemm->a) ? ef_min(tile_m, ef_round_up(gemm->extents.rows, 8)) : tile_m;
}

/* What a CTA receives in cluster split-K: 16 rows of f32 from each other, for each of its warps. */
static int64_t partial_bytes(const ef_gemm *gemm, candidate way) {
    if (way.cluster_k == 1) return 0;
    const int64_t warps = ef_divide_up(ef_min(way.built->tile_m, gemm->extents.rows), 16);
    return ef_divide_up(warps, way.cluster_k) * (way.cluster_k - 1) * 16 * way.tile_n *
           (int64_t)sizeof(float);
}

static ef_gemm_plan lay_out(const ef_gemm *gemm, candidate way, const ef_cuda_device *device) {
    const int64_t m_tiles = ef_divide_up(gemm->extents.rows, way.built->tile_m);
    const int64_t n_tiles = ef_divide_up(gemm->extents.columns, way.tile_n);
    const ef_softmax_mode mode = choose_mode(gemm, m_tiles, n_tiles, device);
    const bool exchanges = mode == EF_SOFTMAX_EXCHANGE;
    const int64_t total_k_tiles = ef_divide_up(gemm->k, EF_SM90_TILE_K);
    const int64_t k_tiles = ef_divide_up(total_k_tiles, (int64_t)way.split_k * way.cluster_k);
    const int64_t ranges = way.split_k > 1 ? ef_divide_up(total_k_tiles, k_tiles) : 1;
    const int64_t other_tiles = gemm->extents.batch * ranges * n_tiles;
    const bool streams = streams_b(gemm, way.built, m_tiles);
    const int cluster_m = exchanges || has_low_groups(gemm) || way.cluster_k > 1 || streams ||
                                  device->largest_cluster < 2
                              ? 1
                              : choose_cluster_m(m_tiles, other_tiles, device->multiprocessors);
    const int shift = cluster_m - 1;
    const int64_t m_clusters = (m_tiles + shift) >> shift, count = m_clusters * other_tiles;

    /* A row that is split between two waves stalls the first, so a few SMs may stay idle. */
    int64_t clusters = device->multiprocessors >> shift;
    if (exchanges && 10 * (clusters % n_tiles) <= clusters) clusters -= clusters % n_tiles;
    const int64_t group_m = exchanges ? 1 : ef_min(tuning("group_m", GROUP_M) >> shift, m_clusters);
    return (ef_gemm_plan){.kernel = gemm->a.dtype == EF_BF16 ? &way.built->bf16 : &way.built->f16,
                          .tile_m = way.built->tile_m,
                          .tile_n = way.tile_n,
                          .n_tiles = (int32_t)n_tiles,
                          .ctas = (int32_t)ef_min(clusters, count) * cluster_m * way.cluster_k,
                          .pipeline_bytes = EF_SM90_PIPELINE_BYTES(way.built->tile_n) -
                                            (int32_t)partial_bytes(gemm, way),
                          .streams_b = streams,
                          .mode = mode,
                          .schedule = {.cluster_m = cluster_m,
                                       .cluster_k = way.cluster_k,
                                       .split_k = (int32_t)ranges,
                                       .m_clusters = (int32_t)m_clusters,
                                       .group_m.value = (uint32_t)group_m,
                                       .count = (int32_t)count,
                                       .k_tiles = (int32_t)k_tiles,
                                       .total_k_tiles = (int32_t)total_k_tiles}};
}

static double larger(double a, double b) { return a > b ? a : b; }

/* To bring `rows` of an operand for one K tile. */
static double load_cycles(ef_matrix operand, int64_t rows) {
    const int64_t stride = ef_is_k_major(operand) ? operand.row_stride : operand.column_stride;
    return (double)rows * (stride % 16 == 0 ? aligned_row : unaligned_row);
}

static bool activates(const ef_gemm *gemm) {
    for (int i = 0; i < gemm->epilogue.op_count; i++)
        if (gemm->epilogue.ops[i].kind == EF_OP_ACTIVATE) return true;
    return false;
}

static bool adds_matrix(const ef_gemm *gemm) {
    const int count = gemm->epilogue.op_count;
    return count > 0 && gemm->epilogue.ops[count - 1].operand.row_stride != 0;
}

static double estimate_cycles(const ef_gemm *gemm, candidate way, const ef_gemm_plan *plan) {
    const ef_gemm_schedule *schedule = &plan->schedule;
    const ef_extents extents = gemm->extents;
    const int shift = schedule->cluster_m - 1;
    const double area = plan->tile_m * way.tile_n;
    const double loads = load_cycles(gemm->a, ef_min(plan->tile_m, extents.rows)) +
                         load_cycles(gemm->b, way.tile_n >> shift);
    const double wgmmas = area / results_per_cycle + k_tile_overhead;
    const double loop = larger(larger(wgmmas, k_tile_latency), loads) * schedule->k_tiles;
    const bool is_bias = way.built->kind == EF_EPILOGUE_bias;
    const bool adds = is_bias && adds_matrix(gemm);
    const double latency = (is_bias && !adds ? bias_latency : other_latency) +
                           (plan->mode == EF_SOFTMAX_EXCHANGE ? exchange_latency : 0);
    /* Other epilogues work on whole subtiles. */
    const double padded_area = (double)(plan->tile_m * ef_round_up(way.tile_n, EF_SUBTILE_N));
    const double epilogue =
        latency + (is_bias ? bias_result * area
                           : (activates(gemm) ? activated_result : other_result) * padded_area);
    const double waves = (double)ef_divide_up(schedule->count, plan->ctas >> shift);

    /* Cooperative consumers each finish half a tile. Ping-pong hides each other's epilogue. */
    const bool cooperative = EF_SM90_IS_COOPERATIVE(way.built->tile_n);
    const double last_epilogue = cooperative ? (latency + epilogue) / 2 : epilogue;
    const double wave = cooperative ? loop + epilogue / 2 : larger(loop, (loop + epilogue) / 2);
    const double math = (waves - 1) * wave + loop;
    /* However many CTAs share the work, the operands come from HBM once. */
    const double memory =
        (double)(extents.rows + extents.columns) * (double)gemm->k / operands_per_cycle;
    double cycles = larger(math + exposed * memory, memory + exposed * math) + last_epilogue +
                    multicast_latency * shift;

    const double results = (double)extents.batch * (double)extents.rows * (double)extents.columns;
    if (way.cluster_k > 1)
        cycles += cluster_k_latency + cluster_k_byte * (double)partial_bytes(gemm, way);
    if (schedule->split_k > 1)
        cycles += split_k_latency + results * schedule->split_k * split_k_result;
    if (plan->mode == EF_SOFTMAX_REPLAY) cycles *= 2;
    if (plan->mode == EF_SOFTMAX_DEFER && ef_present(gemm->epilogue.y))
        cycles += rescale_latency + results * rescale_result;
    return cycles;
}

typedef struct search {
    const ef_gemm *gemm;
    const ef_cuda_device *device;
    ef_gemm_plan best;
    double best_cycles;
} search;

static void consider(search *plans, candidate way) {
    if (!ef_fits_pieces(plans->gemm, way.tile_n)) return;
    const ef_gemm_plan plan = lay_out(plans->gemm, way, plans->device);
    const int64_t stage_bytes =
        (loaded_rows(plans->gemm, plan.tile_m) + way.tile_n) * EF_SM90_TILE_K * 2;
    if (plan.pipeline_bytes < EF_SM90_LEAST_STAGES * stage_bytes) return;
    double cycles = estimate_cycles(plans->gemm, way, &plan);
    if (tuning("tile_m", plan.tile_m) != plan.tile_m ||
        tuning("tile_n", way.built->tile_n) != way.built->tile_n ||
        tuning("cluster_k", way.cluster_k) != way.cluster_k ||
        tuning("split_k", way.split_k) != way.split_k)
        cycles *= 1e6;
    if (cycles < plans->best_cycles) {
        plans->best = plan;
        plans->best_cycles = cycles;
    }
}

/* The least tile N with which the kernel covers N in at most `n_tiles`, or the nearest that fits
 * the pieces. */
static int tile_n_for(const ef_gemm *gemm, const variant *built, int64_t n_tiles) {
    if (!ef_is_k_major(gemm->a) || !ef_is_k_major(gemm->b)) return built->tile_n;
    const int64_t width = tuning("width", (int)ef_divide_up(gemm->extents.columns, n_tiles));
    const int least = EF_SM90_LEAST_TILE_N(built->tile_m, built->tile_n),
              unit = EF_SM90_TILE_N_UNIT;
    int tile_n = (int)ef_min(ef_max(ef_round_up(width, unit), least), built->tile_n);
    while (tile_n < built->tile_n && !ef_fits_pieces(gemm, tile_n)) tile_n += unit;
    while (tile_n > least && !ef_fits_pieces(gemm, tile_n)) tile_n -= unit;
    return tile_n;
}

/* The widths worth trying are those that just fill the fewest waves, in pairs or singly, or one
 * more; and those that just fill one wave with cluster split-K. */
static void consider_widths(search *plans, variant *built) {
    const ef_gemm *gemm = plans->gemm;
    /* Half of a higher tile's multiplications would be wasted. */
    if (gemm->extents.rows <= 64 && built->tile_m > 64) return;
    const int sms = plans->device->multiprocessors;
    const int64_t m_tiles = gemm->extents.batch * ef_divide_up(gemm->extents.rows, built->tile_m);
    const int64_t tiles = m_tiles * ef_divide_up(gemm->extents.columns, built->tile_n);
    const int64_t waves = ef_divide_up(tiles, sms);
    const int64_t paired_tiles = m_tiles > 2 ? ef_round_up(m_tiles, 2) : m_tiles;
    const int widths[] = {waves > 1 ? built->tile_n : 0,
                          tile_n_for(gemm, built, ef_max(waves * sms / paired_tiles, 1)),
                          tile_n_for(gemm, built, waves * sms / m_tiles),
                          tile_n_for(gemm, built, (waves + 1) * sms / m_tiles)};
    for (int i = 0; i < 4; i++)
        if (widths[i] != (i > 0 ? widths[i - 1] : 0))
            consider(plans, (candidate){built, widths[i], 1, 1});

    /* Cluster split-K is built for consumers with 64 rows. Clusters of over two leave SMs unused.
     */
    const bool has_64_rows = built->tile_m == 64 || EF_SM90_IS_COOPERATIVE(built->tile_n);
    if (!ef_sm90_has(built->kind, EF_SM90_SPLIT_K) || gemm->a_sums || !has_64_rows) return;
    for (int ctas = 2; ctas <= ef_min(MOST_CLUSTER_K, plans->device->largest_cluster); ctas++) {
        const int clusters = (ctas == 2 ? sms : sms * 8 / 9) / ctas;
        if (tiles > clusters || gemm->k / EF_SM90_TILE_K / ctas < 2) return;
        consider(plans, (candidate){built, tile_n_for(gemm, built, clusters / m_tiles), ctas, 1});
    }
}

/* Each range keeps a few K tiles, and the partial sums must fit the workspace. */
static int64_t most_split_k(const ef_call *call, const ef_gemm *gemm, ef_epilogue_kind kind) {
    if (!ef_sm90_has(kind, EF_SM90_SPLIT_K)) return 1;
    return ef_min(gemm->k / EF_SM90_TILE_K / LEAST_SPLIT_K_TILES,
                  ef_most_partials(call, gemm->extents));
}

/* The splits worth trying are those that just fill a whole number of waves. */
static void consider_split_k(search *plans, variant *built, int64_t most) {
    const ef_extents extents = plans->gemm->extents;
    const int64_t tiles =
        ef_divide_up(extents.rows, built->tile_m) * ef_divide_up(extents.columns, built->tile_n);
    for (int64_t waves = 1, ranges = 0; waves <= MOST_SPLIT_K_WAVES && ranges < most; waves++) {
        ranges =
            ef_min(tuning("split_k", (int)(waves * plans->device->multiprocessors / tiles)), most);
        if (ranges > 1) consider(plans, (candidate){built, built->tile_n, 1, (int)ranges});
    }
}

/* Groups of K are costed at their mean size. */
static ef_gemm_plan choose_grouped(const ef_call *call, const ef_gemm *gemm,
                                   ef_epilogue_kind kind) {
    ef_gemm typical = *gemm;
    if (gemm->groups_k) typical.k = ef_divide_up(gemm->k, gemm->groups->count);
    search plans = {&typical, ef_cuda_device_of(call), .best_cycles = INFINITY};
    for (size_t i = 0; i < sizeof grouped_variants / sizeof *grouped_variants; i++)
        if (grouped_variants[i].kind == kind)
            consider(&plans, (candidate){&grouped_variants[i], grouped_variants[i].tile_n, 1, 1});
    plans.best.schedule.total_k_tiles = (int32_t)ef_divide_up(gemm->k, EF_SM90_TILE_K);
    ef_finish_schedule(gemm, &plans.best);
    return plans.best;
}

static ef_gemm_plan choose(const ef_call *call, const ef_gemm *gemm, ef_epilogue_kind kind) {
    if (gemm->groups) return choose_grouped(call, gemm, kind);
    search plans = {gemm, ef_cuda_device_of(call), .best_cycles = INFINITY};
    const bool has_totals =
        kind == EF_EPILOGUE_ops && gemm->k >= LEAST_TOTALS_K && ef_suits_totals(gemm);
    const int64_t most = most_split_k(call, gemm, kind);
    for (variant *built = variants; built < variants + sizeof variants / sizeof *built; built++) {
        const bool serves =
            built->kind == kind || (built->kind == EF_EPILOGUE_totals && has_totals);
        /* A softmax finishes 192 rows in two rounds, which only a single row of tiles repays. */
        if (serves && ef_sm90_has(built->kind, EF_SM90_RUNTIME_TILE_N))
            consider_widths(&plans, built);
        else if (serves && (built->tile_m < 192 || gemm->extents.rows <= built->tile_m))
            consider(&plans, (candidate){built, built->tile_n, 1, 1});
        if (built->kind == EF_EPILOGUE_ops && most > 1) consider_split_k(&plans, built, most);
    }
    ef_finish_schedule(gemm, &plans.best);
    return plans.best;
}

/* On one wave of squarish tiles with a long K, its kernels are 4 to 15% faster than any tile here.
 * Neither may take any workspace, so that a query's answer holds whichever of them then runs. */
bool ef_sm90_prefers_cublas(const ef_call *call, const ef_gemm *gemm) {
    enum { LEAST_EXTENT = 640, LEAST_K = 1024, LARGEST_TILE = 128 * 256 };
    const ef_extents extents = gemm->extents;
    const int64_t wave = (int64_t)LARGEST_TILE * ef_cuda_device_of(call)->multiprocessors;
    return extents.batch == 1 && ef_min(extents.rows, extents.columns) >= LEAST_EXTENT &&
           gemm->k >= LEAST_K && extents.rows <= wave / extents.columns && ef_is_k_major(gemm->a) &&
           ef_is_k_major(gemm->b) && !gemm->live_rows && !gemm->live_k &&
           ef_element_size(gemm->epilogue.y.dtype) == 2 && gemm->fusion == EF_FUSE_ELEMENTWISE &&
           gemm->epilogue.op_count <= 1 &&
           choose(call, gemm, EF_EPILOGUE_bias).schedule.split_k == 1;
}

/* Terms cost what so many more K tiles do. */
ef_gemm_plan ef_sm90_plan(const ef_call *call, const ef_gemm *gemm, ef_epilogue_kind kind) {
    if (gemm->term_count == 0) return choose(call, gemm, kind);
    ef_gemm whole = *gemm;
    whole.k = ef_joined_k(gemm, EF_SM90_TILE_K);
    return choose(call, &whole, kind);
}
