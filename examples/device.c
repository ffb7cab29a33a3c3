#include "device.h"

#include <string.h>

#include "checkpoint.h"

static void *allocate_on_cpu(size_t bytes) { return allocate(bytes, 1); }

static void copy_on_cpu(const device *self, void *to, const void *from, size_t bytes) {
    (void)self;
    memcpy(to, from, bytes);
}

#ifdef WITH_CUDA
#include <cuda_runtime_api.h>

static void require(cudaError_t error) {
    if (error != cudaSuccess) fail("CUDA: %s", cudaGetErrorString(error));
}

static void *allocate_on_gpu(size_t bytes) {
    void *memory = NULL;
    require(cudaMalloc(&memory, bytes));
    return memory;
}

/* From memory that is not pinned, this returns once it has read the source. */
static void upload(const device *self, void *to, const void *from, size_t bytes) {
    require(cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, self->exec.stream));
}

static void download(const device *self, void *to, const void *from, size_t bytes) {
    require(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, self->exec.stream));
    require(cudaStreamSynchronize(self->exec.stream));
}

static void *capture(const device *self, void (*work)(const void *), const void *context) {
    cudaGraph_t recorded = NULL;
    cudaGraphExec_t graph = NULL;
    require(cudaStreamBeginCapture(self->exec.stream, cudaStreamCaptureModeGlobal));
    work(context);
    require(cudaStreamEndCapture(self->exec.stream, &recorded));
    require(cudaGraphInstantiate(&graph, recorded, 0));
    require(cudaGraphDestroy(recorded));
    return graph;
}

static void replay(const device *self, void *graph) {
    require(cudaGraphLaunch(graph, self->exec.stream));
}

/* All calls share one workspace, so that a graph holds kernels and no allocations. */
static device open_gpu(void) {
    enum { WORKSPACE = 256 << 20 };
    if (ef_describe_device(EF_CUDA(0), &(ef_device_info){.size = sizeof(ef_device_info)}) != EF_OK)
        fail("no GPU: %s", ef_last_error());
    cudaStream_t stream = NULL;
    require(cudaStreamCreate(&stream));
    const ef_exec exec = {sizeof exec, stream, .workspace = allocate_on_gpu(WORKSPACE),
                          .workspace_size = WORKSPACE, .max_workspace = WORKSPACE};
    return (device){EF_CUDA(0), exec, allocate_on_gpu, upload, download, capture, replay};
}
#else
static device open_gpu(void) { fail("no GPU: this program was built without CUDA"); }
#endif

device open_device(const char *name) {
    if (strcmp(name, "cuda") == 0) return open_gpu();
    if (strcmp(name, "cpu") != 0) fail("the device is %s, and not cpu or cuda", name);
    return (device){EF_CPU,
                    {.size = sizeof(ef_exec)},
                    allocate_on_cpu,
                    .upload = copy_on_cpu,
                    .download = copy_on_cpu};
}
