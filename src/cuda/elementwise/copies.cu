// Several small copies. The blocks are dealt out to them in turn, and a thread takes a chunk of a
// row at a time.
#include "backend/copies.h"
#include "cuda/common/tiling.cuh"

extern "C" __global__ void __launch_bounds__(EF_TILE_THREADS)
    ef_copy_several(const __grid_constant__ ef_copies copies) {
    const ef_scaled_copy &copy = copies.at[blockIdx.x % copies.count];
    const int64_t block = blockIdx.x / copies.count, blocks = gridDim.x / copies.count;
    const int64_t row_chunks = (copy.columns + EF_CHUNK - 1) / EF_CHUNK;
    const float scale = float(copy.scale);
    griddepcontrol_launch_and_wait();
    for (int64_t chunk = block * EF_TILE_THREADS + threadIdx.x; chunk < copy.rows * row_chunks;
         chunk += blocks * EF_TILE_THREADS) {
        Place place = {};
        place.row = chunk / row_chunks;
        place.rows = 1;
        place = at_chunk(place, chunk % row_chunks, 0, copy.columns);
        Fragment<float, 1, EF_CHUNK> values = {};
        if (copy.source.dtype) load_fragment(copy.source, place, values);
        update(values, [scale](float v) { return v * scale; });
        store_fragment(copy.y, place, values);
    }
}
