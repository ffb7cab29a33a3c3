/* Every kernel that fits is costed in SM cycles, and the cheapest wins. The constants come from
 * sweeps on an H100; only their ratios matter. */
#include "cuda/hopper_plan.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "cuda/driver.h"

extern ef_cuda_image ef_image_hopper_bias, ef_image_hopper_exp, ef_image_hopper_softmax,
    ef_image_hopper_steps, ef_image_hopper_gated, ef_image_hopper_gate_gradient;
extern ef_cuda_image ef_image_hopper_loss, ef_image_hopper_loss_gradient, ef_image_hopper_totals;

typedef struct variant {
    ef_hopper_epilogue epilogue;
    int32_t rows, columns;
    ef_cuda_kernel bf16, f16;
} variant;

#define KERNEL(epilogue, rows, columns, suffix)                                                    \
    {                                                                                              \
        .image = &ef_image_hopper_##epilogue,                                                      \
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
    EF_HOPPER_STEPS_TILES(SINGLE)
    EF_HOPPER_TOTALS_TILES(SINGLE)
    EF_HOPPER_GATED_TILES(SINGLE)
    EF_HOPPER_GATE_GRADIENT_TILES(PAIR)
};
/* clang-format on */

#ifdef EF_DEVELOPMENT
int ef_tuning(const char *name, int otherwise) {
    const char *settings = getenv("EPIFUSE_TUNE");
    const char *at = settings ? strstr(settings, name) : NULL;
    return at ? (int)strtol(at + strlen(name) + 1, NULL, 10) : otherwise;
}
#endif

/* A second product costs less than writing y, reading it and writing it again, up to this K. */
enum { REPLAY_DEPTH = 192 };

/* The height of a band. Between 8 and 32 it hardly matters. */
enum { BAND_TILES = 16 };

/* To exchange statistics, the tiles of a row must run at once, so every wave reads all of B. That
 * is cheap if a wave holds a few rows of tiles, fewer where B stays in L2, or is the only one. */
static ef_hopper_softmax_mode choose_mode(const ef_product *product, int64_t row_tiles,
                                          int64_t column_tiles, const ef_cuda_device *device) {
    if (!product->normalizes || column_tiles == 1) return EF_HOPPER_WHOLE;
    if (!ef_present(product->epilogue.y)) return EF_HOPPER_DEFER;
    const int blocks = device->multiprocessors;
    const bool in_l2 = product->extents.columns * product->depth * 2 <= device->l2_bytes / 3;
    const bool cheap = (in_l2 ? 2 : 4) * column_tiles <= blocks ||
                       product->extents.batch * row_tiles * column_tiles <= blocks;
    if (column_tiles <= blocks && ef_tuning("exchange", cheap)) return EF_HOPPER_EXCHANGE;
    return ef_tuning("replay", product->depth <= REPLAY_DEPTH) ? EF_HOPPER_REPLAY : EF_HOPPER_DEFER;
}

static ef_hopper_plan lay_out(const ef_product *product, variant *kind, int splits,
                              const ef_cuda_device *device) {
    const int64_t row_tiles = ef_divide_up(product->extents.rows, kind->rows);
    const int64_t column_tiles = ef_divide_up(product->extents.columns, kind->columns);
    const ef_hopper_softmax_mode mode = choose_mode(product, row_tiles, column_tiles, device);
    const bool exchanges = mode == EF_HOPPER_EXCHANGE;
    /* An odd count leaves the last cluster half idle, which only many rows make up for. A
     * cooperative launch gets no clusters, because Nsight Compute cannot run the two together. */
    const int cluster =
        exchanges ? 1 : ef_tuning("cluster", row_tiles % 2 == 0 || row_tiles > 16 ? 2 : 1);
    const int64_t row_stacks = ef_divide_up(row_tiles, cluster);
    const int64_t total_steps = ef_divide_up(product->depth, EF_HOPPER_SLAB);
    const int64_t steps = ef_divide_up(total_steps, splits);
    const int64_t ranges = ef_divide_up(total_steps, steps);
    const int64_t count = product->extents.batch * ranges * row_stacks * column_tiles;

    /* A row that is split between two waves stalls the first, so a few blocks may stay idle. */
    int64_t clusters = device->multiprocessors / cluster;
    if (exchanges && 10 * (clusters % column_tiles) <= clusters)
        clusters -= clusters % column_tiles;
    return (ef_hopper_plan){
        .kernel = product->a.dtype == EF_BF16 ? &kind->bf16 : &kind->f16,
        .tile_rows = kind->rows,
        .tile_columns = kind->columns,
        .blocks = (int32_t)ef_min(clusters, count) * cluster,
        .mode = mode,
        .schedule = {.cluster = cluster,
                     .row_stacks = (int32_t)row_stacks,
                     .column_tiles = (int32_t)column_tiles,
                     .band = exchanges ? 1
                                       : (int32_t)ef_min(ef_tuning("band", BAND_TILES) / cluster,
                                                         row_stacks),
                     .count = (int32_t)count,
                     .steps = (int32_t)steps,
                     .splits = (int32_t)ranges,
                     .total_steps = (int32_t)total_steps,
                     .live_rows = product->live_rows,
                     .live_depth = product->live_depth}};
}

/* To bring `rows` of an operand for one step. Rows that start within a sector take twice as long.
 */
static double load_cycles(ef_matrix operand, double rows) {
    const int64_t stride = operand.column_stride == 1 ? operand.row_stride : operand.column_stride;
    return rows * (stride % 16 == 0 ? 2.3 : 4.6);
}

static double estimate_cycles(const ef_product *product, const ef_hopper_plan *plan,
                              ef_hopper_epilogue epilogue) {
    const ef_hopper_schedule *schedule = &plan->schedule;
    const double area = plan->tile_rows * plan->tile_columns;
    const double loads =
        load_cycles(product->a, (double)ef_min(plan->tile_rows, product->extents.rows)) +
        load_cycles(product->b, (double)plan->tile_columns / schedule->cluster);
    /* The constant stands for the power that a small tile wastes on moving its operands. */
    const double loop = fmax(area / 32 + 110, loads) * schedule->steps;
    const double finish = (epilogue == EF_EPILOGUE_bias ? 1000 + 0.15 * area : 3000 + 0.4 * area) +
                          (plan->mode == EF_HOPPER_EXCHANGE ? 4000 : 0);
    const double waves = (double)ef_divide_up(schedule->count, plan->blocks / schedule->cluster);

    /* The warpgroups either finish half of each tile, or take turns and hide each other's finish.
     */
    double cycles = plan->tile_columns == 256
                        ? waves * (loop + finish / 2)
                        : (waves - 1) * fmax(loop, (loop + finish) / 2) + loop + finish;
    /* However many blocks share the work, the operands come from memory once. */
    cycles = fmax(cycles, finish + (double)(product->extents.rows + product->extents.columns) *
                                       (double)product->depth * 2 / 2400);
    const double elements = (double)product->extents.batch * (double)product->extents.rows *
                            (double)product->extents.columns;
    if (schedule->splits > 1) cycles += 7000 + elements * schedule->splits * 4 / 1200;
    if (plan->mode == EF_HOPPER_REPLAY) cycles *= 2;
    if (plan->mode == EF_HOPPER_DEFER && ef_present(product->epilogue.y))
        cycles += 8000 + elements * 4 / 1800;
    return cycles;
}

/* The most ways in which K may be split: each keeps a few steps, and the partial sums must fit. */
static int64_t most_splits(const ef_call *call, const ef_product *product,
                           ef_hopper_epilogue epilogue) {
    const ef_extents extents = product->extents;
    if (extents.batch > 1 || (epilogue != EF_EPILOGUE_bias && epilogue != EF_EPILOGUE_steps))
        return 1;
    return ef_min(product->depth / EF_HOPPER_SLAB / 4,
                  call->block_bytes / (extents.rows * extents.columns * (int64_t)sizeof(float)));
}

/* Whether a deep product has dense rows of f32 for its result, and at most adds more of them. */
static bool is_total(const ef_product *product) {
    enum { LEAST_DEPTH = 4096 };
    const ef_epilogue *epilogue = &product->epilogue;
    const ef_step *step = epilogue->steps;
    return product->depth >= LEAST_DEPTH && product->extents.rows > 1 && !product->a_sums &&
           !ef_present(product->second_b) && epilogue->y.dtype == EF_F32 &&
           epilogue->y.column_stride == 1 &&
           (epilogue->step_count == 0 ||
            (epilogue->step_count == 1 && step->kind == EF_STEP_ADD &&
             step->operand.dtype == EF_F32 && step->operand.column_stride == 1 &&
             step->operand.row_stride != 0));
}

typedef struct contest {
    const ef_product *product;
    const ef_cuda_device *device;
    ef_hopper_plan best;
    double best_cycles;
} contest;

static void enter(contest *plans, variant *kind, int splits) {
    const ef_hopper_plan plan = lay_out(plans->product, kind, splits, plans->device);
    double cycles = estimate_cycles(plans->product, &plan, kind->epilogue);
    if (ef_tuning("rows", kind->rows) != kind->rows ||
        ef_tuning("columns", kind->columns) != kind->columns)
        cycles *= 1e6;
    if (cycles < plans->best_cycles) {
        plans->best = plan;
        plans->best_cycles = cycles;
    }
}

ef_hopper_plan ef_plan_hopper(const ef_call *call, const ef_product *product,
                              ef_hopper_epilogue epilogue) {
    contest plans = {product, ef_cuda_device_of(call), .best_cycles = INFINITY};
    const int64_t most = most_splits(call, product, epilogue);
    for (variant *kind = variants; kind < variants + sizeof variants / sizeof *variants; kind++) {
        if (kind->epilogue == epilogue && ef_tuning("split", 0) == 0) enter(&plans, kind, 1);
        if (kind->epilogue == EF_EPILOGUE_totals && epilogue == EF_EPILOGUE_steps &&
            is_total(product))
            enter(&plans, kind, 1);
        if (kind->epilogue != EF_EPILOGUE_steps || most < 2) continue;
        /* The splits worth trying are those that just fill a whole number of waves. */
        const int64_t tiles = ef_divide_up(product->extents.rows, kind->rows) *
                              ef_divide_up(product->extents.columns, kind->columns);
        for (int64_t waves = 1; waves <= 4; waves++) {
            const int64_t splits = ef_tuning(
                "split", (int)ef_min(waves * plans.device->multiprocessors / tiles, most));
            if (splits > 1) enter(&plans, kind, (int)splits);
        }
    }
    return plans.best;
}
