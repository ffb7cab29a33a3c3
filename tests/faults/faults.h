/* The machine as a copy of the library sees it. That copy is linked with --wrap, so that what it
 * asks of the C library and of NVIDIA's libraries goes through system.c, gpu.c and cublas.c. */
#ifndef TESTS_FAULTS_H
#define TESTS_FAULTS_H

#include <stdbool.h>
#include <stddef.h>

#include "epifuse.h"

typedef struct fake_file {
    const char *path, *contents;
} fake_file;

/* Contexts are numbers, and a stream is that of its context. Device i's primary one is the first
 * plus i, and the green one is on device 0. */
enum { FAKE_PRIMARY_CONTEXT = 0x100, FAKE_GREEN_CONTEXT = 0x200 };

typedef struct fake_gpu {
    bool installed, is_tegra;
    bool is_built_for_sm_80; /* the library, with no PTX; otherwise for every GPU */
    int driver_version;      /* 1000 * major + 10 * minor */
    int count, major, minor;
    int toolkit_version; /* that built the library; 0 for one older than any driver */
    const char *missing; /* the name of a function that the driver lacks */
    const char *failing; /* the name of one that returns `error` */
    int error;
    int share, largest_cluster; /* of FAKE_GREEN_CONTEXT: its multiprocessors, and its blocks */

    /* Counted by the driver. No kernel runs. */
    int launches, live_allocations;
    unsigned retained;    /* a bit for each device whose primary context has been */
    intptr_t context;     /* the current one */
    intptr_t launched_in; /* that of the last launch */
} fake_gpu;

typedef struct fake_algorithm {
    int32_t id, splits;
    bool fails; /* to launch */
} fake_algorithm;

enum { FAKE_ALGORITHMS = 3, FAKE_UNSPLIT_ID = 1 };

typedef struct fake_cublas {
    /* What its heuristic proposes, up to an id of 0. With none, it is not installed. */
    fake_algorithm ranked[FAKE_ALGORITHMS];

    /* Recorded by the last product. */
    fake_algorithm used;
    bool added_bias;
    int attempts; /* of all products */
} fake_cublas;

typedef struct fake_machine {
    int processors;         /* in the affinity mask; 0 for the real one */
    const fake_file *files; /* all that can be opened, up to a null path; null for the real ones */
    int threads_left;       /* that can still be started; negative for any number */
    bool malloc_fails, atfork_fails;
    fake_gpu gpu;
    fake_cublas cublas;

    /* Counted by the wrappers. */
    int threads_started, allocations, live_allocations;
} fake_machine;

extern EF_API fake_machine machine;

/* The stand-ins take only the leading arguments that they need, as the ABIs allow. */
typedef void (*stand_in)(void);

/* A list of these ends with a null name. A function that is in no list does nothing, and succeeds.
 */
typedef struct fake_function {
    const char *name;
    stand_in address;
} fake_function;

extern const fake_function cublas_functions[];

#endif
