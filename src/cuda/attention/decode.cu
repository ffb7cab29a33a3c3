// Attention's forward for so few queries that those of a whole GQA group are one warp's 16 rows. A
// cluster takes one key head of one batch entry, and splits the keys among its warps. Each has its
// own cp.async copies, mma.sync GEMMs and online softmax, and at the end they merge their partial
// results in shared memory. So there is no tensor map to fetch, no workspace and no second kernel.
// Before sm_90, a cluster is one block.
//
// A kernel that `Updates` first makes an ef_cache_update, which saves a layer one more launch.
#include "cuda/attention/cache_update.cuh"
#include "cuda/attention/decode_parameters.h"
#include "cuda/attention/epilogue.cuh"
#include "cuda/attention/mask.cuh"
#include "cuda/common/alarm.cuh"
#include "cuda/ptx/cluster.cuh"

constexpr int tile_rows = EF_ATTENTION_DECODE_ROWS;

#if __CUDA_ARCH__ >= 900
__device__ __forceinline__ int place_of_cluster() { return cluster_index(); }
__device__ __forceinline__ int place_in_cluster() { return cluster_ctarank(); }
#else
__device__ __forceinline__ int place_of_cluster() { return blockIdx.x; }
__device__ __forceinline__ int place_in_cluster() { return 0; }
#endif

// Starts to copy the 8 elements of a row from `column` on, or zeros if they do not exist.
template <typename Tile>
__device__ __forceinline__ void start_piece(Tile &tile, int row, int column, const char *source,
                                            bool exists) {
    cp_async_zfill(shared_address(tile.byte(row, 2 * column)), source + 2 * column, exists);
}

// From a bit for each key of a step, the flags of the thread's scores with those keys.
template <int StepKeys> __device__ __forceinline__ uint32_t flags_of_keys(uint32_t bits, int lane) {
    constexpr uint32_t both_rows = 0b0101;
    uint32_t flags = 0;
#pragma unroll
    for (int group = 0; group < StepKeys / 8; group++)
        flags |= (bits >> (8 * group + 2 * (lane % 4)) & 3) * both_rows << 4 * group;
    return flags;
}

// What some of the keys give. The padding spreads the rows over the banks.
template <int HeadDim> struct Partial {
    float y[tile_rows][HeadDim + 8];
    Statistic rows[2][tile_rows]; // a warp's, and the block's, which is kept with the first warp's
};

struct Merged {
    Statistic row;
    float4 y;
};

// Four columns of a row, over partial_at(0) to partial_at(count - 1) in order. Level 0 merges the
// warps of a block, and level 1 the blocks of a cluster. All the loads are in flight at once.
template <int Level, typename PartialAt>
__device__ __forceinline__ Merged merge_partials(PartialAt partial_at, int count, int row,
                                                 int column) {
    constexpr int most = Level == 0 ? EF_ATTENTION_DECODE_WARPS : EF_ATTENTION_DECODE_BLOCKS;
    Merged partials[most], whole = {};
#pragma unroll
    for (int i = 0; i < most; i++) {
        partials[i] = {};
        if (i < count)
            partials[i] = {partial_at(i)->rows[Level][row],
                           *reinterpret_cast<const float4 *>(&partial_at(i)->y[row][column])};
        whole.row.maximum = maximum_or_nan(whole.row.maximum, partials[i].row.maximum);
    }
#pragma unroll
    for (const Merged &partial : partials) {
        const float weight = rebase(partial.row.maximum, whole.row.maximum);
        whole.row.sum = fmaf(weight, partial.row.sum, whole.row.sum);
        whole.y = {fmaf(weight, partial.y.x, whole.y.x), fmaf(weight, partial.y.y, whole.y.y),
                   fmaf(weight, partial.y.z, whole.y.z), fmaf(weight, partial.y.w, whole.y.w)};
    }
    return whole;
}

template <typename Element, int HeadDim> struct Decode {
    static constexpr int step_keys = EF_ATTENTION_DECODE_STEP_KEYS(HeadDim),
                         row_lanes = HeadDim / 8;
    using Queries = SwizzledTile<tile_rows, HeadDim>;
    using Keys = SwizzledTile<step_keys, HeadDim>;

    union alignas(128) Room {
        struct {
            Keys k, v;
        };
        Partial<HeadDim> partial;
    };
    static_assert(sizeof(Queries) == EF_ATTENTION_DECODE_BYTES(HeadDim, 0));
    static_assert(sizeof(Queries) + sizeof(Room) == EF_ATTENTION_DECODE_BYTES(HeadDim, 1));

    Queries q;
    Room rooms[EF_ATTENTION_DECODE_WARPS]; // of which the block has those of its own warps

    // A lane's pieces of a tensor's rows, one step after another.
    struct Stream {
        const char *piece;
        int64_t row_bytes;
        bool has_column;

        // Copies the first `count` rows and moves on by `advance`. The rest, which in the tensor
        // may hold NaN, become zeros.
        __device__ __forceinline__ void start(Keys &tile, int lane, int count, int advance) {
            const int top = lane / row_lanes, column = lane % row_lanes * 8;
            if (count > 0) {
#pragma unroll
                for (int row = 0; row < step_keys; row += 32 / row_lanes)
                    start_piece(tile, top + row, column, piece + row * row_bytes,
                                has_column && top + row < count);
            }
            cp_async_commit();
            piece += advance * row_bytes;
        }
    };

    __device__ __forceinline__ void score(Keys &k, int lane, float (&scores)[step_keys / 2]) {
#pragma unroll
        for (int column = 0; column < HeadDim; column += 16) {
            uint32_t a[4], b[4];
            ldmatrix<false>(a, shared_address(q.byte(lane % 16, 2 * column + (lane & 16))));
#pragma unroll
            for (int key = 0; key < step_keys; key += 16) {
                ldmatrix<false>(b, shared_address(k.byte(key + lane / 16 * 8 + lane % 8,
                                                         2 * (column + (lane & 8)))));
                mma_sync<Element>(scores + key / 2, a, b);
            }
        }
    }

    static __device__ __forceinline__ void add_values(Keys &v, int lane,
                                                      const uint32_t (&weights)[step_keys / 4],
                                                      float (&y)[HeadDim / 2]) {
#pragma unroll
        for (int key = 0; key < step_keys; key += 16)
#pragma unroll
            for (int column = 0; column < HeadDim; column += 16) {
                uint32_t b[4];
                ldmatrix<true>(b,
                               shared_address(v.byte(key + lane % 16, 2 * column + (lane & 16))));
                mma_sync<Element>(y + column / 2, weights + key / 4, b);
            }
    }

    // Row r of the tile is query r % Sq of the group's head r / Sq.
    struct Place {
        int batch, key_head;
        int rows, queries, gqa_group;
        uint32_t inverse; // of Sq, in 16 fractional bits

        __device__ __forceinline__ int below(int row) const { return row * inverse >> 16; }
        __device__ __forceinline__ int head(int row) const {
            return key_head * gqa_group + below(row);
        }
        __device__ __forceinline__ int query(int row) const { return row - below(row) * queries; }
    };

    // The heads of the new tokens are the tile's rows, and then the keys and the values. Every
    // block of a cluster writes those to the caches, with the same bits, so none waits for another.
    static __device__ __forceinline__ auto find_new_head(const ef_cache_update &update,
                                                         const Place &place) {
        const int heads = int(update.queries.shape.heads), key_heads = int(update.keys.shape.heads);
        const int row = threadIdx.x / row_lanes, past = place.below(row) - place.gqa_group;
        const int head = past < 0 ? place.head(row) : heads + past * key_heads + place.key_head;
        return NewHead<Element, row_lanes>(update, past < 2, place.batch, head, place.query(row));
    }

    // Leaves the warp's partial result in its room. The next keys are on their way while it sums
    // the values, and the next values while it scores.
    template <bool Updates>
    __device__ __forceinline__ void attend(const ef_decode_parameters &all, const Place &place) {
        const ef_attention_decode &parameters = all.attention;
        ef_attention_problem problem = parameters.problem;
        problem.query_starts = {}; // as the host has seen to, so their code drops out
        const int lane = threadIdx.x % 32, warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
        const int column = lane % row_lanes * 8, warps = blockDim.x / 32;
        const int advance = parameters.blocks * warps * step_keys;
        int key = (place_in_cluster() * warps + warp) * step_keys;
        const auto stream = [&](const ef_heads &tensor, int64_t head_dim) {
            return Stream{tensor.data + 2 * ef_row_offset(&tensor, place.batch, place.key_head,
                                                          key + lane / row_lanes),
                          2 * tensor.row_stride, column < head_dim};
        };
        Stream k = stream(problem.k, problem.head_dim),
               v = stream(problem.v, problem.value_head_dim);
        Room &room = rooms[warp];
        // An update writes the queries itself, and leaves only the zeros around them.
        const auto start_queries = [&] {
#pragma unroll 1
            for (int row = threadIdx.x / row_lanes; row < tile_rows;
                 row += blockDim.x / row_lanes) {
                const bool exists = k.has_column && row < place.rows;
                if (Updates && exists) continue;
                start_piece(q, row, column,
                            problem.q.data + 2 * ef_row_offset(&problem.q, place.batch,
                                                               place.head(row), place.query(row)),
                            exists);
            }
        };

        auto head = find_new_head(all.update, place);
        if constexpr (Updates) {
            griddepcontrol_launch();
            head.prefetch();
            start_queries();
        }
        griddepcontrol_launch_and_wait();
        if constexpr (Updates) head.fetch();
        const ef_sequence sequence = ef_sequence_at(&problem, place.batch);
        const ef_range keys = ef_visible_keys(&problem, &sequence, 0, place.queries);
        const int first = int(keys.first), end = int(keys.end);
        key += first, k.piece += first * k.row_bytes, v.piece += first * v.row_bytes;
        if constexpr (Updates) {
            head.write([&](int own) {
                return reinterpret_cast<Element *>(q.byte(threadIdx.x / row_lanes, 2 * own));
            });
            __syncthreads();
        } else {
            start_queries();
        }
        k.start(room.k, lane, end - key, advance);
        v.start(room.v, lane, end - key, advance);
        int2 spans[2]; // of the keys that its two rows see, less the thread's first column
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int query = place.query(lane / 4 + 8 * half);
            const ef_range seen = ef_visible_keys(&problem, &sequence, query, query + 1);
            spans[half] = {int(seen.first) - 2 * (lane % 4), int(seen.end) - 2 * (lane % 4)};
        }
        // A mask is one of the keys alone. A lane reads it for one key, a step ahead.
        const auto shows_key = [&](int own) -> int {
            const ef_heads &mask = problem.mask;
            return mask.dtype && own < end ? mask.data[offset_in(mask, place.batch, 0, 0, own)] : 1;
        };
        int shows = shows_key(key + lane);
        cp_async_wait_group<1>();
        __syncthreads();

        float y[HeadDim / 2] = {};
        OnlineSoftmax softmax;
        const bool is_bad = ef_has_bad_length(&problem, place.batch, &sequence);
        if (is_bad && threadIdx.x == 0 && place.key_head == 0) report_bad_sequence(problem.alarm);
#pragma unroll 1
        for (; key < end; key += advance) {
            float scores[step_keys / 2] = {};
            uint32_t weights[step_keys / 4];
            cp_async_wait_group<1>();
            __syncwarp();
            score(room.k, lane, scores);
            __syncwarp();
            k.start(room.k, lane, end - key - advance, advance);

            Flags<1> in_range = {};
#pragma unroll
            for (int half = 0; half < 2; half++)
                in_range.words[0] |=
                    (flags_before(spans[half].y - key) & ~flags_before(spans[half].x - key))
                    << 2 * half;
            if (problem.mask.dtype) {
                in_range.words[0] &= flags_of_keys<step_keys>(__ballot_sync(~0u, shows), lane);
                shows = shows_key(key + advance + lane);
            }
            keep_only(scores, in_range, -INFINITY);
            softmax.observe(scores, parameters.scale);
            softmax.exponentiate(scores);
            softmax.rescale(y);
            pack_all<Element>(weights, scores);

            cp_async_wait_group<1>();
            __syncwarp();
            add_values(room.v, lane, weights, y);
            __syncwarp();
            v.start(room.v, lane, end - key - advance, advance);
        }

#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int row = lane / 4 + 8 * half;
            Statistic statistic = is_bad ? Statistic{NAN, NAN} : softmax.rows[half];
            statistic.sum = sum_lanes<4>(statistic.sum);
            if (row >= place.rows) continue;
            if (lane % 4 == 0) room.partial.rows[0][row] = statistic;
#pragma unroll
            for (int i = 0; i < HeadDim / 2; i += 4)
                reinterpret_cast<float2 *>(room.partial.y[row])[i + lane % 4] = {
                    y[i + 2 * half], y[i + 2 * half + 1]};
        }
    }

    static __device__ __forceinline__ void finish(const ef_attention_problem &problem,
                                                  const Place &place, int row, int column,
                                                  Merged whole) {
        const int head = place.head(row), query = place.query(row);
        float factor = problem.sinks.dtype ? add_sink(problem.sinks, head, whole.row) : 1;
        factor *= normalizer(whole.row);
        const ef_heads &y = problem.y;
        const int64_t first = offset_in(y, place.batch, head, query, column);
        const float sums[] = {whole.y.x, whole.y.y, whole.y.z, whole.y.w};
#pragma unroll
        for (int i = 0; i < 4; i++)
            store_element(y.data, y.dtype, first + i * y.column_stride, factor * sums[i]);
        if (column == 0) write_lse_of(problem, place.batch, head, query, whole.row);
    }

    template <bool Updates> __device__ __forceinline__ void run(const ef_decode_parameters &all) {
        const ef_attention_decode &parameters = all.attention;
        const ef_attention_problem &problem = parameters.problem;
        const unsigned work = place_of_cluster(), key_heads = problem.key_heads;
        const int queries = int(problem.queries), blocks = parameters.blocks;
        const Place place = {int(work / key_heads),          int(work % key_heads),
                             parameters.gqa_group * queries, queries,
                             parameters.gqa_group,           parameters.inverse_queries};
        attend<Updates>(all, place);
        __syncthreads();

        // A thread for each 4 columns of a row.
        constexpr int row_threads = HeadDim / 4;
        Partial<HeadDim> &own = rooms[0].partial;
#pragma unroll 1
        for (int i = threadIdx.x; i < place.rows * row_threads; i += blockDim.x) {
            const int row = i / row_threads, column = i % row_threads * 4;
            if (column >= problem.value_head_dim) continue;
            const Merged merged = merge_partials<0>([&](int warp) { return &rooms[warp].partial; },
                                                    blockDim.x / 32, row, column);
            if (blocks == 1) {
                finish(problem, place, row, column, merged);
                continue;
            }
            *reinterpret_cast<float4 *>(&own.y[row][column]) = merged.y;
            if (column == 0) own.rows[1][row] = merged.row;
        }
#if __CUDA_ARCH__ >= 900
        if (blocks == 1) return;

        __cluster_barrier_arrive();
        __cluster_barrier_wait();
#pragma unroll 1
        for (int i = cluster_ctarank() * blockDim.x + threadIdx.x; i < place.rows * row_threads;
             i += blocks * blockDim.x) {
            const int row = i / row_threads, column = i % row_threads * 4;
            if (column >= problem.value_head_dim) continue;
            const auto partial_at = [&](int rank) {
                return static_cast<const Partial<HeadDim> *>(__cluster_map_shared_rank(&own, rank));
            };
            finish(problem, place, row, column, merge_partials<1>(partial_at, blocks, row, column));
        }
        // No block may leave while another reads its partial result.
        barrier_cluster_arrive();
        barrier_cluster_wait();
#endif
    }
};

#define EF_KERNEL(head_dim, suffix, Element, updates)                                              \
    extern "C" __global__ void __launch_bounds__(32 * EF_ATTENTION_DECODE_WARPS,                   \
                                                 head_dim < 256 ? 2 : 1)                           \
        mma_attention_decode_##head_dim##suffix(                                                   \
            const __grid_constant__ ef_decode_parameters parameters) {                             \
        extern __shared__ __align__(128) char dynamic_shared[];                                    \
        reinterpret_cast<Decode<Element, head_dim> *>(dynamic_shared)->run<updates>(parameters);   \
    }
#define EF_KERNELS(head_dim)                                                                       \
    EF_KERNEL(head_dim, _bf16, __nv_bfloat16, false)                                               \
    EF_KERNEL(head_dim, _f16, __half, false)                                                       \
    EF_KERNEL(head_dim, _update_bf16, __nv_bfloat16, true)                                         \
    EF_KERNEL(head_dim, _update_f16, __half, true)
EF_ATTENTION_DECODE_HEAD_DIMS(EF_KERNELS)
