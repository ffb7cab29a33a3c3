// The backward between its GEMMs: from k q^T and v dy^T to the probabilities and the gradients of
// the scores. All are transposed, so the terms of a query belong to a column.
#ifndef EF_CUDA_ATTENTION_SCORE_GRADIENT_CUH
#define EF_CUDA_ATTENTION_SCORE_GRADIENT_CUH

#include "cuda/attention/dropout.cuh"
#include "cuda/attention/mask.cuh"
#include "cuda/attention/score_mod.cuh"

// Calls update(i, term) for the registers from `first` up to `end`, with their queries' terms.
template <typename Update>
__device__ __forceinline__ void with_terms(const float *terms, int lane, int first, int end,
                                           Update update) {
#pragma unroll
    for (int i = first; i < end; i += 4) {
        const float2 pair = reinterpret_cast<const float2 *>(terms)[i + lane % 4];
#pragma unroll
        for (int j = 0; j < 4; j++) update(i + j, j % 2 ? pair.y : pair.x);
    }
}

// From scale * scores to probabilities.
template <typename Terms, int Count>
__device__ __forceinline__ void exponentiate(const Terms &terms, int lane, float scale,
                                             float (&p)[Count], int first, int end) {
    float slope = scale * log2_e;
    if (__any_sync(~0u, terms.subtracts_lse)) {
        with_terms(terms.lse, lane, first, end,
                   [&](int i, float lse) { p[i] = __fmul_rn(p[i], scale) - lse; });
        slope = log2_e;
    }
    with_terms(terms.offset, lane, first, end,
               [&](int i, float offset) { p[i] = power_of_two(fmaf(p[i], slope, -offset)); });
}

// Which of a thread's scores count.
template <int Span> struct Visibility {
    Flags<ScoreTile<true, Span>::words> in_range, kept;
    bool hides, drops; // whether either matters
};

template <bool Full, int Span>
__device__ __forceinline__ Visibility<Span> find_visibility(const ef_attention_problem &problem,
                                                            const ScoreTile<true, Span> &place,
                                                            int2 clear) {
    Visibility<Span> seen;
    seen.hides = find_in_range(place, clear, seen.in_range);
    seen.drops = Full && problem.dropout_state.dtype;
    if (seen.drops) seen.kept = flags_kept(problem, place);
    return seen;
}

// Makes p = k q^T into the weights of dy if Dv, and dp = v dy^T into those of q if Dk. A plain
// kernel calls wait_for_dp() once it has the probabilities.
template <typename Element, bool Full, bool Dk, bool Dv, int Span, typename Terms, typename Staged,
          typename Wait>
__device__ __forceinline__ void
differentiate_scores(const ef_attention_parameters &parameters, const ScoreTile<true, Span> &place,
                     const Visibility<Span> &seen, const Terms &terms, Staged &staged,
                     float (&p)[Span / 2], float (&dp)[Span / 2], uint32_t (&p_words)[Span / 4],
                     uint32_t (&ds_words)[Span / 4], Wait wait_for_dp) {
    // A full kernel goes in pieces, to have registers for the softcap's slopes.
    constexpr int piece = Full && Span > 32 ? 16 : Span / 2;
#pragma unroll
    for (int first = 0, end = piece; first < Span / 2; first = end, end += piece) {
        float slopes[piece], scale = parameters.scoring.scale;
        if constexpr (Full) {
            const auto keep_slope = [&](int i, float tanh) {
                slopes[i - first] = fmaf(-tanh, tanh, 1);
            };
            scale = modify_scores<Element>(parameters.problem, parameters.scoring, staged, place,
                                           seen.in_range, p, first, end, keep_slope);
        }
        if (seen.hides) keep_only(p, seen.in_range, -INFINITY, first, end);
        exponentiate(terms, place.lane, scale, p, first, end);
        if (!Full && Dk) wait_for_dp();
        if (seen.drops) { // multiplied out, so that one selection serves both results
            with_terms(terms.delta, place.lane, first, end, [&](int i, float delta) {
                const float shift = p[i] * delta;
                p[i] = seen.kept[i] ? p[i] : 0;
                if (Dk) dp[i] = fmaf(p[i], dp[i] * parameters.scoring.dropout_scale, -shift);
            });
        } else if (Dk) {
            with_terms(terms.delta, place.lane, first, end,
                       [&](int i, float delta) { dp[i] = p[i] * (dp[i] - delta); });
        }
        if (Full && Dk && parameters.backward.dbias.dtype)
            place.template for_each_in<float>(
                parameters.backward.dbias, first, end,
                [&](int i, float *sum) { red_add_if(seen.in_range[i], sum, dp[i]); });
        if (Full && Dk && parameters.scoring.softcap != 0) {
#pragma unroll
            for (int i = first; i < end; i++) dp[i] *= slopes[i - first];
        }
#pragma unroll
        for (int i = first; i < end; i += 2) {
            if (Dv) p_words[i / 2] = pack<Element>(p[i], p[i + 1]);
            if (Dk) ds_words[i / 2] = pack<Element>(dp[i], dp[i + 1]);
        }
    }
}

#endif
