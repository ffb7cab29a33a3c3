/* Stands between the library and the C library. The linker chooses these names. */
#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "faults.h"

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
__typeof__(malloc) __wrap_malloc, __real_malloc;
__typeof__(free) __wrap_free, __real_free;
__typeof__(fopen) __wrap_fopen, __real_fopen;
__typeof__(pthread_create) __wrap_pthread_create, __real_pthread_create;
__typeof__(pthread_atfork) __wrap_pthread_atfork, __real_pthread_atfork;
__typeof__(sched_getaffinity) __wrap_sched_getaffinity, __real_sched_getaffinity;

fake_machine machine = {.threads_left = -1};

void *__wrap_malloc(size_t bytes) {
    if (machine.malloc_fails) return NULL;
    machine.allocations++;
    machine.live_allocations++;
    return __real_malloc(bytes);
}

void __wrap_free(void *memory) {
    machine.live_allocations -= memory != NULL;
    __real_free(memory);
}

FILE *__wrap_fopen(const char *path, const char *mode) {
    if (!machine.files) return __real_fopen(path, mode);
    for (const fake_file *file = machine.files; file->path; file++)
        if (strcmp(path, file->path) == 0)
            return fmemopen((void *)file->contents, strlen(file->contents), "r");
    errno = ENOENT;
    return NULL;
}

int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *attributes,
                          void *(*function)(void *), void *argument) {
    if (machine.threads_left == 0) return EAGAIN;
    machine.threads_left--;
    machine.threads_started++;
    return __real_pthread_create(thread, attributes, function, argument);
}

int __wrap_pthread_atfork(void (*prepare)(void), void (*parent)(void), void (*child)(void)) {
    return machine.atfork_fails ? ENOMEM : __real_pthread_atfork(prepare, parent, child);
}

int __wrap_sched_getaffinity(pid_t process, size_t bytes, cpu_set_t *set) {
    if (!machine.processors) return __real_sched_getaffinity(process, bytes, set);
    CPU_ZERO_S(bytes, set);
    for (int i = 0; i < machine.processors; i++) CPU_SET_S((size_t)i, bytes, set);
    return 0;
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
