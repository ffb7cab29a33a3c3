/* The part of the CUDA driver API that the tests use, loaded at run time so that they build and
 * skip anywhere. Handles and device addresses are all pointer-sized. */
#ifndef TESTS_DRIVER_H
#define TESTS_DRIVER_H

#include <stddef.h>

enum {
    DRIVER_CAPABILITY_MAJOR = 75,
    DRIVER_CAPABILITY_MINOR = 76,
    DRIVER_STREAM_NON_BLOCKING = 1,
    DRIVER_CAPTURE_GLOBAL = 0, /* the strictest mode */
};

typedef struct driver_functions {
    int (*init)(unsigned flags);
    int (*error_name)(int result, const char **name);
    int (*get_device)(int *device, int ordinal);
    int (*get_attribute)(int *value, int attribute, int device);
    int (*retain_context)(void **context, int device);
    int (*set_context)(void *context);
    int (*get_context)(void **context);
    int (*synchronize)(void);
    int (*allocate)(void **memory, size_t bytes);
    int (*release)(void *memory);
    int (*fill)(void *memory, unsigned char byte, size_t bytes);
    int (*copy)(void *to, const void *from, size_t bytes);
    int (*copy_on_stream)(void *to, const void *from, size_t bytes, void *stream);
    int (*create_stream)(void **stream, unsigned flags);
    int (*destroy_stream)(void *stream);
    int (*call_on_stream)(void *stream, void (*function)(void *), void *argument);
    int (*begin_capture)(void *stream, int mode);
    int (*end_capture)(void *stream, void **graph);
    int (*instantiate_graph)(void **executable, void *graph, unsigned long long flags);
    int (*launch_graph)(void *executable, void *stream);
    int (*destroy_executable)(void *executable);
    int (*destroy_graph)(void *graph);
} driver_functions;

extern driver_functions driver;

/* Makes the first GPU's primary context current. Returns null, or the reason it cannot. */
const char *open_driver(int *capability);

/* end_capture returns a graph that is ready to launch. */
void begin_capture(void *stream);
void *end_capture(void *stream);

/* Abandons the process unless a driver call succeeded: most CUDA errors are sticky. */
void require(int result, const char *action);

#endif
