// Attention's dropout, as a bit for each score. One Philox draw serves four of a thread's scores,
// which are the corners of a square.
#ifndef EF_CUDA_ATTENTION_DROPOUT_CUH
#define EF_CUDA_ATTENTION_DROPOUT_CUH

#include "cuda/attention/score_tile.cuh"

// 1 in each half of the word that is above `limit`, and 0 in the other.
__device__ __forceinline__ uint32_t halves_above(uint32_t word, uint32_t limit) {
#if __CUDA_ARCH__ >= 900
    const uint32_t both = 0x10001;
    return __viaddmin_u16x2(__vmaxu2(word, limit * both), (-limit & 0xffff) * both, both);
#else
    return (word << 16 > limit << 16) | (word > (limit << 16 | 0xffff)) << 16;
#endif
}

// The stream of the head that the warp's queries belong to.
template <bool Transposed, int Span>
__device__ __forceinline__ uint64_t dropout_stream(const ef_attention_problem &problem,
                                                   const ScoreTile<Transposed, Span> &tile) {
    return ef_dropout_stream(&problem, tile.work.sequence, tile.head_at(16 * tile.warp));
}

// The probabilities that dropout keeps. The warp's queries and keys start on multiples of 16.
template <bool Transposed, int Span>
__device__ __forceinline__ auto flags_kept(const ef_attention_problem &problem, uint64_t stream,
                                           const ScoreTile<Transposed, Span> &tile) {
    // The compiler can keep the key of each round in a uniform register, once it knows.
    const uint32_t key = __shfl_sync(~0u, uint32_t(stream), 0), high = stream >> 32;
    const uint32_t down =
        ef_dropout_fold(Transposed ? tile.key + tile.row(0) : tile.query_at(tile.row(0)));
    const uint32_t left = ef_dropout_fold((Transposed ? tile.query : tile.key) + tile.column());
    const uint32_t limit = max(problem.dropout_threshold, 1u) - 1;
    // From a score's flag to that of the score 8 queries on, and to that of the one 8 keys on.
    constexpr int next_query = Transposed ? 4 : 2, next_key = Transposed ? 2 : 4;

    Flags<ScoreTile<Transposed, Span>::words> flags;
#pragma unroll
    for (int word = 0; word < tile.words; word++) {
        // Each has a byte for each of two squares, and in its upper half those 8 keys on.
        uint32_t pairs[2] = {};
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const int square = i / 2, odd = i % 2;
            if (64 * word + 16 * square >= Span) break;
            const uint32_t across = left + 32 * word + 8 * square + odd;
            const uint32_t query = Transposed ? across : down;
            const uint64_t draw =
                ef_philox(uint64_t(query ^ high) << 32 | (Transposed ? down : across), key);
            const int shift = square % 2 * 8 + odd;
            pairs[square / 2] += halves_above(uint32_t(draw), limit) << shift;
            pairs[square / 2] += halves_above(draw >> 32, limit) << (shift + next_query);
        }
        flags.words[word] = __byte_perm(pairs[0], pairs[1], 0x5410) |
                            __byte_perm(pairs[0], pairs[1], 0x7632) << next_key |
                            (problem.dropout_threshold ? 0 : ~0u);
    }
    return flags;
}

template <bool Transposed, int Span>
__device__ __forceinline__ auto flags_kept(const ef_attention_problem &problem,
                                           const ScoreTile<Transposed, Span> &tile) {
    return flags_kept(problem, dropout_stream(problem, tile), tile);
}

#endif
