// The main loop: every warp multiplies with mma.sync, and between those it asks for later K tiles.
#ifndef EF_CUDA_GEMM_SM80_MMA_CUH
#define EF_CUDA_GEMM_SM80_MMA_CUH

#include <type_traits>

#include "cuda/gemm/epilogue/tile.cuh"
#include "cuda/gemm/sm80/stage.cuh"

// The warps form a grid, and are dealt the tile's fragments of 16 x 16 in turn along N. In a low
// tile each has all the rows. In a high one it has two fragments of every 64 rows: first the one
// that the epilogue wants in it, and then its neighbour's.
template <typename Config>
using WarpSums = float[Config::row_fragments][8 * Config::column_fragments];

// A step multiplies one fragment of B by all of the warp's fragments of A. Fragments are loaded a
// few steps ahead, also across the end of a K tile, so warps have work on both sides of the
// barrier.
template <typename Config, typename LayoutA, typename LayoutB> struct MmaLoop {
    static constexpr int columns = Config::column_fragments, slices = Config::tile_k / 16;
    static constexpr int steps = slices * columns, ahead = columns / 2, stages = Config::stages;
    // The lane's lines of the warp's first fragments, in the first stage.
    uint32_t a_lanes[2], b_lane;
    uint32_t a[slices][Config::row_fragments][4], b[steps][4]; // of which only a few are live

    // mma.sync wants the quarters of A's fragment down and then along K, and B's the other way.
    __device__ __forceinline__ explicit MmaLoop(uint32_t first_stage) {
        const unsigned thread = fresh_thread(), warp = thread / 32 % 4;
        const unsigned line = thread % 8, minor = thread / 8 % 2 * 8, major = thread / 16 % 2 * 8;
        const unsigned column = warp % Config::warps_n * 16;
#pragma unroll
        for (unsigned i = 0; i < 2; i++) {
            const unsigned row = 16 * (Config::is_low ? i : warp ^ i) + minor;
            a_lanes[i] = first_stage + (LayoutA::mn_major ? LayoutA::offset(row, major + line)
                                                          : LayoutA::offset(row + line, major));
        }
        b_lane = first_stage + Config::a_bytes +
                 (LayoutB::mn_major ? LayoutB::offset(column + major, minor + line)
                                    : LayoutB::offset(column + major + line, minor));
    }

    __device__ __forceinline__ void load_fragments(uint32_t stage, int step) {
        const int slice = step / columns, column = step % columns;
#pragma unroll
        for (int i = 0; column == 0 && i < Config::row_fragments; i++)
            ldmatrix<LayoutA::mn_major>(
                a[slice][i], stage + LayoutA::moved(a_lanes[i % 2], i / 2 * 64, 16 * slice));
        ldmatrix<LayoutB::mn_major>(
            b[step], stage + LayoutB::moved(b_lane, 16 * Config::warps_n * column, 16 * slice));
    }

    // Until the next K tile has arrived, and no warp reads the current one.
    static __device__ __forceinline__ void wait_for_stage() {
        cp_async_wait_group<Config::stages - 2>();
        __syncthreads();
    }

    // Multiplies the K tiles in the stages from `Stage` on, as far as there are `k_tiles` from the
    // first stage on. Meanwhile it refills the stage before. It does so at once, since a cp.async
    // that follows an ldmatrix must wait for it; but not right after the barrier, where ldmatrix
    // would wait in turn.
    template <typename Element, int Stage, typename Loader>
    __device__ __forceinline__ void round(Loader &loader, int k_tiles, WarpSums<Config> &sums) {
        const auto later = [](int by) { return (Stage + by) % stages * Config::stage_bytes; };
#pragma unroll
        for (int step = 0; step < steps; step++) {
            if (step + ahead == steps) wait_for_stage();
            load_fragments(later((step + ahead) / steps), (step + ahead) % steps);
#pragma unroll
            for (int i = 0; i < Config::row_fragments; i++)
                mma_sync<Element>(sums[i] + step % columns * 8, a[step / columns][i], b[step]);
            if (step == 0)
                loader.template copy_next<Stage, stages>(later(stages - 1),
                                                         Stage + stages <= k_tiles);
        }
        if constexpr (Stage + 1 < stages)
            if (Stage + 1 < k_tiles) round<Element, Stage + 1>(loader, k_tiles, sums);
    }

    // Unrolled over the stages, which makes most addresses immediates.
    template <typename Element, typename Loader>
    __device__ __forceinline__ void loop(Loader &loader, int k_tiles, WarpSums<Config> &sums) {
#pragma unroll 1
        do round<Element, 0>(loader, k_tiles, sums);
        while ((k_tiles -= stages) > 0);
    }

    // Adds `k_tiles` K tiles to the sums. The loader has asked for the first. At the end, the
    // stages are free for any use.
    template <typename Element, typename Loader>
    __device__ __forceinline__ void run(Loader &loader, int k_tiles, ef_dtype dtype,
                                        WarpSums<Config> &sums) {
#pragma unroll 1
        for (int stage = 1; stage < Config::stages - 1; stage++)
            loader.template copy_next<0, 1>(stage * Config::stage_bytes, stage < k_tiles);
        wait_for_stage();
#pragma unroll
        for (int step = 0; step < ahead; step++) load_fragments(0, step);
        if constexpr (!std::is_same_v<Element, EitherElement>)
            loop<Element>(loader, k_tiles, sums);
        else if (dtype == EF_BF16)
            loop<__nv_bfloat16>(loader, k_tiles, sums);
        else
            loop<__half>(loader, k_tiles, sums);
        __syncthreads();
    }
};

// Epilogues want whole rows in a warp, so sums pass through shared memory. In a high tile, two
// neighbours exchange their halves of each other's rows.
template <typename Config>
__device__ __forceinline__ void exchange_rows(const WarpSums<Config> &sums, float4 *shared,
                                              typename Config::Tile::Accumulators &accumulators) {
    static_assert(Config::warps_n == 2);
    constexpr int blocks = Config::Tile::blocks, quads = 2 * Config::column_fragments;
    const unsigned thread = fresh_thread();
    const auto slot = [&](unsigned owner, int block, int quad) -> float4 & {
        return shared[(block * quads + quad) * EF_SM80_THREADS + owner];
    };
#pragma unroll
    for (int i = 0; i < blocks * quads; i++) {
        const float *const four = sums[i / quads * 2 + 1] + i % quads * 4;
        slot(thread ^ 32, i / quads, i % quads) = {four[0], four[1], four[2], four[3]};
    }
    __syncthreads();
    const bool is_right = thread & 32;
#pragma unroll
    for (int i = 0; i < blocks * quads; i++) {
        const int block = i / quads, quad = i % quads;
        const float4 four = slot(thread, block, quad);
        const float given[] = {four.x, four.y, four.z, four.w}, *const kept =
                                                                    sums[2 * block] + 4 * quad;
        float *const left = accumulators[block] + quad / 2 * 16 + quad % 2 * 4;
#pragma unroll
        for (int j = 0; j < 4; j++) {
            left[j] = is_right ? given[j] : kept[j];
            left[j + 8] = is_right ? kept[j] : given[j];
        }
    }
    __syncthreads();
}

// In a low tile all sums move. Warps that get no rows are left with anything.
template <typename Config>
__device__ __forceinline__ void gather_rows(const WarpSums<Config> &sums, float4 *shared,
                                            typename Config::Tile::Accumulators &accumulators) {
    static_assert(Config::warps_m == 1 && Config::Tile::blocks == 1);
    constexpr int groups = Config::tile_n / 8; // of columns, in each of which a lane has four sums
    const unsigned thread = fresh_thread(), warp = thread / 32 % 4;
    const auto slot = [&](int owner, int group) -> float4 & {
        return shared[(owner * groups + group) * 32 + thread % 32];
    };
#pragma unroll
    for (int i = 0; i < Config::row_fragments; i++)
#pragma unroll
        for (int j = 0; j < 2 * Config::column_fragments; j++) {
            const float *const four = sums[i] + 4 * j;
            slot(i, (j / 2 * Config::warps_n + warp) * 2 + j % 2) = {four[0], four[1], four[2],
                                                                     four[3]};
        }
    __syncthreads();
#pragma unroll
    for (int group = 0; group < groups; group++) {
        const float4 four = slot(warp, group);
        float *const own = accumulators[0] + 4 * group;
        own[0] = four.x, own[1] = four.y, own[2] = four.z, own[3] = four.w;
    }
    __syncthreads();
}

#endif
