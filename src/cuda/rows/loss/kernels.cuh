// The bodies of the kernels that exist in both arithmetics, and take any strides and options.
//
// A row group makes a pass over its row for the loss, and one for the gradient. The second runs
// backwards, so it starts with what is still in the cache. A thread writes only the logits that it
// read itself, which lets the gradient replace them.
#ifndef EF_CUDA_ROWS_LOSS_KERNELS_CUH
#define EF_CUDA_ROWS_LOSS_KERNELS_CUH

#include "cuda/rows/loss/row_slice.cuh"
#include "cuda/rows/loss/scores.cuh"

__device__ __forceinline__ void form_scores(const ef_loss_rows &rows, const Place &place,
                                            Turn &scores) {
    const ef_loss_rule &rule = rows.tokens.rule;
    if (rows.bias.dtype)
        for_chunks(scores, place, [&](int i, ef_real *chunk) {
            const Chunk bias = per_class(rows.bias, 0, place, i);
#pragma unroll
            for (int j = 0; j < EF_CHUNK; j++) chunk[j] += bias.at[0][j];
        });
    const ef_real inner = rule.inner_scale, outer = rule.outer_scale;
    if (rule.capped) update(scores, [inner](ef_real z) { return tanh(z * inner); });
    if (outer != 1) update(scores, [outer](ef_real z) { return rounded_product(z, outer); });
}

__device__ __forceinline__ void absorb(const ef_loss_rows &rows, const Place &place, Turn &values,
                                       ef_scores &scores) {
    const ef_details details = ef_details_of(&rows.tokens);
    const ef_matrix &weights = rows.tokens.rule.class_weights;
    if (details.score_sum)
        for_chunks(values, place, [&](int i, ef_real *chunk) {
            Chunk factors;
            update(factors, [](ef_real) { return 1; });
            if (weights.dtype) factors = per_class(weights, rows.first_class, place, i);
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
__device__ __forceinline__ void differentiate(const ef_loss_rows &rows, const Place &place,
                                              const ef_coefficients &terms, int64_t row,
                                              int64_t target, Turn &values) {
    const ef_loss_rule &rule = rows.tokens.rule;
    const uint64_t distance = target - place.column;
    const unsigned offset = target < 0 || distance > UINT32_MAX ? UINT32_MAX : distance;
    for_chunks(values, place, [&](int i, ef_real *chunk) {
        const unsigned hit = offset - i * place.row_step;
        Chunk weights;
        update(weights, [](ef_real) { return 1; });
        if (rule.class_weights.dtype && rule.smoothing > 0)
            weights = per_class(rule.class_weights, rows.first_class, place, i);
#pragma unroll
        for (int j = 0; j < EF_CHUNK; j++) {
            const ef_real below = (chunk[j] - terms.lse) - terms.remainder;
            chunk[j] =
                ef_gradient_of(&terms, below, exponential(below), weights.at[0][j], j == hit) *
                ef_cap_slope(chunk[j], ef_inverse_cap(&rule));
            if (j == hit && j < place.columns) keep_residual(rows, row, chunk[j]);
        }
    });
}

__device__ __forceinline__ ef_normalizer reduce_slice(const ef_loss_parameters &parameters,
                                                      const ef_matrix &logits,
                                                      const RowSlice &slice, const ef_token &token,
                                                      ef_real &target_score) {
    const ef_loss_rows &rows = parameters.rows;
    const int64_t target = ef_target_column(&rows, &token);
    ef_real target_logit = 0;
    if (target >= 0) {
        target_logit =
            load_element<ef_real>(logits.data, logits.dtype, target * logits.column_stride);
        if (rows.bias.dtype) target_logit += ef_real_at(&rows.bias, target);
    }

    ef_scores scores = no_scores();
#pragma unroll 1
    for (int64_t turn = -(slice.head > 0); token.counted && turn <= slice.turns; turn++) {
        const Place place = slice.at(turn);
        if (place.rows == 0) continue;
        Turn values;
        load_fragment(logits, place, values);
        form_scores(rows, place, values);
        absorb(rows, place, values, scores);
    }
    scores = merge_group(scores, ef_details_of(&rows.tokens), parameters.group);
    const ef_normalizer normalizer = ef_normalizer_of(&scores);
    target_score = rounded_score(rows.tokens.rule, target_logit);
    if (token.counted && slice.rank == 0)
        ef_write_outputs(&rows, &token, &scores, normalizer, target_score);
    return normalizer;
}

__device__ __forceinline__ void add_contents(const ef_matrix &row, const Place &place, Turn &values,
                                             ef_real factor = 1) {
    for_chunks(values, place, [&](int i, ef_real *chunk) {
        Chunk old;
        load_fragment(row, {0, 0, place.column + i * place.row_step, 0, 1, place.columns}, old);
#pragma unroll
        for (int j = 0; j < EF_CHUNK; j++) chunk[j] += factor * old.at[0][j];
    });
}

__device__ __forceinline__ void cross_entropy(const ef_loss_parameters &parameters) {
    const ef_loss_rows &rows = parameters.rows;
    const ef_row_group group = parameters.group;
    const int per_block = blockDim.x >> group.bits;
    const int group_index =
        group.first_bit ? threadIdx.x & (per_block - 1) : threadIdx.x >> group.bits;
    const int64_t lines = rows.extents.batch * rows.extents.rows;
    griddepcontrol_launch_and_wait();
    for (int64_t first = int64_t(blockIdx.x) * per_block; first < lines;
         first += int64_t(gridDim.x) * per_block) {
        // Groups past the last row only attend the barriers.
        const bool exists = first + group_index < lines;
        const uint64_t line = exists ? first + group_index : 0;
        const int64_t batch = line / rows.extents.rows, row = line - batch * rows.extents.rows;
        const ef_token token =
            exists ? ef_token_of_row(&rows, batch, row) : ef_token_at(&rows.tokens, 0, -1);
        const ef_matrix logits = unrolled(rows.logits, batch, row);
        const RowSlice slice(logits, rows.extents.columns, group);
        if (slice.rank == 0) check_label(rows.tokens.rule, token);
        ef_normalizer normalizer = ef_begin_token(&rows, &token, slice.rank == 0);
        ef_real target_score = 0;
        if (!rows.lse_is_given)
            normalizer = reduce_slice(parameters, logits, slice, token, target_score);
        if (!rows.dlogits.dtype || !exists) continue;

        ef_coefficients terms = ef_start_gradient(&rows, row, &token, normalizer, slice.rank == 0);
        make_target_exact(rows, row, token, target_score, slice.rank == 0, terms);
        const int64_t target = ef_target_column(&rows, &token);
        const ef_matrix dlogits = unrolled(rows.dlogits, batch, row);
#pragma unroll 1
        for (int64_t turn = slice.turns; turn >= -(slice.head > 0); turn--) {
            const Place place = slice.at(turn);
            if (place.rows == 0) continue;
            Turn values = {};
            if (token.counted) {
                load_fragment(logits, place, values);
                form_scores(rows, place, values);
                differentiate(rows, place, terms, row, target, values);
            }
            if (rows.add) add_contents(dlogits, place, values);
            store_fragment(dlogits, place, values);
        }
    }
}

// What a row of dx lacks, by ef_target_residuals.
struct TargetTerm {
    ef_real residual = 0, divisor = 1;
    ef_matrix weight = {};

    __device__ __forceinline__ TargetTerm(const ef_target_residuals &all, int64_t row,
                                          int64_t token) {
        if (!all.residuals.dtype || (residual = ef_real_at(&all.residuals, row)) == 0) return;
        const uint64_t column =
            ef_whole_at(&all.labels, token * all.labels.row_stride) - uint64_t(all.first_class);
        const bool exists = column < all.classes; // unless the label is not the forward's
        weight = unrolled(all.weight, 0, exists ? column : 0);
        if (!exists)
            residual = NAN;
        else if (all.d.dtype)
            divisor += residual / load_element<ef_real>(all.d.data, all.d.dtype,
                                                        row * all.d.row_stride + column);
    }
};

// A warp for each row.
__device__ __forceinline__ void move_rows(const ef_row_move &move) {
    griddepcontrol_launch_and_wait();
    const int64_t i = (int64_t(blockIdx.x) * blockDim.x + threadIdx.x) / warp_threads;
    const int lane = threadIdx.x % warp_threads;
    if (i == 0 && lane == 0 && move.live)
        *move.live =
            clamp_count(max(*move.all_live - move.first_row, int64_t(EF_LIVE_ROWS)), move.rows);
    if (i >= move.rows) return;
    const int64_t token = move.order[i];
    if (token < 0 && move.scatters) return;
    const TargetTerm target(move.target, i, token);
    const ef_real own = token < 0 ? 0 : ef_row_scale(&move, i) / target.divisor;
    const ef_real upstream =
        token < 0 ? 0 : ef_token_scale(&move, i) / (move.unit ? *move.unit : 1);
    const ef_matrix source = unrolled(move.source, 0, move.scatters ? i : token);
    const ef_matrix destination = unrolled(move.destination, 0, move.scatters ? token : i);

    const RowSlice slice(destination, move.columns, one_warp());
#pragma unroll 1
    for (int64_t turn = -1; turn <= slice.turns; turn++) {
        const Place place = slice.at(turn);
        if (place.rows == 0) continue;
        Turn values;
        update(values, [](ef_real) { return 1; });
        if (source.dtype && token >= 0) load_fragment(source, place, values);
        if (target.residual != 0) add_contents(target.weight, place, values, target.residual);
        update(values, [=](ef_real value) { return value * own * upstream; });
        if (move.add) add_contents(destination, place, values);
        store_fragment(destination, place, values);
    }
}

#endif
