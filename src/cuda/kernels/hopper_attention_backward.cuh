// Attention's backward. A job owns 128 keys, 64 for each warpgroup, keeps their dk and dv in
// registers, and streams past them the queries of its unit's heads. It forms the
// scores transposed, so that p and ds feed dv and dk from registers. Only ds goes through shared
// memory, for the step's share of dq, which is added to f32 sums in global memory.
#ifndef EF_CUDA_KERNELS_HOPPER_ATTENTION_BACKWARD_CUH
#define EF_CUDA_KERNELS_HOPPER_ATTENTION_BACKWARD_CUH

#include "cuda/kernels/hopper_attention_scores.cuh"

constexpr int job_keys = EF_ATTENTION_JOB_KEYS, job_warps = EF_ATTENTION_JOB_WARPS;

// For a tile of queries, p = 2^(s log2(e) - offset) and ds = p (dp - delta). If any lse is huge,
// all are first subtracted from s, and the offsets are only their remainders.
template <int Queries> struct alignas(16) RowTerms {
    float offset[Queries], delta[Queries], lse[Queries];
    int subtracts_lse;
};

// Where a thread's share of a step's dq lies among the sums, which have a block for each part of
// each tile. Its float4 i is 32 i further on.
__device__ __forceinline__ float4 *dq_share(const ef_attention_parameters &parameters,
                                            unsigned block, int warp, int lane) {
    return reinterpret_cast<float4 *>(parameters.backward.dq_sums) + unsigned(256 * warp + lane) +
           uint64_t(block) * (EF_ATTENTION_DQ_FLOATS / 4);
}

// How many of a thread's eight float4 hold any of dq, in a tile with `rows` queries left. A
// warpgroup has half of the queries if there are 128, and otherwise half of the part's columns.
__device__ __forceinline__ int dq_pieces(const ef_attention_parameters &parameters, int queries,
                                         int rows, int part, int warp) {
    const int row = 16 * (queries == 128 ? warp : warp % 4);
    const int column = queries == 128 ? 0 : 128 * part + warp / 4 * 64;
    return row < rows ? (int(parameters.problem.depth) - column + 7) >> 3 : 0;
}

// Sums repeat exactly if warps add to them in a fixed order. A warp only ever waits for jobs that
// were handed out before its own.
__device__ __forceinline__ void wait_for_turn(const uint32_t *finished, uint32_t turn) {
    spin_until([=] { return load_acquiring(finished) >= turn; });
}

__device__ __forceinline__ void pass_turn(uint32_t *finished) {
    __syncwarp();
    if (elect_one()) increment_releasing(finished);
}

template <typename Element, int Width, bool Full> struct Backward {
    static constexpr int step_queries = EF_ATTENTION_STEP_QUERIES(Width);
    static constexpr int parts = EF_ATTENTION_COLUMN_PARTS(Width), columns = Width / parts;
    static constexpr int stages = Width < 256 ? 2 : 1;
    // One warpgroup may write a step's ds while the other still reads the previous step's.
    static constexpr int ds_stages = Full && Width == 256 ? 1 : 2;
    static constexpr int warpgroups = job_warps / 4, blocks = 1;
    using Keys = Slabs<job_keys, Width>;
    using Queries = Slabs<step_queries, Width>;
    using Staged = Slabs<step_queries, job_keys>;
    using Terms = RowTerms<step_queries>;
    using Place = Patch<true, step_queries>;
    using Scores = float[step_queries / 2];
    using Weights = uint32_t[step_queries / 4];
    using Sums = float[columns / 2];
    static_assert(sizeof(Terms) == EF_ATTENTION_ROW_TERMS(step_queries) * sizeof(float));

    Keys k, v;
    Queries q[stages], dy[stages];
    Slabs<job_keys, step_queries> ds[ds_stages];
    std::conditional_t<Full, Staged, char> staged;
    Terms terms[stages];
    Channel<Staged, 1> staged_channel;
    Channel<Keys[2], 1> key_channel;
    Channel<Queries, stages> q_channel, dy_channel;
    JobQueue queue;

    __device__ __forceinline__ void initialize(const ef_attention_parameters &parameters) {
        prefetch_map(parameters.dy_map);
        if (Full) staged_channel.initialize(job_warps);
        key_channel.initialize(job_warps);
        q_channel.initialize(job_warps);
        dy_channel.initialize(job_warps);
        queue.channel.initialize(job_warps);
    }

    // Steps go through the heads, and then back to the previous queries. So the jobs of a sequence
    // start on the same queries and keep pace, which suits both L2 and an ordered dq.
    struct Step {
        int head, query;

        __device__ __forceinline__ Step next(const Job &job) const {
            return head + 1 < job.head_end ? Step{head + 1, query}
                                           : Step{job.head, query - step_queries};
        }
        __device__ __forceinline__ unsigned tile(const ef_attention_parameters &parameters,
                                                 const Job &job) const {
            return job.query_slot + head * parameters.backward.query_slots +
                   unsigned(query) / step_queries;
        }
    };

    // ---- The loading thread

    static __device__ __forceinline__ bool plan(const ef_attention_parameters &parameters,
                                                const Ticket &ticket, Job &job) {
        const ef_attention_problem &problem = parameters.problem;
        const auto find = [&](int slot) {
            return find_slot(problem, problem.key_starts, int(problem.keys), job_keys, ticket.batch,
                             slot);
        };
        const int heads = parameters.backward.unit_heads;
        job.head_unit = ticket.head_unit;
        job.head = ticket.head_unit * heads;
        job.head_end = job.head + heads;
        job.key_head = unsigned(job.head) / parameters.group;
        job.part = ticket.part;
        const Slot slot = find(ticket.rank);
        if (slot.first >= slot.length) return false;
        // Decreasing starts can cost a sequence its first tiles, whose turns would never come.
        if (parameters.backward.dq_turns &&
            find(ticket.rank - slot.first / job_keys).sequence != slot.sequence)
            return false;

        const ef_sequence sequence = enter_sequence(problem, slot, job);
        job.key_room = slot.length;
        job.key_slot = ticket.rank;
        job.query_slot = job.batch * int(problem.heads) * parameters.backward.query_slots;
        if (problem.query_starts.dtype)
            job.query_slot += first_slot(slot.sequence, job.query_start, step_queries);
        const int end = min(slot.first + job_keys, job.keys);
        const ef_range queries = ef_seeing_queries(&problem, &sequence, slot.first, end);
        const int last = (int(queries.end) - 1) / step_queries;
        job.first = last * step_queries;
        job.steps = slot.first < end && queries.first < queries.end
                        ? (last + 1 - int(queries.first) / step_queries) * heads
                        : 0;
        return true;
    }

    __device__ __forceinline__ void produce(const ef_attention_parameters &parameters) {
        uint32_t key_item = 0, item = 0;
        const auto load = [&](const Job &job) {
            Step step = {job.head, job.first};
#pragma unroll 1
            for (int i = 0; i < job.steps; i++, item++, step = step.next(job)) {
                const uint32_t barrier = q_channel.reserve(item, sizeof(Queries) + sizeof(Terms));
                const Corner queries = job.queries_from(step.head, step.query);
                load_tile(q[item % stages], parameters.q_map, queries, barrier);
                load_bytes(shared_address(&terms[item % stages]),
                           reinterpret_cast<const Terms *>(parameters.backward.row_terms) +
                               step.tile(parameters, job),
                           sizeof(Terms), barrier);
                load_tile(dy[item % stages], parameters.dy_map, queries, dy_channel.reserve(item));
                if constexpr (Full)
                    if (parameters.staged)
                        load_staged(parameters, &staged, staged_channel, item, queries, job.own,
                                    step_queries);
                if (i > 0) continue;
                // The keys come last, because the previous job needs its own to the very end.
                const uint32_t key_barrier = key_channel.reserve(key_item++);
                load_tile(k, parameters.k_map, job.keys_from(job.own), key_barrier);
                load_tile(v, parameters.v_map, job.keys_from(job.own), key_barrier);
            }
        };
        queue.produce(
            parameters,
            [&](const Ticket &ticket, Job &job) { return plan(parameters, ticket, job); }, load);
    }

    // ---- The multiplying warps

    // Calls update(i, term) for the registers from `first` up to `end`, with their queries' terms.
    template <typename Update>
    static __device__ __forceinline__ void with_terms(const float *terms, int lane, int first,
                                                      int end, Update update) {
#pragma unroll
        for (int i = first; i < end; i += 4) {
            const float2 pair = reinterpret_cast<const float2 *>(terms)[i + lane % 4];
#pragma unroll
            for (int j = 0; j < 4; j++) update(i + j, j % 2 ? pair.y : pair.x);
        }
    }

    // From scale * scores to probabilities.
    static __device__ __forceinline__ void exponentiate(const Terms &terms, int lane, float scale,
                                                        Scores &p, int first, int end) {
        float slope = scale * log2_e;
        if (__any_sync(~0u, terms.subtracts_lse)) {
            with_terms(terms.lse, lane, first, end,
                       [&](int i, float lse) { p[i] = __fmul_rn(p[i], scale) - lse; });
            slope = log2_e;
        }
        with_terms(terms.offset, lane, first, end,
                   [&](int i, float offset) { p[i] = power_of_two(fmaf(p[i], slope, -offset)); });
    }

    // Waits for the products k q^T and v dy^T, and makes them the weights of dy and of q.
    __device__ __forceinline__ void differentiate(const ef_attention_parameters &parameters,
                                                  const Place &place, int2 clear, uint32_t item,
                                                  Scores &p, Scores &dp, Weights &p_words,
                                                  Weights &ds_words) {
        const ef_attention_problem &problem = parameters.problem;
        const Terms &terms = this->terms[item % stages];
        Flags<Place::words> in_range, kept;
        const bool hides = find_in_range(place, clear, in_range);
        const bool drops = Full && problem.dropout_state.dtype;
        if (drops) kept = flags_kept(problem, place);
        if (Full && parameters.staged) staged_channel.receive(item);
        wgmma_wait<Full ? 0 : 1>();
        pin(p);
        if (Full) pin(dp);

        // A full kernel goes in pieces, to have registers for the softcap's slopes.
        constexpr int piece = Full ? 16 : step_queries / 2;
#pragma unroll
        for (int first = 0, end = piece; first < step_queries / 2; first = end, end += piece) {
            float slopes[piece], scale = parameters.scale;
            if constexpr (Full) {
                const auto keep_slope = [&](int i, float tanh) {
                    slopes[i - first] = fmaf(-tanh, tanh, 1);
                };
                scale = apply_features<Element>(parameters, staged, place, in_range, p, first, end,
                                                keep_slope);
            }
            if (hides) keep_only(p, in_range, -INFINITY, first, end);
            exponentiate(terms, place.lane, scale, p, first, end);
            if (!Full) {
                pin(p);
                wgmma_wait<0>();
                pin(dp);
            }
            if (drops) {
#pragma unroll
                for (int i = first; i < end; i++)
                    dp[i] = kept[i] ? dp[i] * parameters.dropout_scale : 0;
            }
            with_terms(terms.delta, place.lane, first, end,
                       [&](int i, float delta) { dp[i] = p[i] * (dp[i] - delta); });
            if (drops) keep_only(p, kept, 0, first, end);
            if (Full && parameters.backward.dbias.dtype && place.job.part == 0)
                place.template for_each_in<float>(
                    parameters.backward.dbias, first, end,
                    [&](int i, float *sum) { add_to_global_if(in_range[i], sum, dp[i]); });
            if (Full && parameters.softcap != 0) {
#pragma unroll
                for (int i = first; i < end; i++) dp[i] *= slopes[i - first];
            }
#pragma unroll
            for (int i = first; i < end; i += 2) {
                p_words[i / 2] = pack<Element>(p[i], p[i + 1]);
                ds_words[i / 2] = pack<Element>(dp[i], dp[i + 1]);
            }
        }
        if (Full && parameters.staged) staged_channel.release(item);
    }

    __device__ __forceinline__ void share_ds(const Weights &words, int warp, uint32_t item) {
        if (ds_stages == 1) named_barrier_wait(ds_barrier, 32 * job_warps);
        const int lane = fresh_lane();
#pragma unroll
        for (int i = 0; i < step_queries / 16; i++)
            store_matrices(
                shared_address(ds[item % ds_stages].byte(lane % 16, 32 * i + (lane & 16))) +
                    16 * warp * 128,
                words + 4 * i);
        fence_for_stores();
    }

    // Starts the warpgroup's 64 x 64 of ds k: half of the queries, or else half of the columns.
    __device__ __forceinline__ void start_dq(float (&dq)[32], int group, int first_slab,
                                             uint32_t item) {
        named_barrier_wait(ds_barrier, 32 * job_warps);
        const uint64_t a =
            describe<true>(shared_address(ds[item % ds_stages].at[Width == 64 ? group : 0]));
        const uint64_t b =
            describe<true>(shared_address(k.at[Width == 64 ? 0 : first_slab + group]));
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < job_keys / 16; i++)
            wgmma<Element, true, true>(dq, a + i * depth_bytes<true> / 16,
                                       b + i * depth_bytes<true> / 16, i > 0);
        wgmma_commit();
    }

    struct Share {
        unsigned block;
        float4 *sums;
        int pieces;
    };

    // This is worked out while products run, because the next step waits for the additions.
    static __device__ __forceinline__ Share find_share(const ef_attention_parameters &parameters,
                                                       const Job &job, int warp, Step step) {
        const int part = parts > 1 ? job.part : 0;
        const unsigned block = step.tile(parameters, job) * parts + part;
        Share share = {block, dq_share(parameters, block, warp, fresh_lane()),
                       dq_pieces(parameters, step_queries, job.queries - step.query, part, warp)};
        asm volatile("" : "+l"(share.sums), "+r"(share.pieces));
        return share;
    }

    static __device__ __forceinline__ void add_dq(const ef_attention_parameters &parameters,
                                                  const Job &job, int warp, Step step, Share share,
                                                  const float (&dq)[32]) {
        const ef_attention_backward_parameters &backward = parameters.backward;
        if (!backward.dq_sums) return;
        const auto finished = [&] {
            return backward.dq_turns + uint64_t(share.block) * job_warps + warp;
        };
        if (backward.dq_turns)
            wait_for_turn(finished(),
                          job.own / job_keys - max(step.query + job.lowest, 0) / job_keys);
        if (share.pieces >= 8) { // each condition below is a branch, which a whole share is spared
#pragma unroll
            for (int i = 0; i < 8; i++) add_four_to_global(share.sums + 32 * i, dq + 4 * i);
        } else {
#pragma unroll
            for (int i = 0; i < 7; i++)
                if (i < share.pieces) add_four_to_global(share.sums + 32 * i, dq + 4 * i);
        }
        if (backward.dq_turns) pass_turn(finished());
    }

    // Stores the job's columns of dk or dv, with zeros for the keys from `used` on.
    static __device__ __forceinline__ void store_keys(const ef_heads &target, int depth,
                                                      const Job &job, int warp, int used,
                                                      Sums &sums, float factor) {
        if (!target.dtype) return;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int key = job.own + 16 * warp + fresh_lane() / 4 + 8 * half;
            const int first = job.part * columns;
            if (__any_sync(~0u, key >= used)) {
#pragma unroll
                for (int i = 0; i < columns / 2; i++)
                    if (i / 2 % 2 == half && key >= used) sums[i] = 0;
            }
            store_row<Element>(
                target, offset_in(target, job.batch, job.head_unit, job.key_start + key) + first,
                key < job.key_room ? depth - first : 0, sums, half, factor);
        }
    }

    // The counter of the job's keys in its matrices of dbias, and how many warps go before it
    // there.
    static __device__ __forceinline__ uint32_t *
    dbias_turn(const ef_attention_parameters &parameters, const Job &job, uint32_t &turn) {
        const ef_heads &dbias = parameters.backward.dbias;
        const int units = parameters.schedule.head_units;
        const int batch = dbias.batch_stride ? job.batch : 0;
        const int head = dbias.head_stride ? job.head_unit : 0;
        turn = ((job.batch - batch) * (dbias.head_stride ? 1 : units) + job.head_unit - head) *
               job_warps;
        return parameters.backward.dbias_turns +
               (batch * units + head) * parameters.schedule.slots + job.key_slot;
    }

    __device__ __forceinline__ void accumulate(const ef_attention_parameters &parameters,
                                               const Job &job, int warp, int steps, uint32_t &item,
                                               Sums &dk, Sums &dv) {
        const int group = warp / 4;
        const int first_slab = columns < Width ? __shfl_sync(~0u, job.part, 0) * (columns / 64) : 0;
        Step step = {job.head, job.first};
        const int2 clear = clear_span(Place{job, warp, step.head, step.query, job.own});
        // The steps whose queries run past the end of the sequence.
        int overhang = 0;
        if (parameters.has_lengths) {
            if (job.first + step_queries > job.queries) overhang = parameters.backward.unit_heads;
            clear_rows(k, job.keys - job.own, group);
            clear_rows(v, job.keys - job.own, group);
        }
#pragma unroll 1
        do {
            const uint32_t stage = item % stages;
            Scores p, dp;
            Weights p_words, ds_words;
            float dq[32];
            q_channel.receive(item);
            if (__any_sync(~0u, overhang > 0)) {
                const int used = job.queries - step.query;
                dy_channel.receive(item);
                clear_rows(q[stage], used, group);
                clear_rows(dy[stage], used, group);
                overhang--;
            }
            start_scores<Element>(p, k, group, q[stage]);
            dy_channel.receive(item);
            start_scores<Element>(dp, v, group, dy[stage]);
            differentiate(parameters, {job, warp, step.head, step.query, job.own}, clear, item, p,
                          dp, p_words, ds_words);
            start_weighted_sum<Element>(dv, p_words, dy[stage], first_slab);
            share_ds(ds_words, warp, item);

            // dq leaves while dk runs; but a single stage must be freed early, to load the next.
            Share share;
            if (stages > 1) {
                start_dq(dq, group, first_slab, item);
                share = find_share(parameters, job, warp, step);
            }
            start_weighted_sum<Element>(dk, ds_words, q[stage], first_slab);
            if (stages == 1) {
                start_dq(dq, group, first_slab, item);
                share = find_share(parameters, job, warp, step);
            }
            wgmma_wait<2>();
            dy_channel.release(item);
            wgmma_wait<1>();
            if (stages == 1) {
                q_channel.release(item);
                wgmma_wait<0>();
            }
            pin(dq);
            add_dq(parameters, job, warp, step, share, dq);
            if (stages > 1) {
                wgmma_wait<0>();
                q_channel.release(item);
            }
            pin(dk);
            pin(dv);
            step = step.next(job);
            item++;
        } while (--steps > 0);
    }

    __device__ __forceinline__ void consume(const ef_attention_parameters &parameters, int warp) {
        const ef_attention_backward_parameters &backward = parameters.backward;
        uint32_t key_item = 0, item = 0;
        queue.consume([&](const Job &job, int steps) {
            const bool ordered = Full && backward.dbias_turns && job.part == 0;
            uint32_t turn;
            if (ordered) {
                const uint32_t *const finished = dbias_turn(parameters, job, turn);
                wait_for_turn(finished, turn);
            }
            Sums dk = {}, dv = {};
            if (steps > 0) {
                key_channel.receive(key_item);
                accumulate(parameters, job, warp, steps, item, dk, dv);
                key_channel.release(key_item++);
            }
            if (Full && backward.dbias_turns && job.part == 0)
                pass_turn(dbias_turn(parameters, job, turn));
            store_keys(backward.dv, int(parameters.problem.value_depth), job, warp, job.keys, dv,
                       parameters.dropout_scale);
            store_keys(backward.dk, int(parameters.problem.depth), job, warp, job.keys, dk,
                       parameters.scale);
        });
    }
};

#endif
