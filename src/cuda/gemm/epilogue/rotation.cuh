// RoPE on the queries and keys of a QKV GEMM, after an optional RMSNorm of each head. A tile has
// whole heads, and columns j and j + head_dim / 2 belong to the same thread, so only the sum of a
// head's squares crosses lanes. Tiles of values are stored as they are.
#ifndef EF_CUDA_GEMM_EPILOGUE_ROTATION_CUH
#define EF_CUDA_GEMM_EPILOGUE_ROTATION_CUH

#include "cuda/common/reduce.cuh"
#include "cuda/gemm/epilogue/staged_rows.cuh"
#include "cuda/gemm/epilogue/vectors.cuh"

template <typename Tile, typename Element> struct RotationEpilogue : Vectors<Tile, 2> {
    using Params = ef_rotation_params;
    using Table = StagedRows<Tile::columns, Tile>;
    using Block = float[Tile::registers];
    static_assert(Tile::columns == EF_ROTATED_TILE_N && Tile::columns == Tile::threads);
    static_assert(Tile::span >= 2 * Tile::columns, "both tables are staged at once");

    static __device__ __forceinline__ void request_tables(const Params &params, const Tile &tile,
                                                          int block) {
        const int top = tile.row + tile.warp_row(block);
        uint32_t sequence = top;
        const int token = take_remainder(sequence, params.tokens);
        const int left = int(params.tokens.value) - token; // the rest are in the next sequence
        const auto request = [&](Table staged, const ef_matrix &table) {
            const int64_t first = sequence * table.batch_stride + token * table.row_stride,
                          jump = table.batch_stride - params.tokens.value * table.row_stride;
            staged.request(table, top, params.head_dim, [&](int down) {
                return first + down * table.row_stride + (down < left ? 0 : jump);
            });
        };
        Table{tile}.claim();
        request({tile}, params.cos);
        request({tile, Tile::columns}, params.sin);
    }

    __device__ __forceinline__ void prepare(const Params &params, const Tile &tile) {
        const ef_matrix *const vectors = params.logits.vectors;
        const int own = this->place(tile, 0);
        const bool rotates = tile.column < params.first_value;
        this->elements[EF_COLUMN_BIAS][0].load(
            vectors[EF_COLUMN_BIAS], (tile.column + own) * vectors[EF_COLUMN_BIAS].column_stride,
            vectors[EF_COLUMN_BIAS].dtype && tile.column + own < tile.shape.n);
        this->elements[EF_COLUMN_GAIN][0].load(
            tile.column < params.first_key ? vectors[EF_COLUMN_GAIN] : params.key_gain,
            own & params.head_dim - 1, rotates && params.key_gain.dtype);
        if (rotates) request_tables(params, tile, 0);
    }

    // A thread has two rows. Its accumulators for them alternate in pairs.
    template <int HeadDim>
    static __device__ __forceinline__ void normalize(const Params &params, const Tile &tile,
                                                     const Block &sums, Block &heads) {
#pragma unroll
        for (int first = 0; first < Tile::registers; first += HeadDim / 2) {
            float rates[2] = {};
#pragma unroll
            for (int i = first; i < first + HeadDim / 2; i++)
                rates[i / 2 % 2] = fmaf(sums[i], sums[i], rates[i / 2 % 2]);
#pragma unroll
            for (float &rate : rates) rate = rsqrtf(sum_lanes<4>(rate) / HeadDim + params.epsilon);
#pragma unroll
            for (int i = first; i < first + HeadDim / 2; i++)
                heads[i] = sums[i] * rates[i / 2 % 2] *
                           (Vectors<Tile, 2>::at_column(tile, EF_COLUMN_GAIN, i / 4 * 8 + i % 2) +
                            params.gain_offset);
        }
    }

    template <int HeadDim>
    static __device__ __forceinline__ void rotate(const Tile &tile, Block &heads) {
        const Table cos_table{tile}, sin_table{tile, Tile::columns};
        cos_table.await();
#pragma unroll
        for (int across = 0; across < HeadDim / 2; across += 16) {
            float cos[2][8], sin[2][8];
#pragma unroll
            for (int half = 0; half < 2; half++) {
                cos_table.template read<Element>(across + half * HeadDim / 2, cos[half]);
                sin_table.template read<Element>(across + half * HeadDim / 2, sin[half]);
            }
#pragma unroll
            for (int first = 0; first < Tile::registers; first += HeadDim / 2)
#pragma unroll
                for (int i = 0; i < 8; i++) {
                    float &low = heads[first + across / 2 + i], &high = (&low)[HeadDim / 4];
                    const float turned = fmaf(low, cos[0][i], high * -sin[0][i]);
                    high = fmaf(high, cos[1][i], low * sin[1][i]);
                    low = turned;
                }
        }
    }

    static __device__ __forceinline__ void store(const Tile &tile, int block, const Block &values) {
        store_span<Element, Tile::columns>(tile, values, tile.row + tile.warp_row(block),
                                           tile.column);
        __syncwarp();
    }

    template <int HeadDim>
    static __device__ __forceinline__ void finish_heads(const Params &params, const Tile &tile,
                                                        typename Tile::Accumulators &accumulators) {
#pragma unroll
        for (int block = 0; block < Tile::blocks; block++) {
            Block heads;
            if (params.key_gain.dtype) {
                normalize<HeadDim>(params, tile, accumulators[block], heads);
            } else {
#pragma unroll
                for (int i = 0; i < Tile::registers; i++) heads[i] = accumulators[block][i];
            }
            if (block > 0) request_tables(params, tile, block);
            rotate<HeadDim>(tile, heads);
            if (tile.has_second()) {
                store(tile, block, accumulators[block]);
                store(tile.template second<Tile::columns>(), block, heads);
            } else {
                store(tile, block, heads);
            }
        }
    }

    __device__ __forceinline__ void finish(const Params &params, const Tile &tile,
                                           typename Tile::Accumulators &accumulators) const {
        if (params.logits.vectors[EF_COLUMN_BIAS].dtype || params.logits.scale != 1)
            this->form_logits(params.logits, tile, accumulators);
        else if (params.key_gain.dtype && tile.column < params.first_value)
            this->stage(params.logits, tile);
        if (tile.column >= params.first_value) {
#pragma unroll
            for (int block = 0; block < Tile::blocks; block++)
                store(tile, block, accumulators[block]);
        } else if (params.head_dim == Tile::columns) {
            finish_heads<Tile::columns>(params, tile, accumulators);
        } else {
            finish_heads<Tile::columns / 2>(params, tile, accumulators);
        }
    }
};

#endif
