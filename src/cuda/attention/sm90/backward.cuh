// Attention's backward main loop. A work tile has 128 keys, 64 for each consumer warpgroup, keeps
// their dk and dv in registers, and streams past them the queries of its block of heads. It forms
// the scores transposed, so that p and ds feed dv and dk from registers. Only ds goes through
// shared memory, for the step's partial dq, which is added to f32 sums in global memory: by way of
// a DqStage where there is room for one, and otherwise straight from the registers.
//
// At head dimension 256, registers hold only one of dk and dv. Split 0 of a tile then finds dq and
// dk, and split 1 finds dv, for which it needs neither v nor ds. Only the scores are computed
// twice.
#ifndef EF_CUDA_ATTENTION_SM90_BACKWARD_CUH
#define EF_CUDA_ATTENTION_SM90_BACKWARD_CUH

#include "cuda/attention/backward_scheduler.cuh"
#include "cuda/attention/epilogue.cuh"
#include "cuda/attention/key_mask.cuh"
#include "cuda/attention/score_gradient.cuh"
#include "cuda/attention/sm90/dq_stage.cuh"

template <typename Element, int HeadDim, ef_attention_form Form> struct Backward {
    static constexpr bool Full = Form == EF_FULL_FORM;
    static constexpr bool stages_dq = EF_ATTENTION_STAGES_DQ(HeadDim, Form);
    static constexpr int k_stages = stages_dq ? 2 : 1;
    static constexpr int tile_keys = EF_ATTENTION_BACKWARD_KEYS;
    static constexpr int step_queries = EF_ATTENTION_TILE_QUERIES(HeadDim);
    static constexpr int splits = EF_ATTENTION_BACKWARD_SPLITS(HeadDim);
    static constexpr int dq_blocks = HeadDim == 256 ? 2 : 1, stages = 2;
    // One warpgroup may write a step's ds while the other still reads the previous step's.
    static constexpr int ds_stages = Full && HeadDim == 256 ? 1 : 2;
    static constexpr int warpgroups = consumer_warps / 4, blocks = 1;
    using Keys = SwizzledTile<tile_keys, HeadDim>;
    using Queries = SwizzledTile<step_queries, HeadDim>;
    using Staged = SwizzledTile<step_queries, tile_keys>;
    using Terms = RowTerms<step_queries>;
    using Step = QueryStep<step_queries, step_queries>;
    using Place = ScoreTile<true, step_queries>;
    using Scores = float[step_queries / 2];
    using Weights = uint32_t[step_queries / 4];
    using Sums = float[HeadDim / 2];
    static_assert(sizeof(Terms) == EF_ATTENTION_ROW_TERMS(step_queries) * sizeof(float));

    Queries q[stages], dy[stages];
    Keys keys[k_stages + (splits == 1)]; // k, and v if there is room
    SwizzledTile<tile_keys, step_queries> ds[ds_stages];
    std::conditional_t<Full, Staged, char> staged;
    std::conditional_t<stages_dq, DqStage<Element, HeadDim>, char> dq_stage;
    Terms terms[stages];
    Pipeline<Staged, 1> staged_pipeline;
    Pipeline<Keys, k_stages> k_pipeline;
    Pipeline<Keys, 1> v_pipeline;
    Pipeline<Queries, stages> q_pipeline, dy_pipeline;
    WorkQueue<stages_dq ? 4 : 2> queue; // the writers of dq lag behind

    // A work tile without dv keeps v in dy's stages, and lets q and dy change places at every step.
    // It is done with dy early, so q, which it needs first and last, is still loaded a step ahead.
    __device__ __forceinline__ Keys &values() {
        return splits == 1 ? keys[k_stages] : reinterpret_cast<Keys &>(dy);
    }
    __device__ __forceinline__ Queries &dy_of(uint32_t item, bool finds_dv) {
        return finds_dv ? dy[item % stages] : q[(item + 1) % stages];
    }

    __device__ __forceinline__ void initialize(const ef_attention_maps &maps,
                                               const ef_attention_parameters &) {
        prefetch_tensormap(maps.dy);
        if (Full) staged_pipeline.initialize(consumer_warps);
        k_pipeline.initialize(consumer_warps);
        v_pipeline.initialize(consumer_warps);
        q_pipeline.initialize(consumer_warps);
        dy_pipeline.initialize(consumer_warps);
        queue.pipeline.initialize(consumer_warps + (stages_dq ? dq_writers : 0));
        if constexpr (stages_dq) dq_stage.initialize();
    }

    // ---- The producer

    __device__ __forceinline__ void produce(const ef_attention_maps &maps,
                                            const ef_attention_parameters &parameters) {
        uint32_t key_item = 0, item = 0;
        const auto load = [&](const WorkTile &work) {
            const bool finds_dk = splits == 1 || work.split == 0,
                       finds_dv = splits == 1 || !finds_dk;
            const auto load_keys = [&] {
                const uint32_t barrier = k_pipeline.producer_acquire(
                    key_item, sizeof(Keys) << (k_stages == 1 && finds_dk));
                load_tile(keys[key_item++ % k_stages], maps.k, work.keys_from(work.own), barrier);
                if (k_stages == 1 && finds_dk)
                    load_tile(values(), maps.v, work.keys_from(work.own), barrier);
            };
            Step step(work);
#pragma unroll 1
            for (int i = 0; i < work.steps; i++, item++, step.advance()) {
                // The previous work tile needs k to the very end. So k and v come last, unless it
                // may have put the stages to another use, or k has a second stage.
                constexpr bool keys_lead = splits > 1 || k_stages > 1;
                if (keys_lead && i == 0) load_keys();
                if (!finds_dv) dy_pipeline.producer_wait(item + 1);
                const uint32_t barrier =
                    q_pipeline.producer_acquire(item, sizeof(Queries) + sizeof(Terms));
                const TileCoord queries = work.queries_from(step.head, step.query);
                load_tile(q[item % stages], maps.q, queries, barrier);
                cp_async_bulk(shared_address(&terms[item % stages]),
                              reinterpret_cast<const Terms *>(parameters.backward.row_terms) +
                                  step.tile(parameters),
                              sizeof(Terms), barrier);
                if (!finds_dv) q_pipeline.producer_wait(item + 1);
                load_tile(dy_of(item, finds_dv), maps.dy, queries,
                          dy_pipeline.producer_acquire(item));
                if constexpr (Full)
                    if (parameters.scoring.staged)
                        load_staged(maps, parameters, &staged, staged_pipeline, item, queries,
                                    work.own, step_queries);
                if (!keys_lead && i == 0) load_keys();
                if (k_stages > 1 && i == 0)
                    load_tile(values(), maps.v, work.keys_from(work.own),
                              v_pipeline.producer_acquire(key_item - 1));
            }
        };
        queue.produce(
            parameters,
            [&](const WorkCoord &coord, WorkTile &work) {
                return plan_key_tile<tile_keys, step_queries, step_queries>(parameters, coord,
                                                                            work);
            },
            load);
    }

    __device__ __forceinline__ void write_dq(const ef_attention_parameters &parameters,
                                             int writer) {
        uint32_t item = 0;
        queue.consume([&](const WorkTile &work, int steps) {
            if (parameters.backward.dq_sums) dq_stage.write(parameters, work, steps, writer, item);
        });
    }

    // ---- The consumers

    // What a thread knows of its scores before they are computed.
    struct Foresight {
        int2 clear;               // see clear_span
        uint32_t shown;           // see flags_shown
        Flags<Place::words> kept; // by the step's dropout
    };

    __device__ __forceinline__ void draw(const ef_attention_problem &problem, const Place &place,
                                         uint32_t item, Foresight &foresight) {
        q_pipeline.consumer_wait(item);
        foresight.kept = flags_kept(problem, terms[item % stages].dropout_stream, place);
        pin(foresight.kept.words);
    }

    // Waits for k q^T and, for dk, v dy^T, and makes them the weights of dy and of q.
    template <bool Dk, bool Dv>
    __device__ __forceinline__ void differentiate(const ef_attention_parameters &parameters,
                                                  const Place &place, Foresight foresight,
                                                  uint32_t item, Scores &p, Scores &dp,
                                                  Weights &p_words, Weights &ds_words) {
        const Terms &terms = this->terms[item % stages];
        const bool drops = has_dropout<Form>(parameters.problem);
        if (Full && drops) draw(parameters.problem, place, item, foresight);
        auto seen = find_visibility<false>(parameters.problem, place, foresight.clear);
        for (uint32_t &word : seen.in_range.words) word &= foresight.shown;
        seen.kept = foresight.kept;
        seen.drops = drops;
        if (Full && parameters.scoring.staged) staged_pipeline.consumer_wait(item);
        const auto wait_for_dp = [&] {
            wgmma_wait<0>();
            pin(dp);
            if (!Dv) dy_pipeline.consumer_release(item);
        };
        if (Full && Dk)
            wait_for_dp();
        else
            wgmma_wait<Dk>();
        pin(p);
        differentiate_scores<Element, Full, Dk, Dv>(parameters, place, seen, terms, staged, p, dp,
                                                    p_words, ds_words, [&] {
                                                        pin(p);
                                                        wait_for_dp();
                                                    });
        if (Full && parameters.scoring.staged) staged_pipeline.consumer_release(item);
    }

    __device__ __forceinline__ void store_ds(const Weights &words, int warp, uint32_t item) {
        if (ds_stages == 1) bar_sync(ds_barrier, 32 * consumer_warps);
        const int lane = fresh_lane();
#pragma unroll
        for (int i = 0; i < step_queries / 16; i++)
            stmatrix(shared_address(ds[item % ds_stages].byte(lane % 16, 32 * i + (lane & 16))) +
                         16 * warp * 128,
                     words + 4 * i);
        fence_proxy_async();
    }

    // Starts the warpgroup's 64 x 64 of each block of ds k: half of the queries, or else half of
    // the columns. Those of the second block are two atoms on.
    __device__ __forceinline__ void start_dq(float (&dq)[32 * dq_blocks], int warpgroup,
                                             uint32_t item, const Keys &k) {
        bar_sync(ds_barrier, 32 * consumer_warps);
        const uint64_t a =
            describe<true>(shared_address(ds[item % ds_stages].at[HeadDim == 64 ? warpgroup : 0]));
        const uint64_t b =
            describe<true, 2 * tile_keys>(shared_address(k.at[HeadDim == 64 ? 0 : warpgroup]));
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < tile_keys / 16; i++)
            wgmma<Element, true, true>(dq, a + i * depth_bytes<true> / 16,
                                       b + i * depth_bytes<true> / 16, i > 0);
        wgmma_commit();
    }

    // Without a stage, where a warp adds a step's dq.
    struct DqSlice {
        unsigned tile;
        float4 *sums;
        int pieces, query;
    };

    static __device__ __forceinline__ DqSlice
    find_dq_slice(const ef_attention_parameters &parameters, int warp, const Step &step) {
        const unsigned tile = step.tile(parameters);
        const DqPlace place = dq_place(step_queries, 0, warp);
        DqSlice slice = {tile, dq_slice(parameters.backward, tile, place, fresh_lane()),
                         dq_pieces(parameters.backward, step.queries - step.query, place),
                         step.query};
        asm volatile("" : "+l"(slice.sums), "+r"(slice.pieces));
        return slice;
    }

    // Adds block `index`, which is 16 pieces past the one before.
    static __device__ __forceinline__ void add_dq(const ef_attention_parameters &parameters,
                                                  const WorkTile &work, int warp, DqSlice slice,
                                                  int index, const float *dq) {
        const ef_attention_backward_parameters &backward = parameters.backward;
        if (!backward.dq_sums) return;
        const auto finished = [&] {
            return backward.dq_turns + uint64_t(slice.tile) * consumer_warps + warp;
        };
        if (backward.dq_turns && index == 0)
            wait_for_turn(finished(), dq_turn<tile_keys>(work, slice.query));
        float4 *const sums = slice.sums + 32 * 16 * index;
        const int pieces = slice.pieces - 16 * index;
        if (pieces >= 8) { // each condition below is a branch, which a whole slice is spared
#pragma unroll
            for (int i = 0; i < 8; i++) red_add_v4(sums + 32 * i, dq + 4 * i);
        } else {
#pragma unroll
            for (int i = 0; i < 7; i++)
                if (i < pieces) red_add_v4(sums + 32 * i, dq + 4 * i);
        }
        if (backward.dq_turns && index == dq_blocks - 1) pass_turn(finished());
    }

    // Sees the step's dq off while dk runs, and waits for that.
    template <bool Dv>
    __device__ __forceinline__ void end_step(const ef_attention_parameters &parameters,
                                             const WorkTile &work, int warp, const Step &step,
                                             uint32_t item, float (&dq)[32 * dq_blocks]) {
        DqSlice slice;
        if (!stages_dq) slice = find_dq_slice(parameters, warp, step);
        wgmma_wait<2>();
        if (Dv) dy_pipeline.consumer_release(item);
        if constexpr (stages_dq) {
            const bool wanted = parameters.backward.dq_sums;
            DqNotice notice;
            if (wanted) notice = dq_stage.wait(item);
            wgmma_wait<1>();
            pin(dq);
            if (wanted) dq_stage.take(parameters, warp, item, notice, dq);
        } else {
            wgmma_wait<1>();
            pin(dq);
            add_dq(parameters, work, warp, slice, 0, dq);
        }
        wgmma_wait<0>();
        q_pipeline.consumer_release(item);
        if (dq_blocks > 1) add_dq(parameters, work, warp, slice, 1, dq + 32);
    }

    template <bool Dk, bool Dv>
    __device__ __forceinline__ void
    accumulate(const ef_attention_parameters &parameters, const WorkTile &work, int warp, int steps,
               uint32_t key_item, uint32_t &item, Sums &dk, Sums &dv) {
        const ef_attention_problem &problem = parameters.problem;
        const int warpgroup = warp / 4;
        Keys &k = keys[key_item % k_stages], &v = values();
        Step step(work);
        const auto place = [&](const Step &step) -> Place {
            return {work, warp, step.head, step.query, work.own};
        };
        Foresight foresight = {clear_span(place(step)), ~0u};
        // The dropout form draws a step ahead, while it would only wait for loads or GEMMs.
        if (Form == EF_DROPOUT_FORM) {
            if (problem.mask.dtype) foresight.shown = flags_shown(problem.mask, place(step));
            draw(problem, place(step), item, foresight);
            if (__any_sync(~0u, ~foresight.shown)) foresight.clear.y = -1;
        }
        k_pipeline.consumer_wait(key_item);
        if (k_stages > 1) v_pipeline.consumer_wait(key_item);
        // The steps whose queries run past the end of the sequence.
        int overhang = 0;
        if (parameters.scoring.has_lengths) {
            if (work.first + step_queries > work.queries)
                overhang = parameters.backward.block_heads;
            clear_rows(k, work.keys - work.own, warpgroup);
            if (Dk) clear_rows(v, work.keys - work.own, warpgroup);
        }
#pragma unroll 1
        do {
            Queries &q = this->q[item % stages], &dy = dy_of(item, Dv);
            Scores p, dp;
            Weights p_words, ds_words;
            q_pipeline.consumer_wait(item);
            if (__any_sync(~0u, overhang > 0)) {
                const int used = step.queries - step.query;
                dy_pipeline.consumer_wait(item);
                clear_rows(q, used, warpgroup);
                clear_rows(dy, used, warpgroup);
                overhang--;
            }
            start_scores<Element>(p, k, warpgroup, q);
            dy_pipeline.consumer_wait(item);
            if (Dk) start_scores<Element>(dp, v, warpgroup, dy);
            differentiate<Dk, Dv>(parameters, place(step), foresight, item, p, dp, p_words,
                                  ds_words);
            if (Dv) start_weighted_sum<Element>(dv, p_words, dy);
            if (k_stages > 1 && steps == 1) v_pipeline.consumer_release(key_item);
            if constexpr (Dk) {
                float dq[32 * dq_blocks];
                store_ds(ds_words, warp, item);
                start_dq(dq, warpgroup, item, k);
                start_weighted_sum<Element>(dk, ds_words, q);
                if (Form == EF_DROPOUT_FORM && steps > 1) {
                    Step next = step;
                    next.advance();
                    draw(problem, place(next), item + 1, foresight);
                }
                end_step<Dv>(parameters, work, warp, step, item, dq);
                pin(dk);
            } else {
                q_pipeline.consumer_release(item);
                wgmma_wait<0>();
                dy_pipeline.consumer_release(item);
            }
            if (Dv) pin(dv);
            step.advance();
            item++;
        } while (--steps > 0);
    }

    template <bool Dk, bool Dv>
    __device__ __forceinline__ void compute(const ef_attention_parameters &parameters,
                                            const WorkTile &work, int warp, int steps,
                                            uint32_t &key_item, uint32_t &item) {
        const ef_attention_backward_parameters &backward = parameters.backward;
        const bool ordered = Full && Dk && backward.dbias_turns;
        uint32_t turn;
        if (ordered) {
            const uint32_t *const finished = dbias_turn(parameters, work, turn);
            wait_for_turn(finished, turn);
        }
        Sums dk = {}, dv = {};
        if (steps > 0) {
            accumulate<Dk, Dv>(parameters, work, warp, steps, key_item, item, dk, dv);
            k_pipeline.consumer_release(key_item++);
        }
        if (ordered) pass_turn(dbias_turn(parameters, work, turn));
        if (Dv)
            store_keys<Element>(backward.dv, int(parameters.problem.value_head_dim), work,
                                16 * warp, 0, dv, parameters.scoring.dropout_scale);
        if (Dk)
            store_keys<Element>(backward.dk, int(parameters.problem.head_dim), work, 16 * warp, 0,
                                dk, parameters.scoring.scale);
    }

    __device__ __forceinline__ void consume(const ef_attention_parameters &parameters, int warp) {
        uint32_t key_item = 0, item = 0;
        queue.consume([&](const WorkTile &work, int steps) {
            if (splits == 1 || __all_sync(~0u, work.split == 0))
                compute<true, splits == 1>(parameters, work, warp, steps, key_item, item);
            else if constexpr (splits > 1)
                compute<false, true>(parameters, work, warp, steps, key_item, item);
        });
    }
};

#endif
