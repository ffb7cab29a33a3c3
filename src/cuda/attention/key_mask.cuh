// A caller's mask that is the same for all queries and heads, as that of a padded batch is. It
// joins the mask of the lengths, so it costs next to nothing where it hides nothing.
#ifndef EF_CUDA_ATTENTION_KEY_MASK_CUH
#define EF_CUDA_ATTENTION_KEY_MASK_CUH

#include "cuda/attention/score_tile.cuh"

// Past the sequence's end, it is for the lengths to hide a key.
__device__ __forceinline__ int shows_key(const ef_heads &mask, const WorkTile &work, int key) {
    const char *byte = mask.data + offset_in(mask, work.batch, 0, 0, work.key_start + key);
    asm("" : "+l"(byte)); // or each load would have a branch, and wait for the one before
    return key < work.keys ? __ldg(byte) : 1;
}

// Where keys are columns, each lane reads two of every 64 for the whole warp. Returns false if the
// mask hides none of them.
template <int Span, int Words>
__device__ __forceinline__ bool
hide_masked_keys(const ef_heads &mask, const ScoreTile<false, Span> &tile, Flags<Words> &flags) {
    int shows[2 * Words];
#pragma unroll
    for (int i = 0; i < 2 * Words; i++)
        shows[i] = shows_key(mask, tile.work, tile.key + i / 2 * 64 + 2 * tile.lane + i % 2);
    bool hides = false;
#pragma unroll
    for (int i = 0; i < 2 * Words; i++) {
        const uint32_t hidden = __ballot_sync(~0u, !shows[i]);
        constexpr uint32_t first_lanes = 0x11111111, both_rows = 0b0101;
        flags.words[i / 2] &= ~((hidden >> tile.lane % 4 & first_lanes) * (both_rows << i % 2));
        hides |= hidden != 0;
    }
    return hides;
}

// Where keys are rows, every word of a thread's flags is this one.
template <int Span>
__device__ __forceinline__ uint32_t flags_shown(const ef_heads &mask,
                                                const ScoreTile<true, Span> &tile) {
    return (shows_key(mask, tile.work, tile.key + tile.row(0)) ? 0x33333333 : 0) |
           (shows_key(mask, tile.work, tile.key + tile.row(1)) ? 0xcccccccc : 0);
}

#endif
