#include "driver.h"

#include <dlfcn.h>
#include <string.h>

#include "check.h"

driver_functions driver;

static const struct {
    const char *name;
    void *slot;
} symbols[] = {
    {"cuInit", &driver.init},
    {"cuGetErrorName", &driver.error_name},
    {"cuDeviceGet", &driver.get_device},
    {"cuDeviceGetAttribute", &driver.get_attribute},
    {"cuDevicePrimaryCtxRetain", &driver.retain_context},
    {"cuCtxSetCurrent", &driver.set_context},
    {"cuCtxGetCurrent", &driver.get_context},
    {"cuCtxSynchronize", &driver.synchronize},
    {"cuMemAlloc_v2", &driver.allocate},
    {"cuMemFree_v2", &driver.release},
    {"cuMemsetD8_v2", &driver.fill},
    {"cuMemcpy", &driver.copy},
    {"cuMemcpyAsync", &driver.copy_on_stream},
    {"cuStreamCreate", &driver.create_stream},
    {"cuStreamDestroy_v2", &driver.destroy_stream},
    {"cuLaunchHostFunc", &driver.call_on_stream},
    {"cuStreamBeginCapture_v2", &driver.begin_capture},
    {"cuStreamEndCapture", &driver.end_capture},
    {"cuGraphInstantiateWithFlags", &driver.instantiate_graph},
    {"cuGraphLaunch", &driver.launch_graph},
    {"cuGraphExecDestroy", &driver.destroy_executable},
    {"cuGraphDestroy", &driver.destroy_graph},
};

void require(int result, const char *action) {
    if (result == 0) return;
    const char *name = NULL;
    driver.error_name(result, &name);
    abandon("%s: %s", action, name ? name : "an unknown CUDA error");
}

void begin_capture(void *stream) {
    require(driver.begin_capture(stream, DRIVER_CAPTURE_GLOBAL), "starting a capture");
}

void *end_capture(void *stream) {
    void *graph = NULL;
    void *executable = NULL;
    require(driver.end_capture(stream, &graph), "ending the capture");
    require(driver.instantiate_graph(&executable, graph, 0), "instantiating the graph");
    require(driver.destroy_graph(graph), "destroying the graph");
    return executable;
}

const char *open_driver(int *capability) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    if (!library) return "there is no CUDA driver";
    for (int i = 0; i < COUNT(symbols); i++) {
        void *address = dlsym(library, symbols[i].name);
        if (!address) return "the CUDA driver is too old";
        memcpy(symbols[i].slot, &address, sizeof address);
    }
    int device = 0;
    void *context = NULL;
    if (driver.init(0) || driver.get_device(&device, 0)) return "there is no GPU";
    int major = 0;
    int minor = 0;
    require(driver.get_attribute(&major, DRIVER_CAPABILITY_MAJOR, device), "asking");
    require(driver.get_attribute(&minor, DRIVER_CAPABILITY_MINOR, device), "asking");
    *capability = 10 * major + minor;
    require(driver.retain_context(&context, device), "creating a context");
    require(driver.set_context(context), "entering the context");

    /* Kept for good, so that the driver does not unmap its block of small allocations whenever a
     * test frees its last tensor. */
    void *anchor = NULL;
    require(driver.allocate(&anchor, 1), "allocating");
    return NULL;
}
