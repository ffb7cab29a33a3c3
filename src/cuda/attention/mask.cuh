// The mask that follows from the lengths, the causal rule and the window, as a bit for each score.
#ifndef EF_CUDA_ATTENTION_MASK_CUH
#define EF_CUDA_ATTENTION_MASK_CUH

#include "cuda/attention/score_tile.cuh"

// The flags of the upper row's registers that lie less than `columns` past the thread's first.
__device__ __forceinline__ uint32_t flags_before(int columns) {
    const unsigned count = max(columns, 0);
    return __funnelshift_lc(~0u, 0, count / 8 * 4 + min(count % 8, 2)) & 0x33333333;
}

// By the lengths, the causal rule and the window.
template <bool Transposed, int Span>
__device__ __forceinline__ auto flags_in_range(const ScoreTile<Transposed, Span> &tile) {
    const WorkTile &work = tile.work;
    Flags<ScoreTile<Transposed, Span>::words> flags = {};
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const int down = tile.row(half);
        const int own = Transposed ? tile.key + down : tile.query_at(down);
        const int first = Transposed ? own - work.highest : own + work.lowest;
        const int end = Transposed
                            ? (own < work.keys ? min(own - work.lowest + 1, work.queries) : 0)
                        : tile.has_query(down) ? min(own + work.highest + 1, work.keys)
                                               : 0;
#pragma unroll
        for (int word = 0; word < tile.words; word++) {
            const int origin = (Transposed ? tile.query : tile.key) + 64 * word + tile.column();
            flags.words[word] |= (flags_before(end - origin) & ~flags_before(first - origin))
                                 << 2 * half;
        }
    }
    return flags;
}

// The first and the last position in the stream at which none of the warp's scores is masked.
template <bool Transposed, int Span>
__device__ __forceinline__ int2 clear_span(const ScoreTile<Transposed, Span> &tile) {
    const WorkTile &work = tile.work;
    const int top = 16 * tile.warp, bottom = top + 15;
    if constexpr (Transposed)
        return {tile.key + bottom - work.highest,
                tile.key + bottom < work.keys
                    ? min(tile.key + top - work.lowest + 1, work.queries) - Span
                    : -1};
    else
        return {tile.query_at(bottom) + work.lowest,
                tile.has_query(bottom)
                    ? min(tile.query_at(top) + work.highest + 1, work.keys) - Span
                    : -1};
}

// Returns false if none of the warp's scores is masked.
template <bool Transposed, int Span, int Words>
__device__ __forceinline__ bool find_in_range(const ScoreTile<Transposed, Span> &tile, int2 span,
                                              Flags<Words> &in_range) {
    const int first = Transposed ? tile.query : tile.key;
    const bool clear = __all_sync(~0u, first >= span.x && first <= span.y);
#pragma unroll
    for (uint32_t &word : in_range.words) word = ~0u;
    if (!clear) in_range = flags_in_range(tile);
    return !clear;
}

#endif
