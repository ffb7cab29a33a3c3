// The softcap, the bias and the caller's mask, in the forward and the backward alike. Each function
// works on the registers from `first` up to `end`.
#ifndef EF_CUDA_ATTENTION_SCORE_MOD_CUH
#define EF_CUDA_ATTENTION_SCORE_MOD_CUH

#include "cuda/attention/score_tile.cuh"

template <typename Element, bool Transposed, int Span, typename Staged>
__device__ __forceinline__ void
add_staged_bias(Staged &staged, const ScoreTile<Transposed, Span> &tile, float scale,
                float (&scores)[Span / 2], int first, int end) {
    const int lane = tile.lane, own = 16 * tile.warp;
#pragma unroll
    for (int i = first; i < end; i += 8) {
        const char *const row =
            Transposed ? staged.byte(lane / 16 * 8 + lane % 8, 2 * (own + (lane & 8))) + 2 * i * 128
                       : staged.byte(lane % 16, 4 * i + (lane & 16)) + own * 128;
        uint32_t words[4];
        ldmatrix<Transposed>(words, shared_address(row));
#pragma unroll
        for (int j = 0; j < 8; j++)
            scores[i + j] = fmaf(scores[i + j], scale, unpack<Element>(words[j / 2], j % 2));
    }
}

template <bool Transposed, int Span, typename Staged>
__device__ __forceinline__ void apply_staged_mask(Staged &staged,
                                                  const ScoreTile<Transposed, Span> &tile,
                                                  float (&scores)[Span / 2], int first, int end) {
#pragma unroll
    for (int i = first; i < end; i += 2) {
        const int half = i / 2 % 2, across = i / 4 * 8;
        uchar2 sees;
        if constexpr (Transposed) {
            sees.x = staged.byte(tile.column(), tile.row(half))[across * 128];
            sees.y = staged.byte(tile.column() + 1, tile.row(half))[across * 128];
        } else {
            sees = *reinterpret_cast<const uchar2 *>(staged.byte(tile.row(0), across / 16 * 16) +
                                                     half * 1024 + across % 16 + tile.column());
        }
        scores[i] = sees.x ? scores[i] : -INFINITY;
        scores[i + 1] = sees.y ? scores[i + 1] : -INFINITY;
    }
}

template <typename Place, int Count, int Words>
__device__ __forceinline__ void add_bias(const ef_heads &bias, const Place &tile,
                                         const Flags<Words> &in_range, float scale,
                                         float (&scores)[Count], int first, int end) {
    if (bias.dtype == EF_F32) {
        tile.template for_each_in<float>(bias, first, end, [&](int i, const float *element) {
            scores[i] = fmaf(scores[i], scale, in_range[i] ? __ldg(element) : 0);
        });
        return;
    }
    tile.template for_each_in<uint16_t>(bias, first, end, [&](int i, const uint16_t *element) {
        const uint32_t bits = in_range[i] ? __ldg(element) : 0;
        scores[i] =
            fmaf(scores[i], scale,
                 bias.dtype == EF_F16 ? unpack<__half>(bits, 0) : unpack<__nv_bfloat16>(bits, 0));
    });
}

// Makes dot products into scores, but for a positive factor, which it returns. The forward and the
// backward must agree on every bit of a huge score. capped(i, tanh) is told of a softcap.
template <typename Element, typename Staged, typename Place, int Count, int Words, typename Capped>
__device__ __forceinline__ float
modify_scores(const ef_attention_problem &problem, const ef_score_parameters &scoring,
              Staged &staged, const Place &tile, const Flags<Words> &in_range,
              float (&scores)[Count], int first, int end, Capped capped) {
    float scale = scoring.scale;
    if (scoring.softcap != 0) {
#pragma unroll
        for (int i = first; i < end; i++) {
            scores[i] = tanhf(scores[i] * scoring.scale_over_softcap);
            capped(i, scores[i]);
        }
        scale = scoring.softcap;
    }

    if (scoring.staged == EF_STAGED_BIAS) {
        add_staged_bias<Element>(staged, tile, scale, scores, first, end);
    } else if (problem.bias.dtype) {
        add_bias(problem.bias, tile, in_range, scale, scores, first, end);
    } else if (!scoring.scale_is_positive) {
#pragma unroll
        for (int i = first; i < end; i++) scores[i] = __fmul_rn(scores[i], scale);
    }

    if (scoring.staged == EF_STAGED_MASK) {
        apply_staged_mask(staged, tile, scores, first, end);
    } else if (problem.mask.dtype) {
        tile.template for_each_in<uint8_t>(problem.mask, first, end, [&](int i, uint8_t *sees) {
            scores[i] = (in_range[i] ? __ldg(sees) : 0) ? scores[i] : -INFINITY;
        });
    }
    return problem.bias.dtype || !scoring.scale_is_positive ? 1 : scale;
}

#endif
