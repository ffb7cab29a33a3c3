// What happens to a tile of scores between the two products, in the forward and the backward alike.
#ifndef EF_CUDA_ATTENTION_SM90_SCORES_CUH
#define EF_CUDA_ATTENTION_SM90_SCORES_CUH

#include "cuda/attention/sm90/scheduler.cuh"

// exp(scale s - m) is one multiply-add and a power of two, with m log2(e) rounded beforehand. Past
// this size that rounding would show, so m is subtracted first.
constexpr float largest_folded_offset = 128;

// One warp's scores: 16 queries by Span keys or, if Transposed, 16 keys by Span queries.
template <bool Transposed, int Span> struct Patch {
    static constexpr int words = (Span + 63) / 64;

    const Job &job;
    int warp;
    int head, query, key; // of the tile's first query and first key
    int shift = 0;        // unless Transposed, the tile has 2^shift queries of each head
    int lane = fresh_lane();

    // The thread's upper (0) or lower (1) row of the tile, and its first column.
    __device__ __forceinline__ int row(int half) const { return 16 * warp + lane / 4 + 8 * half; }
    __device__ __forceinline__ int column() const { return 2 * (lane % 4); }

    // x counts the tile's queries, and y its keys.
    __device__ __forceinline__ int head_at(int x) const {
        return Transposed ? head : head + (x >> shift);
    }
    __device__ __forceinline__ int query_at(int x) const {
        return query + (Transposed ? x : x & ((1 << shift) - 1));
    }
    __device__ __forceinline__ bool has_query(int x) const {
        return unsigned(query_at(x)) < job.queries && head_at(x) < job.head_end;
    }
    __device__ __forceinline__ int64_t offset(const ef_heads &tensor, int x, int y) const {
        return offset_in(tensor, job.batch, head_at(x), job.query_start + query_at(x),
                         job.key_start + key + y);
    }

    // Calls visit(i, element) for the registers from `first` up to `end`, with their places in a
    // tensor of [B, H, Sq, Sk].
    template <typename Stored, typename Visit>
    __device__ __forceinline__ void for_each_in(const ef_heads &tensor, int first, int end,
                                                Visit visit) const {
        const int64_t stride = Transposed ? tensor.row_stride : tensor.column_stride;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int down = row(half), across = column() + 2 * first;
            Stored *element =
                reinterpret_cast<Stored *>(tensor.data) +
                (Transposed ? offset(tensor, across, down) : offset(tensor, down, across));
#pragma unroll
            for (int i = first + 2 * half; i < end; i += 4, element += 8 * stride) {
                visit(i, element);
                visit(i + 1, element + stride);
            }
        }
    }
};

// A bit for each of a thread's registers.
template <int Words> struct Flags {
    uint32_t words[Words];

    __device__ __forceinline__ bool operator[](int i) const { return words[i / 32] >> i % 32 & 1; }
};

// Replaces the values from `first` up to `end` whose flags are not set.
template <int Count, int Words>
__device__ __forceinline__ void keep_only(float (&values)[Count], const Flags<Words> &flags,
                                          float otherwise, int first = 0, int end = Count) {
#pragma unroll
    for (int i = first; i < end; i++) values[i] = flags[i] ? values[i] : otherwise;
}

// ---- Which scores count

// The flags of the upper row's registers that lie less than `columns` past the thread's first.
__device__ __forceinline__ uint32_t flags_before(int columns) {
    const unsigned count = max(columns, 0);
    return __funnelshift_lc(~0u, 0, count / 8 * 4 + min(count % 8, 2)) & 0x33333333;
}

// By the lengths, the causal rule and the window.
template <bool Transposed, int Span>
__device__ __forceinline__ auto flags_in_range(const Patch<Transposed, Span> &patch) {
    const Job &job = patch.job;
    Flags<Patch<Transposed, Span>::words> flags = {};
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const int down = patch.row(half);
        const int own = Transposed ? patch.key + down : patch.query_at(down);
        const int first = Transposed ? own - job.highest : own + job.lowest;
        const int end = Transposed ? (own < job.keys ? min(own - job.lowest + 1, job.queries) : 0)
                        : patch.has_query(down) ? min(own + job.highest + 1, job.keys)
                                                : 0;
#pragma unroll
        for (int word = 0; word < patch.words; word++) {
            const int origin = (Transposed ? patch.query : patch.key) + 64 * word + patch.column();
            flags.words[word] |= (flags_before(end - origin) & ~flags_before(first - origin))
                                 << 2 * half;
        }
    }
    return flags;
}

// The first and the last place in the stream at which the warp's patch would be wholly in range.
template <bool Transposed, int Span>
__device__ __forceinline__ int2 clear_span(const Patch<Transposed, Span> &patch) {
    const Job &job = patch.job;
    const int top = 16 * patch.warp, bottom = top + 15;
    if constexpr (Transposed)
        return {patch.key + bottom - job.highest,
                patch.key + bottom < job.keys
                    ? min(patch.key + top - job.lowest + 1, job.queries) - Span
                    : -1};
    else
        return {patch.query_at(bottom) + job.lowest,
                patch.has_query(bottom)
                    ? min(patch.query_at(top) + job.highest + 1, job.keys) - Span
                    : -1};
}

// Returns false if all of the patch is in range.
template <bool Transposed, int Span, int Words>
__device__ __forceinline__ bool find_in_range(const Patch<Transposed, Span> &patch, int2 span,
                                              Flags<Words> &in_range) {
    const int first = Transposed ? patch.query : patch.key;
    const bool clear = __all_sync(~0u, first >= span.x && first <= span.y);
#pragma unroll
    for (uint32_t &word : in_range.words) word = ~0u;
    if (!clear) in_range = flags_in_range(patch);
    return !clear;
}

// The probabilities that dropout keeps. The patch's queries belong to one head.
template <bool Transposed, int Span>
__device__ __forceinline__ auto flags_kept(const ef_attention_problem &problem,
                                           const Patch<Transposed, Span> &patch) {
    const uint64_t stream =
        ef_dropout_stream(&problem, patch.job.sequence, patch.head_at(16 * patch.warp));
    Flags<Patch<Transposed, Span>::words> flags = {};
#pragma unroll
    for (int word = 0; word < patch.words; word++)
#pragma unroll 2
        for (int square = 0; square < 4; square++) {
            uint32_t bits = 0;
#pragma unroll
            for (int odd = 0; odd < 2; odd++) {
                const int down = patch.row(0);
                const int across = 64 * word + 16 * square + patch.column() + odd;
                const uint64_t draw =
                    ef_dropout_draw(stream, uint32_t(patch.query_at(Transposed ? across : down)),
                                    uint32_t(patch.key + (Transposed ? down : across)));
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

// ---- The softcap, the bias and the mask
//
// Each works on the registers from `first` up to `end`.

// Loads `rows` rows of whichever of the bias and the mask the TMA brings. A mask takes one slab.
template <int Queries, int Keys, int Stages>
__device__ __forceinline__ void load_staged(const ef_attention_parameters &parameters,
                                            Slabs<Queries, Keys> *tiles,
                                            Channel<Slabs<Queries, Keys>, Stages> &channel,
                                            uint32_t item, Corner corner, int key, int rows) {
    const int slabs = parameters.staged == EF_STAGED_BIAS ? Keys / 64 : 1;
    load_tile(tiles[item % Stages], parameters.staged_map, corner,
              channel.reserve(item, slabs * rows * 128), key, slabs);
}

template <typename Element, bool Transposed, int Span, typename Tile>
__device__ __forceinline__ void add_staged_bias(Tile &tile, const Patch<Transposed, Span> &patch,
                                                float scale, float (&scores)[Span / 2], int first,
                                                int end) {
    const int lane = patch.lane, own = 16 * patch.warp;
#pragma unroll
    for (int i = first; i < end; i += 8) {
        const char *const row =
            Transposed ? tile.byte(lane / 16 * 8 + lane % 8, 2 * (own + (lane & 8))) + 2 * i * 128
                       : tile.byte(lane % 16, 4 * i + (lane & 16)) + own * 128;
        uint32_t words[4];
        ldmatrix<Transposed>(words, shared_address(row));
#pragma unroll
        for (int j = 0; j < 8; j++)
            scores[i + j] = fmaf(scores[i + j], scale, unpack<Element>(words[j / 2], j % 2));
    }
}

template <bool Transposed, int Span, typename Tile>
__device__ __forceinline__ void apply_staged_mask(Tile &tile, const Patch<Transposed, Span> &patch,
                                                  float (&scores)[Span / 2], int first, int end) {
#pragma unroll
    for (int i = first; i < end; i += 2) {
        const int half = i / 2 % 2, across = i / 4 * 8;
        uchar2 sees;
        if constexpr (Transposed) {
            sees.x = tile.byte(patch.column(), patch.row(half))[across * 128];
            sees.y = tile.byte(patch.column() + 1, patch.row(half))[across * 128];
        } else {
            sees = *reinterpret_cast<const uchar2 *>(tile.byte(patch.row(0), across / 16 * 16) +
                                                     half * 1024 + across % 16 + patch.column());
        }
        scores[i] = sees.x ? scores[i] : -INFINITY;
        scores[i + 1] = sees.y ? scores[i + 1] : -INFINITY;
    }
}

template <typename Patch, int Count, int Words>
__device__ __forceinline__ void add_bias(const ef_heads &bias, const Patch &patch,
                                         const Flags<Words> &in_range, float scale,
                                         float (&scores)[Count], int first, int end) {
    if (bias.dtype == EF_F32) {
        patch.template for_each_in<float>(bias, first, end, [&](int i, const float *element) {
            scores[i] = fmaf(scores[i], scale, in_range[i] ? __ldg(element) : 0);
        });
        return;
    }
    patch.template for_each_in<uint16_t>(bias, first, end, [&](int i, const uint16_t *element) {
        const uint32_t bits = in_range[i] ? __ldg(element) : 0;
        scores[i] =
            fmaf(scores[i], scale,
                 bias.dtype == EF_F16 ? unpack<__half>(bits, 0) : unpack<__nv_bfloat16>(bits, 0));
    });
}

// Makes products into scores, but for a positive factor, which it returns. The forward and the
// backward must agree on every bit of a huge score. capped(i, tanh) is told of a softcap.
template <typename Element, typename Tile, typename Patch, int Count, int Words, typename Capped>
__device__ __forceinline__ float
apply_features(const ef_attention_parameters &parameters, Tile &staged, const Patch &patch,
               const Flags<Words> &in_range, float (&scores)[Count], int first, int end,
               Capped capped) {
    const ef_attention_problem &problem = parameters.problem;
    float scale = parameters.scale;
    if (parameters.softcap != 0) {
#pragma unroll
        for (int i = first; i < end; i++) {
            scores[i] = tanhf(scores[i] * parameters.scale_over_softcap);
            capped(i, scores[i]);
        }
        scale = parameters.softcap;
    }

    if (parameters.staged == EF_STAGED_BIAS) {
        add_staged_bias<Element>(staged, patch, scale, scores, first, end);
    } else if (problem.bias.dtype) {
        add_bias(problem.bias, patch, in_range, scale, scores, first, end);
    } else if (!parameters.scale_is_positive) {
#pragma unroll
        for (int i = first; i < end; i++) scores[i] = __fmul_rn(scores[i], scale);
    }

    if (parameters.staged == EF_STAGED_MASK) {
        apply_staged_mask(staged, patch, scores, first, end);
    } else if (problem.mask.dtype) {
        patch.template for_each_in<uint8_t>(problem.mask, first, end, [&](int i, uint8_t *sees) {
            scores[i] = (in_range[i] ? __ldg(sees) : 0) ? scores[i] : -INFINITY;
        });
    }
    return problem.bias.dtype || !parameters.scale_is_positive ? 1 : scale;
}

#endif
