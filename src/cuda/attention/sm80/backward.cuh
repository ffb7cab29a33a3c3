// Attention's backward on mma.sync. A block takes one work tile, keeps the dk and dv of its keys in
// registers, and streams past them the queries of its block of heads. A step has three phases:
//
//     p and ds, from k q^T and v dy^T       the warps divide the keys
//     dv += p dy and dk += ds q             half of the warps each
//     dq = ds^T k, added to f32 sums        while the next q and dy are loaded
//
// Reads of shared memory bound the speed. p and ds pass through it all the same, since that lets
// the later phases give each warp a squarer tile, for which it reads less.
#ifndef EF_CUDA_ATTENTION_SM80_BACKWARD_CUH
#define EF_CUDA_ATTENTION_SM80_BACKWARD_CUH

#include "cuda/attention/backward_scheduler.cuh"
#include "cuda/attention/epilogue.cuh"
#include "cuda/attention/score_gradient.cuh"
#include "cuda/attention/sm80/ffma.cuh"
#include "cuda/attention/sm80/kernel.cuh"
#include "cuda/attention/sm80/loader.cuh"

template <typename Element, int HeadDim, bool Full> struct Backward {
    static constexpr int size = sizeof(Element);
    static constexpr ef_mma_backward tiling = ef_tile_mma_backward(size, HeadDim, Full);
    static constexpr int warps = tiling.warps, threads = 32 * warps, blocks = tiling.blocks;
    static constexpr int tile_keys = tiling.keys, step_queries = tiling.step_queries,
                         tile_queries = EF_ATTENTION_TILE_QUERIES(HeadDim);
    static constexpr bool stages = Full && ef_mma_stages(size, HeadDim);
    // A warp keeps its rows of v in registers if it can, which leaves their room to the scratch.
    static constexpr bool holds_values = size == 2 && HeadDim < 512;

    // A warp's share of the scores. If they are few, the last warps have none.
    static constexpr int row_blocks = tile_keys > 16 * warps ? 2 : 1, span = tiling.span;
    static constexpr int key_parts = tile_keys / (16 * row_blocks);
    static constexpr int warp_queries = step_queries == 16 ? 16 : step_queries * key_parts / warps;
    // Its share of dk or dv.
    static constexpr int sum_keys = tile_keys < 64 ? tile_keys : 64;
    static constexpr int sum_columns = HeadDim * (tile_keys / sum_keys) / (warps / 2);
    // Its share of dq, which it takes `dq_span` columns at a time.
    static constexpr int dq_rows = tiling.dq_rows, dq_span = tiling.dq_columns;
    static constexpr int dq_columns = HeadDim * (step_queries / dq_rows) / warps;
    static_assert(dq_columns % dq_span == 0 && warp_queries % span == 0 && sum_columns % 16 == 0);

    using Gemm = WarpGemm<Element>;
    using Keys = TileOf<Element, tile_keys, HeadDim>;
    using Queries = TileOf<Element, step_queries, HeadDim>;
    using Staged = SwizzledTile<step_queries, stages ? tile_keys : 64>;
    using Step = QueryStep<step_queries, tile_queries>;
    using Place = ScoreTile<true, span>;
    using Values = uint32_t[row_blocks][holds_values ? HeadDim / 4 : 4];
    using Sums = float[sum_keys / 16][sum_columns / 2];

    struct Scratch {
        typename Gemm::template Stored<tile_keys, step_queries> p_and_ds[2];
        char staged[stages ? sizeof(Staged) : 16];
    };
    static constexpr size_t scratch_start = holds_values ? 0 : sizeof(Keys);

    Keys k;
    Queries dy_and_q[2];
    union {
        Keys v;
        char room[scratch_start + sizeof(Scratch)];
    };
    RowTerms<tile_queries> terms;
    WorkTile work;

    __device__ __forceinline__ Scratch &scratch() {
        return reinterpret_cast<Scratch &>(room[scratch_start]);
    }
    __device__ __forceinline__ Staged &staged() {
        return reinterpret_cast<Staged &>(scratch().staged);
    }

    // ---- Loads

    __device__ __forceinline__ void load_keys(Keys &tile, const ef_heads &tensor,
                                              int64_t head_dim) {
        loader_of<threads>(tile).copy(
            rows_of<Element>(tensor, work.keys_from(work.own), work.keys - work.own, head_dim));
    }

    // A step's rows of q or dy, found here and not where the compiler would first need them.
    __device__ __forceinline__ StridedRows find_rows(const ef_heads &tensor, int64_t head_dim,
                                                     const Step &step) {
        StridedRows rows = rows_of<Element>(tensor, work.queries_from(step.head, step.query),
                                            step.queries - step.query, head_dim);
        asm volatile("" : "+l"(rows.first));
        return rows;
    }

    // Returns a function that starts the loads.
    __device__ __forceinline__ auto find_queries(const ef_attention_parameters &parameters,
                                                 const Step &step) {
        const StridedRows q = find_rows(parameters.problem.q, parameters.problem.head_dim, step);
        const StridedRows dy =
            find_rows(parameters.backward.dy, parameters.problem.value_head_dim, step);
        return [=, q_loader = loader_of<threads>(dy_and_q[1]),
                dy_loader = loader_of<threads>(dy_and_q[0])] {
            q_loader.copy(q);
            dy_loader.copy(dy);
        };
    }

    // What only the first phase reads.
    __device__ __forceinline__ void load_terms(const ef_attention_parameters &parameters,
                                               const Step &step) {
        const unsigned offset = 16 * fresh_thread();
        const char *const source = reinterpret_cast<const char *>(parameters.backward.row_terms) +
                                   step.tile(parameters) * sizeof terms;
        if (offset < sizeof terms) cp_async(shared_address(&terms) + offset, source + offset);
        if constexpr (stages)
            if (parameters.scoring.staged)
                load_staged<threads>(staged(), parameters,
                                     Place{work, 0, step.head, step.query, work.own});
    }

    // ---- The three phases

    // The row terms and the staged tile from some query on.
    struct TermsFrom {
        const float *offset, *delta, *lse;
        const int &subtracts_lse;
    };
    struct StagedFrom {
        Staged &tile;
        int query;
        __device__ __forceinline__ char *byte(unsigned row, unsigned offset) {
            return tile.byte(row, offset) + 128 * query;
        }
    };

    // For the warp's keys, from block `top` on, and the step's queries from `query` on.
    __device__ __forceinline__ void differentiate(const ef_attention_parameters &parameters,
                                                  const Step &step, int top, int query,
                                                  const Values &values) {
        const int lane = fresh_lane(), term = unsigned(step.query) % tile_queries + query;
        const auto place = [&](int i) -> Place {
            return {work, top + i, step.head, step.query + query, work.own, 0, lane};
        };
        const TermsFrom own_terms = {terms.offset + term, terms.delta + term, terms.lse + term,
                                     terms.subtracts_lse};
        StagedFrom own_staged = {staged(), query};
        Visibility<span> seen[row_blocks];
#pragma unroll
        for (int i = 0; i < row_blocks; i++)
            seen[i] = find_visibility<Full>(parameters.problem, place(i), clear_span(place(i)));

        float p[row_blocks][span / 2] = {}, dp[row_blocks][span / 2] = {};
        const auto find_dp = [&] {
            const auto dy = Gemm::template operand<RowsAlong::n>(dy_and_q[0], lane, query);
            if constexpr (holds_values)
                Gemm::template multiply<HeadDim>(dp, Gemm::operand(values), dy);
            else
                Gemm::template multiply<HeadDim>(
                    dp, Gemm::template operand<RowsAlong::m>(v, lane, 16 * top), dy);
        };
        Gemm::template multiply<HeadDim>(
            p, Gemm::template operand<RowsAlong::m>(k, lane, 16 * top),
            Gemm::template operand<RowsAlong::n>(dy_and_q[1], lane, query));
        if (Full) find_dp();
#pragma unroll
        for (int i = 0; i < row_blocks; i++) {
            const auto find_dp_once = [&] {
                if (i == 0) find_dp();
            };
            uint32_t unused[span / 4]; // `store` rounds p and ds itself, unless they stay f32
            differentiate_scores<Element, Full, true, true>(parameters, place(i), seen[i],
                                                            own_terms, own_staged, p[i], dp[i],
                                                            unused, unused, find_dp_once);
            scratch().p_and_ds[0].store(p[i], lane, 16 * (top + i), query);
            scratch().p_and_ds[1].store(dp[i], lane, 16 * (top + i), query);
        }
    }

    // The first half of the warps have dv, and the second dk.
    struct Share {
        bool is_dk;
        int key, column;

        __device__ __forceinline__ explicit Share(unsigned warp)
            : is_dk(warp >= warps / 2), key(warp % (tile_keys / sum_keys) * sum_keys),
              column(warp % (warps / 2) / (tile_keys / sum_keys) * sum_columns) {}
    };

    __device__ __forceinline__ void add_to_keys(Share share, Sums &sums) {
        const int lane = fresh_lane();
        Gemm::template multiply<step_queries>(
            sums, scratch().p_and_ds[share.is_dk].rows_from(share.key, lane),
            Gemm::template operand<RowsAlong::k>(dy_and_q[share.is_dk], lane, 0, share.column));
    }

    // For the step that starts with `query`, which lies in this tile of the workspace.
    __device__ __forceinline__ void add_to_dq(const ef_attention_parameters &parameters,
                                              unsigned warp, unsigned tile, int query,
                                              int queries) {
        const ef_attention_backward_parameters &backward = parameters.backward;
        const int lane = fresh_lane(), in_tile = unsigned(query) % tile_queries;
        const int row = warp % (step_queries / dq_rows) * dq_rows,
                  left = warp / (step_queries / dq_rows) * dq_columns;
        // All the warps of a step count on one of the tile's counters.
        const auto finished = [&] {
            return backward.dq_turns + uint64_t(tile) * consumer_warps + in_tile / step_queries;
        };
        if (backward.dq_turns) wait_for_turn(finished(), dq_turn<tile_keys>(work, query) * warps);
#pragma unroll 1
        for (int column = left; column < left + dq_columns; column += dq_span) {
            float dq[dq_rows / 16][dq_span / 2] = {};
            Gemm::template multiply<tile_keys>(
                dq, scratch().p_and_ds[1].columns_from(row, lane),
                Gemm::template operand<RowsAlong::k>(k, lane, 0, column));
#pragma unroll
            for (int block = 0; block < dq_rows / 16; block++) {
                const DqPlace place = {in_tile + row + 16 * block, column};
                float *const sums =
                    reinterpret_cast<float *>(dq_slice(backward, tile, place, 0)) + lane;
                const int pieces = dq_pieces(backward, queries - query + in_tile, place);
#pragma unroll
                for (int i = 0; i < dq_span / 2; i++) {
                    if (i / 4 >= pieces) break;
                    atomicAdd(sums + 32 * i, dq[block][i]);
                }
            }
        }
        if (backward.dq_turns) pass_turn(finished());
    }

    // ---- The main loop

    // Reads again what the step has from the work tile, which then takes no registers in between.
    __device__ __forceinline__ Step resumed(const Step &step) const {
        Step again(work);
        again.head = step.head, again.query = step.query;
        return again;
    }

    __device__ __forceinline__ void accumulate(const ef_attention_parameters &parameters,
                                               unsigned warp, Sums &sums) {
        const ef_attention_problem &problem = parameters.problem;
        const int top = warp % key_parts * row_blocks, first = warp / key_parts * warp_queries;
        Step step(work);
        load_keys(v, problem.v, problem.value_head_dim);
        cp_async_commit();
        load_keys(k, problem.k, problem.head_dim);
        find_queries(parameters, step)();
        cp_async_commit();
        Values values;
        if constexpr (holds_values) {
            cp_async_wait_group<1>();
            __syncthreads();
            const auto rows = Gemm::template operand<RowsAlong::m>(v, fresh_lane(), 16 * top);
#pragma unroll
            for (int i = 0; i < row_blocks; i++)
#pragma unroll
                for (int j = 0; j < HeadDim / 16; j++)
                    rows(reinterpret_cast<typename Gemm::Words &>(values[i][4 * j]), i, j);
            __syncthreads();
        }
        load_terms(parameters, step);

#pragma unroll 1
        for (int steps = work.steps; steps > 0; steps--) {
            cp_async_wait_all();
            __syncthreads(); // the operands are there, and no warp still reads the last ds
            if (first < step_queries) {
#pragma unroll Full ? 1 : 2
                for (int query = 0; query < warp_queries; query += span)
                    differentiate(parameters, step, top, first + query, values);
            }
            step = resumed(step);
            const unsigned tile = step.tile(parameters);
            const int query = step.query;
            step.advance();

            __syncthreads(); // p and ds are whole
            step = resumed(step);
            if (steps > 1) load_terms(parameters, step);
            const auto load_queries = find_queries(parameters, step);
            add_to_keys(Share(warp), sums);

            __syncthreads(); // no warp still reads q or dy
            if (steps > 1) load_queries();
            if (parameters.backward.dq_sums) add_to_dq(parameters, warp, tile, query, work.queries);
        }
    }

    __device__ __forceinline__ void run(const ef_attention_parameters &parameters) {
        static_assert(sizeof(Backward) <= ef_mma_backward_bytes(tiling));
        const ef_attention_problem &problem = parameters.problem;
        const ef_attention_backward_parameters &backward = parameters.backward;
        const auto plan = [&] {
            const WorkCoord coord =
                work_coord(problem, parameters.schedule, first_work_index(parameters.schedule));
            return plan_key_tile<tile_keys, step_queries, tile_queries>(parameters, coord, work);
        };
        if (!__syncthreads_or(threadIdx.x == 0 && plan())) return;

        const unsigned warp = __shfl_sync(~0u, threadIdx.x / 32, 0) % warps;
        const bool ordered = Full && backward.dbias_turns;
        uint32_t turn;
        if (ordered) {
            const uint32_t *const finished = dbias_turn(parameters, work, turn);
            wait_for_turn(finished, turn / consumer_warps * warps);
        }
        Sums sums = {};
        if (work.steps > 0) accumulate(parameters, warp, sums);
        if (ordered) pass_turn(dbias_turn(parameters, work, turn));

        const Share share(warp);
#pragma unroll
        for (int block = 0; block < sum_keys / 16; block++)
            store_keys<Element>(share.is_dk ? backward.dk : backward.dv,
                                int(share.is_dk ? problem.head_dim : problem.value_head_dim), work,
                                share.key + 16 * block, share.column, sums[block],
                                share.is_dk ? parameters.scoring.scale
                                            : parameters.scoring.dropout_scale);
    }
};

#endif
