/* The machine as a copy of the library sees it. That copy is linked with --wrap, so that what it
 * asks of the C library and of the NVIDIA driver goes through system.c and gpu.c. */
#ifndef TESTS_FAULTS_H
#define TESTS_FAULTS_H

#include <stdbool.h>
#include <stddef.h>

#include "epifuse.h"

typedef struct fake_file {
    const char *path, *contents;
} fake_file;

typedef struct fake_gpu {
    bool installed;
    int driver_version; /* 1000 * major + 10 * minor */
    int count, major, minor;
    const char *missing; /* the name of a function that the driver lacks */
    const char *failing; /* the name of one that returns `error` */
    int error;

    /* Counted by the driver. No kernel runs. */
    int launches, live_allocations;
    void *context;
} fake_gpu;

typedef struct fake_machine {
    int processors;         /* in the affinity mask; 0 for the real one */
    const fake_file *files; /* all that can be opened, up to a null path; null for the real ones */
    int threads_left;       /* that can still be started; negative for any number */
    bool malloc_fails, atfork_fails;
    fake_gpu gpu;

    /* Counted by the wrappers. */
    int threads_started, allocations, live_allocations;
} fake_machine;

extern EF_API fake_machine machine;

#endif
