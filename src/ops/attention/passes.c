/* The general path does as much work for each sequence as for the longest that it may have. So it
 * takes the sequences in passes, each with maxima of its own. */
#include "ops/attention/general.h"

typedef struct passes {
    ef_call *call;
    ef_attention_stage *stage;
    const ef_attention_problem *whole; /* with the caller's maxima */
    void (*run)(void *work);
    void *work;
} passes;

static void run_pass(const passes *all, int64_t first_rank, int64_t end_rank, int64_t queries,
                     int64_t keys) {
    ef_attention_problem *problem = &all->stage->gradient.forward;
    problem->max_queries = ef_min(queries, all->whole->max_queries);
    problem->max_keys = ef_min(keys, all->whole->max_keys);
    if (problem->max_queries == 0) return;
    all->stage->box = (ef_score_box){
        .first_rank = first_rank, .end_rank = end_rank, .ranking = all->stage->box.ranking};
    const int64_t used = all->call->used;
    all->run(all->work);
    all->call->used = used;
}

static void run_together(const passes *all) {
    run_pass(all, 0, all->whole->sequences, INT64_MAX, INT64_MAX);
}

/* ---- Lengths that the host can read ---------------------------------------------------------- */

static int64_t next_power(int64_t length) { return length == 0 ? 1 : 2 * length; }

static int64_t round_to_power(int64_t length) {
    int64_t power = 0;
    while (power < length) power = next_power(power);
    return power;
}

/* Whether passes of one sequence each would do much less work, even after their overhead. */
static bool are_uneven(const ef_attention_problem *problem) {
    enum { SCORES_PER_PASS = 64 };
    double apart = 0;
    for (int64_t i = 0; i < problem->sequences; i++) {
        const ef_sequence sequence = ef_sequence_at(problem, i);
        apart += (double)(round_to_power(sequence.queries) * round_to_power(sequence.keys) +
                          SCORES_PER_PASS);
    }
    return 2 * apart <
           (double)problem->sequences * (double)problem->max_queries * (double)problem->max_keys;
}

/* A query cannot read the lengths, so they are rounded to powers of two, and all are measured. */
static void run_by_lengths(const passes *all) {
    const ef_attention_problem *whole = all->whole;
    if (!ef_running(all->call)) {
        run_together(all);
        for (int64_t queries = 1; queries / 2 < whole->max_queries; queries *= 2)
            for (int64_t keys = 0; keys / 2 <= whole->max_keys; keys = next_power(keys))
                run_pass(all, 0, 1, queries, keys);
    } else if (are_uneven(whole)) {
        for (int64_t i = 0; i < whole->sequences; i++) {
            const ef_sequence sequence = ef_sequence_at(whole, i);
            run_pass(all, i, i + 1, round_to_power(sequence.queries),
                     round_to_power(sequence.keys));
        }
    } else {
        run_together(all);
    }
}

/* ---- A packed batch on a GPU ----------------------------------------------------------------- */

/* Few sequences can be long, so the device ranks them by size, and each pass has twice as many of
 * half the length. Whatever the lengths, the work is then at most about five times Sq Sk. */
static void run_by_ranks(const passes *all) {
    enum { MOST_RANKED = 1 << 24 }; /* that f32 can count */
    const ef_attention_problem *whole = all->whole;
    const int64_t count = whole->sequences, queries = 2 * whole->queries, keys = 2 * whole->keys;
    /* Up to this rank, a size says no more than the maxima do. */
    const int64_t vouched =
        ef_max(ef_min(queries / whole->max_queries, keys / ef_max(whole->max_keys, 1)), 2);
    if (count <= 2 * vouched || count > MOST_RANKED) {
        run_together(all);
        return;
    }

    ef_attention_stage *stage = all->stage;
    stage->box.ranking = ef_take(all->call, count * (int64_t)sizeof(int32_t));
    stage->kind = EF_ATTENTION_RANK;
    stage->rows = count;
    all->call->backend->attention_stage(all->call, stage);
    for (int64_t first = 0, end = vouched; first < count; first = end, end *= 2)
        run_pass(all, first, ef_min(end, count), queries / (first + 1), keys / (first + 1));
}

void ef_run_attention_passes(ef_call *call, ef_attention_stage *stage, void (*run)(void *work),
                             void *work) {
    const ef_attention_problem whole = stage->gradient.forward;
    const passes all = {call, stage, &whole, run, work};
    if (call->backend->is_synchronous && ef_has_lengths(&whole))
        run_by_lengths(&all);
    else if (whole.query_starts.dtype)
        run_by_ranks(&all);
    else
        run_together(&all);
    stage->gradient.forward = whole;
}
