// Attention's backward. A job owns 128 keys, 64 for each warpgroup, keeps their dk and dv in
// registers, and streams past them the queries of its unit's heads. It forms the
// scores transposed, so that p and ds feed dv and dk from registers. Only ds goes through shared
// memory, for the step's share of dq, which is added to f32 sums in global memory.
//
// At width 256, registers hold only one of dk and dv. Part 0 of a tile then finds dq and dk, and
// part 1 finds dv, for which it needs neither v nor ds. Only the scores are computed twice.
#ifndef EF_CUDA_ATTENTION_SM90_BACKWARD_CUH
#define EF_CUDA_ATTENTION_SM90_BACKWARD_CUH

#include "cuda/attention/sm90/scores.cuh"

constexpr int job_keys = EF_ATTENTION_JOB_KEYS, job_warps = EF_ATTENTION_JOB_WARPS;

// For a tile of queries, p = 2^(s log2(e) - offset) and ds = p (dp - delta). If any lse is huge,
// all are first subtracted from s, and the offsets are only their remainders.
template <int Queries> struct alignas(16) RowTerms {
    float offset[Queries], delta[Queries], lse[Queries];
    int subtracts_lse;
};

// A warp has 16 of a tile's queries by 64 columns of dq in each block of its registers. A
// warpgroup has half of the queries if there are 128, and otherwise half of each 128 columns.
struct DqPlace {
    int row, column;
};

__device__ __forceinline__ DqPlace dq_place(int queries, int block, int warp) {
    return queries == 128 ? DqPlace{16 * warp, 0}
                          : DqPlace{warp % 4 * 16, 128 * block + warp / 4 * 64};
}

// The sums are in pieces of 16 queries by 8 columns, with a float4 for each lane. A tile has only
// the pieces that the problem can fill. This is the thread's first, and its next is 32 further on.
__device__ __forceinline__ float4 *dq_share(const ef_attention_backward_parameters &backward,
                                            unsigned tile, DqPlace place, int lane) {
    const unsigned band = tile * backward.dq_bands + place.row / 16;
    return reinterpret_cast<float4 *>(backward.dq_sums) + unsigned(4 * place.column + lane) +
           uint64_t(band) * unsigned(32 * backward.band_pieces);
}

// How many pieces there are from the place on, in a tile with `rows` queries left.
__device__ __forceinline__ int dq_pieces(const ef_attention_backward_parameters &backward, int rows,
                                         DqPlace place) {
    return place.row < min(rows, 16 * backward.dq_bands) ? backward.band_pieces - place.column / 8
                                                         : 0;
}

// Sums repeat exactly if warps add to them in a fixed order. A warp only ever waits for jobs that
// were handed out before its own.
__device__ __forceinline__ void wait_for_turn(const uint32_t *finished, uint32_t turn) {
    spin_until([=] { return ld_acquire(finished) >= turn; });
}

__device__ __forceinline__ void pass_turn(uint32_t *finished) {
    __syncwarp();
    if (elect_sync()) red_release_increment(finished);
}

template <typename Element, int Width, bool Full> struct Backward {
    static constexpr int step_queries = EF_ATTENTION_STEP_QUERIES(Width);
    static constexpr int parts = EF_ATTENTION_BACKWARD_PARTS(Width);
    static constexpr int dq_blocks = Width == 256 ? 2 : 1, stages = 2;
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
    using Sums = float[Width / 2];
    static_assert(sizeof(Terms) == EF_ATTENTION_ROW_TERMS(step_queries) * sizeof(float));

    Queries q[stages], dy[stages];
    Keys keys[parts == 1 ? 2 : 1]; // k, and v if there is room
    Slabs<job_keys, step_queries> ds[ds_stages];
    std::conditional_t<Full, Staged, char> staged;
    Terms terms[stages];
    Channel<Staged, 1> staged_channel;
    Channel<Keys, 1> key_channel;
    Channel<Queries, stages> q_channel, dy_channel;
    JobQueue queue;

    // A job without dv keeps v in dy's stages, and lets q and dy change places at every step. It is
    // done with dy early, so q, which it needs first and last, is still loaded a step ahead.
    __device__ __forceinline__ Keys &values() {
        return parts == 1 ? keys[1] : reinterpret_cast<Keys &>(dy);
    }
    __device__ __forceinline__ Queries &dy_of(uint32_t item, bool finds_dv) {
        return finds_dv ? dy[item % stages] : q[(item + 1) % stages];
    }

    __device__ __forceinline__ void initialize(const ef_attention_parameters &parameters) {
        prefetch_tensormap(parameters.dy_map);
        if (Full) staged_channel.initialize(job_warps);
        key_channel.initialize(job_warps);
        q_channel.initialize(job_warps);
        dy_channel.initialize(job_warps);
        queue.channel.initialize(job_warps);
    }

    // Steps go through the heads, and then back to the previous queries. So the jobs of a sequence
    // start on the same queries and keep pace, which suits both L2 and an ordered dq.
    //
    // It has copies of what it needs of the job: a load from shared memory would queue behind the
    // products' reads and the additions to dq, and hold up the warp.
    struct Step {
        int head, query;
        int first_head, head_end, query_slot, queries;

        __device__ __forceinline__ explicit Step(const Job &job)
            : head(job.head), query(job.first), first_head(head), head_end(job.head_end),
              query_slot(job.query_slot), queries(job.queries) {}

        __device__ __forceinline__ void advance() {
            if (++head == head_end) head = first_head, query -= step_queries;
        }
        __device__ __forceinline__ unsigned tile(const ef_attention_parameters &parameters) const {
            return query_slot + head * parameters.backward.query_slots +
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
            const bool finds_dk = parts == 1 || job.part == 0, finds_dv = parts == 1 || !finds_dk;
            const auto load_keys = [&] {
                const uint32_t barrier = key_channel.reserve(key_item++, sizeof(Keys) << finds_dk);
                load_tile(keys[0], parameters.k_map, job.keys_from(job.own), barrier);
                if (finds_dk)
                    load_tile(values(), parameters.v_map, job.keys_from(job.own), barrier);
            };
            Step step(job);
#pragma unroll 1
            for (int i = 0; i < job.steps; i++, item++, step.advance()) {
                // The previous job needs its keys to the very end. So they come last, unless that
                // job may have put the stages to another use.
                if (parts > 1 && i == 0) load_keys();
                if (!finds_dv) dy_channel.wait_for_room(item + 1);
                const uint32_t barrier = q_channel.reserve(item, sizeof(Queries) + sizeof(Terms));
                const Corner queries = job.queries_from(step.head, step.query);
                load_tile(q[item % stages], parameters.q_map, queries, barrier);
                cp_async_bulk(shared_address(&terms[item % stages]),
                              reinterpret_cast<const Terms *>(parameters.backward.row_terms) +
                                  step.tile(parameters),
                              sizeof(Terms), barrier);
                if (!finds_dv) q_channel.wait_for_room(item + 1);
                load_tile(dy_of(item, finds_dv), parameters.dy_map, queries,
                          dy_channel.reserve(item));
                if constexpr (Full)
                    if (parameters.staged)
                        load_staged(parameters, &staged, staged_channel, item, queries, job.own,
                                    step_queries);
                if (parts == 1 && i == 0) load_keys();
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

    // Waits for the products k q^T and, for dk, v dy^T, and makes them the weights of dy and of q.
    template <bool Dk, bool Dv>
    __device__ __forceinline__ void
    differentiate(const ef_attention_parameters &parameters, const Place &place, int2 clear,
                  uint32_t item, Scores &p, Scores &dp, Weights &p_words, Weights &ds_words) {
        const ef_attention_problem &problem = parameters.problem;
        const Terms &terms = this->terms[item % stages];
        Flags<Place::words> in_range, kept;
        const bool hides = find_in_range(place, clear, in_range);
        const bool drops = Full && problem.dropout_state.dtype;
        if (drops) kept = flags_kept(problem, place);
        if (Full && parameters.staged) staged_channel.receive(item);
        const auto wait_for_dp = [&] {
            wgmma_wait<0>();
            pin(dp);
            if (!Dv) dy_channel.release(item);
        };
        if (Full && Dk)
            wait_for_dp();
        else
            wgmma_wait<Dk>();
        pin(p);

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
            if (!Full && Dk) {
                pin(p);
                wait_for_dp();
            }
            if (Dk && drops) {
#pragma unroll
                for (int i = first; i < end; i++)
                    dp[i] = kept[i] ? dp[i] * parameters.dropout_scale : 0;
            }
            if (Dk)
                with_terms(terms.delta, place.lane, first, end,
                           [&](int i, float delta) { dp[i] = p[i] * (dp[i] - delta); });
            if (drops) keep_only(p, kept, 0, first, end);
            if (Full && Dk && parameters.backward.dbias.dtype)
                place.template for_each_in<float>(
                    parameters.backward.dbias, first, end,
                    [&](int i, float *sum) { red_add_if(in_range[i], sum, dp[i]); });
            if (Full && Dk && parameters.softcap != 0) {
#pragma unroll
                for (int i = first; i < end; i++) dp[i] *= slopes[i - first];
            }
#pragma unroll
            for (int i = first; i < end; i += 2) {
                if (Dv) p_words[i / 2] = pack<Element>(p[i], p[i + 1]);
                if (Dk) ds_words[i / 2] = pack<Element>(dp[i], dp[i + 1]);
            }
        }
        if (Full && parameters.staged) staged_channel.release(item);
    }

    __device__ __forceinline__ void share_ds(const Weights &words, int warp, uint32_t item) {
        if (ds_stages == 1) bar_sync(ds_barrier, 32 * job_warps);
        const int lane = fresh_lane();
#pragma unroll
        for (int i = 0; i < step_queries / 16; i++)
            stmatrix(shared_address(ds[item % ds_stages].byte(lane % 16, 32 * i + (lane & 16))) +
                         16 * warp * 128,
                     words + 4 * i);
        fence_proxy_async();
    }

    // Starts the warpgroup's 64 x 64 of each block of ds k: half of the queries, or else half of
    // the columns. Those of the second block are two slabs on.
    __device__ __forceinline__ void start_dq(float (&dq)[32 * dq_blocks], int group,
                                             uint32_t item) {
        bar_sync(ds_barrier, 32 * job_warps);
        const uint64_t a =
            describe<true>(shared_address(ds[item % ds_stages].at[Width == 64 ? group : 0]));
        const uint64_t b =
            describe<true, 2 * job_keys>(shared_address(keys[0].at[Width == 64 ? 0 : group]));
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < job_keys / 16; i++)
            wgmma<Element, true, true>(dq, a + i * depth_bytes<true> / 16,
                                       b + i * depth_bytes<true> / 16, i > 0);
        wgmma_commit();
    }

    // Where a warp adds a step's dq.
    struct Share {
        unsigned tile;
        float4 *sums;
        int pieces, query;
    };

    static __device__ __forceinline__ Share find_share(const ef_attention_parameters &parameters,
                                                       int warp, const Step &step) {
        const unsigned tile = step.tile(parameters);
        const DqPlace place = dq_place(step_queries, 0, warp);
        Share share = {tile, dq_share(parameters.backward, tile, place, fresh_lane()),
                       dq_pieces(parameters.backward, step.queries - step.query, place),
                       step.query};
        asm volatile("" : "+l"(share.sums), "+r"(share.pieces));
        return share;
    }

    // Adds block `index`, which is 16 pieces past the one before.
    static __device__ __forceinline__ void add_dq(const ef_attention_parameters &parameters,
                                                  const Job &job, int warp, Share share, int index,
                                                  const float *dq) {
        const ef_attention_backward_parameters &backward = parameters.backward;
        if (!backward.dq_sums) return;
        const auto finished = [&] {
            return backward.dq_turns + uint64_t(share.tile) * job_warps + warp;
        };
        if (backward.dq_turns && index == 0)
            wait_for_turn(finished(),
                          job.own / job_keys - max(share.query + job.lowest, 0) / job_keys);
        float4 *const sums = share.sums + 32 * 16 * index;
        const int pieces = share.pieces - 16 * index;
        if (pieces >= 8) { // each condition below is a branch, which a whole share is spared
#pragma unroll
            for (int i = 0; i < 8; i++) red_add_v4(sums + 32 * i, dq + 4 * i);
        } else {
#pragma unroll
            for (int i = 0; i < 7; i++)
                if (i < pieces) red_add_v4(sums + 32 * i, dq + 4 * i);
        }
        if (backward.dq_turns && index == dq_blocks - 1) pass_turn(finished());
    }

    // Stores dk or dv, with zeros for the keys from `used` on.
    static __device__ __forceinline__ void store_keys(const ef_heads &target, int depth,
                                                      const Job &job, int warp, int used,
                                                      Sums &sums, float factor) {
        if (!target.dtype) return;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int key = job.own + 16 * warp + fresh_lane() / 4 + 8 * half;
            if (__any_sync(~0u, key >= used)) {
#pragma unroll
                for (int i = 0; i < Width / 2; i++)
                    if (i / 2 % 2 == half && key >= used) sums[i] = 0;
            }
            store_row<Element>(target,
                               offset_in(target, job.batch, job.head_unit, job.key_start + key),
                               key < job.key_room ? depth : 0, sums, half, factor);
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

    template <bool Dk, bool Dv>
    __device__ __forceinline__ void accumulate(const ef_attention_parameters &parameters,
                                               const Job &job, int warp, int steps, uint32_t &item,
                                               Sums &dk, Sums &dv) {
        const int group = warp / 4;
        Keys &k = keys[0], &v = values();
        Step step(job);
        const int2 clear = clear_span(Place{job, warp, step.head, step.query, job.own});
        // The steps whose queries run past the end of the sequence.
        int overhang = 0;
        if (parameters.has_lengths) {
            if (job.first + step_queries > job.queries) overhang = parameters.backward.unit_heads;
            clear_rows(k, job.keys - job.own, group);
            if (Dk) clear_rows(v, job.keys - job.own, group);
        }
#pragma unroll 1
        do {
            Queries &q = this->q[item % stages], &dy = dy_of(item, Dv);
            Scores p, dp;
            Weights p_words, ds_words;
            q_channel.receive(item);
            if (__any_sync(~0u, overhang > 0)) {
                const int used = step.queries - step.query;
                dy_channel.receive(item);
                clear_rows(q, used, group);
                clear_rows(dy, used, group);
                overhang--;
            }
            start_scores<Element>(p, k, group, q);
            dy_channel.receive(item);
            if (Dk) start_scores<Element>(dp, v, group, dy);
            differentiate<Dk, Dv>(parameters, {job, warp, step.head, step.query, job.own}, clear,
                                  item, p, dp, p_words, ds_words);
            if (Dv) start_weighted_sum<Element>(dv, p_words, dy);
            if constexpr (Dk) {
                float dq[32 * dq_blocks];
                share_ds(ds_words, warp, item);
                start_dq(dq, group, item);
                start_weighted_sum<Element>(dk, ds_words, q);
                const Share share = find_share(parameters, warp, step); // dq leaves while dk runs
                wgmma_wait<2>();
                if (Dv) dy_channel.release(item);
                wgmma_wait<1>();
                pin(dq);
                add_dq(parameters, job, warp, share, 0, dq);
                wgmma_wait<0>();
                q_channel.release(item);
                if (dq_blocks > 1) add_dq(parameters, job, warp, share, 1, dq + 32);
                pin(dk);
            } else {
                q_channel.release(item);
                wgmma_wait<0>();
                dy_channel.release(item);
            }
            if (Dv) pin(dv);
            step.advance();
            item++;
        } while (--steps > 0);
    }

    template <bool Dk, bool Dv>
    __device__ __forceinline__ void work(const ef_attention_parameters &parameters, const Job &job,
                                         int warp, int steps, uint32_t &key_item, uint32_t &item) {
        const ef_attention_backward_parameters &backward = parameters.backward;
        const bool ordered = Full && Dk && backward.dbias_turns;
        uint32_t turn;
        if (ordered) {
            const uint32_t *const finished = dbias_turn(parameters, job, turn);
            wait_for_turn(finished, turn);
        }
        Sums dk = {}, dv = {};
        if (steps > 0) {
            key_channel.receive(key_item);
            accumulate<Dk, Dv>(parameters, job, warp, steps, item, dk, dv);
            key_channel.release(key_item++);
        }
        if (ordered) pass_turn(dbias_turn(parameters, job, turn));
        if (Dv)
            store_keys(backward.dv, int(parameters.problem.value_head_dim), job, warp, job.keys, dv,
                       parameters.dropout_scale);
        if (Dk)
            store_keys(backward.dk, int(parameters.problem.head_dim), job, warp, job.keys, dk,
                       parameters.scale);
    }

    __device__ __forceinline__ void consume(const ef_attention_parameters &parameters, int warp) {
        uint32_t key_item = 0, item = 0;
        queue.consume([&](const Job &job, int steps) {
            if (parts == 1 || __all_sync(~0u, job.part == 0))
                work<true, parts == 1>(parameters, job, warp, steps, key_item, item);
            else if constexpr (parts > 1)
                work<false, true>(parameters, job, warp, steps, key_item, item);
        });
    }
};

#endif
