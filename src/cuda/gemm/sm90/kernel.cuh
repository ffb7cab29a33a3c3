// Hopper's GEMM kernel: scheduler x loader x MMA x epilogue. It is persistent and warp-specialised.
// A producer warpgroup fills a pipeline of stages, and two consumer warpgroups multiply from it and
// run the epilogue on what they have accumulated.
#ifndef EF_CUDA_GEMM_SM90_KERNEL_CUH
#define EF_CUDA_GEMM_SM90_KERNEL_CUH

#include "cuda/gemm/sm90/gather.cuh"
#include "cuda/gemm/sm90/mma.cuh"

// Cluster split-K. Each CTA has multiplied a range of K. The rows of warp w belong to the CTA of
// rank w % cluster_k, which adds the others' partial sums to its own in the order of their ranks.
// They arrive behind its last stage. Returns whether the warp now has rows to finish.
template <int Registers, typename Storage, typename Tile>
__device__ __forceinline__ bool reduce_in_cluster(const ef_sm90_params &params, Storage &shared,
                                                  const Tile &tile, int warp,
                                                  float (&sums)[Registers]) {
    if (tile.row + tile.warp_row(0) >= params.shape.m) return false;
    const int ctas = params.schedule.cluster_k, rank = cluster_ctarank(), owner = warp % ctas;
    const int registers = params.shape.tile_n / 2, partial_bytes = registers * 128;
    const uint32_t arrived = shared_address(&shared.partials_arrived[warp]);
    const char *partial = shared.operands +
                          params.loader.stages * (params.loader.a.bytes + params.loader.b.bytes) +
                          warp / ctas * (ctas - 1) * partial_bytes + 16 * tile.lane;
    if (rank != owner) {
        const uint32_t target = shared_address(partial) + (rank - (rank > owner)) * partial_bytes;
#pragma unroll
        for (int i = 0; i < Registers; i += 4) {
            if (i % 8 == 0 && i >= registers) break;
            st_async_v4(target + i * 128, sums + i, arrived, owner);
        }
        return false;
    }
    if (tile.lane == 0) mbarrier_arrive_expect_tx(arrived, (ctas - 1) * partial_bytes);
    mbarrier_wait(arrived, 0);
#pragma unroll 1
    for (int other = 1; other < ctas; other++, partial += partial_bytes)
#pragma unroll
        for (int i = 0; i < Registers; i += 4) {
            if (i % 16 == 0 && i >= registers) break;
            const float4 four = *reinterpret_cast<const float4 *>(partial + i * 128);
            sums[i] += four.x, sums[i + 1] += four.y, sums[i + 2] += four.z, sums[i + 3] += four.w;
        }
    return true;
}

template <typename Config, typename Scheduler, typename Loader, typename Element, typename Epilogue>
struct GemmKernel {
    using Tile = typename Config::Tile;
    using Storage = SharedStorage<Config, Epilogue::vector_count>;
    using EpilogueParams = typename Epilogue::Params;
    static_assert(sizeof(Storage) <= EF_HOPPER_SHARED_BYTES);

    // For one thread of each producer warp, or for all as warp 0 if they gather.
    template <typename AnyLoader>
    static __device__ __forceinline__ void produce(const ef_sm90_params &params,
                                                   Scheduler scheduler, Storage &shared, int warp) {
        AnyLoader loader(params.loader, Tile::width_of(params.shape));
        Pipeline<Storage> pipeline{params.loader, shared};
        for (scheduler.start(); scheduler.has_tile(); scheduler.advance()) {
            const WorkTile work = scheduler.tile();
            loader.move_to(work);
#pragma unroll 1
            for (int k_tile = work.first_k_tile; k_tile < work.first_k_tile + work.k_tiles;
                 k_tile++, pipeline.advance())
                if (pipeline.stage % Config::producer_warps == warp)
                    loader.load(pipeline, scheduler.k_of(k_tile));
        }
        // The CTA must outlive the last arrivals of its partner's consumers at its barriers.
#pragma unroll 1
        for (int i = 0; i < (params.schedule.cluster_m - 1) * pipeline.stages();
             i++, pipeline.advance())
            if (pipeline.stage % Config::producer_warps == warp)
                mbarrier_wait(pipeline.empty(), pipeline.parity ^ 1);
    }

    static __device__ __forceinline__ void gather(const ef_sm90_params &params,
                                                  const Scheduler &scheduler, Storage &shared) {
        if constexpr (Config::gathers) {
            static_assert(Config::tile_m == 128 && Config::producer_warps == 1);
            produce<GatheringLoader<Loader, Config::groups_k>>(params, scheduler, shared, 0);
            cp_async_wait_all();
        }
    }

    static __device__ __forceinline__ void consume(const ef_sm90_params &params,
                                                   const EpilogueParams &epilogue_params,
                                                   Scheduler scheduler, Storage &shared, int warp) {
        constexpr bool ping_pong = !Config::cooperative;
        Tile tile{params.shape, params.stores[0]};
        tile.group = warp / 4;
        tile.warp = warp % 4;
        tile.staging = shared.staging[warp];
        tile.vectors = shared.vectors[tile.group];

        // In ping-pong, each consumer skips the other's tiles, and their stages in the pipeline.
        Pipeline<Storage> pipeline{params.loader, shared};
        const int first = ping_pong ? tile.group : 0;
        if (first) pipeline.skip(scheduler.first_k_tiles());
        for (scheduler.start(first); scheduler.has_tile();
             pipeline.skip(scheduler.advance(ping_pong ? 2 : 1))) {
            const WorkTile work = scheduler.tile();
            tile.batch = work.batch;
            tile.row = work.row + (ping_pong ? 0 : 64 * tile.group);
            tile.n_tile = work.n_tile;
            tile.column = work.n_tile * tile.width();
            tile.lane = fresh_lane();

            Epilogue epilogue;
            epilogue.prepare(epilogue_params, tile);
            // The first wgmma ignores them, but ptxas would keep the last tile's for it.
            typename Tile::Accumulators accumulators;
            if constexpr (Epilogue::reuses_registers) {
                for_each(accumulators, [](float &sum, int, int) { sum = 0; });
                for (auto &block : accumulators) pin(block);
            }
            // Waiting for the turn also keeps this consumer within one lap of the barriers' parity.
            if (ping_pong && scheduler.has_previous())
                bar_sync(turn_barrier + tile.group, 2 * warpgroup_threads);
            const bool passes_turn = ping_pong && scheduler.has_next();
            WgmmaLoop<Storage>{params.mma, tile, pipeline, work.k_tiles, passes_turn, accumulators}
                .template run<Element>();
            tile.lane = fresh_lane();
            // A warp that is left without rows still helps to share the bias.
            if constexpr (Config::split_k && Tile::blocks == 1)
                if (params.schedule.cluster_k > 1 &&
                    !reduce_in_cluster(params, shared, tile, warp, accumulators[0]))
                    tile.row = params.shape.m;
            epilogue.finish(epilogue_params, tile, accumulators);
        }
        tma_store_wait_read();
    }

    static __device__ __forceinline__ void run(const ef_sm90_params &params,
                                               const EpilogueParams &epilogue_params) {
        extern __shared__ __align__(1024) char dynamic_shared[];
        Storage &shared = *reinterpret_cast<Storage *>(dynamic_shared);

        // The shuffle tells the compiler that all that follows from the warp's index is uniform.
        const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
        const bool in_cluster = params.schedule.cluster_m > 1 || params.schedule.cluster_k > 1;
        // A short GEMM is mostly the wait for its first stage. So the producer waits for no other
        // warp of the CTA, and in this order of the branches its code comes first.
        if (warp >= 4) {
            if (warp == 4 && elect_sync()) {
                Loader::prefetch_maps(params.loader);
                Tile::Store::prefetch_maps(params.stores[0], params.shape);
            }
            if (Config::a_sums && warp / 2 == 3 && params.mma.a_sums.partials &&
                !params.loader.has_sum_weights) {
                const uint16_t one = params.shape.dtype == EF_BF16 ? 0x3f80 : 0x3c00;
                for (auto &weights : shared.sum_weights)
                    weights[threadIdx.x % EF_SM90_TILE_K] = one;
                fence_proxy_async();
            }
            bar_sync(start_barrier, EF_SM90_THREADS);
            if (in_cluster) barrier_cluster_sync();
            setmaxnreg_inc<Config::consumer_registers>();
            griddepcontrol_launch_and_wait();
            consume(params, epilogue_params, Scheduler(params.shape, params.schedule), shared,
                    warp - 4);
        } else {
            const bool gathers = Config::gathers && params.loader.gathered.indices;
            if (elect_sync())
                shared.init_barriers(params.schedule, warp, gathers ? warpgroup_threads : 0);
            __syncwarp(); // the next election may choose another lane
            if (gathers)
                bar_sync(start_barrier, EF_SM90_THREADS);
            else
                bar_arrive(start_barrier, EF_SM90_THREADS);
            if (in_cluster) barrier_cluster_sync();
            setmaxnreg_dec<Config::producer_registers>();
            griddepcontrol_launch_and_wait();
            const Scheduler scheduler(params.shape, params.schedule);
            if (gathers)
                gather(params, scheduler, shared);
            else if (warp < Config::producer_warps && elect_sync())
                produce<Loader>(params, scheduler, shared, warp);
        }
    }
};

struct ClusterGrid {
    static __device__ __forceinline__ int cluster() { return cluster_index(); }
    static __device__ __forceinline__ int clusters() { return cluster_count(); }
    static __device__ __forceinline__ int rank() { return cluster_ctarank(); }
};

template <typename Config, typename Element, template <typename, typename> typename Epilogue>
using WgmmaGemm =
    GemmKernel<Config,
               std::conditional_t<
                   Config::groups,
                   GroupedScheduler<Config::tile_m, EF_SM90_TILE_K, Config::groups_k, ClusterGrid>,
                   DenseScheduler<Config::tile_m, EF_SM90_TILE_K, Config::split_k, ClusterGrid>>,
               std::conditional_t<Config::paired_b, PairedTmaLoader<Config>, TmaLoader<Config>>,
               Element, Epilogue<typename Config::Tile, Element>>;

// A file names its epilogue `Epilogue`, and applies one of the last four macros to its tiles. The
// host finds a kernel by the name wgmma_EPILOGUE_MxN or wgmma_grouped_EPILOGUE_MxN, and then _bf16
// or _f16.
#define EF_SM90_KERNEL(prefix, features_of, suffix, Element, kind, m, n)                           \
    extern "C" __global__ void __launch_bounds__(EF_SM90_THREADS, 1)                               \
        prefix##kind##_##m##x##n##suffix(const __grid_constant__ ef_sm90_params params) {          \
        using Config = GemmConfig<m, n, features_of(EF_EPILOGUE_##kind)>;                          \
        WgmmaGemm<Config, Element, Epilogue>::run(params, params.epilogue.kind);                   \
    }
#define EF_SM90_DENSE(...) EF_SM90_KERNEL(wgmma_, EF_SM90_FEATURES, __VA_ARGS__)
#define EF_SM90_GROUPED(...) EF_SM90_KERNEL(wgmma_grouped_, EF_SM90_GROUPED_FEATURES, __VA_ARGS__)
#define EF_SM90_KERNEL_FOR_EITHER(...) EF_SM90_DENSE(, EitherElement, __VA_ARGS__)
#define EF_SM90_KERNEL_PAIR(...)                                                                   \
    EF_SM90_DENSE(_bf16, __nv_bfloat16, __VA_ARGS__) EF_SM90_DENSE(_f16, __half, __VA_ARGS__)
#define EF_SM90_GROUPED_KERNEL_FOR_EITHER(...) EF_SM90_GROUPED(, EitherElement, __VA_ARGS__)
#define EF_SM90_GROUPED_KERNEL_PAIR(...)                                                           \
    EF_SM90_GROUPED(_bf16, __nv_bfloat16, __VA_ARGS__) EF_SM90_GROUPED(_f16, __half, __VA_ARGS__)

#endif
