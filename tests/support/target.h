/* The device and path under test, and its memory. */
#ifndef TESTS_TARGET_H
#define TESTS_TARGET_H

#include <stdbool.h>

#include "epifuse.h"

/* Repeated, this byte is a NaN in every floating format. */
enum { POISON = 0xFF };

typedef struct test_target {
    ef_device device;
    bool cuda;
    bool general;   /* calls set force_general */
    bool tuned;     /* the device has tuned kernels */
    int capability; /* on CUDA, 10 * major + minor */
    void *stream;   /* on CUDA, one that does not wait for the default stream */
} test_target;

extern test_target target;

/* Whether such a GPU leaves plain products to cuBLASLt, and has its own kernels for the others. */
static inline bool is_rtx(int capability) {
    return capability / 10 == 12 || (capability > 80 && capability < 90);
}

/* Returns null, or the reason to skip this target. Makes no CUDA call through the library. */
const char *open_target(const char *name);

/* An allocation of its own, so that running past its end is caught: by compute-sanitizer on CUDA
 * with --quick,
 * and on the CPU by a protected page. */
char *target_allocate(int64_t bytes);
void target_release(char *memory, int64_t bytes);

void target_fill(char *memory, int byte, int64_t bytes);
/* In any direction between the host and the target. */
void target_copy(void *to, const void *from, int64_t bytes);
/* Waits for all streams. `activity` names the culprit if the device has failed. */
void target_wait(const char *activity);

#endif
