// Attention's dropout, as a bit for each score. One Philox draw serves four of a thread's scores.
#ifndef EF_CUDA_ATTENTION_DROPOUT_CUH
#define EF_CUDA_ATTENTION_DROPOUT_CUH

#include "cuda/attention/score_tile.cuh"

// The probabilities that dropout keeps. The warp's queries belong to one head.
template <bool Transposed, int Span>
__device__ __forceinline__ auto flags_kept(const ef_attention_problem &problem,
                                           const ScoreTile<Transposed, Span> &tile) {
    const uint64_t stream =
        ef_dropout_stream(&problem, tile.work.sequence, tile.head_at(16 * tile.warp));
    Flags<ScoreTile<Transposed, Span>::words> flags = {};
#pragma unroll
    for (int word = 0; word < tile.words; word++)
#pragma unroll 2
        for (int square = 0; square < min(Span / 16, 4); square++) {
            uint32_t bits = 0;
#pragma unroll
            for (int odd = 0; odd < 2; odd++) {
                const int down = tile.row(0);
                const int across = 64 * word + 16 * square + tile.column() + odd;
                const uint64_t draw =
                    ef_dropout_draw(stream, uint32_t(tile.query_at(Transposed ? across : down)),
                                    uint32_t(tile.key + (Transposed ? down : across)));
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    const int lower = i % 2 * 8, right = i / 2 * 8;
                    bits |= ef_dropout_keeps(draw, Transposed ? right : lower,
                                             Transposed ? lower : right, problem.dropout_threshold)
                            << (2 * i + odd);
                }
            }
            flags.words[word] |= bits << 8 * square;
        }
    return flags;
}

#endif
