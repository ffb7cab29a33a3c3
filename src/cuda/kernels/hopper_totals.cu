// y = scale * a * b^T in f32, perhaps plus an f32 matrix, straight from the registers. That is slow
// beside a short depth, but lets a long one use the largest tiles.
#include "cuda/kernels/hopper_loop.cuh"

template <typename Tile, typename> struct Epilogue : EpilogueDefaults {
    // Calls visit(accumulator, element) on each element of a matrix with dense rows.
    template <typename Visit>
    static __device__ __forceinline__ void
    for_elements(const ef_hopper_parameters &parameters, const Site &site, const ef_matrix &matrix,
                 typename Tile::Accumulators &accumulators, Visit visit) {
        const int left = site.column + site.thread_column();
#pragma unroll
        for (int row = 0; row < 2 * Tile::blocks; row++) {
            const int index = site.row + site.thread_row(row);
            const int columns = index < parameters.rows ? parameters.columns - left : 0;
            float *const line = reinterpret_cast<float *>(matrix.data) +
                                site.batch * matrix.batch_stride + index * matrix.row_stride + left;
            for_each(accumulators, [&](float &value, int own_row, int column) {
                if (own_row == row && column < columns) visit(value, line[column]);
            });
        }
    }

    __device__ __forceinline__ void finish(const ef_hopper_parameters &parameters, const Site &site,
                                           typename Tile::Accumulators &accumulators) const {
        const ef_epilogue &epilogue = parameters.epilogue;
        for_each(accumulators, [&](float &value, int, int) { value *= parameters.scale; });
        if (epilogue.step_count > 0)
            for_elements(parameters, site, epilogue.steps[0].operand, accumulators,
                         [](float &value, float &element) { value += element; });
        for_elements(parameters, site, epilogue.y, accumulators,
                     [](float &value, float &element) { element = value; });
        __syncwarp();
    }
};

EF_HOPPER_TOTALS_TILES(EF_HOPPER_KERNEL_FOR_EITHER)
