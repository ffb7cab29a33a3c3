// One head of a new token on its way to attention: its norm, its rotation, and the write to a
// cache. Decoding waits for all that, so every load is on its way before the first is used.
#ifndef EF_CUDA_ATTENTION_CACHE_UPDATE_CUH
#define EF_CUDA_ATTENTION_CACHE_UPDATE_CUH

#include "backend/decoding.h"
#include "cuda/common/alarm.cuh"
#include "cuda/common/operands.cuh"
#include "cuda/common/reduce.cuh"
#include "cuda/ptx/streaming.cuh"

// `Lanes` lanes share a head, and each has two runs of 4 columns that hold both ends of its pairs.
// The whole warp must take each step, whether its head exists or not.
template <typename Element, int Lanes> struct NewHead {
    using Run = Vector<Element, 4>;
    using WideRun = Vector<float, 4>;
    const ef_cache_update &update;
    bool exists, is_query, normalizes, rotates, in_halves;
    int starts[2]; // of its runs
    float epsilon, offset;
    const char *x_row, *gain_row, *cos_row, *sin_row;
    const int32_t *position_words;
    Element *cache;
    int64_t cache_stride;

    Run x[2] = {}, gains[2] = {}, cos[2] = {}, sin[2] = {};
    WideRun wide_cos[2] = {}, wide_sin[2] = {};
    int32_t position = 0, high_word = 0;

    // Reads no tensor, so it can be done while the previous kernel runs. `head` is one of update.x.
    __device__ __forceinline__ NewHead(const ef_cache_update &update, bool has_head, int batch,
                                       int head, int token)
        : update(update) {
        const ef_rotation &rotation = update.queries;
        const int heads = int(rotation.shape.heads), key_heads = int(update.keys.shape.heads);
        const int rotated = int(rotation.rotated), first = threadIdx.x % Lanes * 8;
        const bool is_value = head >= heads + key_heads;
        exists = has_head && first < int(rotation.shape.columns);
        is_query = head < heads;
        normalizes = exists && rotation.normalizes && !is_value;
        rotates = exists && first < rotated && !is_value;
        in_halves = first < rotated && !rotation.interleaved;
        starts[0] = in_halves ? first / 2 : first;
        starts[1] = starts[0] + (in_halves ? rotated / 2 : 4);

        const auto row_in = [&](const ef_heads &tensor, int head, int token, int size) {
            return tensor.data + ef_row_offset(&tensor, batch, head, token) * size;
        };
        const ef_norm_rule &rule = is_query ? rotation.rule : update.keys.rule;
        epsilon = float(rule.epsilon), offset = rule.unit_offset, gain_row = rule.weight.data;
        x_row = row_in(update.x, head, token, sizeof(Element));
        cos_row = row_in(rotation.cos, 0, token, has_wide_tables() ? 4 : 2);
        sin_row = row_in(rotation.sin, 0, token, has_wide_tables() ? 4 : 2);
        position_words = reinterpret_cast<const int32_t *>(
            row_in(update.positions, 0, token, update.positions.dtype == EF_I64 ? 8 : 4));
        const ef_heads &target = is_value ? update.value_cache : update.key_cache;
        cache = reinterpret_cast<Element *>(
            row_in(target, head - heads - (is_value ? key_heads : 0), 0, sizeof(Element)));
        cache_stride = target.row_stride;
    }

    // Right at any time too, since every write passes through L2.
    __device__ __forceinline__ void prefetch() const {
#pragma unroll
        for (const int start : starts)
            if (normalizes) prefetch_l2(gain_row + start * sizeof(Element));
        if (rotates) prefetch_l2(cos_row), prefetch_l2(sin_row);
        if (exists) prefetch_l2(x_row), prefetch_l2(position_words);
    }

    __device__ __forceinline__ bool has_wide_tables() const {
        return update.queries.cos.dtype == EF_F32;
    }

    template <typename Stored>
    __device__ __forceinline__ void load(bool wanted, Vector<Stored, 4> (&runs)[2],
                                         const char *row) const {
#pragma unroll
        for (int i = 0; i < 2; i++)
            if (wanted)
                runs[i] =
                    Vector<Stored, 4>::load(reinterpret_cast<const Stored *>(row) + starts[i]);
    }

    // Starts every load, and waits for none.
    __device__ __forceinline__ void fetch() {
        load(exists, x, x_row);
        load(normalizes, gains, gain_row);
        load(rotates && !has_wide_tables(), cos, cos_row);
        load(rotates && !has_wide_tables(), sin, sin_row);
        load(rotates && has_wide_tables(), wide_cos, cos_row);
        load(rotates && has_wide_tables(), wide_sin, sin_row);
        if (exists) position = position_words[0];
        if (exists && update.positions.dtype == EF_I64) high_word = position_words[1];
    }

    __device__ __forceinline__ void normalize(float (&values)[8]) const {
        float squares = 0;
#pragma unroll
        for (const float value : values) squares = fmaf(value, value, squares);
        const float mean = __fdividef(sum_lanes<Lanes>(squares), int(update.queries.shape.columns));
        const float rate = rsqrtf(mean + epsilon);
#pragma unroll
        for (int j = 0; j < 8; j++)
            if (normalizes) values[j] *= rate * (gains[j / 4][j % 4] + offset);
    }

    __device__ __forceinline__ void rotate(float (&values)[8]) const {
        const auto at = [&](const Run *narrow, const WideRun *wide, int j) {
            return has_wide_tables() ? wide[j / 4][j % 4] : narrow[j / 4][j % 4];
        };
        const auto turn = [&](int j, int k) {
            const float low = values[j], high = values[k];
            values[j] = fmaf(low, at(cos, wide_cos, j), high * -at(sin, wide_sin, j));
            values[k] = fmaf(high, at(cos, wide_cos, k), low * at(sin, wide_sin, k));
        };
        if (in_halves)
            turn(0, 4), turn(1, 5), turn(2, 6), turn(3, 7);
        else
            turn(0, 1), turn(2, 3), turn(4, 5), turn(6, 7);
    }

    // A query's run goes to place_of_query(its first column).
    template <typename PlaceOfQuery>
    __device__ __forceinline__ void write(PlaceOfQuery place_of_query) const {
        float values[8];
#pragma unroll
        for (int j = 0; j < 8; j++) values[j] = x[j / 4][j % 4];
        if (update.queries.normalizes) normalize(values);
        if (rotates) rotate(values);

        const bool is_bad = high_word != 0 || uint32_t(position) >= uint32_t(update.capacity);
        if (is_bad && is_query && starts[0] == 0) report_bad_position(update.alarm);
        if (!exists || (is_bad && !is_query)) return;
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const Run run = is_bad ? Run::repeating(NAN) : Run::rounding(values + 4 * i);
            if (is_query)
                run.store(place_of_query(starts[i]));
            else
                run.store(cache + position * cache_stride + starts[i]);
        }
    }
};

#endif
