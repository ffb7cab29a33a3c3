// Attention's forward main loop. A work tile has 64 queries for each consumer warpgroup, and
// streams keys and values past them with an online softmax. Scores and probabilities never leave
// the registers.
#ifndef EF_CUDA_ATTENTION_SM90_FORWARD_CUH
#define EF_CUDA_ATTENTION_SM90_FORWARD_CUH

#include "cuda/attention/dropout.cuh"
#include "cuda/attention/epilogue.cuh"
#include "cuda/attention/key_mask.cuh"
#include "cuda/attention/mask.cuh"
#include "cuda/attention/score_mod.cuh"
#include "cuda/attention/sm90/lazy_softmax.cuh"
#include "cuda/attention/sm90/pipeline.cuh"

template <typename Element, int HeadDim, ef_attention_form Form, bool Small = false>
struct Forward {
    static constexpr bool Full = Form == EF_FULL_FORM;
    static constexpr int blocks = Small ? EF_ATTENTION_SMALL_BLOCKS(HeadDim) : 1;
    static constexpr int step_keys =
        Small ? EF_ATTENTION_SMALL_STEP_KEYS : EF_ATTENTION_STEP_KEYS(HeadDim, Full);
    static constexpr int q_stages = HeadDim < (Full || Small ? 128 : 256) ? 2 : 1;
    static constexpr int stages = Small ? 3 : HeadDim == 64 ? 4 : 2, staged_stages = 2;
    static constexpr int warpgroups = Small ? 1 : EF_ATTENTION_WARPGROUPS(HeadDim, Full);
    static constexpr bool stages_dq = false;
    using Queries = SwizzledTile<64 * warpgroups, HeadDim>;
    using Keys = SwizzledTile<step_keys, HeadDim>;
    using Staged = SwizzledTile<64 * warpgroups, Full ? step_keys : 64>;
    using Place = ScoreTile<false, step_keys>;
    using Softmax = std::conditional_t<Full, OnlineSoftmax, LazySoftmax>; // which takes registers
    using Scores = float[step_keys / 2];
    using Weights = uint32_t[step_keys / 4];

    Queries q[q_stages];
    Keys k[stages], v[stages];
    std::conditional_t<Full, Staged, char> staged[staged_stages];
    Pipeline<Staged, staged_stages> staged_pipeline;
    Pipeline<Queries, q_stages> q_pipeline;
    Pipeline<Keys, stages> k_pipeline, v_pipeline;
    WorkQueue<2> queue;

    __device__ __forceinline__ void initialize(const ef_attention_maps &,
                                               const ef_attention_parameters &parameters) {
        const int warps = 4 * parameters.forward.warpgroups;
        if (Full) staged_pipeline.initialize(warps);
        q_pipeline.initialize(warps);
        k_pipeline.initialize(warps);
        v_pipeline.initialize(warps);
        queue.pipeline.initialize(warps);
    }

    // ---- The producer

    __device__ __forceinline__ void produce(const ef_attention_maps &maps,
                                            const ef_attention_parameters &parameters) {
        uint32_t q_item = 0, item = 0;
        const auto load = [&](const WorkTile &work) {
            const int rows = 64 * parameters.forward.warpgroups;
            const TileCoord queries = work.queries_from(work.head, work.own);
            load_tile(q[q_item % q_stages], maps.q, queries,
                      q_pipeline.producer_acquire(q_item, rows * HeadDim * sizeof(Element)));
            q_item++;
#pragma unroll 1
            for (int step = 0; step < work.steps; step++, item++) {
                const int key = work.first + step * step_keys;
                const TileCoord keys = work.keys_from(key);
                load_tile(k[item % stages], maps.k, keys, k_pipeline.producer_acquire(item));
                if constexpr (Full)
                    if (parameters.scoring.staged)
                        load_staged(maps, parameters, staged, staged_pipeline, item, queries, key,
                                    rows);
                load_tile(v[item % stages], maps.v, keys, v_pipeline.producer_acquire(item));
            }
        };
        queue.produce(
            parameters,
            [&](const WorkCoord &coord, WorkTile &work) {
                return plan_query_tile<step_keys>(parameters.problem, parameters.schedule,
                                                  parameters.forward.packing, parameters.gqa_group,
                                                  coord, work);
            },
            load);
    }

    // ---- The consumers

    // Waits for a step's q k^T, which `Later` GEMMs follow, and shows its scores to the softmax.
    // Returns whether a maximum may have risen.
    template <int Later>
    __device__ __forceinline__ bool score(const ef_attention_parameters &parameters,
                                          const Place &place, int2 clear, uint32_t item,
                                          Scores &scores, Softmax &softmax) {
        Flags<Place::words> in_range;
        bool hides = find_in_range(place, clear, in_range);
        if (Form == EF_DROPOUT_FORM && parameters.problem.mask.dtype)
            hides |= hide_masked_keys(parameters.problem.mask, place, in_range);
        wgmma_wait<Later>();
        pin(scores);
        k_pipeline.consumer_release(item);
        float scale = parameters.scoring.scale;
        if constexpr (Full) {
            if (parameters.scoring.staged) staged_pipeline.consumer_wait(item);
            scale = modify_scores<Element>(parameters.problem, parameters.scoring,
                                           staged[item % staged_stages], place, in_range, scores, 0,
                                           step_keys / 2, [](int, float) {});
            if (parameters.scoring.staged) staged_pipeline.consumer_release(item);
        }
        if (hides) keep_only(scores, in_range, -INFINITY);
        if constexpr (!Full && Later > 0)
            if (!softmax.is_outgrown_by(scores)) return false;
        softmax.observe(scores, scale);
        return true;
    }

    // From a step's scores to the weights of its values.
    static __device__ __forceinline__ void weigh(const ef_attention_problem &problem,
                                                 const Place &place, uint64_t stream,
                                                 Scores &scores, Softmax &softmax,
                                                 Weights &weights) {
        softmax.exponentiate(scores);
        if (has_dropout<Form>(problem)) keep_only(scores, flags_kept(problem, stream, place), 0);
        pack_all<Element>(weights, scores);
        pin(weights);
    }

    // A step's maxima are found while the tensor cores sum the values of the step before. The
    // warpgroups ping-pong: they start their GEMMs in turn, so that one's run during another's
    // exponentials.
    __device__ __forceinline__ void consume(const ef_attention_parameters &parameters, int warp) {
        const int warpgroup = Small ? 0 : warp / 4,
                  active = Small ? 1 : parameters.forward.warpgroups;
        if (warpgroup >= active) return;
        const int next_turn = ping_pong_barrier + (warpgroup + 1 < active ? warpgroup + 1 : 0);
        constexpr int pair = 2 * warpgroup_threads;
        if (active > 1 && warpgroup == active - 1) bar_arrive(next_turn, pair);
        // At head dimension 64 the GEMMs are too short to keep two warpgroups apart, so their turns
        // take in the maxima and the first step as well.
        const bool long_turns = HeadDim == 64 && !Full && active == 2;

        uint32_t q_item = 0, item = 0;
        queue.consume([&](const WorkTile &work, int steps) {
            const auto place = [&](int step) -> Place {
                const int key = work.first + step * step_keys;
                return {work,     warp, work.head,
                        work.own, key,  parameters.forward.packing.query_shift};
            };
            const Queries &queries = q[q_item % q_stages];
            float y[HeadDim / 2] = {};
            Weights weights;
            Softmax softmax;
            int2 clear;
            uint64_t stream;
            {
                Scores scores;
                q_pipeline.consumer_wait(q_item);
                k_pipeline.consumer_wait(item);
                if (long_turns) bar_sync(ping_pong_barrier + warpgroup, pair);
                start_scores<Element>(scores, queries, warpgroup, k[item % stages]);
                clear = clear_span(place(0)); // while the GEMM runs
                if (has_dropout<Form>(parameters.problem))
                    stream = dropout_stream(parameters.problem, place(0));
                score<0>(parameters, place(0), clear, item, scores, softmax);
                if (long_turns) bar_arrive(next_turn, pair);
                weigh(parameters.problem, place(0), stream, scores, softmax, weights);
            }
#pragma unroll 1
            for (int step = 1; step < steps; step++, item++) {
                Scores scores;
                k_pipeline.consumer_wait(item + 1);
                if (active > 1) bar_sync(ping_pong_barrier + warpgroup, pair);
                start_scores<Element>(scores, queries, warpgroup, k[(item + 1) % stages]);
                v_pipeline.consumer_wait(item);
                start_weighted_sum<Element>(y, weights, v[item % stages]);
                if (active > 1 && !long_turns) bar_arrive(next_turn, pair);
                const bool has_risen =
                    score<1>(parameters, place(step), clear, item + 1, scores, softmax);
                if (long_turns) bar_arrive(next_turn, pair);
                wgmma_wait<0>();
                pin(y);
                v_pipeline.consumer_release(item);
                weigh(parameters.problem, place(step), stream, scores, softmax, weights);
                if (has_risen) softmax.rescale(y);
            }
            q_pipeline.consumer_release(q_item++);

            const Place last = place(steps - 1);
            v_pipeline.consumer_wait(item);
            if (parameters.scoring.has_lengths || work.keys == 0)
                clear_rows(v[item % stages], work.keys - last.key, warpgroup);
            start_weighted_sum<Element>(y, weights, v[item % stages]);
            const Ending ending =
                end_row(parameters.problem, parameters.scoring, parameters.forward.y,
                        parameters.forward.statistics, last, softmax.rows);
            wgmma_wait<0>();
            pin(y);
            v_pipeline.consumer_release(item++);
            store_rows<Element>(parameters.forward.y, ending, 0, y);
        });
    }
};

#endif
