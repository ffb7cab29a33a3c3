// The gate's backward, on accumulators that hold the gradient of hidden = activation(gate) * value.
// It also rebuilds hidden, from which the weight of that same product gets its gradient.
#include "cuda/gemm/sm90/mainloop.cuh"
#include "cuda/gemm/sm90/subtiles.cuh"

// With five matrices to move, addressing must be cheap. So the host has made them all regular, with
// the operands' dtype and dense rows that may be touched up to a multiple of 8; there is no batch,
// and the three outputs share their strides.
template <typename Tile, typename Element> struct Epilogue : EpilogueDefaults {
    // A warp works on half a piece at a time, in which a lane has 8 columns of two rows 4 apart.
    using Half = Fragment<float, 2, 8>;
    using Chunk = Packed<Element, 8>;
    static constexpr int pieces_across = Tile::columns / piece_columns;
    static constexpr int halves = 2 * Tile::blocks * pieces_across;
    uint4 next_gate[2], next_value[2]; // loaded a half ahead

    static __device__ __forceinline__ int2 corner_of(const Site &site, int half) {
        const int piece = half / 2;
        return {site.row + site.warp_row(piece / pieces_across) + 8 * (half % 2) + site.lane / 8,
                site.column + piece % pieces_across * piece_columns + 8 * (site.lane % 8)};
    }

    // What does not exist is read from the matrix's last row or its first columns instead.
    __device__ __forceinline__ void load(const ef_hopper_parameters &parameters, const Site &site,
                                         int half) {
        const int2 corner = corner_of(site, half);
        const int column = corner.y < parameters.columns ? corner.y : 0;
        const auto read = [column](const ef_matrix &matrix, int row) {
            return *reinterpret_cast<const uint4 *>(matrix.data +
                                                    (row * matrix.row_stride + column) * 2);
        };
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const int row = min(corner.x + 4 * i, parameters.rows - 1);
            next_gate[i] = read(parameters.gating.gate, row);
            next_value[i] = read(parameters.gating.value, row);
        }
    }

    static __device__ __forceinline__ Half widened(const uint4 (&rows)[2]) {
        Half values;
#pragma unroll
        for (int i = 0; i < 16; i++)
            values.at[i / 8][i % 8] =
                widen<float>(reinterpret_cast<const Chunk &>(rows[i / 8]).at[i % 8]);
        return values;
    }

    __device__ __forceinline__ void prepare(const ef_hopper_parameters &parameters,
                                            const Site &site) {
        prefetch_tile<Tile>(parameters, site, parameters.gating.gate);
        prefetch_tile<Tile>(parameters, site, parameters.gating.value);
        load(parameters, site, 0);
    }

    __device__ __forceinline__ void finish(const ef_hopper_parameters &parameters, const Site &site,
                                           typename Tile::Accumulators &accumulators) {
        const ef_gating &gating = parameters.gating;
#pragma unroll 1
        for (int half = 0; half < halves; half++) {
            Half active = widened(next_gate), slope, dhidden;
            const Half value = widened(next_value);
            load(parameters, site, min(half + 1, halves - 1));
            if (half % 2 == 0)
                stage_piece<Tile>(site, accumulators, half / 2 / pieces_across,
                                  half / 2 % pieces_across);
            read_staged(site, 8 * (half % 2), dhidden);
            activate_with_slope(active, slope, gating.activation);

            const int2 corner = corner_of(site, half);
#pragma unroll
            for (int i = 0; i < 2; i++) {
                Chunk dgate, dvalue, hidden;
#pragma unroll
                for (int j = 0; j < 8; j++) {
                    dgate.at[j] =
                        narrow<Element>(dhidden.at[i][j] * value.at[i][j] * slope.at[i][j]);
                    dvalue.at[j] = narrow<Element>(dhidden.at[i][j] * active.at[i][j]);
                    hidden.at[j] = narrow<Element>(value.at[i][j] * active.at[i][j]);
                }
                const int row = corner.x + 4 * i;
                const int64_t offset = (row * gating.dgate.row_stride + corner.y) * 2;
                if (row >= parameters.rows || corner.y >= parameters.columns) continue;
                *reinterpret_cast<Chunk *>(gating.dgate.data + offset) = dgate;
                *reinterpret_cast<Chunk *>(gating.dvalue.data + offset) = dvalue;
                if (gating.hidden.dtype)
                    *reinterpret_cast<Chunk *>(gating.hidden.data + offset) = hidden;
            }
            __syncwarp();
        }
    }
};

EF_HOPPER_GATE_GRADIENT_TILES(EF_HOPPER_KERNEL_PAIR)
