#include "parallel.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

#include "check.h"

enum { MAX_THREADS = 16, NANOSECONDS_PER_THREAD = 500000 };

typedef struct loop {
    ef_task task;
    void *argument;
    int64_t count, grain;
    _Atomic int64_t next;
} loop;

static void *work(void *shared) {
    loop *job = shared;
    for (;;) {
        const int64_t start = atomic_fetch_add(&job->next, job->grain);
        if (start >= job->count) return NULL;
        for (int64_t i = start; i < start + job->grain && i < job->count; i++)
            job->task(job->argument, i);
    }
}

void run_on_threads(int threads, int64_t count, ef_task task, void *argument) {
    loop job = {task, argument, count, count / threads / 8 + 1, 0};
    pthread_t workers[MAX_THREADS];
    for (int i = 1; i < threads; i++)
        if (pthread_create(&workers[i], NULL, work, &job)) abandon("cannot start a thread");
    work(&job);
    for (int i = 1; i < threads; i++) pthread_join(workers[i], NULL);
}

void parallel(int64_t count, int64_t cost, ef_task task, void *argument) {
    int64_t threads = count * cost / NANOSECONDS_PER_THREAD + 1;
    cpu_set_t allowed;
    if (threads > 1 && sched_getaffinity(0, sizeof allowed, &allowed) == 0 &&
        threads > CPU_COUNT(&allowed))
        threads = CPU_COUNT(&allowed);
    run_on_threads(threads < MAX_THREADS ? (int)threads : MAX_THREADS, count, task, argument);
}
