/* Every kernel that fits is costed in SM cycles, and the cheapest wins. The constants come from
 * sweeps on an H100 and an H200; only their ratios matter. */
#include "cuda/gemm/sm90/heuristics.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "cuda/runtime/context.h"

extern ef_cuda_image ef_image_gemm_sm90_bias, ef_image_gemm_sm90_exp, ef_image_gemm_sm90_softmax,
    ef_image_gemm_sm90_ops, ef_image_gemm_sm90_gated, ef_image_gemm_sm90_gate_gradient;
extern ef_cuda_image ef_image_gemm_sm90_loss, ef_image_gemm_sm90_loss_gradient,
    ef_image_gemm_sm90_totals;

typedef struct variant {
    ef_hopper_epilogue epilogue;
    int32_t rows, columns;
    ef_cuda_kernel bf16, f16;
} variant;

#define KERNEL(epilogue, rows, columns, suffix)                                                    \
    {                                                                                              \
        .image = &ef_image_gemm_sm90_##epilogue,                                                   \
        .name = "wgmma_" #epilogue "_" #rows "x" #columns suffix,                                  \
        .shared_bytes = EF_HOPPER_SHARED_BYTES                                                     \
    }
#define VARIANT(epilogue, rows, columns, bf16, f16)                                                \
    {EF_EPILOGUE_##epilogue, rows, columns, KERNEL(epilogue, rows, columns, bf16),                 \
     KERNEL(epilogue, rows, columns, f16)},
#define PAIR(epilogue, rows, columns) VARIANT(epilogue, rows, columns, "_bf16", "_f16")
#define SINGLE(epilogue, rows, columns) VARIANT(epilogue, rows, columns, "", "")

/* clang-format off */
static variant variants[] = {
    EF_HOPPER_BIAS_TILES(PAIR)
    EF_HOPPER_EXP_TILES(PAIR)
    EF_HOPPER_SOFTMAX_TILES(PAIR)
    EF_HOPPER_LOSS_TILES(PAIR)
    EF_HOPPER_LOSS_GRADIENT_TILES(PAIR)
    EF_HOPPER_TOTALS_TILES(SINGLE)
    EF_HOPPER_OPS_TILES(SINGLE)
    EF_HOPPER_GATED_TILES(SINGLE)
    EF_HOPPER_GATE_GRADIENT_TILES(PAIR)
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

/* A second product costs less than writing y, reading it and writing it again, up to this K. */
enum { REPLAY_DEPTH = 192 };

/* The height of a band. Between 8 and 32 it hardly matters. */
enum { BAND_TILES = 16 };

/* Fewer do not cover the latency of L2. */
enum { LEAST_STAGES = 4 };

/* To exchange statistics, the tiles of a row must run at once, so every wave reads all of B. That
 * is cheap if a wave holds a few rows of tiles, fewer where B stays in L2, or is the only one. */
static ef_hopper_softmax_mode choose_mode(const ef_gemm *gemm, int64_t row_tiles,
                                          int64_t column_tiles, const ef_cuda_device *device) {
    if (gemm->fusion != EF_FUSE_SOFTMAX || column_tiles == 1) return EF_HOPPER_WHOLE;
    if (!ef_present(gemm->epilogue.y)) return EF_HOPPER_DEFER;
    const int blocks = device->multiprocessors;
    const bool in_l2 = gemm->extents.columns * gemm->k * 2 <= device->l2_bytes / 3;
    const bool cheap = (in_l2 ? 2 : 4) * column_tiles <= blocks ||
                       gemm->extents.batch * row_tiles * column_tiles <= blocks;
    if (column_tiles <= blocks && tuning("exchange", cheap)) return EF_HOPPER_EXCHANGE;
    return tuning("replay", gemm->k <= REPLAY_DEPTH) ? EF_HOPPER_REPLAY : EF_HOPPER_DEFER;
}

/* One way to cut up a product. At most one of `team` and `splits` is above 1. */
typedef struct cut {
    variant *kind;
    int width, team, splits;
} cut;

/* A few rows of tiles read each part of a wide B at the same time, and never again. Keeping it out
 * of L2 then gains more than sharing it in clusters. */
static bool streams_b(const ef_gemm *gemm, const variant *kind, int64_t row_tiles) {
    const bool is_layer = EF_HOPPER_IS_ELASTIC(kind->epilogue) && gemm->a.column_stride == 1;
    return tuning("stream", row_tiles <= (is_layer ? 8 : 2) && gemm->extents.batch == 1 &&
                                gemm->extents.rows < gemm->extents.columns);
}

/* Pairs of blocks that share their B move fewer bytes, but must not cost a short product a wave. */
static int choose_cluster(int64_t row_tiles, int64_t other_tiles, int blocks) {
    enum { MANY_WAVES = 8 };
    const int64_t waves = ef_divide_up(row_tiles * other_tiles, blocks);
    if (row_tiles == 1) return 1;
    const bool fits = ef_round_up(row_tiles, 2) * other_tiles <= waves * blocks;
    return tuning("cluster", fits || (waves > MANY_WAVES && row_tiles > 16) ? 2 : 1);
}

/* The rows that a stage has of A. */
static int64_t loaded_rows(const ef_gemm *gemm, int tile_rows) {
    return gemm->a.column_stride == 1 ? ef_min(tile_rows, ef_round_up(gemm->extents.rows, 8))
                                      : tile_rows;
}

/* What one block of a team receives from the rest: 16 rows of f32 from each, for each of its warps.
 */
static int64_t letter_bytes(const ef_gemm *gemm, cut way) {
    if (way.team == 1) return 0;
    const int64_t warps = ef_divide_up(ef_min(way.kind->rows, gemm->extents.rows), 16);
    return ef_divide_up(warps, way.team) * (way.team - 1) * 16 * way.width * (int64_t)sizeof(float);
}

static ef_hopper_plan lay_out(const ef_gemm *gemm, cut way, const ef_cuda_device *device) {
    const int64_t row_tiles = ef_divide_up(gemm->extents.rows, way.kind->rows);
    const int64_t column_tiles = ef_divide_up(gemm->extents.columns, way.width);
    const ef_hopper_softmax_mode mode = choose_mode(gemm, row_tiles, column_tiles, device);
    const bool exchanges = mode == EF_HOPPER_EXCHANGE;
    const int64_t total_steps = ef_divide_up(gemm->k, EF_HOPPER_SLAB);
    const int64_t steps = ef_divide_up(total_steps, (int64_t)way.splits * way.team);
    const int64_t ranges = way.splits > 1 ? ef_divide_up(total_steps, steps) : 1;
    const int64_t other_tiles = gemm->extents.batch * ranges * column_tiles;
    const bool streams = streams_b(gemm, way.kind, row_tiles);
    const int cluster = exchanges || way.team > 1 || streams || device->largest_cluster < 2
                            ? 1
                            : choose_cluster(row_tiles, other_tiles, device->multiprocessors);
    const int shift = cluster - 1;
    const int64_t row_stacks = (row_tiles + shift) >> shift, count = row_stacks * other_tiles;

    /* A row that is split between two waves stalls the first, so a few blocks may stay idle. */
    int64_t clusters = device->multiprocessors >> shift;
    if (exchanges && 10 * (clusters % column_tiles) <= clusters)
        clusters -= clusters % column_tiles;
    const int64_t band = exchanges ? 1 : ef_min(tuning("band", BAND_TILES) >> shift, row_stacks);
    return (ef_hopper_plan){.kernel = gemm->a.dtype == EF_BF16 ? &way.kind->bf16 : &way.kind->f16,
                            .tile_rows = way.kind->rows,
                            .blocks = (int32_t)ef_min(clusters, count) * cluster * way.team,
                            .ring_bytes = EF_HOPPER_RING_BYTES(way.kind->columns) -
                                          (int32_t)letter_bytes(gemm, way),
                            .streams = streams,
                            .mode = mode,
                            .schedule = {.cluster = cluster,
                                         .team = way.team,
                                         .width = way.width,
                                         .row_stacks = (int32_t)row_stacks,
                                         .column_tiles = (int32_t)column_tiles,
                                         .band.value = (uint32_t)band,
                                         .count = (int32_t)count,
                                         .steps = (int32_t)steps,
                                         .splits = (int32_t)ranges,
                                         .total_steps = (int32_t)total_steps,
                                         .live_rows = gemm->live_rows,
                                         .live_k = gemm->live_k}};
}

static double larger(double a, double b) { return a > b ? a : b; }

/* To bring `rows` of an operand for one step. Rows that start within a sector take twice as long.
 */
static double load_cycles(ef_matrix operand, int64_t rows) {
    const int64_t stride = operand.column_stride == 1 ? operand.row_stride : operand.column_stride;
    return (double)rows * (stride % 16 == 0 ? 1.9 : 3.8);
}

static bool activates(const ef_gemm *gemm) {
    for (int i = 0; i < gemm->epilogue.op_count; i++)
        if (gemm->epilogue.ops[i].kind == EF_OP_ACTIVATE) return true;
    return false;
}

static double estimate_cycles(const ef_gemm *gemm, cut way, const ef_hopper_plan *plan) {
    const ef_hopper_schedule *schedule = &plan->schedule;
    const ef_extents extents = gemm->extents;
    const int shift = schedule->cluster - 1;
    const double area = way.kind->rows * way.width;
    const double loads = load_cycles(gemm->a, ef_min(way.kind->rows, extents.rows)) +
                         load_cycles(gemm->b, way.width >> shift);
    /* The 110 stand for the power that a small tile wastes on moving its operands, and the 200 for
     * the latency of a step. */
    const double loop = larger(larger(area / 32 + 110, 200), loads) * schedule->steps;
    const bool is_light = way.kind->epilogue == EF_EPILOGUE_bias;
    const double latency = (is_light ? 1000 : 3000) + (plan->mode == EF_HOPPER_EXCHANGE ? 4000 : 0);
    /* Other epilogues work on whole slabs. */
    const double slab_area = (double)(way.kind->rows * ef_round_up(way.width, EF_HOPPER_SLAB));
    const double finish =
        latency + (is_light ? 0.15 * area : (activates(gemm) ? 0.7 : 0.4) * slab_area);
    const double waves = (double)ef_divide_up(schedule->count, plan->blocks >> shift);

    /* The warpgroups either finish half of each tile, or take turns and hide each other's finish.
     */
    const bool shared = way.kind->columns == 256;
    const double last_finish = shared ? (latency + finish) / 2 : finish;
    const double work =
        (waves - 1) * (shared ? loop + finish / 2 : larger(loop, (loop + finish) / 2)) + loop;
    /* However many blocks share the work, the operands come from memory once. The two overlap, but
     * not wholly. */
    const double memory = (double)(extents.rows + extents.columns) * (double)gemm->k / 1000;
    double cycles = larger(work + 0.28 * memory, memory + 0.28 * work) + last_finish + 400 * shift;

    const double elements = (double)extents.batch * (double)extents.rows * (double)extents.columns;
    if (way.team > 1)
        cycles += 1200 + 0.1 * (EF_HOPPER_RING_BYTES(way.kind->columns) - plan->ring_bytes);
    if (schedule->splits > 1) cycles += 12000 + elements * schedule->splits * (4.0 / 1200);
    if (plan->mode == EF_HOPPER_REPLAY) cycles *= 2;
    if (plan->mode == EF_HOPPER_DEFER && ef_present(gemm->epilogue.y))
        cycles += 8000 + elements * (4.0 / 1800);
    return cycles;
}

/* The most ways in which K may be split: each keeps a few steps, and the partial sums must fit. */
static int64_t most_splits(const ef_call *call, const ef_gemm *gemm, ef_hopper_epilogue epilogue) {
    const ef_extents extents = gemm->extents;
    if (extents.batch > 1 || !EF_HOPPER_IS_ELASTIC(epilogue)) return 1;
    return ef_min(gemm->k / EF_HOPPER_SLAB / 4,
                  call->block_bytes / (extents.rows * extents.columns * (int64_t)sizeof(float)));
}

/* Whether a deep product has dense rows of f32 for its result, and at most multiplies them by one
 * number and adds more of them. */
static bool is_total(const ef_gemm *gemm) {
    enum { LEAST_DEPTH = 4096 };
    const ef_epilogue *epilogue = &gemm->epilogue;
    const ef_epilogue_op *step = epilogue->ops, *end = step + epilogue->op_count;
    if (step < end && step->kind == EF_OP_MULTIPLY && step->operand.dtype == EF_F32 &&
        !(step->operand.batch_stride | step->operand.row_stride | step->operand.column_stride))
        step++;
    if (step < end && step->kind == EF_OP_ADD && step->operand.dtype == EF_F32 &&
        step->operand.column_stride == 1 && step->operand.row_stride != 0)
        step++;
    return step == end && gemm->k >= LEAST_DEPTH && gemm->extents.rows > 1 && !gemm->a_sums &&
           !ef_present(gemm->second_b) && epilogue->y.dtype == EF_F32 &&
           epilogue->y.column_stride == 1;
}

typedef struct contest {
    const ef_gemm *gemm;
    const ef_cuda_device *device;
    ef_hopper_plan best;
    double best_cycles;
} contest;

static void enter(contest *plans, cut way) {
    const ef_hopper_plan plan = lay_out(plans->gemm, way, plans->device);
    const int64_t stage_bytes = (loaded_rows(plans->gemm, way.kind->rows) + way.width) * 128;
    if (plan.ring_bytes < LEAST_STAGES * stage_bytes) return;
    double cycles = estimate_cycles(plans->gemm, way, &plan);
    if (tuning("rows", way.kind->rows) != way.kind->rows ||
        tuning("columns", way.kind->columns) != way.kind->columns ||
        tuning("team", way.team) != way.team || tuning("split", way.splits) != way.splits)
        cycles *= 1e6;
    if (cycles < plans->best_cycles) {
        plans->best = plan;
        plans->best_cycles = cycles;
    }
}

/* The narrowest of the kind's tiles of which a row has at most `count`. */
static int width_for(const ef_gemm *gemm, const variant *kind, int64_t count) {
    if (gemm->a.column_stride != 1 || gemm->b.column_stride != 1) return kind->columns;
    const int64_t width = tuning("width", (int)ef_divide_up(gemm->extents.columns, count));
    return (int)ef_min(ef_max(ef_round_up(width, EF_HOPPER_WIDTH_STEP),
                              EF_HOPPER_LEAST_WIDTH(kind->rows, kind->columns)),
                       kind->columns);
}

/* The tiles worth trying are those that just fill the fewest waves, in pairs or singly, or one
 * more; and those whose teams just fill one. */
static void enter_elastic(contest *plans, variant *kind) {
    enum { LARGEST_TEAM = 4 };
    const ef_gemm *gemm = plans->gemm;
    /* Half of a higher tile's multiplications would be wasted. */
    if (gemm->extents.rows <= 64 && kind->rows > 64) return;
    const int blocks = plans->device->multiprocessors;
    const int64_t row_tiles = gemm->extents.batch * ef_divide_up(gemm->extents.rows, kind->rows);
    const int64_t tiles = row_tiles * ef_divide_up(gemm->extents.columns, kind->columns);
    const int64_t waves = ef_divide_up(tiles, blocks);
    const int64_t paired_tiles = row_tiles > 2 ? ef_round_up(row_tiles, 2) : row_tiles;
    const int widths[] = {waves > 1 ? kind->columns : 0,
                          width_for(gemm, kind, ef_max(waves * blocks / paired_tiles, 1)),
                          width_for(gemm, kind, waves * blocks / row_tiles),
                          width_for(gemm, kind, (waves + 1) * blocks / row_tiles)};
    for (int i = 0; i < 4; i++)
        if (widths[i] != (i > 0 ? widths[i - 1] : 0)) enter(plans, (cut){kind, widths[i], 1, 1});

    /* A warp of a team has one block of rows. Clusters of over two leave multiprocessors unused. */
    if (gemm->a_sums || (kind->rows > 64 && kind->columns < 256)) return;
    for (int team = 2; team <= ef_min(LARGEST_TEAM, plans->device->largest_cluster); team++) {
        const int teams = (team == 2 ? blocks : blocks * 8 / 9) / team;
        if (tiles > teams || gemm->k / EF_HOPPER_SLAB / team < 2) return;
        enter(plans, (cut){kind, width_for(gemm, kind, teams / row_tiles), team, 1});
    }
}

/* The splits worth trying are those that just fill a whole number of waves. */
static void enter_splits(contest *plans, variant *kind, int64_t most) {
    const ef_extents extents = plans->gemm->extents;
    const int64_t tiles =
        ef_divide_up(extents.rows, kind->rows) * ef_divide_up(extents.columns, kind->columns);
    for (int64_t waves = 1, splits = 0; waves <= 4 && splits < most; waves++) {
        splits =
            ef_min(tuning("split", (int)(waves * plans->device->multiprocessors / tiles)), most);
        if (splits > 1) enter(plans, (cut){kind, kind->columns, 1, (int)splits});
    }
}

static ef_hopper_divisor divisor_of(uint32_t value) {
    return (ef_hopper_divisor){value, UINT32_MAX / value};
}

ef_hopper_plan ef_plan_hopper(const ef_call *call, const ef_gemm *gemm,
                              ef_hopper_epilogue epilogue) {
    contest plans = {gemm, ef_cuda_device_of(call), .best_cycles = INFINITY};
    const bool has_totals = epilogue == EF_EPILOGUE_ops && is_total(gemm);
    const int64_t most = most_splits(call, gemm, epilogue);
    for (variant *kind = variants; kind < variants + sizeof variants / sizeof *variants; kind++) {
        const bool serves =
            kind->epilogue == epilogue || (kind->epilogue == EF_EPILOGUE_totals && has_totals);
        /* A softmax finishes three blocks in two rounds, which only a single row of tiles repays.
         */
        if (serves && EF_HOPPER_IS_ELASTIC(kind->epilogue))
            enter_elastic(&plans, kind);
        else if (serves && (kind->rows < 192 || gemm->extents.rows <= kind->rows))
            enter(&plans, (cut){kind, kind->columns, 1, 1});
        if (kind->epilogue == EF_EPILOGUE_ops && most > 1) enter_splits(&plans, kind, most);
    }
    ef_hopper_schedule *schedule = &plans.best.schedule;
    schedule->band = divisor_of(schedule->band.value);
    schedule->per_band = divisor_of(schedule->band.value * (uint32_t)schedule->column_tiles);
    schedule->per_matrix = divisor_of((uint32_t)(schedule->row_stacks * schedule->column_tiles));
    return plans.best;
}
