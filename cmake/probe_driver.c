/* Tells the build what the NVIDIA driver of this machine can run. It prints nothing if there is no
 * driver, else the CUDA version that it supports and each GPU's architecture: "13.0 sm_90 sm_90".
 * There may be no toolkit yet, so the few declarations that it needs are its own. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

enum { COMPUTE_CAPABILITY_MAJOR = 75, COMPUTE_CAPABILITY_MINOR = 76 };

int main(void) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    if (!driver) return 0;

    int (*get_version)(int *version);
    int (*start)(unsigned flags);
    int (*get_device)(int *device, int ordinal);
    int (*get_attribute)(int *value, int attribute, int device);
    *(void **)&get_version = dlsym(driver, "cuDriverGetVersion");
    *(void **)&start = dlsym(driver, "cuInit");
    *(void **)&get_device = dlsym(driver, "cuDeviceGet");
    *(void **)&get_attribute = dlsym(driver, "cuDeviceGetAttribute");

    /* The toolkit's stub of the driver fails here, as it does everywhere. */
    int version = 0;
    if (!get_version || get_version(&version) != 0) return 0;
    printf("%d.%d", version / 1000, version % 1000 / 10);

    /* A GPU that is hidden from this shell may be visible to the next. */
    unsetenv("CUDA_VISIBLE_DEVICES");
    if (start(0) != 0) return 0;
    for (int ordinal = 0, device, major, minor; get_device(&device, ordinal) == 0; ordinal++) {
        if (get_attribute(&major, COMPUTE_CAPABILITY_MAJOR, device) == 0 &&
            get_attribute(&minor, COMPUTE_CAPABILITY_MINOR, device) == 0)
            printf(" sm_%d%d", major, minor);
    }
    return 0;
}
