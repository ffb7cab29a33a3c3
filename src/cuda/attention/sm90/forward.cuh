// Attention's forward. A job owns 64 queries for each of its warpgroups, and streams keys and
// values past them with an online softmax. Scores and probabilities never leave the registers.
#ifndef EF_CUDA_ATTENTION_SM90_FORWARD_CUH
#define EF_CUDA_ATTENTION_SM90_FORWARD_CUH

#include "cuda/attention/sm90/softmax.cuh"

template <typename Element, int Width, bool Full, bool Slim = false> struct Forward {
    static constexpr int blocks = Slim ? EF_ATTENTION_SLIM_BLOCKS(Width) : 1;
    static constexpr int step_keys =
        Slim ? EF_ATTENTION_SLIM_STEP_KEYS : EF_ATTENTION_STEP_KEYS(Width, Full);
    static constexpr int q_stages = Width < (Full || Slim ? 128 : 256) ? 2 : 1;
    static constexpr int stages = Slim ? 3 : Width == 64 ? 4 : 2, staged_stages = 2;
    static constexpr int warpgroups = Slim ? 1 : EF_ATTENTION_WARPGROUPS(Width, Full);
    using Queries = Slabs<64 * warpgroups, Width>;
    using Keys = Slabs<step_keys, Width>;
    using Staged = Slabs<64 * warpgroups, Full ? step_keys : 64>;
    using Place = Patch<false, step_keys>;
    using Scores = float[step_keys / 2];
    using Weights = uint32_t[step_keys / 4];

    Queries q[q_stages];
    Keys k[stages], v[stages];
    std::conditional_t<Full, Staged, char> staged[staged_stages];
    Channel<Staged, staged_stages> staged_channel;
    Channel<Queries, q_stages> q_channel;
    Channel<Keys, stages> k_channel, v_channel;
    JobQueue queue;

    __device__ __forceinline__ void initialize(const ef_attention_parameters &parameters) {
        const int warps = 4 * parameters.forward.warpgroups;
        if (Full) staged_channel.initialize(warps);
        q_channel.initialize(warps);
        k_channel.initialize(warps);
        v_channel.initialize(warps);
        queue.channel.initialize(warps);
    }

    // ---- The loading thread

    static __device__ __forceinline__ bool plan(const ef_attention_parameters &parameters,
                                                const Ticket &ticket, Job &job) {
        const ef_attention_problem &problem = parameters.problem;
        const ef_attention_schedule &schedule = parameters.schedule;
        const int queries = parameters.forward.queries, heads = parameters.forward.heads;
        Slot slot = find_slot(problem, problem.query_starts, int(problem.queries), queries,
                              ticket.batch, schedule.slots - 1 - ticket.rank);
        if (slot.first >= slot.length) return false;
        // Tiles of three warpgroups end with the sequence: under a causal rule, idle ones cost
        // least in the first tile. That one then starts before query 0.
        if (queries == 192) slot.first -= (191 - (slot.length - 1) % 192) / 64 * 64;

        const unsigned group_units = (parameters.group + heads - 1) / heads;
        const int key_head = ticket.head_unit / group_units;
        const int head = key_head * parameters.group + ticket.head_unit % group_units * heads;
        job.key_head = key_head;
        job.head = head;
        job.head_end = (key_head + 1) * parameters.group;
        job.part = ticket.part;

        const ef_sequence sequence = enter_sequence(problem, slot, job);
        job.queries = slot.length;
        const int end = min(slot.first + queries, slot.length);
        const ef_range keys = ef_visible_keys(&problem, &sequence, slot.first, end);
        const int first_step = int(keys.first) / step_keys;
        const int end_step = keys.first < keys.end ? (int(keys.end) - 1) / step_keys + 1 : 0;
        const int share = (max(end_step - first_step, 0) + schedule.parts - 1) / schedule.parts;
        const int own_step = first_step + ticket.part * share;
        const int steps = min(share, end_step - own_step);
        // With nothing to see, a job takes one step over no keys, and so writes an empty result.
        if (steps <= 0) job.keys = 0;
        job.first = steps > 0 ? own_step * step_keys : 0;
        job.steps = max(steps, 1);
        return true;
    }

    __device__ __forceinline__ void produce(const ef_attention_parameters &parameters) {
        uint32_t q_item = 0, item = 0;
        const auto load = [&](const Job &job) {
            const int rows = 64 * parameters.forward.warpgroups;
            const Corner queries = job.queries_from(job.head, job.own);
            load_tile(q[q_item % q_stages], parameters.q_map, queries,
                      q_channel.reserve(q_item, rows * Width * sizeof(Element)));
            q_item++;
#pragma unroll 1
            for (int step = 0; step < job.steps; step++, item++) {
                const int key = job.first + step * step_keys;
                const Corner keys = job.keys_from(key);
                load_tile(k[item % stages], parameters.k_map, keys, k_channel.reserve(item));
                if constexpr (Full)
                    if (parameters.staged)
                        load_staged(parameters, staged, staged_channel, item, queries, key, rows);
                load_tile(v[item % stages], parameters.v_map, keys, v_channel.reserve(item));
            }
        };
        queue.produce(
            parameters,
            [&](const Ticket &ticket, Job &job) { return plan(parameters, ticket, job); }, load);
    }

    // ---- The multiplying warps

    // Waits for a step's product, which `Later` others follow, and shows its scores to the softmax.
    template <int Later>
    __device__ __forceinline__ void score(const ef_attention_parameters &parameters,
                                          const Place &place, int2 clear, uint32_t item,
                                          Scores &scores, Softmax &softmax) {
        Flags<Place::words> in_range;
        const bool hides = find_in_range(place, clear, in_range);
        wgmma_wait<Later>();
        pin(scores);
        k_channel.release(item);
        float scale = parameters.scale;
        if constexpr (Full) {
            if (parameters.staged) staged_channel.receive(item);
            scale = apply_features<Element>(parameters, staged[item % staged_stages], place,
                                            in_range, scores, 0, step_keys / 2, [](int, float) {});
            if (parameters.staged) staged_channel.release(item);
        }
        if (hides) keep_only(scores, in_range, -INFINITY);
        softmax.observe(scores, scale);
    }

    // From a step's scores to the weights of its values.
    static __device__ __forceinline__ void weigh(const ef_attention_problem &problem,
                                                 const Place &place, Scores &scores,
                                                 Softmax &softmax, Weights &weights) {
        softmax.exponentiate(scores);
        if (Full && problem.dropout_state.dtype) keep_only(scores, flags_kept(problem, place), 0);
        pack_all<Element>(weights, scores);
        pin(weights);
    }

    // Where a row of the result goes, and with what factor.
    struct Ending {
        int64_t offset;
        int columns;
        float factor;
    };

    // Adds the sink, and writes the lse or the statistic for the merge. Of the four lanes that
    // share two rows, the even ones do that for the upper row and the odd ones for the lower.
    static __device__ __forceinline__ Ending end_row(const ef_attention_parameters &parameters,
                                                     const Place &place,
                                                     const Statistic (&rows)[2]) {
        const bool half = place.lane % 2;
        const ef_attention_problem &problem = parameters.problem;
        const ef_heads &sinks = problem.sinks, &statistics = parameters.forward.statistics;
        const Job &job = place.job;
        const int x = place.row(half), batch = job.part * int(problem.batch) + job.batch;
        const int head = place.head_at(x), query = job.query_start + place.query_at(x);
        const bool exists = place.has_query(x), writes = exists && place.lane % 4 < 2;
        Ending ending = {offset_in(parameters.forward.y, batch, head, query),
                         exists ? int(problem.value_head_dim) : 0, parameters.dropout_scale};

        Statistic row = {half ? rows[1].maximum : rows[0].maximum,
                         half ? rows[1].sum : rows[0].sum};
        row.sum += __shfl_xor_sync(~0u, half ? rows[0].sum : rows[1].sum, 1);
        row.sum += __shfl_xor_sync(~0u, row.sum, 2);
        if (sinks.dtype && exists && job.part == 0 && !is_made_up(problem, job.sequence))
            ending.factor *= add_sink(sinks, head, row);
        if (!statistics.dtype) {
            ending.factor *= normalizer(row);
            if (writes) write_lse_of(problem, batch, head, query, row);
        } else if (writes) {
            *reinterpret_cast<Statistic *>(statistics.data +
                                           4 * offset_in(statistics, batch, head, query)) = row;
        }
        return ending;
    }

    // A step's maxima are found while the tensor cores sum the values of the step before. The
    // warpgroups start their products in turn, so that one's run during another's exponentials.
    __device__ __forceinline__ void consume(const ef_attention_parameters &parameters, int warp) {
        const int group = Slim ? 0 : warp / 4, groups = Slim ? 1 : parameters.forward.warpgroups;
        if (group >= groups) return;
        const int next_turn = starting_barrier + (group + 1 < groups ? group + 1 : 0);
        constexpr int pair = 2 * warpgroup_threads;
        if (groups > 1 && group == groups - 1) bar_arrive(next_turn, pair);
        // Narrow products are too short to keep two warpgroups apart, so their turns take in the
        // maxima and the first step as well.
        const bool long_turns = Width == 64 && !Full && groups == 2;

        uint32_t q_item = 0, item = 0;
        queue.consume([&](const Job &job, int steps) {
            const auto place = [&](int step) -> Place {
                const int key = job.first + step * step_keys;
                return {job, warp, job.head, job.own, key, parameters.forward.query_shift};
            };
            const Queries &queries = q[q_item % q_stages];
            float y[Width / 2] = {};
            Weights weights;
            Softmax softmax;
            int2 clear;
            {
                Scores scores;
                q_channel.receive(q_item);
                k_channel.receive(item);
                if (long_turns) bar_sync(starting_barrier + group, pair);
                start_scores<Element>(scores, queries, group, k[item % stages]);
                clear = clear_span(place(0)); // while the product runs
                score<0>(parameters, place(0), clear, item, scores, softmax);
                if (long_turns) bar_arrive(next_turn, pair);
                weigh(parameters.problem, place(0), scores, softmax, weights);
            }
#pragma unroll 1
            for (int step = 1; step < steps; step++, item++) {
                Scores scores;
                k_channel.receive(item + 1);
                if (groups > 1) bar_sync(starting_barrier + group, pair);
                start_scores<Element>(scores, queries, group, k[(item + 1) % stages]);
                v_channel.receive(item);
                start_weighted_sum<Element>(y, weights, v[item % stages]);
                if (groups > 1 && !long_turns) bar_arrive(next_turn, pair);
                score<1>(parameters, place(step), clear, item + 1, scores, softmax);
                if (long_turns) bar_arrive(next_turn, pair);
                wgmma_wait<0>();
                pin(y);
                v_channel.release(item);
                weigh(parameters.problem, place(step), scores, softmax, weights);
                softmax.rescale(y);
            }
            q_channel.release(q_item++);

            const Place last = place(steps - 1);
            v_channel.receive(item);
            if (parameters.has_lengths || job.keys == 0)
                clear_rows(v[item % stages], job.keys - last.key, group);
            start_weighted_sum<Element>(y, weights, v[item % stages]);
            const Ending ending = end_row(parameters, last, softmax.rows);
            wgmma_wait<0>();
            pin(y);
            v_channel.release(item++);
#pragma unroll
            for (int half = 0; half < 2; half++)
                store_row<Element>(parameters.forward.y, __shfl_sync(~0u, ending.offset, half, 2),
                                   __shfl_sync(~0u, ending.columns, half, 2), y, half,
                                   __shfl_sync(~0u, ending.factor, half, 2));
        });
    }
};

#endif
