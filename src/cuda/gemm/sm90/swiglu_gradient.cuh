// The experts' `gate_gradient` for SiLU and whole subtiles, with so few registers that it fits a
// wide tile.
//
// Here no value leaves its lane. A subtile's gates and values arrive in the warp's staging memory,
// are replaced by their gradients, and leave by TMA as a batch of two in the second store.
// Meanwhile the next subtile's arrive beside them. hidden waits in registers until the end.
#ifndef EF_CUDA_GEMM_SM90_SWIGLU_GRADIENT_CUH
#define EF_CUDA_GEMM_SM90_SWIGLU_GRADIENT_CUH

#include "cuda/gemm/epilogue/gate_gradient.cuh"
#include "cuda/gemm/epilogue/staged_rows.cuh"
#include "cuda/gemm/sm90/store.cuh"

template <typename Tile, typename Element> struct SwigluGradientEpilogue : EpilogueDefaults {
    using Params = ef_gating;
    using Staged = StagedRows<subtile_columns, Tile>;
    static constexpr int subtiles_across = Tile::columns / subtile_columns;
    static constexpr int subtiles = Tile::blocks * subtiles_across;
    static_assert(Tile::blocks == 2 && Tile::span >= 4 * subtile_columns);
    static_assert(EF_DOT_COLUMNS == subtile_columns);
    static constexpr bool reuses_registers = true;
    float row_weight; // of one of the warp's 32 rows

    static __device__ __forceinline__ int top_of(const Tile &tile, int subtile) {
        return tile.row + tile.warp_row(subtile / subtiles_across);
    }
    static __device__ __forceinline__ int left_of(const Tile &tile, int subtile) {
        return tile.column + subtile % subtiles_across * subtile_columns;
    }
    static __device__ __forceinline__ Staged staged(const Tile &tile, int subtile, bool values) {
        return {tile, (subtile % 2 * 2 + values) * subtile_columns};
    }

    static __device__ __forceinline__ void request(const Params &gating, const Tile &tile,
                                                   int subtile) {
        const int top = top_of(tile, subtile) + tile.lane / 8, left = left_of(tile, subtile);
        if (left >= tile.shape.n) return;
#pragma unroll
        for (int values = 0; values < 2; values++) {
            const ef_matrix &matrix = values ? gating.value : gating.gate;
            const int row_bytes = int(matrix.row_stride) * sizeof(Element);
            const char *const first = advanced(
                advanced(matrix.data, left + tile.lane % 8 * 8, sizeof(Element)), top, row_bytes);
#pragma unroll
            for (int down = 0; down < EF_SM90_STORE_ROWS; down += 4)
                cp_async(
                    shared_address(tile.staging) +
                        staged(tile, subtile, values).place(tile.lane / 8 + down, tile.lane % 8),
                    advanced(first, down, row_bytes));
        }
    }

    // Groups are padded, so a tile has all its rows or none.
    __device__ __forceinline__ void prepare(const Params &gating, const Tile &tile) {
        if (tile.row >= tile.shape.m) return;
        row_weight = reinterpret_cast<const float *>(
            gating.row_weights.data)[tile.row + tile.warp_row(tile.lane / 16) + tile.lane % 16];
        Staged{tile}.claim();
        request(gating, tile, 0);
        request(gating, tile, 1);
    }

    // The lane's address for ldmatrix and stmatrix, at 16 columns of a subtile.
    static __device__ __forceinline__ uint32_t line_of(const Staged &staged, int across) {
        const Tile &tile = staged.tile;
        return shared_address(tile.staging) +
               staged.place(tile.lane % 16, across / 8 + tile.lane / 16);
    }

    // For 16 columns, whose `sums` are the gradient of hidden before the rows' weights.
    static __device__ __forceinline__ void derive(uint32_t gate_line, uint32_t value_line,
                                                  const float (&weights)[2], const float *sums,
                                                  uint32_t *hidden, float (&dots)[2]) {
        uint32_t gates[4], values[4];
        ldmatrix<false>(gates, gate_line);
        ldmatrix<false>(values, value_line);
#pragma unroll
        for (int word = 0; word < 4; word++) {
            float dgate[2], dvalue[2], weighted[2];
#pragma unroll
            for (int i = 0; i < 2; i++) {
                float active = unpack<Element>(gates[word], i), slope;
                swish(active, slope, active * -log2_e, 1);
                const float value = unpack<Element>(values[word], i), sum = sums[2 * word + i];
                const float weight = weights[word % 2], dhidden = sum * weight;
                dots[word % 2] = fmaf(sum, active * value, dots[word % 2]);
                dgate[i] = dhidden * value * slope;
                dvalue[i] = dhidden * active;
                weighted[i] = active * value * weight;
            }
            gates[word] = pack<Element>(dgate[0], dgate[1]);
            values[word] = pack<Element>(dvalue[0], dvalue[1]);
            hidden[word] = pack<Element>(weighted[0], weighted[1]);
        }
        stmatrix(gate_line, gates);
        stmatrix(value_line, values);
    }

    // The even lanes of a quad sum its upper row, and the odd ones its lower.
    static __device__ __forceinline__ void store_dots(const Params &gating, const Tile &tile,
                                                      int subtile, const float (&dots)[2]) {
        const bool lower = tile.lane % 2;
        float dot =
            (lower ? dots[1] : dots[0]) + __shfl_xor_sync(~0u, lower ? dots[0] : dots[1], 1);
        dot += __shfl_xor_sync(~0u, dot, 2);
        const int row = top_of(tile, subtile) + 8 * lower + tile.lane / 4;
        char *const first =
            advanced(gating.dots.data, row, int(gating.dots.row_stride) * sizeof dot);
        if (tile.lane % 4 < 2 && left_of(tile, subtile) < tile.shape.n)
            reinterpret_cast<float *>(first)[left_of(tile, subtile) / subtile_columns] = dot;
    }

    // Sends `Count` subtiles from the staging memory, from `staged` on, to the places place(i).
    template <int Count, typename Place>
    static __device__ __forceinline__ void send(const Staged &staged, const ef_tma_store &store,
                                                Place place) {
        const uint32_t first = shared_address(staged.tile.staging) + staged.place(0, 0);
        fence_proxy_async();
        __syncwarp();
        if (staged.tile.lane == 0) {
#pragma unroll
            for (int i = 0; i < Count; i++)
                if (place(i).x < staged.tile.shape.n)
                    tma_store(store.map, place(i), first + i * staged_atom_bytes);
            tma_store_commit();
        }
        __syncwarp();
    }

    __device__ __forceinline__ void finish(const Params &gating, const Tile &tile,
                                           typename Tile::Accumulators &accumulators) const {
        if (tile.row >= tile.shape.m) return;
        prefetch_tile(tile, gating.gate);
        prefetch_tile(tile, gating.value);
        uint32_t hidden[Tile::blocks][Tile::registers / 2];
#pragma unroll
        for (int subtile = 0; subtile < subtiles; subtile++) {
            const int block = subtile / subtiles_across;
            const Staged gates = staged(tile, subtile, false), values = staged(tile, subtile, true);
            float weights[2], dots[2] = {};
#pragma unroll
            for (int i = 0; i < 2; i++)
                weights[i] = __shfl_sync(~0u, row_weight, 16 * block + 8 * i + tile.lane / 4);
            gates.await();
#pragma unroll
            for (int across = 0; across < subtile_columns; across += 16) {
                const int column = subtile % subtiles_across * subtile_columns + across;
                derive(line_of(gates, across), line_of(values, across), weights,
                       accumulators[block] + column / 2, hidden[block] + column / 4, dots);
                // By now the previous subtile has probably left.
                if (across == 0 && subtile > 0 && subtile + 1 < subtiles) {
                    gates.claim();
                    request(gating, tile, subtile + 1);
                }
            }
            send<2>(gates, tile.second().store, [&](int i) {
                return int3{left_of(tile, subtile), top_of(tile, subtile), i};
            });
            store_dots(gating, tile, subtile, dots);
        }
#pragma unroll
        for (int block = 0; block < Tile::blocks; block++) {
            const Staged all{tile};
            all.claim();
#pragma unroll
            for (int column = 0; column < Tile::columns; column += 16)
                stmatrix(line_of(all, column), hidden[block] + column / 4);
            if (tile.has_y())
                send<subtiles_across>(all, tile.store, [&](int i) {
                    return int3{left_of(tile, i), tile.row + tile.warp_row(block), 0};
                });
        }
    }
};

#endif
