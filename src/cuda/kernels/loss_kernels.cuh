// The bodies of the kernels that exist in both arithmetics.
//
// A team of threads makes a pass over a row for its loss, and one for its gradient. The second runs
// backwards, so it starts with what is still in the cache. A thread writes only the logits that it
// read itself, which lets the gradient replace them.
#ifndef EF_CUDA_KERNELS_LOSS_KERNELS_CUH
#define EF_CUDA_KERNELS_LOSS_KERNELS_CUH

#include <type_traits>

#include "cuda/kernels/loss_scores.cuh"
#include "cuda/kernels/loss_share.cuh"

// The dtypes of the logits and of their gradient in a kernel for plain rows, as the host
// finds them. With 0 for both, the kernel takes any rows, and needs more registers for that.
template <ef_dtype Logits, ef_dtype Gradient> struct Form {
    static constexpr bool any = Logits == 0;
    static constexpr ef_dtype logits_dtype = Logits, gradient_dtype = Gradient;

    static __device__ __forceinline__ ef_matrix line(const ef_matrix &matrix, ef_dtype dtype,
                                                     int64_t batch, int64_t row) {
        ef_matrix known = matrix;
        if (!any) known.dtype = dtype;
        return unrolled(known, batch, row);
    }
    static __device__ __forceinline__ ef_matrix logits(const ef_loss_rows &rows, int64_t batch,
                                                       int64_t row) {
        return line(rows.logits, Logits, batch, row);
    }
    static __device__ __forceinline__ ef_matrix dlogits(const ef_loss_rows &rows, int64_t batch,
                                                        int64_t row) {
        return line(rows.dlogits, Gradient, batch, row);
    }
    static __device__ __forceinline__ ef_details details(const ef_loss_rows &rows) {
        const ef_details wanted = ef_details_of(&rows.tokens);
        return {any && wanted.moment, wanted.score_sum, any && wanted.best};
    }
};

// Moves whole turns of a plain row, which need none of the tests that a Place brings.
template <ef_dtype Dtype> struct Lane {
    using Element = std::conditional_t<Dtype == EF_BF16, __nv_bfloat16,
                                       std::conditional_t<Dtype == EF_F16, __half, float>>;
    using Stored = Packed<Element, EF_CHUNK>;
    Element *first;
    int64_t stride, chunk_stride;
    bool vectors;

    __device__ __forceinline__ Lane(const ef_matrix &row, const Place &place) {
        stride = row.column_stride;
        chunk_stride = place.row_step * stride;
        first = reinterpret_cast<Element *>(row.data) + place.column * stride;
        vectors = stride == 1 && uintptr_t(first) % 16 == 0;
    }

    __device__ __forceinline__ void load(Turn &values) const {
        __builtin_assume(__isGlobal(first));
        if (!vectors) {
#pragma unroll
            for (int i = 0; i < turn_chunks; i++) {
                const Element *element = first + i * chunk_stride;
#pragma unroll
                for (int j = 0; j < EF_CHUNK; j++, element += stride)
                    values.at[i][j] = widen<ef_real>(*element);
            }
            return;
        }
        Packed<uint32_t, sizeof(Stored) / 4> words[turn_chunks];
#pragma unroll
        for (int i = 0; i < turn_chunks; i++)
            words[i] = *reinterpret_cast<const std::remove_extent_t<decltype(words)> *>(
                first + i * chunk_stride);
#pragma unroll
        for (int i = 0; i < turn_chunks; i++)
#pragma unroll
            for (int j = 0; j < EF_CHUNK; j++)
                if constexpr (sizeof(Element) == 2)
                    values.at[i][j] = unpack<Element>(words[i].at[j / 2], j % 2);
                else
                    values.at[i][j] = __uint_as_float(words[i].at[j]);
    }

    __device__ __forceinline__ void store(const Turn &values) const {
        __builtin_assume(__isGlobal(first));
#pragma unroll
        for (int i = 0; i < turn_chunks; i++) {
            Stored rounded;
#pragma unroll
            for (int j = 0; j < EF_CHUNK; j++) rounded.at[j] = narrow<Element>(values.at[i][j]);
            Element *element = first + i * chunk_stride;
            if (vectors)
                *reinterpret_cast<Stored *>(element) = rounded;
            else
#pragma unroll
                for (int j = 0; j < EF_CHUNK; j++, element += stride) *element = rounded.at[j];
        }
    }

    __device__ __forceinline__ void advance(int turns) {
        first += turns * turn_chunks * chunk_stride;
    }
};

template <typename Form>
__device__ __forceinline__ void form_scores(const ef_loss_rows &rows, const Place &place,
                                            Turn &scores) {
    const ef_loss_rule &rule = rows.tokens.rule;
    if (Form::any && rows.bias.dtype)
        for_chunks(scores, place, [&](int i, ef_real *chunk) {
            const Chunk bias = per_class(rows.bias, 0, place, i);
#pragma unroll
            for (int j = 0; j < EF_CHUNK; j++) chunk[j] += bias.at[0][j];
        });
    const ef_real inner = rule.inner_scale, outer = rule.outer_scale;
    if (Form::any && rule.capped) update(scores, [inner](ef_real z) { return tanh(z * inner); });
    if (outer != 1) update(scores, [outer](ef_real z) { return rounded_product(z, outer); });
}

template <typename Form>
__device__ __forceinline__ void absorb(const ef_loss_rows &rows, const Place &place, Turn &values,
                                       ef_scores &scores) {
    const ef_details details = Form::details(rows);
    const ef_matrix &weights = rows.tokens.rule.class_weights;
    if (details.score_sum)
        for_chunks(values, place, [&](int i, ef_real *chunk) {
            Chunk factors;
            update(factors, [](ef_real) { return 1; });
            if (Form::any && weights.dtype)
                factors = per_class(weights, rows.first_class, place, i);
            ef_real sum = 0;
#pragma unroll
            for (int j = 0; j < EF_CHUNK; j++)
                if (j < place.columns) sum += chunk[j] * factors.at[0][j];
            scores.score_sum += sum;
        });
#pragma unroll
    for (int j = 1; j < EF_CHUNK; j++)
        if (j >= place.columns) values.at[0][j] = -INFINITY;

    ef_real maximum = scores.maximum;
    for_chunks(values, place, [&](int, ef_real *chunk) {
#pragma unroll
        for (int j = 0; j < EF_CHUNK; j++) maximum = fmax(maximum, chunk[j]);
    });
    if (details.best && maximum > scores.maximum) {
        int offset = INT32_MAX;
        for_chunks(values, place, [&](int i, ef_real *chunk) {
#pragma unroll
            for (int j = 0; j < EF_CHUNK; j++)
                if (chunk[j] == maximum) offset = min(offset, i * place.row_step + j);
        });
        scores.best = place.column + offset;
    }

    raise_maximum(scores, maximum);
    const ef_real shift = ef_shift_for(maximum);
    ef_real sum = 0, moment = 0;
    for_chunks(values, place, [&](int, ef_real *chunk) {
#pragma unroll
        for (int j = 0; j < EF_CHUNK; j++) sum += exponential(chunk[j] - shift);
    });
    if (details.moment)
        for_chunks(values, place, [&](int, ef_real *chunk) {
#pragma unroll
            for (int j = 0; j < EF_CHUNK; j++) {
                const ef_real below = fmax(chunk[j] - shift, EF_NEGLIGIBLE);
                moment += exponential(below) * below;
            }
        });
    scores.sum += sum;
    scores.moment += moment;
}

// Turns scores into gradients.
template <typename Form>
__device__ __forceinline__ void differentiate(const ef_loss_rows &rows, const Place &place,
                                              const ef_coefficients &terms, int64_t target,
                                              Turn &values) {
    const ef_loss_rule &rule = rows.tokens.rule;
    const uint64_t distance = target - place.column;
    const unsigned offset = target < 0 || distance > UINT32_MAX ? UINT32_MAX : distance;
    for_chunks(values, place, [&](int i, ef_real *chunk) {
        const unsigned hit = offset - i * place.row_step;
        Chunk weights;
        update(weights, [](ef_real) { return 1; });
        if (Form::any && rule.class_weights.dtype && rule.smoothing > 0)
            weights = per_class(rule.class_weights, rows.first_class, place, i);
#pragma unroll
        for (int j = 0; j < EF_CHUNK; j++) {
            const ef_real below = (chunk[j] - terms.lse) - terms.remainder;
            if constexpr (Form::any)
                chunk[j] =
                    ef_gradient_of(&terms, below, exponential(below), weights.at[0][j], j == hit) *
                    ef_cap_slope(chunk[j], rule.inverse_cap);
            else
                chunk[j] = exponential(below) * terms.probability - terms.uniform;
        }
        if (!Form::any && hit < EF_CHUNK)
#pragma unroll
            for (int j = 0; j < EF_CHUNK; j++) chunk[j] -= j == hit ? terms.target : 0;
    });
}

template <typename Form>
__device__ __forceinline__ ef_normalizer summarize(const ef_loss_parameters &parameters,
                                                   const ef_matrix &logits, const Share &share,
                                                   const ef_token &token, ef_real &target_score) {
    const ef_loss_rows &rows = parameters.rows;
    const int64_t target = ef_target_column(&rows, &token);
    ef_real target_logit = 0;
    if (target >= 0) {
        target_logit =
            load_element<ef_real>(logits.data, logits.dtype, target * logits.column_stride);
        if (rows.bias.dtype) target_logit += ef_real_at(&rows.bias, target);
    }

    ef_scores scores = no_scores();
    const int64_t whole = Form::any || !token.counted ? 0 : share.whole_turns();
    if constexpr (!Form::any) {
        const Place place = share.whole_at(0);
        Lane<Form::logits_dtype> lane(logits, place);
#pragma unroll 1
        for (int64_t turn = 0; turn < whole; turn++, lane.advance(1)) {
            Turn values;
            lane.load(values);
            form_scores<Form>(rows, place, values);
            absorb<Form>(rows, place, values, scores);
        }
    }
#pragma unroll 1
    for (int64_t turn = share.head > 0 ? -1 : whole; token.counted && turn <= share.turns;
         turn = turn < 0 ? whole : turn + 1) {
        const Place place = share.at(turn);
        if (place.rows == 0) continue;
        Turn values;
        load_fragment(logits, place, values);
        form_scores<Form>(rows, place, values);
        absorb<Form>(rows, place, values, scores);
    }
    scores = merge_team(scores, Form::details(rows), parameters.teams);
    const ef_normalizer normalizer = ef_normalizer_of(&scores);
    target_score = rounded_score(rows.tokens.rule, target_logit);
    if (token.counted && share.rank == 0)
        ef_write_outputs(&rows, &token, &scores, normalizer, target_score);
    return normalizer;
}

__device__ __forceinline__ void add_contents(const ef_matrix &row, const Place &place,
                                             Turn &values) {
    for_chunks(values, place, [&](int i, ef_real *chunk) {
        Chunk old;
        load_fragment(row, {0, 0, place.column + i * place.row_step, 0, 1, place.columns}, old);
#pragma unroll
        for (int j = 0; j < EF_CHUNK; j++) chunk[j] += old.at[0][j];
    });
}

template <typename Form>
__device__ __forceinline__ void cross_entropy(const ef_loss_parameters &parameters) {
    const ef_loss_rows &rows = parameters.rows;
    const ef_loss_teams teams = parameters.teams;
    const int per_block = blockDim.x >> teams.bits;
    const int seat = teams.first_bit ? threadIdx.x & (per_block - 1) : threadIdx.x >> teams.bits;
    const int64_t lines = rows.extents.batch * rows.extents.rows;
    join_stream_order();
    for (int64_t first = int64_t(blockIdx.x) * per_block; first < lines;
         first += int64_t(gridDim.x) * per_block) {
        // Teams past the last row only attend the barriers.
        const bool exists = first + seat < lines;
        const uint64_t line = exists ? first + seat : 0;
        const int64_t batch = line / rows.extents.rows, row = line - batch * rows.extents.rows;
        const ef_token token =
            exists ? ef_token_of_row(&rows, batch, row) : ef_token_at(&rows.tokens, 0, -1);
        const ef_matrix logits = Form::logits(rows, batch, row);
        const Share share(logits, rows.extents.columns, teams);
        ef_normalizer normalizer = ef_begin_token(&rows, &token, share.rank == 0);
        ef_real target_score = 0;
        if (!rows.lse_is_given)
            normalizer = summarize<Form>(parameters, logits, share, token, target_score);
        if (!rows.dlogits.dtype || !exists) continue;

        ef_coefficients terms = ef_start_gradient(&rows, row, &token, normalizer, share.rank == 0);
        if (rows.scales.dtype && !rows.lse_is_given && token.counted) {
            const ef_real rounding = rounding_of(
                target_entry(rows.tokens.rule, token, terms, target_score), rows.dlogits.dtype);
            ef_scale_coefficients(&terms, 1 / rounding);
            if (share.rank == 0) reinterpret_cast<ef_real *>(rows.scales.data)[row] *= rounding;
        }
        const int64_t target = ef_target_column(&rows, &token);
        const ef_matrix dlogits = Form::dlogits(rows, batch, row);
        const int64_t whole = Form::any || !token.counted ? 0 : share.whole_turns();
#pragma unroll 1
        for (int64_t turn = share.turns; turn >= -(share.head > 0);
             turn = turn == whole ? -1 : turn - 1) {
            const Place place = share.at(turn);
            if (place.rows == 0) continue;
            Turn values = {};
            if (token.counted) {
                load_fragment(logits, place, values);
                form_scores<Form>(rows, place, values);
                differentiate<Form>(rows, place, terms, target, values);
            }
            if (Form::any && rows.add) add_contents(dlogits, place, values);
            store_fragment(dlogits, place, values);
        }
        if constexpr (!Form::any) {
            Place place = share.whole_at(whole - 1);
            Lane<Form::logits_dtype> source(logits, place);
            Lane<Form::gradient_dtype> destination(dlogits, place);
#pragma unroll 1
            for (int64_t turn = 0; turn < whole; turn++) {
                Turn values;
                source.load(values);
                form_scores<Form>(rows, place, values);
                differentiate<Form>(rows, place, terms, target, values);
                destination.store(values);
                source.advance(-1);
                destination.advance(-1);
                place.column -= turn_chunks * place.row_step;
            }
        }
    }
}

// A thread for each token.
__device__ __forceinline__ void weigh_labels(const ef_label_survey &survey) {
    join_stream_order();
    for (int64_t line = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
         line < survey.batch * survey.rows; line += int64_t(gridDim.x) * blockDim.x) {
        const ef_token token = ef_token_at(&survey.tokens, line / survey.rows, line % survey.rows);
        ef_weigh_token(&survey, &token);
        if (survey.order && !token.counted) ef_write_ignored(&survey.tokens, &token);
    }
}

// A warp for each row.
__device__ __forceinline__ void move_rows(const ef_row_move &move) {
    join_stream_order();
    const int64_t i = (int64_t(blockIdx.x) * blockDim.x + threadIdx.x) / warp_threads;
    const int lane = threadIdx.x % warp_threads;
    if (i == 0 && lane == 0 && move.live)
        *move.live =
            clamp_count(max(*move.all_live - move.first_row, int64_t(EF_LIVE_ROWS)), move.rows);
    if (i >= move.rows) return;
    const int64_t token = move.order[i];
    if (token < 0 && move.scatters) return;
    const ef_real factor = token < 0 ? 0 : ef_move_factor(&move, i) / (move.unit ? *move.unit : 1);
    const ef_matrix source = unrolled(move.source, 0, move.scatters ? i : token);
    const ef_matrix destination = unrolled(move.destination, 0, move.scatters ? token : i);

    const Share share(destination, move.columns, one_warp());
#pragma unroll 1
    for (int64_t turn = -1; turn <= share.turns; turn++) {
        const Place place = share.at(turn);
        if (place.rows == 0) continue;
        Turn values;
        update(values, [](ef_real) { return 1; });
        if (source.dtype && token >= 0) load_fragment(source, place, values);
        update(values, [factor](ef_real value) { return value * factor; });
        if (move.add) add_contents(destination, place, values);
        store_fragment(destination, place, values);
    }
}

#endif
