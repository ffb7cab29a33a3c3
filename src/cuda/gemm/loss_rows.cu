// The kernels before and after the GEMM of a loss. start_loss describes each row's token for the
// epilogue; finish_loss merges what the tiles of a row have found, and writes the outputs.
#include "cuda/common/operands.cuh"
#include "cuda/gemm/epilogue/loss_offset.cuh"
#include "cuda/gemm/epilogue/loss_parameters.h"
#include "cuda/rows/loss/scores.cuh"

// The target's score, near enough for an offset; or -inf if it may be far from the GEMM's.
__device__ __forceinline__ float estimate_score(const ef_loss_gemm &gemm, int64_t row,
                                                int64_t target) {
    const ef_loss_rows &rows = gemm.rows;
    const ef_matrix x = row_of(gemm.a, row), weight = row_of(gemm.weight, target);
    float logit = 0, magnitude = 0, peak = 0;
    const auto take = [&](float element, float factor) {
        const float term = element * factor;
        logit += term, magnitude += fabsf(term), peak = fmaxf(peak, fabsf(element));
    };
    // Both are bf16. Few registers leave room for many warps, and the time goes on waiting.
    const bool in_chunks = x.column_stride == 1 && weight.column_stride == 1 &&
                           (uintptr_t(x.data) | uintptr_t(weight.data)) % sizeof(uint4) == 0;
    const int lane = threadIdx.x % 32, chunks = in_chunks ? gemm.k / EF_CHUNK : 0;
#pragma unroll 2
    for (int chunk = lane; chunk < chunks; chunk += 32) {
        using Words = Packed<uint32_t, EF_CHUNK / 2>;
        const Words left = reinterpret_cast<const Words *>(x.data)[chunk];
        const Words right = reinterpret_cast<const Words *>(weight.data)[chunk];
#pragma unroll
        for (int j = 0; j < EF_CHUNK; j++)
            take(unpack<__nv_bfloat16>(left.at[j / 2], j % 2),
                 unpack<__nv_bfloat16>(right.at[j / 2], j % 2));
    }
#pragma unroll 4
    for (int k = chunks * EF_CHUNK + lane; k < gemm.k; k += 32)
        take(load_element<float>(x.data, EF_BF16, k * x.column_stride),
             load_element<float>(weight.data, EF_BF16, k * weight.column_stride));
    const float bias = rows.bias.dtype ? ef_real_at(&rows.bias, target) : 0;
    logit = sum_lanes(logit) + bias;
    magnitude = sum_lanes(magnitude) + fabsf(bias);
    peak = __uint_as_float(__reduce_max_sync(~0u, __float_as_uint(peak)));
    return ef_can_estimate_score(&rows.tokens.rule, magnitude, peak)
               ? rounded_score(rows.tokens.rule, logit)
               : -INFINITY;
}

// A warp for each row if there are offsets to estimate, and otherwise a thread.
extern "C" __global__ void __launch_bounds__(EF_LOSS_ROW_THREADS, 4)
    start_loss(const __grid_constant__ ef_loss_row_params parameters) {
    const ef_loss_gemm &gemm = parameters.gemm;
    const ef_loss_rows &rows = gemm.rows;
    const int bits = ef_estimates_offsets(&parameters) ? __ffs(warp_threads) - 1 : 0;
    const int64_t row = (int64_t(blockIdx.x) * blockDim.x + threadIdx.x) >> bits;
    const bool leads = threadIdx.x % (1 << bits) == 0;
    griddepcontrol_launch_and_wait();
    if (row >= *gemm.live) return;

    const ef_token token = ef_token_of_row(&rows, 0, row);
    const int target = token.counted ? ef_target_column(&rows, &token) : EF_NO_TOKEN;
    ef_coefficients terms = {parameters.loss.is_bounded ? 0 : -INFINITY};
    if (rows.lse_is_given)
        terms = ef_start_gradient(&rows, row, &token, ef_begin_token(&rows, &token, leads), leads);
    else if (bits > 0 && target >= 0)
        terms.lse = estimate_score(gemm, row, target);
    if (leads)
        parameters.loss.tokens[row] = {
            target,         terms.lse,     terms.remainder, terms.probability,
            terms.surprise, terms.uniform, terms.target,    0};
}

__device__ __forceinline__ ef_scores merge_tiles(const ef_loss_tiles &loss, int64_t row) {
    ef_scores own = no_scores();
#pragma unroll 2
    for (int tile = threadIdx.x; tile < loss.tiles; tile += blockDim.x) {
        const ef_tile_sums part = loss.parts[row * loss.tiles + tile];
        ef_tile_details details = {};
        if (loss.details) details = loss.details[row * loss.tiles + tile];
        own = merge_scores(
            own, {part.maximum, part.sum, details.moment, details.score_sum, details.best});
    }
    return reduce_scores(own, loss.wanted,
                         [](auto... arguments) { return reduce_block(arguments...); });
}

// Turns a row of exponentials into the gradient that `terms` describe, but for the target's entry.
// The row is padded to whole chunks.
template <typename Element, bool Capped>
__device__ __forceinline__ void rewrite(const ef_loss_row_params &parameters, int64_t row,
                                        uint4 *line, const ef_coefficients &terms) {
    const ef_loss_rows &rows = parameters.gemm.rows;
    const ef_loss_tiles &loss = parameters.loss;
    constexpr int turn_chunks = 4;
    const ef_matrix &weights = rows.tokens.rule.class_weights;
    const bool weighs = weights.dtype && rows.tokens.rule.smoothing > 0;
    const ef_tile_sums *const parts = loss.parts + row * loss.tiles;
    const float row_offset = loss.tokens[row].lse;
    const float factor = terms.probability / boost_for(std::is_same_v<Element, __half>);
    const unsigned columns = rows.extents.columns, chunks = (columns + EF_CHUNK - 1) / EF_CHUNK;
#pragma unroll 1
    for (unsigned first = threadIdx.x; first < chunks; first += turn_chunks * blockDim.x) {
        uint4 stored[turn_chunks];
        float maxima[turn_chunks];
#pragma unroll
        for (int i = 0; i < turn_chunks; i++) {
            const unsigned chunk = first + i * blockDim.x < chunks ? first + i * blockDim.x : first;
            stored[i] = line[chunk];
            unsigned tile = chunk;
            take_remainder(tile, parameters.tile_chunks);
            maxima[i] = parts[tile].maximum;
        }
#pragma unroll
        for (int i = 0; i < turn_chunks; i++) {
            const unsigned chunk = first + i * blockDim.x;
            if (chunk >= chunks) break;
            const float offset = tile_offset(maxima[i], row_offset);
            const float scale = factor * exponential((offset - terms.lse) - terms.remainder);
            uint32_t words[] = {stored[i].x, stored[i].y, stored[i].z, stored[i].w};
            float values[EF_CHUNK];
#pragma unroll
            for (int j = 0; j < EF_CHUNK; j++) values[j] = terms.uniform;
            if (weighs)
#pragma unroll
                for (int j = 0; j < EF_CHUNK; j++)
                    values[j] *= ef_real_at(&weights, min(chunk * EF_CHUNK + j, columns - 1));
            const auto from_exponential = [&](float term, float uniform) {
                const float gradient = fmaf(term, scale, -uniform);
                if (!Capped) return gradient;
                const float capped = (offset + __logf(term)) * loss.inverse_cap;
                return gradient * fmaf(-capped, capped, 1);
            };
            const auto from_either = [&](float term, float uniform) {
                if (!signbit(term)) return from_exponential(term, uniform);
                const CapMargin near(term);
                const float below = (near.score(loss.outer_scale) - terms.lse) - terms.remainder;
                return fmaf(exponential(below), factor, -uniform) * near.slope(loss.inverse_cap);
            };
            const auto convert = [&](auto gradient_from) {
#pragma unroll
                for (int j = 0; j < EF_CHUNK; j++)
                    values[j] = gradient_from(unpack<Element>(words[j / 2], j % 2), values[j]);
            };
            if (Capped && (words[0] | words[1] | words[2] | words[3]) & 0x80008000)
                convert(from_either);
            else
                convert(from_exponential);
#pragma unroll
            for (int j = 0; j < EF_CHUNK; j += 2)
                words[j / 2] = pack<Element>(values[j], values[j + 1]);
            line[chunk] = {words[0], words[1], words[2], words[3]};
        }
    }
}

// A CTA for each row. It writes the outputs, and makes stored exponentials the gradient's D. Most
// rows are that already, but for their target's entry.
template <typename Element>
__device__ __forceinline__ void finish_row(const ef_loss_row_params &parameters) {
    const ef_loss_rows &rows = parameters.gemm.rows;
    const ef_loss_tiles &loss = parameters.loss;
    const int64_t row = blockIdx.x;
    const bool leads = threadIdx.x == 0, stores = rows.dlogits.dtype;
    griddepcontrol_launch_and_wait();
    if (row >= *parameters.gemm.live) return;

    const ef_token token = ef_token_of_row(&rows, 0, row);
    Element *const line =
        reinterpret_cast<Element *>(rows.dlogits.data) + row * rows.dlogits.row_stride;
    uint4 *const chunks = reinterpret_cast<uint4 *>(line);
    float *const scale = reinterpret_cast<float *>(rows.scales.data) + row;
    const bool has_uniform_column = ef_has_uniform_column(&rows.tokens.rule, rows.dlogits.dtype);
    const int64_t uniform_column = ef_uniform_column(rows.extents.columns);
    if (!token.counted) {
        for (int i = threadIdx.x; stores && i * EF_CHUNK < rows.extents.columns; i += blockDim.x)
            chunks[i] = {};
        if (stores && leads) *scale = 0;
        if (leads && has_uniform_column) line[uniform_column] = narrow<Element>(0.0f);
        return;
    }
    const ef_tile_token known = loss.tokens[row];
    const ef_scores scores = merge_tiles(loss, row);
    ef_normalizer normalizer = ef_normalizer_of(&scores);
    // Without the true maximum, rounding could make a probability more than 1.
    if (loss.is_bounded && known.target >= 0 &&
        (normalizer.lse - known.target_score) + normalizer.remainder < 0)
        normalizer = {known.target_score};
    if (leads) ef_write_outputs(&rows, &token, &scores, normalizer, known.target_score);
    if (!stores) return;

    ef_coefficients terms = ef_coefficients_of(&rows.tokens, &token, normalizer);
    float row_scale = terms.probability * exponential((known.lse - terms.lse) - terms.remainder);
    const bool keeps = ef_keeps_row(&terms, scores.maximum, known.lse, row_scale) &&
                       (rows.tokens.rule.smoothing == 0 || loss.splits_uniform);
    const float uniform = keeps && row_scale != 0 ? terms.uniform / row_scale : 0;
    if (keeps)
        terms.uniform = 0;
    else
        row_scale = ef_take_out_scale(&rows, &terms);
    float entry = target_entry(rows.tokens.rule, token, terms, known.target_score);
    if (keeps) entry = row_scale == 0 ? 0 : entry / row_scale;
    const float rounding = rounding_of(entry, rows.dlogits.dtype);
    if (!keeps) {
        ef_scale_coefficients(&terms, 1 / rounding);
        if (std::is_same_v<Element, __nv_bfloat16> && loss.stores_margins)
            rewrite<Element, true>(parameters, row, chunks, terms);
        else
            rewrite<Element, false>(parameters, row, chunks, terms);
        __syncthreads();
    }
    if (leads) *scale = row_scale * rounding;
    // A row that was rewritten was scaled to suit its target's entry.
    if (leads) keep_residual(rows, row, keeps ? entry : 0);
    if (leads && has_uniform_column) line[uniform_column] = narrow<Element>(-uniform);
    if (leads && known.target >= 0) line[known.target] = narrow<Element>(entry);
}

extern "C" __global__ void __launch_bounds__(EF_LOSS_ROW_THREADS, 4)
    finish_loss(const __grid_constant__ ef_loss_row_params parameters) {
    if (parameters.gemm.a.dtype == EF_BF16)
        finish_row<__nv_bfloat16>(parameters);
    else
        finish_row<__half>(parameters);
}
