// An ef_cache_update in one launch, for attention's kernels that do not make it themselves. A warp
// takes one head of one token.
#include "cuda/attention/cache_update.cuh"

template <typename Element>
__device__ __forceinline__ void update_cache(const ef_cache_update &update) {
    const ef_heads_shape shape = update.queries.shape;
    const unsigned heads = shape.heads + 2 * update.keys.shape.heads, tokens = shape.rows;
    const unsigned index = (blockIdx.x * blockDim.x + threadIdx.x) / warp_threads;
    const int head = index % heads, token = index / heads % tokens, batch = index / heads / tokens;
    NewHead<Element, warp_threads> own(update, batch < shape.batch, batch, head, token);
    griddepcontrol_launch();
    own.prefetch();
    griddepcontrol_wait();
    own.fetch();
    own.write([&](int column) {
        return reinterpret_cast<Element *>(update.x.data) +
               ef_row_offset(&update.x, batch, head, token) + column;
    });
}

extern "C" __global__ void ef_update_cache_bf16(const __grid_constant__ ef_cache_update update) {
    update_cache<__nv_bfloat16>(update);
}

extern "C" __global__ void ef_update_cache_f16(const __grid_constant__ ef_cache_update update) {
    update_cache<__half>(update);
}
