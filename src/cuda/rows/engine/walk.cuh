// The row engine's walk, for operations with several inputs and outputs, or with column sums. Rows
// are contiguous. A thread has the same two chunks of each of its rows, a piece, so all that
// belongs to a column stays in its registers. It writes only columns that it has read itself.
//
// A row that is too long for one block takes several turns, and is then read again in each pass.
//
// Rows are taken from the last to the first. The GEMM before has just written the last, so they are
// still in L2, and the GEMM after starts with the first.
#ifndef EF_CUDA_ROWS_ENGINE_WALK_CUH
#define EF_CUDA_ROWS_ENGINE_WALK_CUH

#include "cuda/rows/engine/access.cuh"

// A thread's way through its rows. The whole block must make the same calls. `Layout` gives the
// piece of a turn and a rank, and where a row lacks a column, its values are 0.
//
// Unless the blocks are `Persistent`, a grid mostly holds all rows. If they are, each row group has
// a named barrier, so that the groups drift apart and fill each other's waits.
template <typename OwnAccess, typename Layout, bool Persistent> struct RowWalk {
    using Access = OwnAccess;
    using Real = typename Access::Real;
    using Values = typename Access::Values;
    using Index = typename Access::Index;
    static constexpr int most_warps = EF_WALK_THREADS / warp_threads;
    const ef_row_walk &p;
    Layout layout;
    int rank, group;
    Index row; // negative once the row group has none left
    Piece<Index> piece;
    int own_slot, other_slot; // in exchange(), where the warps of a row trade their sums

    __device__ __forceinline__ RowWalk(const ef_row_walk &p, Layout layout)
        : p(p), layout(layout), rank(threadIdx.x & (1 << p.group_bits) - 1),
          group(threadIdx.x >> p.group_bits),
          row(Index(p.rows) - 1 - Index(blockIdx.x) * (blockDim.x >> p.group_bits) - group),
          piece(layout.template piece<Index>(0, rank)) {
        const int warps = 1 << p.group_bits >> 5, warp = threadIdx.x / warp_threads;
        own_slot = only_here(warp);
        other_slot = only_here(warp & -warps | rank & warps - 1);
        griddepcontrol_launch_and_wait();
    }

    __device__ __forceinline__ bool is_long() const { return Access::takes_long && p.turns > 1; }
    __device__ __forceinline__ bool has_row() const { return row >= 0; }

    // Calls visit() for each row. Row groups past the last one go through the motions, with no
    // columns.
    template <typename Visit> __device__ __forceinline__ void for_each_row(Visit visit) {
#pragma unroll 1
        do {
            if (!has_row()) piece.count[0] = piece.count[1] = 0;
            visit();
        } while ((Persistent || Access::takes_long) && (row -= Index(p.step)) + group >= 0);
    }

    template <typename Visit> __device__ __forceinline__ void for_each_turn(Visit visit) {
#pragma unroll 1
        for (Index turn = 0; turn < (Access::takes_long ? Index(p.turns) : 1); turn++) {
            if (is_long()) piece = layout.template piece<Index>(turn, rank);
            visit();
        }
    }

    // The same, but for values that a short row still has from an earlier pass.
    template <typename Reload, typename Visit>
    __device__ __forceinline__ void pass(Reload reload, Visit visit) {
        for_each_turn([&] {
            if (is_long()) reload();
            visit();
        });
    }

    // The thread's row, or the one so many rows later in the walk.
    __device__ __forceinline__ Line line(const ef_matrix &matrix, Index later = 0) const {
        return Access::advance({matrix.data, matrix.dtype}, row - later, matrix.row_stride);
    }

    __device__ __forceinline__ auto fetch(Line line) const { return Access::fetch(line, piece); }
    __device__ __forceinline__ Values load(Line line) const {
        return Access::decode(fetch(line), line.dtype);
    }
    __device__ __forceinline__ Values load_vector(const ef_matrix &vector) const {
        return load({vector.data, vector.dtype});
    }
    __device__ __forceinline__ void store(Line line, const Values &values) const {
        if (line.dtype) Access::store(line, piece, values);
    }

    __device__ __forceinline__ void prefetch(Line line) const {
        prefetch_piece<Access>(line, piece);
    }

    // The columns that the row lacks stay 0.
    __device__ __forceinline__ void subtract(Values &values, Real term) const {
#pragma unroll
        for (int i = 0; i < 2; i++)
#pragma unroll
            for (int j = 0; j < EF_CHUNK; j++)
                values.at[i][j] -= (Access::has_whole_chunks ? 0 : j) < piece.count[i] ? term : 0;
    }

    // Gives all the row's threads the sums of their values, over its number of columns. Two buffers
    // take turns, so that one barrier is enough.
    template <int Count> __device__ __forceinline__ void average(Real (&values)[Count]) {
        const int threads = 1 << p.group_bits;
        if (threads < warp_threads) {
            Lanes{threads}.add(values);
        } else {
#pragma unroll
            for (Real &value : values) value = sum_lanes(value);
        }
        if (threads > warp_threads) {
#pragma unroll
            for (int i = 0; i < Count; i++)
                if (rank % warp_threads == 0) exchange()[own_slot].at[i] = values[i];
            if constexpr (Persistent)
                bar_sync(1 + group, threads);
            else
                __syncthreads();
#pragma unroll
            for (int i = 0; i < Count; i++) values[i] = exchange()[other_slot].at[i];
            own_slot ^= most_warps, other_slot ^= most_warps;
            Lanes{threads / warp_threads}.add(values);
        }
#pragma unroll
        for (Real &value : values) value *= value_of<Real>(p.inverse_columns);
    }

    static __device__ __forceinline__ Packed<Real, 4> *exchange() {
        __shared__ Packed<Real, 4> slots[2 * most_warps];
        return slots;
    }

    // ---- Column sums. A thread adds each row's terms to its own, and the block stores them last.

    __device__ __forceinline__ bool wants_sums(int index) const { return p.partials[index].dtype; }

    __device__ __forceinline__ Line partials(int index) const {
        const ef_matrix &all = p.partials[index];
        return {all.data + blockIdx.x * all.row_stride * sizeof(Real),
                sizeof(Real) == 4 ? EF_F32 : EF_F64};
    }

    // After each turn. A long row has the block to itself, and its sums stay in memory.
    __device__ __forceinline__ void keep_sums(int index, Values &sums) const {
        if (!is_long() || !wants_sums(index)) return;
        if (row + p.step < p.rows)
            update(sums, load(partials(index)), [](Real a, Real b) { return a + b; });
        store(partials(index), sums);
        sums = {};
    }

    // Adds up the sums of the block's row groups, in their order.
    __device__ __forceinline__ void store_sums(int index, const Values &sums) const {
        extern __shared__ uint4 queued[]; // which is no longer needed
        if (is_long() || !wants_sums(index)) return;
        const auto handed = reinterpret_cast<Real(*)[EF_WALK_PIECE + 1]>(queued);
        cp_async_wait_all();
        __syncthreads();
#pragma unroll
        for (int i = 0; i < EF_WALK_PIECE; i++)
            handed[threadIdx.x][i] = sums.at[i / EF_CHUNK][i % EF_CHUNK];
        __syncthreads();
#pragma unroll 1
        for (unsigned item = threadIdx.x; item < EF_WALK_PIECE << p.group_bits;
             item += blockDim.x) {
            const unsigned owner = item / EF_WALK_PIECE, i = item % EF_WALK_PIECE;
            Real total = 0;
#pragma unroll 4
            for (unsigned thread = owner; thread < blockDim.x; thread += 1 << p.group_bits)
                total += handed[thread][i];
            const Piece<Index> owned = layout.template piece<Index>(0, owner);
            const bool is_second = i >= EF_CHUNK;
            if (int(i % EF_CHUNK) < (is_second ? owned.count[1] : owned.count[0]))
                reinterpret_cast<Real *>(
                    partials(index)
                        .data)[(is_second ? owned.first[1] : owned.first[0]) + i % EF_CHUNK] =
                    total;
        }
    }
};

// A kernel's argument is its walk, followed by the operation's own options.
template <typename Options> struct WalkArguments {
    ef_row_walk walk;
    Options options;
};

#define WALK_KERNEL(name, blocks, Options, ...)                                                    \
    extern "C" __global__ void __launch_bounds__(EF_WALK_THREADS, blocks)                          \
        name(const __grid_constant__ WalkArguments<Options> all) {                                 \
        __VA_ARGS__(all.walk, all.options);                                                        \
    }

// These two define the kernels that EF_WALK_KERNELS names, for a function template
// run<Access, Variant>(walk, options). Only typed kernels are built for a variant.
#define TYPED_WALK_KERNELS(name, blocks, run, Options, variant)                                    \
    WALK_KERNEL(name##_bf16, blocks, Options, run<AlignedAccess<__nv_bfloat16>, variant>)          \
    WALK_KERNEL(name##_f16, blocks, Options, run<AlignedAccess<__half>, variant>)
#define GENERAL_WALK_KERNELS(name, blocks, run, Options)                                           \
    WALK_KERNEL(name##_aligned, blocks, Options, run<AlignedAccess<void>>)                         \
    WALK_KERNEL(name##_any, 1, Options, run<AnyAccess<float>>)                                     \
    WALK_KERNEL(name##_f64, 1, Options, run<AnyAccess<double>>)

#endif
