// Rows that fit in registers and follow each other in memory, but are not whole vectors. A block
// copies a run of them to shared memory in aligned vectors, whatever rows those belong to. There
// its teams finish one row after another in aligned words, and the run goes back as it came.
#ifndef EF_CUDA_ROWS_SOFTMAX_STAGED_CUH
#define EF_CUDA_ROWS_SOFTMAX_STAGED_CUH

#include "cuda/rows/softmax/plain.cuh"
#include "cuda/rows/softmax/registers.cuh"

// A member's `Size` elements in words, of which it surely has `Sure`. A 16-bit row of odd length
// has one element more, before or after its words.
template <typename Element, int Size, int Sure> struct StagedWords {
    static constexpr int width = 4 / sizeof(Element), size = Size + width - 1;
    Handful<Element, width, Size / width, Sure / width> words;
    Element *single;
    bool has_single;

    __device__ __forceinline__ void load(float (&values)[size], float missing,
                                         int offset = 0) const {
        words.load(reinterpret_cast<float(&)[Size]>(values), missing, offset);
        if constexpr (width > 1) values[Size] = has_single ? float(single[offset]) : missing;
    }

    __device__ __forceinline__ void store(const float (&values)[size]) const {
        words.store(reinterpret_cast<const float(&)[Size]>(values));
        if constexpr (width > 1) {
            if (has_single) *single = narrow<Element>(values[Size]);
        }
    }
};

// The teams of a warp take rows that are 2^spacing_bits apart, and so start in different banks.
__device__ __forceinline__ int first_staged_row(const ef_softmax_teams &teams) {
    const int team = threadIdx.x >> teams.rank_bits, warp = threadIdx.x / warp_threads;
    if (teams.spacing_bits == 0) return team;
    const int in_warp = threadIdx.x % warp_threads >> teams.rank_bits;
    const int low = warp & (1 << teams.spacing_bits) - 1;
    return ((warp - low) * warp_threads >> teams.rank_bits) + (in_warp << teams.spacing_bits) + low;
}

// Uses the first of `Size, Larger...` that is enough. Rows past the run's last are worked on too,
// and never stored.
template <typename Operation, int Smaller, int Size, int... Larger>
__device__ __forceinline__ void finish_staged(const Parameters &p,
                                              const Run<typename Operation::Element> &run) {
    if constexpr (Size < EF_SOFTMAX_HELD / Operation::inputs) {
        if (p.teams.held > Size) return finish_staged<Operation, Size, Larger...>(p, run);
    }
    using Element = typename Operation::Element;
    using Words = StagedWords<Element, Size, Smaller>;
    // Teams are as small as can be, so a short share is a whole row.
    const int bits = 2 * Size <= EF_SOFTMAX_HELD / Operation::inputs ? 0 : p.teams.rank_bits;
    const int length = p.layout.length;
    const int row = first_staged_row(p.teams), bytes = length * sizeof(Element);
    Member me = {
        0, blockIdx.x * p.layout.lines + row, true, int(threadIdx.x) & (1 << bits) - 1, {bits}};
    const int count = me.count(p, Words::width);
    if constexpr (Smaller > 0) __builtin_assume(count > 0);
    const bool has_single = length % Words::width && me.rank == 0;

    int start = tile_address() + run.head + row * bytes;
#pragma unroll 1
    for (int left = run.end - run.head; left > 0; left -= p.teams.count * bytes) {
        const int skipped = start & 2;
        const Words words = {
            {shared_pointer<Element>(start + skipped + 4 * me.rank), Words::width << bits, count},
            shared_pointer<Element>(skipped ? start : start + bytes - 2),
            has_single};
        me.exists = row * bytes < left;
        finish_share<Operation>(p, me, words);
        // The buffers of the reductions are free again.
        if (1 << bits > warp_threads) __syncthreads();
        start += p.teams.count * bytes;
        me.row += p.teams.count;
    }
}

// Rows of a few elements, which start on a vector: a thread takes whole vectors of them.
template <typename Operation, int Length>
__device__ __forceinline__ void finish_tiny(const Parameters &p, int end) {
    using Element = typename Operation::Element;
    constexpr int size = Length < 8 ? 4 * Length : Length, width = Length % 2 ? 4 : 8;
#pragma unroll 1
    for (int at = threadIdx.x * size * sizeof(Element); at < end;
         at += blockDim.x * size * sizeof(Element)) {
        const Handful<Element, width, size / width> handful = {shared_at<Element>(at), width,
                                                               size / width};
        float own[size], other[size] = {};
        handful.load(own);
        if constexpr (Operation::inputs == 2) handful.load(other, 0, p.layout.size);
#pragma unroll
        for (int i = 0; i < size; i += Length) {
            const HeldRow<float, Length> row = {own + i, other + i};
            Operation::finish(p, row, row, {});
        }
        handful.store(own);
    }
}

template <typename Operation> __device__ __forceinline__ void run_staged(const Parameters &p) {
    using Element = typename Operation::Element;
    const uint32_t first_row = blockIdx.x * p.layout.lines;
    const auto start = [&](int slot) {
        return reinterpret_cast<Element *>(p.operands.at[slot].data) +
               uint64_t(first_row) * p.layout.length;
    };
    const int rows = min(uint32_t(p.jobs) - first_row, p.layout.lines);
    const Run<Element> run(start(EF_SOFTMAX_X), rows * p.layout.length);
    griddepcontrol_launch_and_wait();
    run.copy_in(p, EF_SOFTMAX_X, start(EF_SOFTMAX_X), threadIdx.x);
    if (Operation::inputs == 2) run.copy_in(p, EF_SOFTMAX_DY, start(EF_SOFTMAX_DY), threadIdx.x);
    cp_async_wait_all();
    __syncthreads();

    if (sizeof(Element) > 2 || p.teams.method != EF_HOLD_ROWS) {
        finish_staged<Operation, 0, 2, 4, 8, 12, 16, 24, 32>(p, run);
    } else if constexpr (sizeof(Element) == 2) {
        if (p.layout.length == 2) finish_tiny<Operation, 2>(p, run.end);
        if (p.layout.length == 3) finish_tiny<Operation, 3>(p, run.end);
        if (p.layout.length == 4) finish_tiny<Operation, 4>(p, run.end);
        if (p.layout.length == 5) finish_tiny<Operation, 5>(p, run.end);
        if (p.layout.length == 16) finish_tiny<Operation, 16>(p, run.end);
    }
    if (!has(p, EF_SOFTMAX_RESULT)) return;
    __syncthreads(); // threads store results that others computed
    run.copy_out(start(EF_SOFTMAX_RESULT));
}

#define STAGED_KERNEL(name, Operation, Element)                                                    \
    extern "C" __global__ void __launch_bounds__(EF_SOFTMAX_ROW_THREADS, 8)                        \
        name(const __grid_constant__ Parameters p) {                                               \
        run_staged<Operation<Element>>(p);                                                         \
    }

#endif
