// A consumer's main loop: the wgmmas of one tile, over the K tiles that the pipeline delivers.
#ifndef EF_CUDA_GEMM_SM90_MMA_CUH
#define EF_CUDA_GEMM_SM90_MMA_CUH

#include <type_traits>

#include "cuda/gemm/sm90/pipeline.cuh"
#include "cuda/ptx/wgmma.cuh"

// Named barriers: one for the whole CTA, and one for each consumer's turn in ping-pong.
enum { start_barrier = 0, turn_barrier = 1 };
static_assert(turn_barrier + 2 <= epilogue_barrier);

template <typename Storage> struct WgmmaLoop {
    using Config = typename Storage::Config;
    using Tile = typename Config::Tile;
    const ef_wgmma_params &params;
    const Tile &tile;
    Pipeline<Storage> start; // at the tile's first K tile
    int k_tiles;
    bool passes_turn; // to the other consumer, once the last wgmma is issued
    typename Tile::Accumulators &accumulators;

    __device__ __forceinline__ void store_a_sums(float (&sums)[Tile::blocks][4]) const {
        const int64_t part = int64_t(tile.batch) * tile.shape.n_tiles + tile.n_tile;
        float *const partials = params.a_sums.partials + part * params.a_sums.stride;
#pragma unroll
        for (int index = 0; index < 2 * Tile::blocks; index++) {
            pin(sums[index / 2]);
            const int row = tile.row + tile.thread_row(index);
            if (tile.lane % 4 == 0 && row < tile.shape.m)
                partials[row] = sums[index / 2][index % 2 * 2];
        }
    }

    // A stage is released one K tile late, so that the tensor cores always have work queued.
    template <typename Element, bool MMajorA, bool NMajorB, bool SumsA, int Width = Tile::columns>
    __device__ __forceinline__ void loop() const {
        Pipeline<Storage> pipeline = start;
        const auto release = [&](uint32_t empty) {
            if (tile.lane < params.cluster_m)
                mbarrier_arrive_remote(empty, cluster_ctarank() ^ tile.lane);
        };
        const uint32_t own_rows = Config::cooperative ? tile.group * atom_bytes : 0;
        uint32_t previous = 0;
        float sums[Tile::blocks][4] = {};
        int k_tile = 0, next_summed = tile.n_tile;
        if constexpr (SumsA) {
            for (auto &block : sums) pin(block);
        }
        // Were there a way around the loop, ptxas would serialise the wgmmas in it.
#pragma unroll 1
        do {
            const uint64_t a = describe<MMajorA>(pipeline.a() + own_rows);
            const uint64_t b = describe<NMajorB>(pipeline.b());
            mbarrier_wait(pipeline.full(), pipeline.parity);
            if (SumsA && k_tile == next_summed) {
                wgmma_fence();
                next_summed += tile.shape.n_tiles;
#pragma unroll
                for (int k = 0; k < 4; k++)
#pragma unroll
                    for (int block = 0; block < Tile::blocks; block++)
                        wgmma_with_vector<Element, MMajorA>(
                            sums[block], a + (block * atom_bytes + k * depth_bytes<MMajorA>) / 16,
                            shared_address(pipeline.shared.sum_weights[pipeline.stage] + 16 * k));
            }
            wgmma_fence();
#pragma unroll
            for (int k = 0; k < 4; k++)
#pragma unroll
                for (int block = 0; block < Tile::blocks; block++)
                    wgmma<Element, MMajorA, NMajorB>(
                        reinterpret_cast<float(&)[Width / 2]>(accumulators[block]),
                        a + (block * atom_bytes + k * depth_bytes<MMajorA>) / 16,
                        b + k * depth_bytes<NMajorB> / 16, k_tile > 0 || k > 0);
            wgmma_commit();
            wgmma_wait<1>();
            if (k_tile > 0) release(previous);
            previous = pipeline.empty();
            pipeline.advance();
        } while (++k_tile < k_tiles);
        if (passes_turn) bar_arrive(turn_barrier + 1 - tile.group, 2 * warpgroup_threads);
        wgmma_wait<0>();
        release(previous);
#pragma unroll
        for (int block = 0; block < Tile::blocks; block++)
            pin(reinterpret_cast<float(&)[Width / 2]>(accumulators[block]));
        if constexpr (SumsA) store_a_sums(sums);
    }

    // A binary search for the copy of the loop with the tile's N, which is from Least to Most.
    template <typename Element, int Least, int Most>
    __device__ __forceinline__ void loop_for_width() const {
        constexpr int unit = EF_SM90_TILE_N_UNIT, middle = (Least + Most) / 2 / unit * unit;
        if constexpr (Least == Most)
            loop<Element, false, false, false, Least>();
        else if (tile.shape.tile_n <= middle)
            loop_for_width<Element, Least, middle>();
        else
            loop_for_width<Element, middle + unit, Most>();
    }

    // The dtype, the layouts and N are immediates of the instruction. But the loop is so small
    // beside an epilogue that choosing among its copies at run time is far cheaper than a kernel
    // for each.
    template <typename Element> __device__ __forceinline__ void run() const {
        if constexpr (std::is_same_v<Element, EitherElement>) {
            if (tile.shape.dtype == EF_BF16)
                run<__nv_bfloat16>();
            else
                run<__half>();
        } else if (Config::a_sums && params.a_sums.partials) {
            loop<Element, true, true, Config::a_sums>();
        } else if (params.m_major_a) {
            if (params.n_major_b)
                loop<Element, true, true, false>();
            else
                loop<Element, true, false, false>();
        } else if (params.n_major_b) {
            loop<Element, false, true, false>();
        } else {
            loop_for_width<Element, Config::least_tile_n, Config::tile_n>();
        }
    }
};

#endif
