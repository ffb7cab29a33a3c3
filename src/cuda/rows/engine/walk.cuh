// The row engine's walk, for operations with several inputs and outputs, or with column sums. Rows
// are contiguous. A thread has the same two chunks of each of its rows, a piece, so all that
// belongs to a column stays in its registers. It writes only columns that it has read itself.
//
// A row that is too long for one block takes several turns, and is then read again in each pass.
#ifndef EF_CUDA_ROWS_ENGINE_WALK_CUH
#define EF_CUDA_ROWS_ENGINE_WALK_CUH

#include "cuda/common/indices.cuh"
#include "cuda/common/operands.cuh"
#include "cuda/rows/engine/walk_parameters.h"

// A row of an operand, which is absent if its dtype is 0.
struct Line {
    char *data;
    ef_dtype dtype;
};

// Chunk i has count[i] columns from first[i] on.
template <typename Index> struct Piece {
    Index first[2];
    int count[2];
};

template <typename Index> __device__ __forceinline__ int chunk_columns(Index left) {
    return max(min(left, Index(EF_CHUNK)), Index(0));
}

// Aligned and whole chunks of a 16-bit `Element` or, if that is void, of each line's own dtype. A
// fetch only loads, so that those of several lines are in flight together. At the speed of memory
// a piece has about 250 instructions, so indices have 32 bits, and with an `Element` an operation
// leaves out its rarer options.
template <typename Element> struct AlignedAccess {
    using Real = float;
    using Index = int;
    using Values = Fragment<float, 2, EF_CHUNK>;
    static constexpr bool takes_any = false, is_typed = !std::is_void_v<Element>;
    struct Fetched {
        uint4 vectors[2][is_typed ? 1 : 2];
    };

    static __device__ __forceinline__ Line advance(Line line, int count, int stride = 1) {
        return {advanced(line.data, count, stride * (is_typed || line.dtype != EF_F32 ? 2 : 4)),
                line.dtype};
    }

    template <typename Visit>
    static __device__ __forceinline__ void with_type(ef_dtype dtype, Visit visit) {
        if constexpr (is_typed)
            visit(Element());
        else
            with_element(dtype, visit);
    }

    static __device__ __forceinline__ Fetched fetch(Line line, const Piece<int> &piece) {
        Fetched fetched = {};
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const uint4 *source =
                reinterpret_cast<const uint4 *>(advance(line, piece.first[i]).data);
            ld_global_if(line.dtype && piece.count[i], fetched.vectors[i][0], source);
            if constexpr (!is_typed)
                ld_global_if(line.dtype == EF_F32 && piece.count[i], fetched.vectors[i][1],
                             source + 1);
        }
        return fetched;
    }

    static __device__ __forceinline__ Values decode(const Fetched &fetched, ef_dtype dtype) {
        Values values;
        with_type(dtype, [&](auto element) {
#pragma unroll
            for (int i = 0; i < 2; i++) {
                Vector<decltype(element), EF_CHUNK> chunk;
                memcpy(&chunk, fetched.vectors[i], sizeof chunk);
#pragma unroll
                for (int j = 0; j < EF_CHUNK; j++) values.at[i][j] = chunk[j];
            }
        });
        return values;
    }

    static __device__ __forceinline__ void store(Line line, const Piece<int> &piece,
                                                 const Values &values) {
        with_type(line.dtype, [&](auto element) {
            using Stored = decltype(element);
#pragma unroll
            for (int i = 0; i < 2; i++) {
                const auto rounded = Vector<Stored, EF_CHUNK>::rounding(values.at[i]);
                Stored *const target =
                    advanced(reinterpret_cast<Stored *>(line.data), piece.first[i], sizeof(Stored));
                if (piece.count[i]) rounded.store(target);
            }
        });
    }
};

// Any alignment and length.
template <typename OwnReal> struct AnyAccess {
    using Real = OwnReal;
    using Index = int64_t;
    using Values = Fragment<Real, 2, EF_CHUNK>;
    using Fetched = Values;
    static constexpr bool takes_any = true, is_typed = false;

    static __device__ __forceinline__ Line advance(Line line, int64_t count, int64_t stride = 1) {
        return {line.data + count * stride * element_size(line.dtype), line.dtype};
    }

    template <typename Visit>
    static __device__ __forceinline__ void with_type(ef_dtype dtype, Visit visit) {
        if constexpr (sizeof(Real) == 8)
            visit(double());
        else
            with_element(dtype, visit);
    }

    template <typename Index, typename Visit>
    static __device__ __forceinline__ void for_each(Line line, const Piece<Index> &piece,
                                                    Visit visit) {
        with_type(line.dtype, [&](auto element) {
#pragma unroll
            for (int i = 0; i < 2; i++) {
                auto *const chunk =
                    reinterpret_cast<decltype(element) *>(line.data) + piece.first[i];
                const int count = only_here(piece.count[i]);
#pragma unroll
                for (int j = 0; j < EF_CHUNK; j++)
                    if (j < count) visit(i, j, chunk[j]);
            }
        });
    }

    static __device__ __forceinline__ Values fetch(Line line, const Piece<int64_t> &piece) {
        Values values = {};
        if (line.dtype)
            for_each(line, piece,
                     [&](int i, int j, auto element) { values.at[i][j] = widen<Real>(element); });
        return values;
    }

    static __device__ __forceinline__ Values decode(const Values &values, ef_dtype) {
        return values;
    }

    static __device__ __forceinline__ void store(Line line, const Piece<int64_t> &piece,
                                                 const Values &values) {
        for_each(line, piece, [&](int i, int j, auto &element) {
            element = narrow<std::decay_t<decltype(element)>>(values.at[i][j]);
        });
    }
};

// A thread's way through its rows. The whole block must make the same calls. `Layout` gives the
// piece of a turn and a rank, and where a row lacks a column, its values are 0.
template <typename OwnAccess, typename Layout> struct RowWalk {
    using Access = OwnAccess;
    using Real = typename Access::Real;
    using Values = typename Access::Values;
    using Index = typename Access::Index;
    const ef_row_walk &p;
    Layout layout;
    int rank, group;
    Index row;
    Piece<Index> piece;
    int reductions = 0;

    __device__ __forceinline__ RowWalk(const ef_row_walk &p, Layout layout)
        : p(p), layout(layout), rank(threadIdx.x & (1 << p.group_bits) - 1),
          group(threadIdx.x >> p.group_bits) {}

    __device__ __forceinline__ bool is_long() const { return Access::takes_any && p.turns > 1; }
    __device__ __forceinline__ bool has_row() const { return row < Index(p.rows); }

    // Calls visit() for each row. Row groups past the last one go through the motions, with no
    // columns. Unless the blocks are `Persistent`, a grid mostly holds all rows.
    template <bool Persistent, typename Visit>
    __device__ __forceinline__ void for_each_row(Visit visit) {
        piece = layout.template piece<Index>(0, rank);
        Index first = Index(blockIdx.x) * (blockDim.x >> p.group_bits);
        griddepcontrol_launch_and_wait();
#pragma unroll 1
        do {
            row = first + group;
            if (!has_row()) piece.count[0] = piece.count[1] = 0;
            visit();
        } while ((Persistent || Access::takes_any) && (first += Index(p.step)) < Index(p.rows));
    }

    template <typename Visit> __device__ __forceinline__ void for_each_turn(Visit visit) {
#pragma unroll 1
        for (int64_t turn = 0; turn < (Access::takes_any ? p.turns : 1); turn++) {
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

    __device__ __forceinline__ Line line(const ef_matrix &matrix, bool is_ahead = false) const {
        return Access::advance({matrix.data, matrix.dtype}, row + is_ahead * Index(p.ahead),
                               matrix.row_stride);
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

    // Too few threads fit to keep memory busy with their own loads, so they also ask L2 for later
    // rows.
    __device__ __forceinline__ bool prefetches() const {
        return row + Index(p.ahead) < Index(p.rows);
    }
    __device__ __forceinline__ void prefetch(Line line) const {
#pragma unroll
        for (int i = 0; i < 2; i++)
            if (line.dtype && piece.count[i])
                prefetch_l2(Access::advance(line, piece.first[i]).data);
    }

    __device__ __forceinline__ void clear_missing(Values &values) const {
        if (piece.count[0] + piece.count[1] == EF_WALK_PIECE) return;
#pragma unroll
        for (int i = 0; i < EF_WALK_PIECE; i++)
            if (i % EF_CHUNK >= piece.count[i / EF_CHUNK])
                values.at[i / EF_CHUNK][i % EF_CHUNK] = 0;
    }

    // Gives all the row's threads the sums of their values, over its number of columns. Two buffers
    // take turns, so that one barrier is enough.
    template <int Count> __device__ __forceinline__ void average(Real (&values)[Count]) {
        const int threads = 1 << p.group_bits;
#pragma unroll
        for (int distance = 1; distance < warp_threads && distance < threads; distance *= 2)
#pragma unroll
            for (Real &value : values) value += shuffle_xor(value, distance);
        if (threads > warp_threads) {
            Real(*const of_warps)[EF_WALK_THREADS / warp_threads] = buffer(reductions++ & 1);
            const int warps = threads / unsigned(warp_threads), warp = threadIdx.x / warp_threads;
#pragma unroll
            for (int i = 0; i < Count; i++)
                if (threadIdx.x % warp_threads == 0) of_warps[i][warp] = values[i];
            __syncthreads();
#pragma unroll
            for (int i = 0; i < Count; i++)
                values[i] = of_warps[i][warp & -warps | threadIdx.x & warps - 1];
            Lanes{warps}.add(values);
        }
#pragma unroll
        for (Real &value : values) value *= value_of<Real>(p.inverse_columns);
    }

    static __device__ __forceinline__ auto buffer(int index) {
        constexpr int most_values = 3;
        __shared__ Real buffers[2][most_values][EF_WALK_THREADS / warp_threads];
        return buffers[index];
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
        if (row >= p.step)
            update(sums, load(partials(index)), [](Real a, Real b) { return a + b; });
        store(partials(index), sums);
        sums = {};
    }

    // The upper half of the row groups hands its sums to the lower, until one is left.
    __device__ __forceinline__ void store_sums(int index, Values sums) {
        __shared__ Real handed[EF_WALK_PIECE][EF_WALK_THREADS / 2];
        if (is_long() || !wants_sums(index)) return;
        Real *const own = &sums.at[0][0];
#pragma unroll 1
        for (unsigned half = blockDim.x / 2; half >> p.group_bits; half /= 2) {
            __syncthreads(); // the last ones have been taken
#pragma unroll
            for (int i = 0; i < EF_WALK_PIECE; i++)
                if (threadIdx.x - half < half) handed[i][threadIdx.x - half] = own[i];
            __syncthreads();
#pragma unroll
            for (int i = 0; i < EF_WALK_PIECE; i++)
                if (threadIdx.x < half) own[i] += handed[i][threadIdx.x];
        }
        piece = layout.template piece<Index>(0, rank);
        if (group == 0)
            std::conditional_t<Access::takes_any, Access, AlignedAccess<void>>::store(
                partials(index), piece, sums);
    }
};

// A kernel's argument is its walk, followed by the operation's own options.
template <typename Options> struct WalkArguments {
    ef_row_walk walk;
    Options options;
};

#define WALK_KERNEL(name, blocks, run, Options, Access)                                            \
    extern "C" __global__ void __launch_bounds__(EF_WALK_THREADS, blocks)                          \
        name(const __grid_constant__ WalkArguments<Options> all) {                                 \
        run<Access>(all.walk, all.options);                                                        \
    }

// Defines the kernels that EF_WALK_KERNELS names, for a function template run<Access>(walk,
// options).
#define WALK_KERNELS(name, blocks, run, Options)                                                   \
    WALK_KERNEL(name##_bf16, blocks, run, Options, AlignedAccess<__nv_bfloat16>)                   \
    WALK_KERNEL(name##_f16, blocks, run, Options, AlignedAccess<__half>)                           \
    WALK_KERNEL(name##_aligned, blocks, run, Options, AlignedAccess<void>)                         \
    WALK_KERNEL(name##_any, 1, run, Options, AnyAccess<float>)                                     \
    WALK_KERNEL(name##_f64, 1, run, Options, AnyAccess<double>)

#endif
