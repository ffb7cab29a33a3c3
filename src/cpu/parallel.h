/* Jobs: independent items that workers draw from a counter, on the caller's threads or on ours.
 *
 * Which worker does an item never changes a result, and no worker waits for another. */
#ifndef EF_CPU_PARALLEL_H
#define EF_CPU_PARALLEL_H

#include "core/call.h"

/* Scratch up to this size is on the worker's stack, so small calls need no workspace. */
enum { EF_STACK_SCRATCH = 32 << 10, EF_CACHE_LINE = 64 };

typedef struct ef_team {
    int threads;
    char *scratch; /* null: on the stack */
    int64_t scratch_bytes;
} ef_team;

typedef struct ef_worker {
    void *scratch;     /* this worker's own, aligned to a cache line */
    int64_t item, end; /* the current item, and the end of the run that it was drawn with */
    int64_t reserved, reserved_end; /* the run after that, if ef_following_item has drawn it */
    struct ef_job *job;
} ef_worker;

/* Loops over ef_next_item. */
typedef void ef_work(const void *context, ef_worker *worker);

/* The threads worth using on work that would take one of them about `cycles`. */
int ef_count_threads(const ef_call *call, int64_t cycles);

/* Those threads, with scratch for each. The caller gives the workspace back. */
ef_team ef_take_team(ef_call *call, int64_t cycles, int64_t scratch_bytes);

/* Does items [0, items), unless the call is only measuring. */
void ef_run_team(const ef_call *call, ef_team team, int64_t items, ef_work *work,
                 const void *context);

/* The same for work that needs no scratch. */
static inline void ef_run_items(const ef_call *call, int64_t cycles, int64_t items, ef_work *work,
                                const void *context) {
    if (ef_running(call))
        ef_run_team(call, (ef_team){.threads = ef_count_threads(call, cycles)}, items, work,
                    context);
}

/* Draws a new run of consecutive items. False if none is left. */
bool ef_draw_items(ef_worker *worker);

/* The item that this worker will do next, to prefetch for; -1 if that is not settled. */
int64_t ef_following_item(ef_worker *worker);

static inline bool ef_next_item(ef_worker *worker) {
    return ++worker->item < worker->end || ef_draw_items(worker);
}

static inline int64_t ef_count_elements(ef_extents extents) {
    return ef_times(ef_times(extents.batch, extents.rows), extents.columns);
}

#endif
