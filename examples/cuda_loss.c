/* A language model's loss in bf16 on a GPU, and then from the very same call on the CPU. The CUDA
 * runtime only moves the data; any C compiler will do:
 *
 *     cc cuda_loss.c $(pkg-config --cflags --libs epifuse) -lm \
 *         -I/usr/local/cuda/include -L/usr/local/cuda/lib64 -lcudart
 */
#include <cuda_runtime_api.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "epifuse.h"

enum { TOKENS = 512, WIDTH = 256, WORDS = 50257 };

/* Everything that the call reads and writes. The logits, [TOKENS, WORDS], are never stored. */
typedef struct operands {
    uint16_t x[TOKENS * WIDTH], weight[WORDS * WIDTH]; /* bf16 */
    int32_t target[TOKENS];
    float loss;
} operands;

static _Noreturn void quit(const char *subject, const char *problem) {
    (void)fprintf(stderr, "%s: %s\n", subject, problem);
    exit(EXIT_FAILURE);
}

static void require(cudaError_t error) {
    if (error != cudaSuccess) quit("CUDA", cudaGetErrorString(error));
}

/* With values in [-range, range). A bf16 is the upper half of a float. */
static void fill(uint16_t *values, size_t count, float range) {
    static uint32_t state = 1;
    for (size_t i = 0; i < count; i++) {
        state = state * 1664525 + 1013904223;
        const float value = range * ((float)(state >> 8) * 0x1p-23F - 1);
        uint32_t bits;
        memcpy(&bits, &value, sizeof bits);
        values[i] = (uint16_t)(bits >> 16);
    }
}

/* On a GPU this only enqueues the work. */
static void compute_loss(operands *data, ef_device device, cudaStream_t stream) {
    const ef_tensor x = EF_TENSOR(data->x, EF_BF16, device, TOKENS, WIDTH);
    const ef_tensor weight = EF_TENSOR(data->weight, EF_BF16, device, WORDS, WIDTH);
    const ef_tensor target = EF_TENSOR(data->target, EF_I32, device, TOKENS);
    const ef_tensor loss = ef_dense(&data->loss, EF_F32, device, /*rank=*/0, NULL);
    if (ef_linear_cross_entropy(EF_ARGS(ef_linear_cross_entropy_args, .x = &x, .weight = &weight,
                                        .target = &target, .loss = &loss),
                                EF_ARGS(ef_exec, .stream = stream)) != EF_OK)
        quit("epifuse", ef_last_error());
}

int main(int count, char **words) {
    if (count > 1) {
        puts("usage: cuda_loss\nComputes a language model's loss on the first GPU and on the CPU.");
        return strcmp(words[1], "--help") == 0 || strcmp(words[1], "-h") == 0 ? EXIT_SUCCESS
                                                                              : EXIT_FAILURE;
    }

    ef_device_info gpu = {.size = sizeof gpu};
    if (ef_describe_device(EF_CUDA(0), &gpu) != EF_OK) quit("no GPU", ef_last_error());

    static operands host;
    fill(host.x, sizeof host.x / sizeof *host.x, 1);
    fill(host.weight, sizeof host.weight / sizeof *host.weight, 0.5F);
    for (int token = 0; token < TOKENS; token++) host.target[token] = token * 97 % WORDS;

    cudaStream_t stream;
    operands *device;
    float gpu_loss;
    require(cudaStreamCreate(&stream));
    require(cudaMalloc((void **)&device, sizeof *device));
    require(cudaMemcpyAsync(device, &host, sizeof host, cudaMemcpyHostToDevice, stream));
    compute_loss(device, EF_CUDA(0), stream);
    require(
        cudaMemcpyAsync(&gpu_loss, &device->loss, sizeof gpu_loss, cudaMemcpyDeviceToHost, stream));
    require(cudaStreamSynchronize(stream));
    require(cudaFree(device));
    require(cudaStreamDestroy(stream));

    compute_loss(&host, EF_CPU, NULL);
    printf("the loss is %.5f on %s (%s), and %.5f on the CPU\n", gpu_loss, gpu.name, gpu.isa,
           host.loss);
    return fabsf(gpu_loss - host.loss) < 1e-4F ? EXIT_SUCCESS : EXIT_FAILURE;
}
