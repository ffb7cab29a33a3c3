/* Threads for the tests' own loops, so that large cases can be checked in full. */
#ifndef TESTS_PARALLEL_H
#define TESTS_PARALLEL_H

#include "epifuse.h"

/* Calls task(argument, index) for each index below `count`, on `threads` threads. */
void run_on_threads(int threads, int64_t count, ef_task task, void *argument);

/* The same, on as many threads as tasks of about `cost` nanoseconds each are worth. */
void parallel(int64_t count, int64_t cost, ef_task task, void *argument);

#endif
