/* As much of libcuda.so.1 as the build asks about. STAND_IN_DRIVER describes the machine: its CUDA
 * version and its GPUs' architectures, as in "13000 86 90". */
#include <stdlib.h>

enum { SUCCESS = 0, NO_DEVICE = 100, INVALID_DEVICE = 101, CAPABILITY_MAJOR = 75 };

/* 0 past the end. */
static int number_at(int index) {
    char *text = getenv("STAND_IN_DRIVER");
    long number = 0;
    for (int i = 0; text && i <= index; i++) number = strtol(text, &text, 10);
    return (int)number;
}

int cuDriverGetVersion(int *version) {
    *version = number_at(0);
    return SUCCESS;
}

int cuInit(unsigned flags) {
    (void)flags;
    return number_at(1) && !getenv("CUDA_VISIBLE_DEVICES") ? SUCCESS : NO_DEVICE;
}

int cuDeviceGet(int *device, int ordinal) {
    *device = ordinal;
    return number_at(1 + ordinal) ? SUCCESS : INVALID_DEVICE;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    const int architecture = number_at(1 + device);
    *value = attribute == CAPABILITY_MAJOR ? architecture / 10 : architecture % 10;
    return SUCCESS;
}
