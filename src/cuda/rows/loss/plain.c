/* Plans the cross-entropy of plain rows. The number of blocks depends on shapes and strides, never
 * on an address, so a query's workspace suits any. */
#include <stdlib.h>

#include "cuda/common/tiling.h"
#include "cuda/rows/loss/loss.h"
#include "cuda/rows/loss/plain_parameters.h"
#include "cuda/runtime/context.h"
#include "math/loss_formula.h"

extern ef_cuda_image ef_image_rows_loss_streams, ef_image_rows_loss_tiles,
    ef_image_rows_loss_partial_sums;

enum {
    MOST_SHARED_BYTES = 96 << 10, /* of a block; every GPU allows that */
    TURN_BYTES = EF_LOSS_TURN_VECTORS * EF_VECTOR_BYTES,
    MOST_INDICES = 1 << 30, /* the kernels count in 32 bits */
    LINE_BYTES = 128,
    SECTOR_BYTES = 32,
};

typedef struct plan {
    ef_cuda_kernel *kernel;
    ef_cuda_grid grid;
    union {
        ef_plain_rows plain; /* with which both begin */
        ef_loss_streams streams;
        ef_loss_tiles tiles;
    } parameters;
} plan;

#define KERNEL(kind, suffix)                                                                       \
    {                                                                                              \
        .image = &ef_image_rows_loss_##kind, .name = "ef_cross_entropy_" #kind "_" #suffix,        \
        .shared_bytes = MOST_SHARED_BYTES                                                          \
    }

static int64_t clamp(int64_t value, int64_t least, int64_t most) {
    return ef_min(ef_max(value, least), most);
}

static bool are_plain(const ef_loss_rows *rows) {
    const ef_details details = ef_details_of(&rows->tokens);
    const ef_loss_rule *rule = &rows->tokens.rule;
    const bool weighs_scores =
        ef_present(rule->class_weights) && (details.score_sum || rule->smoothing > 0);
    return rows->tokens.arithmetic == EF_F32 && rows->extents.columns <= MOST_INDICES &&
           rows->extents.batch * rows->extents.rows <= MOST_INDICES && rows->extents.columns > 0 &&
           !ef_present(rows->bias) && !rows->add && !details.moment && !details.best &&
           !weighs_scores;
}

/* ---- Streams --------------------------------------------------------------------------------- */

/* Whether some row of the gradient may start at another place in a vector than its logits do. */
static bool is_skewed(const ef_loss_rows *rows) {
    const ef_matrix logits = rows->logits, gradient = rows->dlogits;
    if (!ef_present(gradient)) return false;
    const int64_t size = ef_element_size(logits.dtype);
    int64_t bits =
        (intptr_t)logits.data / size ^ (intptr_t)gradient.data / ef_element_size(gradient.dtype);
    if (rows->extents.rows > 1) bits |= logits.row_stride ^ gradient.row_stride;
    if (rows->extents.batch > 1) bits |= logits.batch_stride ^ gradient.batch_stride;
    return bits % (EF_VECTOR_BYTES / size) != 0;
}

#define STREAM_KERNELS(suffix)                                                                     \
    { KERNEL(streams, suffix), KERNEL(streams, capped_##suffix), KERNEL(streams, skewed_##suffix) }

static ef_cuda_kernel *stream_kernel(const ef_loss_rows *rows) {
    static ef_cuda_kernel kernels[][3] = {[EF_F32] = STREAM_KERNELS(f32),
                                          [EF_BF16] = STREAM_KERNELS(bf16),
                                          [EF_F16] = STREAM_KERNELS(f16)};
    static ef_cuda_kernel narrowing[] = STREAM_KERNELS(f32_to_bf16);
    const ef_dtype logits = rows->logits.dtype, gradient = rows->dlogits.dtype;
    const int kind = is_skewed(rows) ? 2 : rows->tokens.rule.capped;
    if (!gradient || gradient == logits) return &kernels[logits][kind];
    return logits == EF_F32 && gradient == EF_BF16 ? &narrowing[kind] : NULL;
}

/* The most parts of a row, if each has 2^bits threads. */
static int64_t most_parts(const ef_cuda_device *device, const ef_loss_rows *rows, int bits) {
    if (rows->lse_is_given) return INT32_MAX; /* there is no cross-CTA reduction */
    const int64_t fitting = ((int64_t)EF_LOSS_MOST_WARPS << EF_WARP_BITS) >> bits;
    return ef_min(ef_min(fitting, EF_LOSS_MOST_PARTS), device->largest_cluster);
}

static bool plan_streams(const ef_cuda_device *device, const ef_loss_rows *rows, plan *chosen) {
    enum { LEAST_GROUP_BITS = 3, PLAIN_BLOCK_BITS = 7, THREADS_PER_MULTIPROCESSOR = 1024 };
    const ef_extents extents = rows->extents;
    const int64_t tokens = extents.batch * extents.rows;
    const int64_t bytes = extents.columns * ef_element_size(rows->logits.dtype);
    chosen->kernel = stream_kernel(rows);
    if (!chosen->kernel || bytes < 2 * (int64_t)LINE_BYTES || rows->logits.column_stride != 1 ||
        (ef_present(rows->dlogits) && rows->dlogits.column_stride != 1))
        return false;

    /* A thread needs several turns to repay its set-up, and for a gradient its ring holds them all.
     * A gradient alone runs best in small blocks, and the loss alone without clusters. */
    const bool given = rows->lse_is_given, differentiates = ef_present(rows->dlogits);
    const int64_t turns = ef_divide_up(bytes, TURN_BYTES);
    const int64_t wanted = ef_divide_up(turns, given ? 3 : differentiates ? 4 : 8);
    const int64_t enough = (int64_t)device->multiprocessors * THREADS_PER_MULTIPROCESSOR;
    const int64_t filling = ef_min(turns, ef_divide_up(enough, tokens));
    const int bits = (int)clamp(ef_bits_for(ef_max(wanted, filling)), LEAST_GROUP_BITS,
                                given ? EF_WARP_BITS + 1 : EF_LOSS_STREAM_BITS);
    const int64_t threads = differentiates ? ef_max(wanted, filling) : filling;
    const int64_t parts =
        ef_min(ef_divide_up(threads, INT64_C(1) << bits), most_parts(device, rows, bits));

    const int block_bits = bits > EF_WARP_BITS ? bits : PLAIN_BLOCK_BITS;
    const int64_t part_vectors = ef_round_up(ef_divide_up(turns * EF_LOSS_TURN_VECTORS, parts),
                                             LINE_BYTES / EF_VECTOR_BYTES);
    const int64_t part_turns = ef_divide_up(part_vectors, EF_LOSS_TURN_VECTORS << bits);
    const int64_t slot_bytes = TURN_BYTES << block_bits;
    const int64_t ring_turns =
        clamp(differentiates ? part_turns : 0, 2, MOST_SHARED_BYTES / slot_bytes);
    const ef_loss_rule *rule = &rows->tokens.rule;
    chosen->parameters.streams = (ef_loss_streams){.rows = ef_divisor_of(extents.rows),
                                                   .parts = ef_divisor_of(parts),
                                                   .group_bits = bits,
                                                   .part_vectors = (int32_t)part_vectors,
                                                   .ring_turns = (int32_t)ring_turns,
                                                   .scale = (float)rule->outer_scale,
                                                   .cap_scale = (float)(2 * rule->inner_scale),
                                                   .inverse_cap = ef_inverse_cap(rule)};
    chosen->grid =
        (ef_cuda_grid){.blocks = ef_divide_up(tokens, INT64_C(1) << (block_bits - bits)) * parts,
                       .threads = 1 << block_bits,
                       .shared_bytes = (int32_t)(ring_turns * slot_bytes),
                       .cluster = given ? 1 : (int32_t)parts,
                       .pdl = true};
    return true;
}

/* ---- Tiles ----------------------------------------------------------------------------------- */

enum {
    TILE_BYTES = 28 << 10,
    TALL_TILE_BYTES = 64 << 10, /* if that is what it takes to read whole lines */
    SHORT_ROW_BYTES = 1024,
    TILE_BLOCK_BITS = 7, /* unless it is tall */
};

static bool lie_along(const ef_loss_rows *rows) {
    return rows->logits.column_stride == 1 && rows->logits.row_stride >= rows->extents.columns;
}

/* Tiles serve ef_cross_entropy alone. Their gradient goes back the way that the logits came,
 * or else its rows follow each other. */
static bool suit_tiles(const ef_loss_rows *rows) {
    const ef_extents extents = rows->extents;
    const ef_matrix logits = rows->logits, gradient = rows->dlogits;
    for (int which = 0; which < EF_TOKEN_VECTORS; which++) {
        const ef_matrix vector = rows->tokens.vectors[which];
        if (!ef_present(vector)) continue;
        const int64_t span = (extents.batch - 1) * llabs(vector.batch_stride) +
                             (extents.rows - 1) * llabs(vector.row_stride);
        if (span >= MOST_INDICES) return false;
        if (which == EF_TOKEN_DLOSS ? !rows->lse_is_given && span > 0
                                    : which > EF_TOKEN_LSE_REMAINDER)
            return false;
    }
    return !rows->tokens.rule.capped && !rows->order && !ef_present(rows->scales) &&
           extents.columns == rows->tokens.rule.class_count &&
           (!ef_present(gradient) ||
            (gradient.dtype == logits.dtype && gradient.column_stride == logits.column_stride &&
             (extents.rows == 1 || gradient.row_stride == logits.row_stride ||
              (lie_along(rows) && gradient.row_stride == extents.columns))));
}

/* Whether the matrices follow each other, as do the tokens' vectors. */
static bool runs_through_batch(const ef_loss_rows *rows) {
    for (int which = 0; which < EF_TOKEN_VECTORS; which++) {
        const ef_matrix vector = rows->tokens.vectors[which];
        if (ef_present(vector) && vector.batch_stride != rows->extents.rows * vector.row_stride)
            return false;
    }
    const int64_t elements = rows->extents.rows * rows->extents.columns;
    return rows->logits.batch_stride == elements &&
           (!ef_present(rows->dlogits) || rows->dlogits.batch_stride == elements);
}

/* Chooses the tile's extents and its lines. */
static void shape_tile(const ef_cuda_device *device, const ef_loss_rows *rows, bool along,
                       ef_loss_tiles *tiles) {
    const ef_extents extents = rows->extents;
    const int64_t size = ef_element_size(rows->logits.dtype), row_bytes = extents.columns * size;
    const int64_t slice = ef_divide_up(extents.batch * extents.rows, device->multiprocessors);
    int64_t tokens = EF_CHUNK;
    while (2 * tokens <= ef_min(TILE_BYTES / row_bytes, slice)) tokens *= 2;
    while (!along && tokens * size < LINE_BYTES &&
           (tokens * size < SECTOR_BYTES || 2 * tokens * row_bytes <= TALL_TILE_BYTES))
        tokens *= 2;

    /* Rows of an even number of vectors would have bank conflicts, unless they are padded. */
    const bool dense =
        along ? rows->logits.row_stride == extents.columns && row_bytes % SECTOR_BYTES != 0
              : rows->logits.column_stride == extents.rows;
    const bool whole = dense && extents.rows <= tokens && runs_through_batch(rows);
    tiles->batch = whole ? (int32_t)(tokens / extents.rows) : 1;
    tiles->rows = ef_small_divisor_of(ef_min(tokens, extents.rows));
    tiles->row_tiles = ef_divisor_of(ef_divide_up(extents.rows, tiles->rows.value));
    tiles->lines = whole || (along && dense) ? EF_ONE_LINE
                   : along                   ? EF_LINE_PER_ROW
                                             : EF_LINE_PER_CLASS;
    if (whole && !along)
        tiles->batch_gap = (int32_t)(rows->logits.batch_stride - tiles->rows.value);
}

/* The least pitch for lines of `length` elements that equals their stride modulo a vector, and puts
 * those that a warp reads at once, `run` bytes of each, in different banks. */
static int64_t pitch_for(int64_t length, int64_t stride, int64_t size, int64_t run) {
    const int64_t width = EF_VECTOR_BYTES / size, multiple = ef_max(run, EF_VECTOR_BYTES) / size;
    const int64_t multiples = ef_divide_up(ef_round_up(length, width) + width, multiple) | 1;
    return multiples * multiple + (stride & (width - 1));
}

/* Lays a tile with room for so many tokens out in shared memory, and returns its bytes. */
static int64_t lay_out_tile(const ef_loss_rows *rows, bool along, int64_t places, int block_bits,
                            ef_loss_tiles *tiles) {
    const int64_t size = ef_element_size(rows->logits.dtype), columns = rows->extents.columns;
    const int64_t length = along ? columns : places, bits = tiles->group_bits;
    const int64_t stride = along ? rows->logits.row_stride : rows->logits.column_stride;
    const int64_t run = along ? size << bits : bits ? size << (EF_WARP_BITS - bits) : 0;
    const int64_t pitch =
        tiles->lines == EF_ONE_LINE ? stride : pitch_for(length, stride, size, run);
    tiles->row_pitch = along ? (int32_t)pitch : 1;
    tiles->column_pitch = along ? 1 : (int32_t)pitch;
    tiles->line_pitch = (int32_t)pitch;
    tiles->line_stride = stride;
    tiles->line_bits =
        (int32_t)ef_min(ef_bits_for(ef_divide_up(length * size, EF_VECTOR_BYTES)), block_bits);
    const int64_t elements = along ? places * pitch
                             : tiles->lines == EF_ONE_LINE
                                 ? ef_round_up(places, tiles->rows.value) * columns
                                 : columns * pitch;
    return elements * size + 2 * (int64_t)EF_VECTOR_BYTES;
}

static void find_span(const ef_loss_rows *rows, ef_loss_tiles *tiles) {
    ef_matrix logits = rows->logits;
    ef_extents extents = rows->extents;
    const int64_t size = ef_element_size(logits.dtype);
    tiles->lowest = (uintptr_t)logits.data;
    tiles->highest = tiles->lowest + (uintptr_t)(size - EF_VECTOR_BYTES + 1);
    for (int axis = 0; axis < EF_AXES; axis++) {
        const int64_t reach = (*ef_extent(&extents, axis) - 1) * *ef_stride(&logits, axis) * size;
        *(reach < 0 ? &tiles->lowest : &tiles->highest) += (uintptr_t)reach;
    }
}

static bool plan_tiles(const ef_cuda_device *device, const ef_loss_rows *rows, plan *chosen) {
    static ef_cuda_kernel kernels[][2] = {
        [EF_F32] = {KERNEL(tiles, f32), KERNEL(tiles, wide_f32)},
        [EF_BF16] = {KERNEL(tiles, bf16), KERNEL(tiles, wide_bf16)},
        [EF_F16] = {KERNEL(tiles, f16), KERNEL(tiles, wide_f16)}};
    const ef_extents extents = rows->extents;
    const ef_matrix logits = rows->logits;
    const ef_loss_rule *rule = &rows->tokens.rule;
    const int64_t size = ef_element_size(logits.dtype), row_bytes = extents.columns * size;
    const bool along = lie_along(rows);
    const bool across = logits.row_stride == 1 && extents.rows > 1 && extents.columns > 1;
    if (!(along ? row_bytes <= SHORT_ROW_BYTES : across) || !suit_tiles(rows)) return false;

    const bool aligned = ef_rows_are_aligned(along ? logits : ef_transposed(logits),
                                             (ef_extents){extents.batch, 2, 1});
    ef_loss_tiles *tiles = &chosen->parameters.tiles;
    *tiles = (ef_loss_tiles){.slack = aligned ? 0 : (int32_t)(EF_VECTOR_BYTES / size - 1),
                             .scale = (float)rule->outer_scale,
                             .has_terms = ef_present(rule->class_weights) || rule->smoothing > 0 ||
                                          rule->z_loss != 0};
    shape_tile(device, rows, along, tiles);
    find_span(rows, tiles);
    if (along && rows->dlogits.row_stride == extents.columns &&
        (logits.row_stride != extents.columns || is_skewed(rows)))
        tiles->columns_reciprocal = ef_small_divisor_of(extents.columns).reciprocal;

    /* A thread takes several tokens at once if there are enough, or else several threads take
     * one. */
    const int64_t tokens = (int64_t)tiles->batch * tiles->rows.value,
                  wide = EF_LOSS_WIDE_BYTES / size;
    const bool is_wide = tiles->lines == EF_LINE_PER_CLASS && aligned && extents.rows % wide == 0 &&
                         tokens >= wide << TILE_BLOCK_BITS;
    const int most_bits = tokens * row_bytes > TILE_BYTES ? EF_LOSS_TILE_BITS : TILE_BLOCK_BITS;
    const int bits = tiles->group_bits =
        (int)clamp(most_bits - ef_bits_for(tokens), 0, EF_WARP_BITS);
    const int block_bits = (int)ef_min(most_bits, bits + ef_bits_for(tokens));

    /* Every row group has a place in each of its turns, whether or not it has a token. */
    const int64_t places = ef_round_up(tokens, (is_wide ? wide : 1) << (block_bits - bits));
    const int64_t bytes = lay_out_tile(rows, along, places, block_bits, tiles);
    chosen->kernel = &kernels[logits.dtype][is_wide];
    chosen->grid =
        (ef_cuda_grid){.blocks = ef_divide_up(extents.batch, tiles->batch) * tiles->row_tiles.value,
                       .threads = 1 << block_bits,
                       .shared_bytes = (int32_t)bytes,
                       .pdl = true};
    return bytes <= MOST_SHARED_BYTES;
}

/* ---- Launching ------------------------------------------------------------------------------- */

static bool make_plan(ef_call *call, const ef_loss_rows *rows, plan *chosen) {
    const ef_cuda_device *device = ef_cuda_device_of(call);
    if (!are_plain(rows) ||
        !(plan_tiles(device, rows, chosen) || plan_streams(device, rows, chosen)))
        return false;
    chosen->parameters.plain =
        (ef_plain_rows){.rows = *rows, .sums_scores = ef_details_of(&rows->tokens).score_sum};
    return chosen->grid.blocks <= INT32_MAX;
}

bool ef_cuda_plain_cross_entropy(ef_call *call, const ef_loss_rows *rows) {
    plan chosen;
    if (!make_plan(call, rows, &chosen)) return false;
    ef_cuda_launch(call, chosen.kernel, chosen.grid, &chosen.parameters);
    return true;
}

static void add_up(ef_call *call, const ef_loss_total *total) {
    static ef_cuda_kernel kernel = {.image = &ef_image_rows_loss_partial_sums,
                                    .name = "ef_total_loss"};
    ef_cuda_launch(call, &kernel, ef_pdl_grid_for(1, EF_LOSS_LONE_THREADS), total);
}

static ef_partial_loss *take_tallies(ef_call *call, int64_t count) {
    return ef_take(call, count * (int64_t)sizeof(ef_partial_loss));
}

/* The sum of the labels' weights, in the workspace. */
static ef_matrix count_labels(ef_call *call, const ef_loss_rows *rows) {
    enum { THREAD_LABELS = 16 };
    static ef_cuda_kernel kernel = {.image = &ef_image_rows_loss_partial_sums,
                                    .name = "ef_count_labels"};
    const int64_t tokens = rows->extents.batch * rows->extents.rows;
    const int64_t blocks =
        ef_min(ef_divide_up(tokens, (int64_t)THREAD_LABELS * EF_LOSS_LONE_THREADS),
               ef_cuda_device_of(call)->multiprocessors);
    const ef_label_count count = {rows->tokens, tokens, ef_divisor_of(rows->extents.rows),
                                  take_tallies(call, blocks)};
    ef_cuda_launch(call, &kernel, ef_pdl_grid_for(blocks, EF_LOSS_LONE_THREADS), &count);
    float *weight = count.partials ? &count.partials->weight : NULL;
    if (blocks > 1) add_up(call, &(ef_loss_total){count.partials, blocks, .weight = weight});
    return (ef_matrix){.data = (char *)weight, .dtype = EF_F32};
}

bool ef_cuda_reduced_cross_entropy(ef_call *call, const ef_loss_rows *rows, bool averages) {
    plan chosen;
    if (!make_plan(call, rows, &chosen)) return false;
    const int64_t used = call->used;
    ef_plain_rows *plain = &chosen.parameters.plain;
    /* A gradient needs the divisor first. The loss alone can be divided at the end. */
    const bool counts_first = averages && ef_present(rows->dlogits);
    if (counts_first) plain->rows.tokens.rule.divisor = count_labels(call, rows);

    const ef_matrix loss = rows->tokens.vectors[EF_TOKEN_LOSS];
    plain->rows.tokens.vectors[EF_TOKEN_LOSS] = (ef_matrix){0};
    plain->result = (ef_loss_result){loss.data, loss.dtype, .divides = averages && !counts_first,
                                     .marks_empty = rows->tokens.rule.marks_empty};
    const bool needs_total = ef_present(loss) && chosen.grid.blocks > 1;
    if (needs_total) plain->partials = take_tallies(call, chosen.grid.blocks);
    ef_cuda_launch(call, chosen.kernel, chosen.grid, &chosen.parameters);
    if (needs_total)
        add_up(call,
               &(ef_loss_total){plain->partials, chosen.grid.blocks, .result = plain->result});
    call->used = used;
    return true;
}
