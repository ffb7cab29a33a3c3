// How a thread of a walk reads and writes its piece of a row: two chunks, the same in every row.
#ifndef EF_CUDA_ROWS_ENGINE_ACCESS_CUH
#define EF_CUDA_ROWS_ENGINE_ACCESS_CUH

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
    static constexpr bool has_whole_chunks = true, takes_long = false,
                          is_typed = !std::is_void_v<Element>;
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

// The same for rows that take several turns.
struct LongAccess : AlignedAccess<void> {
    static constexpr bool takes_long = true;
};

// Any alignment and length.
template <typename OwnReal> struct AnyAccess {
    using Real = OwnReal;
    using Index = int64_t;
    using Values = Fragment<Real, 2, EF_CHUNK>;
    using Fetched = Values;
    static constexpr bool has_whole_chunks = false, takes_long = true, is_typed = false;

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

template <typename Access>
__device__ __forceinline__ void prefetch_piece(Line line,
                                               const Piece<typename Access::Index> &piece) {
#pragma unroll
    for (int i = 0; i < 2; i++)
        if (line.dtype && piece.count[i]) prefetch_l2(Access::advance(line, piece.first[i]).data);
}

// The inputs of a thread's next few steps, on their way into shared memory by cp.async. Too few
// threads fit an SM to keep memory busy with loads into registers. Each takes only what it has
// requested itself, so there is no barrier.
template <typename Access, int Inputs, bool = Access::takes_long> struct InputQueue {
    using Fetched = typename Access::Fetched;
    using OwnPiece = Piece<typename Access::Index>;
    static constexpr int vectors = sizeof(Fetched) / sizeof(uint4) / 2; // of a chunk
    static constexpr int vector_bytes = warp_threads * sizeof(uint4);   // of all lanes
    static constexpr int step_bytes = Inputs * 2 * vectors * vector_bytes;
    static constexpr int depth = EF_WALK_SHARED_BYTES * warp_threads / step_bytes;
    uint32_t first, slot;

    __device__ __forceinline__ InputQueue() {
        extern __shared__ uint4 queued[];
        first = slot = only_here(shared_address(queued + threadIdx.x % warp_threads) +
                                 threadIdx.x / warp_threads * depth * step_bytes);
    }

    __device__ __forceinline__ uint32_t place(int input, int chunk, int vector) const {
        return slot + ((input * 2 + chunk) * vectors + vector) * vector_bytes;
    }

    // What is missing arrives as zeros.
    __device__ __forceinline__ void request(int input, Line line, const OwnPiece &piece,
                                            bool exists) const {
        if (!line.dtype) return;
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const char *source = Access::advance(line, piece.first[i]).data;
            const bool copies = exists && piece.count[i];
            if (vectors > 1 && line.dtype == EF_F32) {
                cp_async_ca_zfill(place(input, i, 0), source, copies);
                cp_async_ca_zfill(place(input, i, 1), source + sizeof(uint4), copies);
            } else {
                cp_async_zfill(place(input, i, 0), source, copies);
            }
        }
    }

    // This step's `line`, which is present. It was requested `depth` steps ago.
    __device__ __forceinline__ Fetched take(int input, Line line, const OwnPiece &) const {
        Fetched fetched = {};
#pragma unroll
        for (int i = 0; i < 2; i++) {
            fetched.vectors[i][0] = ld_shared_v4(place(input, i, 0));
            if constexpr (vectors > 1)
                if (line.dtype == EF_F32) fetched.vectors[i][1] = ld_shared_v4(place(input, i, 1));
        }
        return fetched;
    }

    // Ends a step, and waits for the inputs of the next.
    __device__ __forceinline__ void advance() {
        cp_async_commit();
        if (depth > 1) slot = slot == first + (depth - 1) * step_bytes ? first : slot + step_bytes;
        cp_async_wait_group<depth - 1>();
    }
};

// Long rows are read more than once, and cp.async needs alignment. So the other accesses load an
// input when it is taken, and only bring the next step's into L2.
template <typename Access, int Inputs> struct InputQueue<Access, Inputs, true> {
    using OwnPiece = Piece<typename Access::Index>;
    static constexpr int depth = 1;

    __device__ __forceinline__ void request(int, Line line, const OwnPiece &piece,
                                            bool exists) const {
        if (exists) prefetch_piece<Access>(line, piece);
    }
    __device__ __forceinline__ auto take(int, Line line, const OwnPiece &piece) const {
        return Access::fetch(line, piece);
    }
    __device__ __forceinline__ void advance() {}
};

#endif
