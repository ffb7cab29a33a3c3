// Moves rows between the tokens and their places in an order; see ef_row_move. The grid's warps are
// shared out evenly, so that a few rows take a few warps each.
#ifndef EF_CUDA_ROWS_LOSS_MOVE_ROWS_CUH
#define EF_CUDA_ROWS_LOSS_MOVE_ROWS_CUH

#include "cuda/common/alarm.cuh"
#include "cuda/common/operands.cuh"
#include "cuda/rows/loss/scores.cuh"

using Chunk = Fragment<ef_real, 1, EF_CHUNK>;

// Calls visit(place) for each of this lane's chunks of a row that so many warps share.
template <typename Visit>
__device__ __forceinline__ void for_each_chunk(int64_t columns, Visit visit, unsigned warp = 0,
                                               unsigned warps = 1) {
#pragma unroll 1
    for (int64_t column = (warp * warp_threads + threadIdx.x % warp_threads) * EF_CHUNK;
         column < columns; column += warps * warp_threads * EF_CHUNK)
        visit(Place{0, 0, column, 0, 1, int(min(columns - column, int64_t(EF_CHUNK)))});
}

__device__ __forceinline__ void add_chunk(const ef_matrix &row, const Place &place, ef_real factor,
                                          Chunk &values) {
    Chunk added;
    load_fragment(row, place, added);
    update(values, added, [=](ef_real value, ef_real term) { return value + factor * term; });
}

// What a row of dx lacks, by ef_target_residuals.
struct TargetTerm {
    ef_real residual = 0, divisor = 1;
    ef_matrix weight = {};

    __device__ __forceinline__ TargetTerm(const ef_target_residuals &all, int64_t row,
                                          int64_t token) {
        if (!all.residuals.dtype || (residual = ef_real_at(&all.residuals, row)) == 0) return;
        const uint64_t column =
            ef_whole_at(&all.labels, token * all.labels.row_stride) - uint64_t(all.first_class);
        const bool exists = column < all.classes; // unless the label is not the forward's
        weight = row_of(all.weight, exists ? column : 0);
        if (!exists)
            residual = NAN;
        else if (all.d.dtype)
            divisor += residual / load_element<ef_real>(all.d.data, all.d.dtype,
                                                        row * all.d.row_stride + column);
    }
};

__device__ __forceinline__ void move_rows(const ef_row_move &move) {
    constexpr unsigned block_warps = EF_LOSS_THREADS / warp_threads;
    const unsigned warp = blockIdx.x * block_warps + threadIdx.x / warp_threads;
    const unsigned row_warps = gridDim.x * block_warps / unsigned(move.rows);
    const int64_t i = warp / row_warps;
    griddepcontrol_launch_and_wait();
    if (blockIdx.x == 0 && threadIdx.x == 0 && move.live)
        *move.live =
            clamp_count(max(*move.all_live - move.first_row, int64_t(EF_LIVE_ROWS)), move.rows);
    if (i >= move.rows) return;
    int64_t token = ef_moved_token(&move, i);
    const bool is_bad = move.lookup.indices.dtype && uint64_t(token) >= move.lookup.limit;
    if (is_bad) {
        raise_alarm(move.lookup.alarm, EF_BAD_LABEL, "every index is a row of its embedding");
        token = -1;
    }
    if (token < 0 ? move.scatters : move.only_clears) return;
    const ef_matrix source =
        token < 0 ? ef_matrix{} : row_of(move.source, move.scatters ? i : token);
    const ef_matrix destination = row_of(move.destination, move.scatters ? token : i);
    const TargetTerm target(move.target, i, token);
    const ef_real own = is_bad ? NAN : token < 0 ? 0 : ef_row_scale(&move, i) / target.divisor;
    const ef_real upstream =
        token < 0 ? 0 : ef_token_scale(&move, i) / (move.unit ? *move.unit : 1);

    for_each_chunk(
        move.columns,
        [&](const Place &place) {
            Chunk values;
            update(values, [](ef_real) { return 1; });
            if (source.dtype) load_fragment(source, place, values);
            if (target.residual != 0) add_chunk(target.weight, place, target.residual, values);
            update(values, [=](ef_real value) { return value * own * upstream; });
            if (move.add) add_chunk(destination, place, 1, values);
            store_fragment(destination, place, values);
        },
        warp % row_warps, row_warps);
}

#endif
