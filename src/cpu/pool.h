/* The library's own threads, for callers that bring none. */
#ifndef EF_CPU_POOL_H
#define EF_CPU_POOL_H

#include "epifuse.h"

/* The CPUs that the process may use now, by its affinity and its cgroups' quotas. At least 1. */
int ef_count_processors(void);

/* That count, taken once in each process. */
int ef_pool_size(void);

/* Calls task(argument, 0) on this thread, offers the indices 1 to count - 1 to the pool meanwhile,
 * and waits for those that were taken. Any one task must be able to do all the work, so a pool that
 * is busy, or that could not start its threads, costs only time. */
void ef_pool_run(int count, ef_task task, void *argument);

#endif
