/* The CPU or a GPU, with what a program needs there besides epifuse: memory, copies and graphs. A
 * failure ends the program with a message. */
#ifndef DEVICE_H
#define DEVICE_H

#include "epifuse.h"

typedef struct device device;
struct device {
    ef_device id;
    ef_exec exec; /* for every call */

    void *(*allocate)(size_t bytes);
    /* From and to the host, in order with the calls. The host's memory is free on return. */
    void (*upload)(const device *self, void *to, const void *from, size_t bytes);
    void (*download)(const device *self, void *to, const void *from, size_t bytes);

    /* Optional. Records the calls that `work` makes, without running them. */
    void *(*capture)(const device *self, void (*work)(const void *), const void *context);
    void (*replay)(const device *self, void *graph);
};

/* "cpu" or "cuda". */
device open_device(const char *name);

#endif
