// The cross-entropy of plain, contiguous rows.
//
// Each thread streams its slice of a row through a ring of its own in shared memory, a turn of a
// few vectors at a time. The pass for the gradient runs backwards, so it starts with what the ring
// still holds, which is usually all. A thread writes only the logits that it read itself, which
// lets the gradient replace them.
#include "cuda/common/softcap.cuh"
#include "cuda/rows/loss/plain.cuh"

constexpr int turn_vectors = EF_LOSS_TURN_VECTORS;

constexpr int vector_pitch = warp_threads * sizeof(uint4); // in a ring, in bytes

// From logits to their scores, and on to the factor that a softcap puts on their gradients.
template <bool MayCap> struct Scoring {
    const ef_loss_streams &streams;

    __device__ __forceinline__ bool is_capped() const {
        return MayCap && streams.plain.rows.tokens.rule.capped;
    }

    __device__ __forceinline__ float operator()(float logit) const {
        const float scale = streams.scale, y = rounded_product(logit, streams.cap_scale);
        return is_capped() ? tanh_anywhere(y, scale) : rounded_product(logit, scale);
    }

    // The same bits, but faster, since few vectors hold a logit above the cap.
    template <int Width>
    __device__ __forceinline__ void operator()(Fragment<float, turn_vectors, Width> &values) const {
        const float scale = streams.scale;
        if (is_capped()) {
#pragma unroll
            for (auto &vector : values.at) {
                float y[Width];
#pragma unroll
                for (int j = 0; j < Width; j++) {
                    y[j] = rounded_product(vector[j], streams.cap_scale);
                    vector[j] = TanhBelowCap{scale}(y[j]);
                }
                if (!reaches_cap(y)) continue;
#pragma unroll
                for (int j = 0; j < Width; j++) vector[j] = tanh_anywhere(y[j], scale);
            }
        } else if (scale != 1) {
            update(values, [scale](float z) { return rounded_product(z, scale); });
        }
    }

    __device__ __forceinline__ float slope(float score) const {
        return is_capped() ? slope_of_cap(score, streams.inverse_cap) : 1;
    }
};

// A thread's slice of a row. The threads of a part take its aligned vectors in turn. In the first
// part a thread also has one of the elements before the first vector, and one of those after the
// last.
//
// Vectors are aligned in the gradient, if there is one, since narrow stores cost far more than
// narrow loads. Logits that are `Skewed` against it are only prefetched to L2, and are read one by
// one.
template <typename Element, bool Skewed> struct Stream {
    static constexpr int width = vector_width<Element>;
    using Turn = Fragment<float, turn_vectors, width>;
    const Element *row;
    int first;       // the column of its first vector
    int count, step; // of its vectors, and the columns from one to the next
    int edges[2];    // their columns, or -1
    int ring_vectors;
    uint32_t ring, ring_end; // a stage for each turn

    // `phase` is the address of what the vectors are aligned in, over the size of its elements.
    __device__ __forceinline__ Stream(const ef_loss_streams &streams, const Element *row,
                                      uintptr_t phase, int columns, int part, int rank)
        : row(kept(row)), step(width << streams.group_bits),
          ring_vectors(streams.ring_turns * turn_vectors) {
        extern __shared__ uint4 rings[];
        const int head = min(columns, int(-phase % width));
        const int vectors = unsigned(columns - head) / width, end = head + vectors * width;
        const int before = part * streams.part_vectors;
        const int own = max(min(vectors - before, streams.part_vectors), 0);
        // The ranks are rotated, so that every eight lanes take one line of memory.
        const int lead = (phase + head) / width % 8;
        const int place = (rank - lead) & ((1 << streams.group_bits) - 1);
        first = head + (before + place) * width;
        count = (own - place + (1 << streams.group_bits) - 1) >> streams.group_bits;
        edges[0] = part == 0 && rank < head ? rank : -1;
        edges[1] = part == 0 && end + rank < columns ? end + rank : -1;
        const int lane = threadIdx.x % warp_threads;
        ring = only_here(shared_address(rings + (threadIdx.x - lane) * ring_vectors + lane));
        ring_end = ring + ring_vectors * vector_pitch;
    }

    __device__ __forceinline__ bool has_edge() const { return (edges[0] & edges[1]) >= 0; }

    __device__ __forceinline__ bool owns(int column) const {
        const unsigned offset = column - first;
        return column == edges[0] || column == edges[1] ||
               (offset < count * step && (offset & (step - 1)) < width);
    }

    // The turn that starts at that vector, as one group of copies, which is empty if there is none.
    __device__ __forceinline__ void fetch(int vector, uint32_t stage) const {
        if (unsigned(vector) < count) {
            const Element *source = row + (first + vector * step);
#pragma unroll
            for (int i = 0; i < turn_vectors; i++) {
                if (i > 0 && i >= count - vector) continue;
                const Element *address = advanced(source, step, i * sizeof(Element));
                if (Skewed)
                    prefetch_l2(address);
                else
                    cp_async(stage + i * vector_pitch, address);
            }
        }
        cp_async_commit();
    }

    __device__ __forceinline__ void fill_ring() const {
#pragma unroll 1
        for (int vector = 0; vector < ring_vectors; vector += turn_vectors)
            fetch(vector, ring + vector * vector_pitch);
    }

    // The logits of the turn that was fetched to a stage. Where it has no vector they are anything.
    __device__ __forceinline__ Turn take(int vector, uint32_t stage) const {
        Turn logits;
        if (Skewed) {
#pragma unroll
            for (int i = 0; i < turn_vectors; i++) {
                const Element *source = row + (first + min(vector + i, count - 1) * step);
#pragma unroll
                for (int j = 0; j < width; j++) logits.at[i][j] = widen<float>(source[j]);
            }
            return logits;
        }
        cp_async_wait_group<1>();
#pragma unroll
        for (int i = 0; i < turn_vectors; i++) {
            const auto loaded =
                Vector<Element, width>::load(shared_pointer<Element>(stage + i * vector_pitch));
#pragma unroll
            for (int j = 0; j < width; j++) logits.at[i][j] = loaded[j];
        }
        return logits;
    }

    __device__ __forceinline__ Element logit_at(int column) const {
        return column < 0 ? Element() : row[column];
    }
};

template <typename Element, bool MayCap, bool Skewed>
__device__ __forceinline__ ef_scores reduce_slice(const Stream<Element, Skewed> &stream,
                                                  Scoring<MayCap> scoring, bool sums_scores) {
    const Element edges[] = {stream.logit_at(stream.edges[0]), stream.logit_at(stream.edges[1])};
    ef_scores scores = no_scores();
    uint32_t stage = stream.ring;
#pragma unroll 1
    for (int vector = 0; vector < stream.count; vector += turn_vectors) {
        auto values = stream.take(vector, stage);
        stream.fetch(vector + stream.ring_vectors, stage);
        scoring(values);
        stage += turn_vectors * vector_pitch;
        if (stage == stream.ring_end) stage = stream.ring;

        // Combines `total` with what `fold` gives for each vector that exists.
        const auto reduce = [&](float total, auto combine, auto fold) {
#pragma unroll
            for (int i = 0; i < turn_vectors; i++) {
                const float folded = fold(values.at[i]);
                if (i == 0 || i < stream.count - vector) total = combine(total, folded);
            }
            return total;
        };
        const auto plainly = [&](float total, auto combine) {
            return reduce(total, combine, [&](const auto &run) {
                float folded = run[0];
#pragma unroll
                for (int j = 1; j < stream.width; j++) folded = combine(folded, run[j]);
                return folded;
            });
        };
        const auto add = [](float a, float b) { return a + b; };
        if (sums_scores) scores.score_sum += plainly(0, add);
        raise_maximum(scores,
                      plainly(scores.maximum, [](float a, float b) { return fmaxf(a, b); }));
        const float shift = ef_shift_for(scores.maximum);
        scores.sum += reduce(0, add, [&](const auto &run) { return sum_exponentials(run, shift); });
    }
    if (stream.has_edge()) {
        float values[2];
#pragma unroll
        for (int i = 0; i < 2; i++) {
            values[i] = stream.edges[i] < 0 ? -INFINITY : scoring(edges[i]);
            if (stream.edges[i] >= 0) scores.score_sum += values[i];
        }
        absorb(values, scores);
    }
    return scores;
}

// Each warp that shares a row sends its scores to all the blocks that do, which must have arrived
// at their cluster's barrier once. This also orders their earlier reads before their later writes.
__device__ __forceinline__ ef_scores merge_warps(ef_scores own, const ef_loss_streams &streams,
                                                 int part) {
    __shared__ float4 of_warp[EF_LOSS_MOST_WARPS];
    const int lane = threadIdx.x % warp_threads, warp = threadIdx.x / warp_threads;
    const int warps = (1 << streams.group_bits) / warp_threads, parts = streams.parts.value;
    const float4 sent = {own.maximum, own.sum, own.score_sum};
    float4 *place = of_warp + part * warps + warp;
    if (parts == 1) {
        if (lane == 0) *place = sent;
        __syncthreads();
    } else {
#if __CUDA_ARCH__ >= 900
        __cluster_barrier_wait();
        if (lane < parts) *static_cast<float4 *>(__cluster_map_shared_rank(place, lane)) = sent;
        __cluster_barrier_arrive();
        __cluster_barrier_wait();
#endif
    }
    own = no_scores();
    if (lane < parts * warps) {
        const float4 received = of_warp[lane];
        own = {received.x, received.y, 0, received.z};
    }
    return merge_lanes(own, 5, streams.plain.sums_scores);
}

template <typename Element, typename Gradient, bool MayCap, bool Skewed>
__device__ __forceinline__ void
write_gradient(const Stream<Element, Skewed> &stream, Scoring<MayCap> scoring,
               const ef_coefficients &terms, bool counted, Gradient *row) {
    constexpr int width = vector_width<Element>;
    using Stored = Vector<Gradient, width>;
    const auto gradient_of = [&](float score) {
        return plain_gradient(terms, score) * scoring.slope(score);
    };
    const Element edges[] = {stream.logit_at(stream.edges[0]), stream.logit_at(stream.edges[1])};
    int vector = (stream.count - 1) & -turn_vectors, in_ring = vector;
    if (vector >= stream.ring_vectors) in_ring = unsigned(vector) % stream.ring_vectors;
    uint32_t stage = stream.ring + in_ring * vector_pitch;
    cp_async_wait_all();
#pragma unroll 1
    for (; vector >= 0; vector -= turn_vectors) {
        Gradient *target = row + (stream.first + vector * stream.step);
        const auto store = [&](const typename Stream<Element, Skewed>::Turn &values) {
#pragma unroll
            for (int i = 0; i < turn_vectors; i++) {
                const Stored rounded = Stored::rounding(values.at[i]);
                if (i == 0 || i < stream.count - vector)
                    store_whole(rounded, advanced(target, stream.step, i * sizeof(Gradient)));
            }
        };
        if (!counted) {
            store({});
            continue;
        }
        auto values = stream.take(vector, stage);
        stream.fetch(vector - stream.ring_vectors, stage);
        stage = (stage == stream.ring ? stream.ring_end : stage) - turn_vectors * vector_pitch;
        scoring(values);
        update(values, gradient_of);
        store(values);
    }
    if (!stream.has_edge()) return;
#pragma unroll
    for (int i = 0; i < 2; i++)
        if (stream.edges[i] >= 0)
            row[stream.edges[i]] = narrow<Gradient>(counted ? gradient_of(scoring(edges[i])) : 0);
}

template <typename Element, typename Gradient, bool MayCap, bool Skewed>
__device__ __forceinline__ void cross_entropy(const ef_loss_streams &streams) {
    const ef_loss_rows &rows = streams.plain.rows;
    const ef_loss_rule &rule = rows.tokens.rule;
    const Scoring<MayCap> scoring = {streams};
    const int bits = streams.group_bits, rank = threadIdx.x & ((1 << bits) - 1);
    uint32_t batch = blockIdx.x;
    const int part = take_remainder(batch, streams.parts);
    batch = batch * (blockDim.x >> bits) + (threadIdx.x >> bits);
    const uint32_t row = take_remainder(batch, streams.rows);
    // Groups past the last row only attend the barriers.
    const bool exists = batch < uint32_t(rows.extents.batch);
    const bool leads = exists && part == 0 && rank == 0;
    const Element *logits = row_of<Element>(rows.logits, batch, row);
    const uintptr_t phase =
        Skewed ? uintptr_t(row_of<Gradient>(rows.dlogits, batch, row)) / sizeof(Gradient)
               : uintptr_t(logits) / sizeof(Element);
    const Stream<Element, Skewed> stream(streams, logits, phase,
                                         exists ? int(rows.extents.columns) : 0, part, rank);
    const bool is_long = 1 << bits > warp_threads;
#if __CUDA_ARCH__ >= 900
    if (int(streams.parts.value) > 1 && !rows.lse_is_given) __cluster_barrier_arrive_relaxed();
#endif
    griddepcontrol_launch_and_wait();

    // Only a long row is worth waiting for its label, which may say to skip it.
    if (!is_long) stream.fill_ring();
    const ef_token token =
        exists ? ef_token_of_row(&rows, batch, row) : ef_token_at(&rows.tokens, 0, -1);
    if (is_long && token.counted) stream.fill_ring();
    const int target = ef_target_column(&rows, &token);
    const bool has_bad_label = leads && token.counted && !ef_has_class(&rule, &token);
    const Element target_logit = stream.logit_at(target);

    ef_normalizer normalizer = ef_begin_token(&rows, &token, leads);
    if (!rows.lse_is_given) {
        const bool sums_scores = streams.plain.sums_scores;
        ef_scores scores = token.counted ? reduce_slice(stream, scoring, sums_scores) : no_scores();
        scores = merge_lanes(scores, bits, sums_scores);
        __syncwarp(); // the target's logit has been read
        if (is_long) scores = merge_warps(scores, streams, part);
        normalizer = ef_normalizer_of(&scores);
        ef_partial_loss partial = {};
        if (leads && token.counted) {
            const float target_score = scoring(target_logit);
            ef_write_outputs(&rows, &token, &scores, normalizer, target_score);
            if (streams.plain.result.dtype)
                partial = {ef_loss_of(&rule, &token, &scores, normalizer, target_score),
                           counted_weight(rule, token)};
        }
        if (streams.plain.result.dtype)
            record_partial(streams.plain, is_long ? partial : add_over_block(partial));
    }
    if (rows.dlogits.dtype && exists) {
        const float target_score = scoring(target_logit);
        ef_coefficients terms = ef_start_gradient(&rows, row, &token, normalizer, leads);
        make_target_exact(rows, row, token, target_score, leads, terms);
        const float entry =
            (plain_gradient(terms, target_score) - terms.target) * scoring.slope(target_score);
        if (leads && target >= 0) keep_residual(rows, row, entry);
        Gradient *gradient = kept(row_of<Gradient>(rows.dlogits, batch, row));
        const int own_target = target >= 0 && stream.owns(target) ? target : -1;
        write_gradient(stream, scoring, terms, token.counted, gradient);
        if (own_target >= 0) gradient[own_target] = narrow<Gradient>(entry);
    }
    if (has_bad_label) report_bad_label(rule.alarm);
    cp_async_wait_all();
}

#define STREAM_KERNEL(suffix, ...)                                                                 \
    extern "C" __global__ void __launch_bounds__(1 << EF_LOSS_STREAM_BITS, 3)                      \
        ef_cross_entropy_streams_##suffix(const __grid_constant__ ef_loss_streams streams) {       \
        cross_entropy<__VA_ARGS__>(streams);                                                       \
    }

// One kernel for all three would cost the first two a tenth of their speed.
#define STREAM_KERNELS(suffix, Element, Gradient)                                                  \
    STREAM_KERNEL(suffix, Element, Gradient, false, false)                                         \
    STREAM_KERNEL(capped_##suffix, Element, Gradient, true, false)                                 \
    STREAM_KERNEL(skewed_##suffix, Element, Gradient, true, true)

STREAM_KERNELS(f32, float, float)
STREAM_KERNELS(bf16, __nv_bfloat16, __nv_bfloat16)
STREAM_KERNELS(f16, __half, __half)
STREAM_KERNELS(f32_to_bf16, float, __nv_bfloat16)
