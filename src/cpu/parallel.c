#include "cpu/parallel.h"

#include <stdalign.h>
#include <stdatomic.h>

#include "cpu/machine.h"
#include "cpu/pool.h"

/* Less than this, a few microseconds, does not repay the handing over. */
enum { CYCLES_PER_THREAD = 16384 };

typedef struct ef_job {
    ef_team team;
    int64_t items;
    ef_work *work;
    const void *context;
    _Atomic int64_t drawn;
} ef_job;

int ef_count_threads(const ef_call *call, int64_t cycles) {
    const int64_t useful = cycles / CYCLES_PER_THREAD, asked = call->exec.threads;
    if (useful <= 1 || asked == 1) return 1;
    if (asked > 0 && call->exec.parallel_for) return (int)ef_min(useful, asked);
    return (int)ef_min(useful, asked > 0 ? ef_min(asked, ef_pool_size()) : ef_pool_size());
}

ef_team ef_take_team(ef_call *call, int64_t cycles, int64_t scratch_bytes) {
    ef_team team = {.threads = ef_count_threads(call, cycles)};
    if (scratch_bytes <= EF_STACK_SCRATCH) return team;
    team.scratch_bytes = ef_round_up(scratch_bytes, EF_WORKSPACE_ALIGNMENT);
    int64_t slots = team.threads;
    if (call->exec.max_workspace) {
        /* What fits the limit decides the plan's blocks, and so the order of its sums. The thread
         * count must therefore have no say in how much is taken. */
        slots =
            ef_max(1, ef_min(cycles / CYCLES_PER_THREAD, call->block_bytes / team.scratch_bytes));
        team.threads = (int)ef_min(team.threads, slots);
    }
    team.scratch = ef_take(call, slots * team.scratch_bytes);
    return team;
}

/* Reserves a run, if more than `spared` items are left. Runs shrink as the job ends: long ones keep
 * a worker on neighbouring data, and short ones let all finish together. */
static bool reserve(ef_worker *worker, int64_t spared) {
    ef_job *job = worker->job;
    if (worker->reserved < worker->reserved_end) return true;
    int64_t first = atomic_load_explicit(&job->drawn, memory_order_relaxed), end;
    do {
        if (job->items - first <= spared) return false;
        end = first + ef_max(1, (job->items - first) / (2 * (int64_t)job->team.threads));
    } while (!atomic_compare_exchange_weak_explicit(&job->drawn, &first, end, memory_order_relaxed,
                                                    memory_order_relaxed));
    worker->reserved = first;
    worker->reserved_end = end;
    return true;
}

bool ef_draw_items(ef_worker *worker) {
    if (!reserve(worker, 0)) return false;
    worker->item = worker->reserved;
    worker->end = worker->reserved = worker->reserved_end;
    return true;
}

int64_t ef_following_item(ef_worker *worker) {
    if (worker->item + 1 < worker->end) return worker->item + 1;
    /* The last items are left for whoever is free first. */
    return reserve(worker, 2 * (int64_t)worker->job->team.threads) ? worker->reserved : -1;
}

static void run_worker(void *argument, int64_t index) {
    ef_job *job = argument;
    alignas(EF_CACHE_LINE) float stack[EF_STACK_SCRATCH / sizeof(float)];
    ef_worker worker = {.scratch = stack, .job = job};
    if (job->team.scratch) worker.scratch = job->team.scratch + index * job->team.scratch_bytes;
    if (job->team.threads == 1) worker.reserved_end = job->items;
    const ef_float_mode mode = ef_enter_default_mode();
    job->work(job->context, &worker);
    ef_restore_mode(mode);
}

void ef_run_team(const ef_call *call, ef_team team, int64_t items, ef_work *work,
                 const void *context) {
    if (!ef_running(call) || items == 0) return;
    team.threads = (int)ef_min(team.threads, items);
    ef_job job = {.team = team,
                  .items = items,
                  .work = work,
                  .context = context,
                  .drawn = team.threads == 1 ? items : 0};
    if (team.threads == 1)
        run_worker(&job, 0);
    else if (call->exec.parallel_for)
        call->exec.parallel_for(call->exec.parallel_context, team.threads, run_worker, &job);
    else
        ef_pool_run(team.threads, run_worker, &job);
}
