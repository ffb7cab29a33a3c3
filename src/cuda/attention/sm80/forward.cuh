// Attention's forward on mma.sync. A block takes one work tile. Its warps divide the queries, and
// stream keys and values past them with an online softmax. Scores and probabilities never leave the
// registers. Two or three blocks share a multiprocessor, so one's softmax hides behind another's
// GEMMs.
//
// Keys and values come in chunks of columns, through two buffers: while the warps
// multiply one chunk, the next is on its way. So one full kernel serves every head dimension from
// 129 to 512. Its registers hold 256 columns of y, so beyond that two blocks share a work tile.
#ifndef EF_CUDA_ATTENTION_SM80_FORWARD_CUH
#define EF_CUDA_ATTENTION_SM80_FORWARD_CUH

#include "cuda/attention/dropout.cuh"
#include "cuda/attention/epilogue.cuh"
#include "cuda/attention/mask.cuh"
#include "cuda/attention/score_mod.cuh"
#include "cuda/attention/sm80/ffma.cuh"
#include "cuda/attention/sm80/kernel.cuh"
#include "cuda/attention/sm80/loader.cuh"

template <typename Element, int HeadDim, bool Full> struct Forward {
    static constexpr int size = sizeof(Element);
    static constexpr ef_mma_forward tiling = ef_tile_mma_forward(size, HeadDim, Full);
    static constexpr int threads = 32 * tiling.warps, blocks = tiling.blocks;
    static constexpr int queries = tiling.queries, step_keys = tiling.step_keys,
                         columns = tiling.columns;
    static constexpr int row_blocks = queries / 16 / tiling.warps; // of each warp
    static constexpr bool wide = HeadDim > columns, stages = Full && size == 2;
    static constexpr int value_chunks =
        (HeadDim < EF_MMA_VALUE_COLUMNS ? HeadDim : EF_MMA_VALUE_COLUMNS) / columns;
    static constexpr int shared_bytes =
        ef_mma_forward_bytes(size, tiling, HeadDim / columns, false);
    using Gemm = WarpGemm<Element>;
    using Chunk = TileOf<Element, step_keys, columns>;
    using Staged = SwizzledTile<queries, 64>;
    using Place = ScoreTile<false, step_keys>;
    using Scores = float[row_blocks][step_keys / 2];
    using Sums = float[value_chunks][row_blocks][columns / 2];

    // What the main loop seldom needs is kept here, which spares registers.
    WorkTile work;
    StridedRows k, v; // of the sequence, and of v only the block's columns
    alignas(128) Chunk buffers[2];
    TileOf<Element, queries, columns> q[HeadDim / columns]; // of which the block has those in use

    // Chunks of the head dimension.
    static __device__ __forceinline__ int key_chunks(const ef_attention_problem &problem) {
        return wide && Full ? (int(problem.head_dim) + columns - 1) / columns : HeadDim / columns;
    }
    template <typename Room>
    __device__ __forceinline__ Room &after_q(const ef_attention_problem &problem) {
        return *reinterpret_cast<Room *>(q + key_chunks(problem));
    }
    __device__ __forceinline__ Place place(const ef_attention_parameters &parameters, int row_block,
                                           int key) const {
        return {work, row_block, work.head, work.own, key, parameters.forward.packing.query_shift};
    }

    __device__ __forceinline__ void load_queries(const ef_attention_parameters &parameters) {
        const ef_attention_problem &problem = parameters.problem;
        const Place tile = place(parameters, 0, 0);
#pragma unroll 1
        for (int chunk = 0; chunk < key_chunks(problem); chunk++)
            loader_of<threads>(q[chunk]).gather(
                size * (int(problem.head_dim) - chunk * columns),
                [&](int x) { return tile.has_query(x); },
                [&](int x) {
                    return problem.q.data +
                           size * (ef_row_offset(&problem.q, work.batch, tile.head_at(x),
                                                 work.query_start + tile.query_at(x)) +
                                   chunk * columns);
                });
    }

    // Shows a step's scores to the softmax. The blocks of rows share each branch, so that the
    // latencies of one hide behind the other's.
    __device__ __forceinline__ void observe(const ef_attention_parameters &parameters, int top,
                                            int key, int2 clear, Scores &scores,
                                            OnlineSoftmax (&softmax)[row_blocks]) {
        const bool hides = __any_sync(~0u, key < clear.x || key > clear.y);
        float scale = parameters.scoring.scale;
        if (Full || hides) {
#pragma unroll
            for (int i = 0; i < row_blocks; i++) {
                const Place rows = place(parameters, top + i, key);
                Flags<Place::words> in_range;
                find_in_range(rows, clear, in_range);
                if constexpr (Full)
                    scale = modify_scores<Element>(
                        parameters.problem, parameters.scoring, after_q<Staged>(parameters.problem),
                        rows, in_range, scores[i], 0, step_keys / 2, [](int, float) {});
                if (hides) keep_only(scores[i], in_range, -INFINITY);
            }
        }
        bool is_huge = false;
#pragma unroll
        for (int i = 0; i < row_blocks; i++) {
            softmax[i].raise_maxima(scores[i], scale);
            is_huge |= softmax[i].has_huge_maximum();
        }
        if (!__any_sync(~0u, is_huge)) return;
#pragma unroll
        for (int i = 0; i < row_blocks; i++) softmax[i].subtract_huge_maxima(scores[i], scale);
    }

    // Makes the scores from `first` up to `end` into the weights of their values.
    __device__ __forceinline__ void weigh(const ef_attention_parameters &parameters, int top,
                                          int key, Scores &scores,
                                          OnlineSoftmax (&softmax)[row_blocks], int first,
                                          int end) {
        const ef_attention_problem &problem = parameters.problem;
#pragma unroll
        for (int part = first; part < end; part += 8)
#pragma unroll
            for (int i = 0; i < row_blocks; i++) {
                softmax[i].exponentiate(scores[i], part, part + 8);
                // Or the compiler would put off the sums, and keep all their terms in registers.
                asm volatile("" : "+f"(softmax[i].rows[0].sum), "+f"(softmax[i].rows[1].sum));
            }
        if (Full && first < end && problem.dropout_state.dtype) {
#pragma unroll
            for (int i = 0; i < row_blocks; i++)
                keep_only(scores[i], flags_kept(problem, place(parameters, top + i, key)), 0, first,
                          end);
        }
    }

    // The weights as an A operand. mma.sync takes that from registers.
    __device__ __forceinline__ auto as_operand(const ef_attention_problem &problem, int top,
                                               const Scores &weights) {
        if constexpr (size == 2) {
            return Gemm::operand(weights);
        } else {
            auto &stored = after_q<typename Gemm::template Stored<queries, step_keys>>(problem);
            const int lane = fresh_lane();
#pragma unroll
            for (int i = 0; i < row_blocks; i++) stored.store(weights[i], lane, 16 * (top + i), 0);
            __syncwarp();
            return stored.rows_from(16 * top, lane);
        }
    }

    // `top` is the warp's first block of rows.
    __device__ __forceinline__ void attend(const ef_attention_parameters &parameters, int top,
                                           Sums &y, OnlineSoftmax (&softmax)[row_blocks]) {
        constexpr int chunk_bytes = size * columns;
        const ef_attention_problem &problem = parameters.problem;

        // Once a chunk has arrived, no warp still reads the other buffer, so the next is loaded
        // there.
        int current = 1;
        const auto wait_for_chunk = [&]() -> Chunk & {
            cp_async_wait_all();
            __syncthreads();
            return buffers[current ^= 1];
        };
        const auto load_chunk = [&](const StridedRows &rows) {
            loader_of<threads>(buffers[current ^ 1]).copy(rows);
        };
        const auto load_scores = [&](int key) {
            if constexpr (stages)
                if (parameters.scoring.staged)
                    load_staged<threads>(after_q<Staged>(problem), parameters,
                                         place(parameters, 0, key));
        };

        load_chunk(k.from(work.first));
        load_scores(work.first);
        load_queries(parameters);
        int2 clear = clear_span(place(parameters, top + row_blocks - 1, 0));
        clear.y = min(clear.y, clear_span(place(parameters, top, 0)).y);
#pragma unroll 1
        for (int key = work.first, steps = work.steps; steps > 0; steps--, key += step_keys) {
            Scores scores = {};
#pragma unroll Full ? 1 : 2
            for (int chunk = 0; chunk < key_chunks(problem); chunk++) {
                const int lane = fresh_lane();
                const StridedRows next = chunk + 1 < key_chunks(problem)
                                             ? k.from(key, (chunk + 1) * chunk_bytes)
                                             : v.from(key);
                Chunk &keys = wait_for_chunk();
                load_chunk(next);
                Gemm::template multiply<columns>(
                    scores, Gemm::template operand<RowsAlong::m>(q[chunk], lane, 16 * top),
                    Gemm::template operand<RowsAlong::n>(keys, lane));
            }
            observe(parameters, top, key, clear, scores, softmax);
#pragma unroll
            for (int i = 0; i < value_chunks * row_blocks; i++)
                softmax[i % row_blocks].rescale(y[i / row_blocks][i % row_blocks]);

            const auto has_second = [&] { return value_chunks == 2 && v.bytes > chunk_bytes; };
            const auto take_values = [&](bool is_last) {
                const int lane = fresh_lane();
                const StridedRows next =
                    is_last ? k.from(key + step_keys) : v.from(key, chunk_bytes);
                Chunk &values = wait_for_chunk();
                if (!is_last || steps > 1) load_chunk(next);
                if (is_last && steps > 1) load_scores(key + step_keys);
                return Gemm::template operand<RowsAlong::k>(values, lane);
            };
            // The compiler spreads the exponentials that follow the barrier among the MMAs.
            constexpr int early = Full ? step_keys / 2 : step_keys / 8;
            weigh(parameters, top, key, scores, softmax, 0, early);
            const auto values = take_values(!has_second());
            weigh(parameters, top, key, scores, softmax, early, step_keys / 2);
            const auto weights = as_operand(problem, top, scores);
            Gemm::template multiply<step_keys>(y[0], weights, values);
            if (has_second())
                Gemm::template multiply<step_keys>(y[value_chunks - 1], weights, take_values(true));
        }
    }

    __device__ __forceinline__ void run(const ef_attention_parameters &parameters) {
        static_assert(sizeof(Forward) == shared_bytes && value_chunks <= 2);
        const ef_attention_problem &problem = parameters.problem;
        const unsigned halves =
            HeadDim > EF_MMA_VALUE_COLUMNS && problem.value_head_dim > EF_MMA_VALUE_COLUMNS;
        const int first_column = (blockIdx.x & halves) * EF_MMA_VALUE_COLUMNS;
        const auto plan = [&] {
            const WorkCoord coord = work_coord(problem, parameters.schedule, blockIdx.x >> halves);
            if (!plan_query_tile<step_keys>(problem, parameters.schedule,
                                            parameters.forward.packing, parameters.gqa_group, coord,
                                            work))
                return false;
            k = rows_of<Element>(problem.k, work.keys_from(0), work.keys, problem.head_dim);
            v = rows_of<Element>(problem.v, work.keys_from(0), work.keys, problem.value_head_dim)
                    .from(0, size * first_column);
            return true;
        };
        if (!__syncthreads_or(threadIdx.x == 0 && plan())) return;

        const int top = __shfl_sync(~0u, threadIdx.x / 32, 0) * row_blocks;
        Sums y = {};
        OnlineSoftmax softmax[row_blocks];
        attend(parameters, top, y, softmax);
#pragma unroll
        for (int i = 0; i < row_blocks; i++) {
            const Ending ending = end_row(problem, parameters.scoring, parameters.forward.y,
                                          parameters.forward.statistics,
                                          place(parameters, top + i, 0), softmax[i].rows);
#pragma unroll
            for (int chunk = 0; chunk < value_chunks; chunk++)
                store_rows<Element>(parameters.forward.y, ending, first_column + chunk * columns,
                                    y[chunk][i]);
        }
    }
};

#endif
