// An epilogue applied to each element. A thread reads all it needs before it writes y, and no two
// threads share an element, so y may be any of the operands.
#include "cuda/common/tiling.cuh"

// A thread takes its rows `Rows` at a time.
template <typename Real, int Rows>
__device__ __forceinline__ void apply(const ef_map_parameters &parameters) {
    const ef_map &map = parameters.map;
    const ef_tiling &tiling = parameters.tiling;
    griddepcontrol_launch_and_wait();
    for (int64_t tile = blockIdx.x; tile < count_tiles(tiling); tile += gridDim.x) {
        const Seat seat = find_seat(tiling, tile);
        Place place = find_rows(tiling, seat, map.extents.batch, map.extents.rows);
        const int head = parameters.peels ? find_head(map.epilogue.y, place.batch, place.row) : 0;
        place = at_chunk(place, seat.index[EF_COLUMN_AXIS], head, map.extents.columns);
        if (place.columns == 0) continue;

#pragma unroll 1
        for (int done = 0; done < EF_THREAD_ROWS && place.rows > 0; done += Rows) {
            Fragment<Real, Rows, EF_CHUNK> values = {};
            if (map.source.dtype) load_fragment(map.source, place, values);
            run_epilogue(map.epilogue, place, values);
            place.row += Rows * place.row_step;
            place.rows -= Rows;
        }
    }
}

extern "C" __global__ void __launch_bounds__(EF_TILE_THREADS, 2)
    ef_map_f32(const __grid_constant__ ef_map_parameters parameters) {
    apply<float, EF_THREAD_ROWS>(parameters);
}

extern "C" __global__ void __launch_bounds__(EF_TILE_THREADS)
    ef_map_f64(const __grid_constant__ ef_map_parameters parameters) {
    apply<double, 1>(parameters);
}
