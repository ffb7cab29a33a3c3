// The kernel for short rows that follow each other in memory, but are not whole vectors. A block
// copies a run of them to shared memory in aligned vectors, whatever rows those belong to. There
// its row groups finish one row after another in aligned words, and the run goes back as it came.
#ifndef EF_CUDA_ROWS_ENGINE_STAGED_CUH
#define EF_CUDA_ROWS_ENGINE_STAGED_CUH

#include "cuda/rows/engine/plain.cuh"
#include "cuda/rows/engine/registers.cuh"

// A thread's `Size` elements in words, of which it surely has `Sure`. A 16-bit row of odd length
// has one element more, before or after its words.
template <typename Element, int Size, int Sure> struct StagedWords {
    static constexpr int width = 4 / sizeof(Element), size = Size + width - 1;
    SliceFragment<Element, width, Size / width, Sure / width> words;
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

// The row groups of a warp take rows that are 2^spacing_bits apart, and so start in different
// banks.
__device__ __forceinline__ int first_staged_row(const ef_row_mapping &mapping) {
    const int row_group = threadIdx.x >> mapping.group_bits, warp = threadIdx.x / warp_threads;
    if (mapping.spacing_bits == 0) return row_group;
    const int in_warp = threadIdx.x % warp_threads >> mapping.group_bits;
    const int low = warp & (1 << mapping.spacing_bits) - 1;
    return ((warp - low) * warp_threads >> mapping.group_bits) + (in_warp << mapping.spacing_bits) +
           low;
}

// Uses the first of `Size, Larger...` that is enough. Rows past the run's last are worked on too,
// and never stored.
template <typename Operation, int Smaller, int Size, int... Larger>
__device__ __forceinline__ void finish_staged(const Parameters &p,
                                              const Run<typename Operation::Element> &run) {
    if constexpr (Size < EF_ROW_HELD / Operation::inputs) {
        if (p.mapping.held > Size) return finish_staged<Operation, Size, Larger...>(p, run);
    }
    using Element = typename Operation::Element;
    using Words = StagedWords<Element, Size, Smaller>;
    // Row groups are as small as can be, so a short slice is a whole row.
    const int bits = 2 * Size <= EF_ROW_HELD / Operation::inputs ? 0 : p.mapping.group_bits;
    const int length = p.layout.length;
    const int row = first_staged_row(p.mapping), bytes = length * sizeof(Element);
    RowThread me = {
        0, blockIdx.x * p.layout.lines + row, true, int(threadIdx.x) & (1 << bits) - 1, {bits}};
    const int count = me.count(p, Words::width);
    if constexpr (Smaller > 0) __builtin_assume(count > 0);
    const bool has_single = length % Words::width && me.rank == 0;

    int start = tile_address() + run.head + row * bytes;
#pragma unroll 1
    for (int left = run.end - run.head; left > 0; left -= p.mapping.rows * bytes) {
        const int skipped = start & 2;
        const Words words = {
            {shared_pointer<Element>(start + skipped + 4 * me.rank), Words::width << bits, count},
            shared_pointer<Element>(skipped ? start : start + bytes - 2),
            has_single};
        me.exists = row * bytes < left;
        finish_slice<Operation>(p, me, words);
        // The buffers of the reductions are free again.
        if (1 << bits > warp_threads) __syncthreads();
        start += p.mapping.rows * bytes;
        me.row += p.mapping.rows;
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
        const SliceFragment<Element, width, size / width> fragment = {shared_at<Element>(at), width,
                                                                      size / width};
        float own[size], other[size] = {};
        fragment.load(own);
        if constexpr (Operation::inputs == 2) fragment.load(other, 0, p.layout.size);
#pragma unroll
        for (int i = 0; i < size; i += Length) {
            const HeldRow<float, Length> row = {own + i, other + i};
            Operation::finish(p, row, row, {});
        }
        fragment.store(own);
    }
}

template <typename Operation> __device__ __forceinline__ void run_staged(const Parameters &p) {
    using Element = typename Operation::Element;
    const uint32_t first_row = blockIdx.x * p.layout.lines;
    const auto start = [&](int slot) {
        return reinterpret_cast<Element *>(p.operands.at[slot].data) +
               uint64_t(first_row) * p.layout.length;
    };
    const int rows = min(uint32_t(p.work_items) - first_row, p.layout.lines);
    const Run<Element> run(start(EF_ROW_X), rows * p.layout.length);
    griddepcontrol_launch_and_wait();
    run.copy_in(p, EF_ROW_X, start(EF_ROW_X), threadIdx.x);
    if (Operation::inputs == 2) run.copy_in(p, EF_ROW_X2, start(EF_ROW_X2), threadIdx.x);
    cp_async_wait_all();
    __syncthreads();

    if (sizeof(Element) > 2 || p.mapping.method != EF_HOLD_ROWS) {
        finish_staged<Operation, 0, 2, 4, 8, 12, 16, 24, 32>(p, run);
    } else if constexpr (sizeof(Element) == 2) {
        if (p.layout.length == 2) finish_tiny<Operation, 2>(p, run.end);
        if (p.layout.length == 3) finish_tiny<Operation, 3>(p, run.end);
        if (p.layout.length == 4) finish_tiny<Operation, 4>(p, run.end);
        if (p.layout.length == 5) finish_tiny<Operation, 5>(p, run.end);
        if (p.layout.length == 16) finish_tiny<Operation, 16>(p, run.end);
    }
    if (!has(p, EF_ROW_RESULT)) return;
    __syncthreads(); // threads store results that others computed
    run.copy_out(start(EF_ROW_RESULT));
}

#endif
