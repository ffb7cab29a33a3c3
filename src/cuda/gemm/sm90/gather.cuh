// The loader for an A whose sorted rows exist only as indices. Hopper's TMA cannot gather, so all
// the producer's threads copy A by cp.async, while one of them leaves B to a TMA loader.
//
// A stage of A is 128 lines of 128 bytes. In each pass, 8 neighbouring threads copy one line.
#ifndef EF_CUDA_GEMM_SM90_GATHER_CUH
#define EF_CUDA_GEMM_SM90_GATHER_CUH

#include "cuda/common/indices.cuh"
#include "cuda/gemm/sm90/loader.cuh"
#include "cuda/ptx/gather.cuh"

// The sorted rows lie along M, so that a tile needs its indices once. If they lie `AlongK`, each
// row gives a line to both atoms, and each K tile has indices of its own. A line's 8 threads then
// load those of 8 K tiles at once, since a wait for each would slow the pipeline.
template <typename LoaderOfB, bool AlongK> struct GatheringLoader {
    static constexpr int passes = 8, line_threads = 8,
                         pass_lines = warpgroup_threads / line_threads;
    static constexpr int own_rows = AlongK ? EF_SM90_TILE_K / pass_lines : passes;
    const ef_gathered_rows &a;
    LoaderOfB b;
    unsigned warp, line, chunk;
    int sources[own_rows];

    __device__ __forceinline__ GatheringLoader(const ef_tma_loader &params, int width)
        : a(params.gathered), b(params, width), warp(__shfl_sync(~0u, threadIdx.x / 32, 0)),
          line(threadIdx.x / line_threads), chunk(threadIdx.x % line_threads) {}

    // Groups are padded, so either all of a tile's rows have an index or none has.
    __device__ __forceinline__ void find_sources(int first) {
        if (AlongK) first = (first & -line_threads * EF_SM90_TILE_K) + chunk * EF_SM90_TILE_K;
        const int32_t *const indices = a.indices + first + line;
#pragma unroll
        for (int i = 0; i < own_rows; i++)
            sources[i] = first < a.rows ? indices[i * pass_lines] : -1;
    }

    __device__ __forceinline__ void move_to(const WorkTile &work) {
        b.move_to(work);
        find_sources(AlongK ? work.first_k_tile * EF_SM90_TILE_K : work.row);
    }

    // The warps take turns at B, so that none falls behind.
    template <typename Pipeline>
    __device__ __forceinline__ void load(const Pipeline &pipeline, int k) {
        const unsigned k_tile = unsigned(k) / EF_SM90_TILE_K;
        const int column = (AlongK ? b.row : k) + chunk * 8;
        const char *const first = advanced(a.data, column, sizeof(uint16_t));
        const uint32_t target = pipeline.a() + line * 128 + (chunk ^ line) % 8 * 16;
        int rows[own_rows];
#pragma unroll
        for (int i = 0; i < own_rows; i++)
            rows[i] = AlongK ? __shfl_sync(~0u, sources[i], k_tile, line_threads) : sources[i];
        if (AlongK && (k_tile + 1) % line_threads == 0) find_sources(k + EF_SM90_TILE_K);

        mbarrier_wait(pipeline.empty(), pipeline.parity ^ 1);
#pragma unroll
        for (int pass = 0; pass < passes; pass++) {
            const int row = rows[pass % own_rows], across = pass / own_rows * EF_SM90_ATOM;
            cp_async_l2_256b_or_clear(
                target + pass * pass_lines * 128, advanced(first, row, a.row_bytes) + 2 * across,
                row >= 0 && column + across < a.columns && (!AlongK || k < a.rows));
        }
        cp_async_mbarrier_arrive(pipeline.full());
        if (k_tile % 4 == warp && elect_sync()) b.load(pipeline, k);
        __syncwarp();
    }
};

#endif
