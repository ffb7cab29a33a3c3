// The shape of a tile, which tiles a block takes, and what an epilogue knows of its tile.
#ifndef EF_CUDA_GEMM_SM90_TILE_CUH
#define EF_CUDA_GEMM_SM90_TILE_CUH

#include "cuda/gemm/sm90/parameters.h"
#include "cuda/ptx/wgmma.cuh"

// The two multiplying warpgroups share a 256-wide tile, which moves the fewest operand bytes but
// leaves the tensor cores idle during its epilogue. Narrower tiles they take in turns, so that one
// multiplies while the other finishes.
template <int Rows, int Columns, bool Elastic> struct Tile {
    static constexpr bool elastic = Elastic; // Columns is only the most that it has
    static constexpr int rows = Rows, columns = Columns;
    static constexpr int least_width = Elastic ? EF_HOPPER_LEAST_WIDTH(Rows, Columns) : Columns;
    static constexpr bool shared = Columns == 256;
    static constexpr int blocks = shared ? 1 : Rows / 64; // of 64 rows, for each warpgroup
    static constexpr int registers = Columns / 2;         // for each block
    // The columns that a warp stages at once on their way out.
    static constexpr int span = Columns == 192 ? 192 : 128;
    using Accumulators = float[blocks][registers];

    static __device__ __forceinline__ int width(const ef_hopper_parameters &parameters) {
        const int width = Elastic ? parameters.schedule.width : Columns;
        __builtin_assume(width >= least_width);
        return width;
    }
    // The column after the last of a tile that starts at `first`.
    static __device__ __forceinline__ int end(const ef_hopper_parameters &parameters, int first) {
        return Elastic ? min(first + width(parameters), parameters.columns) : parameters.columns;
    }
};

__device__ __forceinline__ ef_hopper_divisor divisor_of(unsigned value) {
    return {value, UINT32_MAX / max(value, 1)};
}

// The schedule for the rows and the depth that the device says are live. The whole warp calls it.
template <typename Tile>
__device__ __forceinline__ ef_hopper_schedule live_part(ef_hopper_schedule schedule) {
    // The shuffle keeps the count, and so the loops that it bounds, in uniform registers.
    const auto read = [](const int32_t *count) {
        return unsigned(max(__shfl_sync(~0u, *count, 0), 0));
    };
    if (schedule.live_rows) {
        const unsigned tiles = (read(schedule.live_rows) + Tile::rows - 1) / Tile::rows;
        const int stacks =
            min((tiles + schedule.cluster - 1) / schedule.cluster, schedule.row_stacks);
        schedule.count = unsigned(schedule.count) / schedule.row_stacks * stacks;
        schedule.row_stacks = stacks;
        schedule.per_matrix = divisor_of(stacks * schedule.column_tiles);
    }
    if (schedule.live_k) {
        const unsigned steps = (read(schedule.live_k) + EF_HOPPER_SLAB - 1) / EF_HOPPER_SLAB;
        schedule.total_steps = min(steps, schedule.total_steps);
        const unsigned ranges = schedule.splits * schedule.team;
        schedule.steps = max((schedule.total_steps + ranges - 1) / ranges, 1);
    }
    return schedule;
}

struct Work {
    int batch, row_stack, column_tile;
};

// Returns the quotient of a number below 2^31, and leaves the remainder in its place.
__device__ __forceinline__ unsigned take_quotient(unsigned &number, ef_hopper_divisor divisor) {
    unsigned quotient = __umulhi(number, divisor.inverse);
    number -= quotient * divisor.value;
    if (number >= divisor.value) quotient++, number -= divisor.value;
    return quotient;
}

__device__ __forceinline__ Work locate(const ef_hopper_schedule &schedule, unsigned index) {
    const unsigned batch = take_quotient(index, schedule.per_matrix);
    const unsigned band = take_quotient(index, schedule.per_band), top = band * schedule.band.value;
    ef_hopper_divisor height = schedule.band;
    if (schedule.row_stacks - top < height.value) height = divisor_of(schedule.row_stacks - top);
    const unsigned column = take_quotient(index, height);
    // Every other band runs backwards, and so starts on the columns of B that are still in L2.
    return {int(batch), int(top + index),
            int(band % 2 ? schedule.column_tiles - 1 - column : column)};
}

// One warpgroup's part of one tile. Its first row may lie beyond the matrix.
struct Site {
    int batch, row, column, column_tile;
    int group, warp, lane; // this thread's warpgroup (0 or 1), its warp in that, and its lane
    char *staging;         // the warp's own: 16 rows of Tile::span 16-bit elements
    float *vectors;        // the warpgroup's own

    // The first of the warp's 16 rows in a block, from the site's first.
    __device__ __forceinline__ int warp_row(int block) const { return 64 * block + 16 * warp; }
    // The thread holds two rows of each block; this is the one with the given index among them all.
    __device__ __forceinline__ int thread_row(int index) const {
        return warp_row(index / 2) + 8 * (index % 2) + lane / 4;
    }
    // The thread holds this column and the next of every eight.
    __device__ __forceinline__ int thread_column() const { return 2 * (lane % 4); }
};

// Calls visit(value, row index, column offset) on each accumulator. The row index is as for
// Site::thread_row, and the offset counts from Site::thread_column. Slabs from `width` on are
// skipped.
template <int Blocks, int Registers, typename Visit>
__device__ __forceinline__ void for_each(float (&accumulators)[Blocks][Registers], Visit visit,
                                         int width = 2 * Registers) {
#pragma unroll
    for (int i = 0; i < Registers; i++) {
        if (i > 0 && 2 * i % EF_HOPPER_SLAB == 0 && 2 * i >= width) break;
#pragma unroll
        for (int block = 0; block < Blocks; block++)
            visit(accumulators[block][i], 2 * block + i / 2 % 2, 8 * (i / 4) + i % 2);
    }
}

#endif
