// dt = dz b and db = dz^T t from one reading of dz, on mma.sync.
//
// A CTA walks down a strip of dz, and each stage of its pipeline holds one of the strip's tiles.
// For dt a warp has 16 rows of each tile, and stores their sums at the strip's end. For db it has
// 32 columns of each, whose sums stay in its registers to the last row.
#include "cuda/common/pointwise.cuh"
#include "cuda/gemm/adapter_parameters.h"
#include "cuda/ptx/sm80.cuh"

constexpr int tile_m = EF_ADAPTER_TILE_M, tile_n = EF_ADAPTER_TILE_N, stages = EF_ADAPTER_STAGES;
constexpr int threads = EF_ADAPTER_THREADS;

// Rows of `Chunks` runs of 8 elements. The XOR spreads those of a column over the banks.
template <int Rows, int Chunks> struct SharedTile {
    uint4 chunks[Rows][Chunks];

    __device__ __forceinline__ uint4 *at(unsigned row, unsigned chunk) {
        return &chunks[row][chunk ^ (Chunks == 2 ? row / 4 % 2 : row % 8)];
    }

    // The matrix's part from (top, left) on, with zeros past its `rows` and `columns`.
    __device__ __forceinline__ void request(const ef_matrix &matrix, int top, int left, int rows,
                                            int columns) {
        constexpr int step = threads / Chunks;
        const int row = threadIdx.x / Chunks, chunk = threadIdx.x % Chunks;
        const char *source = matrix.data + ((top + row) * matrix.row_stride + left + 8 * chunk) * 2;
        const int rows_left = left + 8 * chunk < columns ? rows - top - row : 0;
#pragma unroll
        for (int down = 0; down < Rows; down += step, source += step * matrix.row_stride * 2)
            cp_async_zfill(shared_address(at(row + down, chunk)), source, down < rows_left);
    }

    template <bool Transposed>
    __device__ __forceinline__ void load(uint32_t (&words)[4], int row, int chunk) {
        ldmatrix<Transposed>(words, shared_address(at(row, chunk)));
    }
};

struct AdapterStorage {
    SharedTile<tile_m, tile_n / 8> dz[stages];
    SharedTile<tile_m, 2> t[2];
    SharedTile<EF_ADAPTER_STRIP, 2> b;
};
static_assert(sizeof(AdapterStorage) == EF_ADAPTER_SHARED_BYTES && EF_ADAPTER_RANK == 16);

template <typename Element>
__device__ __forceinline__ void stage_b(const ef_adapter_params &p, AdapterStorage &shared,
                                        int left) {
    constexpr int rows = 2 * EF_ADAPTER_STRIP / threads, step = threads / 2;
    const int row = threadIdx.x / 2, chunk = threadIdx.x % 2;
    const int own_rows = 8 * chunk < p.rank ? (p.outputs - left - row + step - 1) / step : 0;
    Fragment<float, rows, 8> values;
    if (own_rows > 0) load_fragment(p.b, {0, left + row, 8 * chunk, step, own_rows, 8}, values);
#pragma unroll
    for (int i = 0; i < rows; i++) {
        const auto pair = [&](int j) {
            return i < own_rows
                       ? pack<Element>(values.at[i][j] * p.b_scale, values.at[i][j + 1] * p.b_scale)
                       : 0;
        };
        *shared.b.at(row + i * step, chunk) = {pair(0), pair(2), pair(4), pair(6)};
    }
}

// A warp's 16 x 16 sums, from row `top` on.
__device__ __forceinline__ void store_sums(const ef_matrix &partials, int part, int top, int rows,
                                           int rank, const float (&sums)[8]) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
        const int row = top + lane / 4 + i / 2 % 2 * 8, column = i / 4 * 8 + lane % 4 * 2;
        if (row < rows && column < rank)
            *reinterpret_cast<float2 *>(reinterpret_cast<float *>(partials.data) +
                                        part * partials.batch_stride + row * partials.row_stride +
                                        column) = {sums[i], sums[i + 1]};
    }
}

template <typename Element> __device__ __forceinline__ void run(const ef_adapter_params &p) {
    extern __shared__ __align__(128) char dynamic_shared[];
    AdapterStorage &shared = *reinterpret_cast<AdapterStorage *>(dynamic_shared);
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const int strip = blockIdx.x % p.strips, band = blockIdx.x / p.strips;
    const int left = strip * EF_ADAPTER_STRIP, first = band * p.band_rows,
              end = min(first + p.band_rows, p.rows);
    const auto request = [&](int top, int stage) {
        if (stage == 0) shared.t[top / tile_m % 2].request(p.t, top, 0, end, p.rank);
        shared.dz[stage].request(p.dz, top, left + stage * tile_n, end, p.outputs);
        cp_async_commit();
    };
    griddepcontrol_launch_and_wait();
#pragma unroll
    for (int stage = 0; stage < stages - 1; stage++) request(first, stage);
    stage_b<Element>(p, shared, left);

    float db[stages][2][8] = {};
#pragma unroll 1
    for (int top = first; top < end; top += tile_m) {
        float dt[8] = {};
#pragma unroll
        for (int stage = 0; stage < stages; stage++) {
            cp_async_wait_group<stages - 2>();
            __syncthreads(); // this tile has arrived, and all have finished with the one before
            request(stage == 0 ? top : top + tile_m, (stage + stages - 1) % stages);
            uint32_t a[4], b[4];
#pragma unroll
            for (int k = 0; k < tile_n; k += 16) {
                shared.dz[stage].load<false>(a, 16 * warp + lane % 16, k / 8 + lane / 16);
                shared.b.load<true>(b, stage * tile_n + k + lane % 16, lane / 16);
                mma_sync<Element>(dt, a, b);
            }
#pragma unroll
            for (int k = 0; k < tile_m; k += 16) {
                shared.t[top / tile_m % 2].load<true>(b, k + lane % 16, lane / 16);
#pragma unroll
                for (int i = 0; i < 2; i++) {
                    shared.dz[stage].load<true>(a, k + lane % 8 + lane / 16 * 8,
                                                4 * warp + 2 * i + lane / 8 % 2);
                    mma_sync<Element>(db[stage][i], a, b);
                }
            }
        }
        store_sums(p.dt, strip, top + 16 * warp, end, p.rank, dt);
    }
#pragma unroll
    for (int i = 0; i < 2 * stages; i++)
        store_sums(p.db, band, left + i / 2 * tile_n + 32 * warp + i % 2 * 16, p.outputs, p.rank,
                   db[i / 2][i % 2]);
    cp_async_wait_all(); // the zeros past the end
}

extern "C" __global__ void __launch_bounds__(threads)
    ef_adapter_gradient_bf16(const __grid_constant__ ef_adapter_params p) {
    run<__nv_bfloat16>(p);
}

extern "C" __global__ void __launch_bounds__(threads)
    ef_adapter_gradient_f16(const __grid_constant__ ef_adapter_params p) {
    run<__half>(p);
}
