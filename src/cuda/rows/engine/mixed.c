#include "cuda/rows/engine/mixed.h"

#include "cuda/runtime/context.h"

enum {
    LEAST_COLUMNS = 64,       /* for each input; shorter rows are faster as tiles */
    SHORT_COLUMNS = 768,      /* up to here a row group is a part of a warp */
    LEAST_LANE_BITS = 2,      /* a lane for each slot up to the result's */
    SHORT_BLOCK_THREADS = 64, /* in a block of several rows */
    PART_WARPS = 4,           /* unless a cluster would have too many blocks */
    RESIDENT_WARPS = 32,
    LONGEST_RUN = 16,
    /* A second turn repays a thread's set-up, unless it then has more shared memory than this, and
     * too few threads fit. */
    SHORT_THREAD_BYTES = 200,
    LONG_THREAD_BYTES = 256,
};

enum { INPUT_SLOTS = 4 };
static const int input_slots[INPUT_SLOTS] = {EF_ROW_X, EF_ROW_BIAS, EF_ROW_MASK, EF_ROW_X2};

/* Whether the rows are dense, and a tile could not copy them. No address has a say in this, since
 * the tiles may need workspace. */
static bool are_mixed(const ef_row_parameters *parameters) {
    const ef_matrix *operands = parameters->operands.at, x = operands[EF_ROW_X];
    bool mixed = parameters->transforms_x || parameters->masks_result;
    for (int i = 0; i <= INPUT_SLOTS; i++) {
        const ef_matrix own = operands[i < INPUT_SLOTS ? input_slots[i] : EF_ROW_RESULT];
        if (!ef_present(own)) continue;
        if (own.column_stride != 1) return false;
        const int64_t skew = (own.row_stride ^ x.row_stride) | (own.batch_stride ^ x.batch_stride);
        mixed = mixed || own.dtype != x.dtype || skew * ef_element_size(x.dtype) % EF_VECTOR_BYTES;
    }
    return mixed;
}

/* A bias or a mask with rows of its own is mostly shared by the batch, and too large for L2. So
 * all batch entries use a few of its rows before any goes on. */
static int64_t choose_run(const ef_row_parameters *parameters) {
    const ef_matrix *operands = parameters->operands.at;
    const int64_t rows = parameters->extents.rows;
    const bool varies = operands[EF_ROW_BIAS].row_stride || operands[EF_ROW_MASK].row_stride;
    return varies ? ef_alignment(rows, LONGEST_RUN) : rows;
}

/* How a row is split among threads. A piece is what its lanes in one warp hold at a time. */
typedef struct row_split {
    int lane_bits;
    int64_t piece, length; /* in elements: of a piece, and of a block's part of the row */
    int64_t warps, rows;   /* of a row group, and of a block */
} row_split;

static row_split split_short_rows(int64_t columns, int64_t held, int64_t column_bytes) {
    const int64_t turns = 2 * held * column_bytes <= SHORT_THREAD_BYTES ? 2 : 1;
    const int wanted = ef_bits_for(ef_divide_up(columns, turns * held));
    const int bits = (int)ef_min(ef_max(wanted, LEAST_LANE_BITS), EF_WARP_BITS - 1);
    return (row_split){bits, held << bits, columns, 1, SHORT_BLOCK_THREADS >> bits};
}

static row_split split_long_rows(const ef_cuda_device *device, ef_extents extents, int64_t held,
                                 int64_t column_bytes) {
    const int64_t piece = held << EF_WARP_BITS, pieces = ef_divide_up(extents.columns, piece);
    const bool fills_gpu = ef_times(extents.batch * extents.rows, pieces) >
                           (int64_t)RESIDENT_WARPS * device->multiprocessors;
    const int64_t turns = fills_gpu && 2 * held * column_bytes <= LONG_THREAD_BYTES ? 2 : 1;

    /* A block takes half as much again rather than form a cluster. */
    const int64_t wanted = PART_WARPS * turns;
    const int64_t parts = 2 * pieces <= 3 * wanted
                              ? 1
                              : ef_min(ef_divide_up(pieces, wanted), device->largest_cluster);
    const int64_t own = ef_divide_up(pieces, parts);
    const int64_t least_turns = ef_divide_up(own, EF_ROW_MIXED_THREADS >> EF_WARP_BITS);
    const int64_t warps = ef_divide_up(own, ef_max(turns, least_turns));
    return (row_split){EF_WARP_BITS, piece, ef_min(own * piece, extents.columns), warps,
                       warps > 1 || parts > 1 ? 1 : SHORT_BLOCK_THREADS >> EF_WARP_BITS};
}

/* Gives each input its room in a row's buffer. Returns the bytes that its threads may read. */
static int64_t lay_out_line(const row_split *split, ef_mixed_layout *mixed) {
    int64_t used = 0, reach = 0;
    for (int i = 0; i < INPUT_SLOTS; i++) {
        const int64_t size = mixed->sizes[input_slots[i]];
        if (!size) continue;
        mixed->rooms[input_slots[i]] = (int32_t)used;
        reach = ef_max(reach,
                       used + (ef_round_up(split->length, split->piece) + EF_SECTOR_BYTES) * size);
        used += ef_round_up(split->length * size, EF_VECTOR_BYTES) + EF_VECTOR_BYTES;
    }
    /* The rows of a warp start in different banks. */
    mixed->line_bytes = (int32_t)ef_congruent(
        used, (int64_t)sizeof(uint16_t) << (EF_ROW_MIXED_BITS + split->lane_bits), EF_BANK_BYTES);
    return reach;
}

bool ef_plan_mixed_rows(const ef_call *call, ef_row_parameters *parameters, int inputs,
                        ef_cuda_grid *grid) {
    const ef_extents extents = parameters->extents;
    const ef_matrix *operands = parameters->operands.at;
    if (parameters->add || extents.columns < (int64_t)LEAST_COLUMNS * inputs ||
        extents.columns > INT32_MAX / 16 || !parameters->reduces || !are_mixed(parameters))
        return false;
    ef_mixed_layout mixed = {.run = ef_divisor_of(choose_run(parameters)),
                             .batch = ef_divisor_of(extents.batch)};
    for (int slot = 0; slot < EF_TABLE_SLOTS; slot++)
        mixed.sizes[slot] = (int32_t)ef_element_size(operands[slot].dtype);
    int64_t column_bytes = 0;
    for (int i = 0; i < INPUT_SLOTS; i++) column_bytes += mixed.sizes[input_slots[i]];

    const int64_t held = EF_ROW_HELD / inputs, work_items = extents.batch * extents.rows;
    const row_split split =
        extents.columns <= SHORT_COLUMNS
            ? split_short_rows(extents.columns, held, column_bytes)
            : split_long_rows(ef_cuda_device_of(call), extents, held, column_bytes);
    const int64_t parts = ef_divide_up(extents.columns, split.length);
    const int64_t reach = lay_out_line(&split, &mixed);
    const int64_t sums_at = (split.rows - 1) * mixed.line_bytes + reach;
    const int64_t shared_bytes = sums_at + parts * split.warps * 2 * (int64_t)sizeof(float);
    const int64_t blocks = ef_times(ef_divide_up(work_items, split.rows), parts);
    if (shared_bytes > EF_ROW_SHARED_BYTES || blocks > INT32_MAX / split.rows) return false;

    for (int i = 0; i < INPUT_SLOTS; i++)
        if (ef_present(operands[input_slots[i]])) ef_find_end(parameters, input_slots[i], extents);
    mixed.warps = (int32_t)split.warps;
    parameters->mixed = mixed;
    parameters->layout.length = (int32_t)split.length;
    parameters->mapping.group_bits = split.lane_bits;
    parameters->mapping.rows = (int32_t)split.rows;
    parameters->work_items = work_items;
    parameters->threads = (int32_t)(split.rows * split.warps << split.lane_bits);
    parameters->parts = ef_divisor_of(parts);
    parameters->block_sums_at = (int32_t)sums_at;
    *grid = ef_pdl_grid_for(blocks, parameters->threads);
    grid->shared_bytes = (int32_t)shared_bytes;
    if (parts > 1) {
        parameters->cross_cta = EF_CROSS_CTA_CLUSTER;
        grid->cluster = (int32_t)parts;
    }
    return true;
}
