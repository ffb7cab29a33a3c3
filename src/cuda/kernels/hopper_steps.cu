// Any other epilogue, into any dtype and strides. The accumulators pass through shared memory, 64
// columns at a time, which lays them out for whole-sector accesses and lets one rolled copy of the
// interpreter serve the tile.
#include "cuda/kernels/hopper_vectors.cuh"
#include "cuda/kernels/pointwise.cuh"

template <typename Tile, typename> struct Epilogue : Vectors<Tile, 1> {
    static constexpr int piece_columns = 64, pieces_across = Tile::columns / piece_columns;
    static_assert(Tile::span * 2 >= piece_columns * sizeof(float), "a piece must fit the staging");

    // Where four columns of a row are staged. The XOR spreads a column's rows over the banks.
    static __device__ __forceinline__ char *staged(const Site &site, int row, int quad) {
        return site.staging + row * piece_columns * sizeof(float) + (quad ^ row % 8 * 2) * 16;
    }

    // Brings the tile's part of each whole-matrix operand into L2 while the main loop runs.
    __device__ __forceinline__ void prepare(const ef_hopper_parameters &parameters,
                                            const Site &site) {
        Vectors<Tile, 1>::prepare(parameters, site);
        const int thread = 32 * site.warp + site.lane, row = site.row + thread;
        if (thread >= 64 * Tile::blocks || row >= parameters.rows) return;
#pragma unroll 1
        for (int i = 0; i < parameters.epilogue.step_count; i++) {
            const ef_step &step = parameters.epilogue.steps[i];
            if (step.kind == EF_STEP_STORE || step.operand.column_stride != 1 ||
                step.operand.row_stride == 0)
                continue;
            const char *first = cursor_at<4>(step.operand, {site.batch, row, site.column}).first;
            const int bytes = min(parameters.columns - site.column, Tile::columns) *
                              element_size(step.operand.dtype);
#pragma unroll 1
            for (int offset = 0; offset < bytes; offset += 128) prefetch_to_l2(first + offset);
        }
    }

    // Registers can be indexed only by constants, hence a copy of this for each piece.
    static __device__ __forceinline__ void
    stage(const Site &site, const typename Tile::Accumulators &accumulators, int wanted) {
#pragma unroll
        for (int piece = 0; piece < Tile::blocks * pieces_across; piece++) {
            if (piece != wanted) continue;
            const float *values =
                accumulators[piece / pieces_across] + piece % pieces_across * piece_columns / 2;
#pragma unroll
            for (int i = 0; i < piece_columns / 2; i += 2) {
                const int column = 8 * (i / 4) + site.thread_column();
                store_pair(
                    shared_address(staged(site, site.lane / 4 + 8 * (i / 2 % 2), column / 4)) +
                        column % 4 * sizeof(float),
                    values[i], values[i + 1]);
            }
        }
    }

    __device__ __forceinline__ void finish(const ef_hopper_parameters &parameters, const Site &site,
                                           typename Tile::Accumulators &accumulators) const {
        this->form_logits(parameters, site, accumulators);
#pragma unroll 1
        for (int piece = 0; piece < Tile::blocks * pieces_across; piece++) {
            const int top = site.row + site.warp_row(piece / pieces_across);
            const int left = site.column + piece % pieces_across * piece_columns;
            if (top >= parameters.rows || left >= parameters.columns) continue;
            __syncwarp();
            stage(site, accumulators, piece);
            __syncwarp();

            // Each half of the warp takes every other row.
            const int first_row = site.lane / 16, quad = site.lane % 16;
            Fragment<float, 8, 4> values;
#pragma unroll
            for (int i = 0; i < 8; i++) {
                const float4 four =
                    *reinterpret_cast<const float4 *>(staged(site, first_row + 2 * i, quad));
                values.at[i][0] = four.x, values.at[i][1] = four.y;
                values.at[i][2] = four.z, values.at[i][3] = four.w;
            }
            const int row = top + first_row, column = left + 4 * quad;
            run_steps(parameters.epilogue,
                      {site.batch, row, column, 2, (parameters.rows - row + 1) / 2,
                       parameters.columns - column},
                      values);
        }
        __syncwarp();
    }
};

#define EF_STEPS_KERNEL(epilogue, rows, columns)                                                   \
    EF_HOPPER_KERNEL(wgmma_##epilogue##_##rows##x##columns, Epilogue, EitherElement, rows, columns)
EF_HOPPER_STEPS_TILES(EF_STEPS_KERNEL)
