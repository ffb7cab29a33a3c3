// The GEMM kernel on mma.sync: scheduler x loader x MMA x epilogue. It is persistent, and its four
// warps all load, multiply and finish. The epilogue's shared memory is that of the stages.
#ifndef EF_CUDA_GEMM_SM80_KERNEL_CUH
#define EF_CUDA_GEMM_SM80_KERNEL_CUH

#include "cuda/gemm/sm80/loader.cuh"
#include "cuda/gemm/sm80/mma.cuh"
#include "cuda/gemm/sm80/store.cuh"

template <ef_epilogue_kind Kind, bool Groups, int TileM, int TileN, int TileK, int Stages>
struct MmaConfig {
    static constexpr int tile_m = TileM, tile_n = TileN, tile_k = TileK, stages = Stages;
    static constexpr int a_bytes = TileM * TileK * 2, stage_bytes = a_bytes + TileN * TileK * 2;
    static constexpr bool groups = Groups;
    static constexpr bool paired_b = Kind == EF_EPILOGUE_gated;
    static constexpr bool pieces = Kind == EF_EPILOGUE_ops, split_k = Kind == EF_EPILOGUE_ops;
    static constexpr bool terms = Kind != EF_EPILOGUE_loss && Kind != EF_EPILOGUE_loss_gradient;
    static constexpr bool m_major_a = EF_SM80_TAKES_M_MAJOR_A(Kind, TileM);
    static constexpr int b_parts = paired_b || pieces ? TileN / EF_SM80_PANEL : 1;

    // The warps of a low tile split its columns, so that all four tensor cores have work. Those of
    // a high one each take a square, for which they read least from shared memory.
    static constexpr bool is_low = TileM < 64;
    static constexpr int warps_m = is_low ? 1 : 2, warps_n = 4 / warps_m;
    static constexpr int row_fragments = TileM / 16 / warps_m,
                         column_fragments = TileN / 16 / warps_n;
    using Tile = OutputTile<is_low ? 1 : TileM / 64, TileN, TileN, StagedStore<TileN>>;
};

template <typename Config, typename Scheduler,
          template <typename, typename, typename> typename Loader, typename Element,
          typename Epilogue>
struct MmaKernel {
    using Tile = typename Config::Tile;
    static constexpr int staging_bytes = Tile::Store::rows_staged * Tile::span * 2;
    static_assert(4 * staging_bytes + Epilogue::vector_count * Tile::columns * sizeof(float) <=
                  Config::stages * Config::stage_bytes);

    // Each term starts with a K tile, and fills the stages anew.
    template <bool MMajorA, bool NMajorB>
    static __device__ __forceinline__ void multiply(const ef_sm80_params &params,
                                                    const WorkTile &work, int end, uint32_t stages,
                                                    WarpSums<Config> &sums) {
        using LayoutA = OperandLayout<Config::tile_k, MMajorA>;
        using LayoutB = OperandLayout<Config::tile_k, NMajorB>;
#pragma unroll 1
        for (int term = 0, start = 0; term < (Config::terms ? params.loader.term_count : 1);
             term++) {
            const int k = params.loader.terms[term].k;
            const int k_tiles = unsigned(k + Config::tile_k - 1) / Config::tile_k;
            const KTileRange range = {max(work.first_k_tile - start, 0),
                                      min(end - start, k_tiles) - 1, k};
            start += k_tiles;
            if (range.first > range.last) continue;
            Loader<Config, LayoutA, LayoutB> loader(params.loader, params.shape, work, term, range,
                                                    stages);
            MmaLoop<Config, LayoutA, LayoutB>(stages).template run<Element>(
                loader, range.last - range.first + 1, params.shape.dtype, sums);
        }
    }

    // The layouts are immediates of ldmatrix, so there is a copy of the loop for each.
    template <bool MMajorA>
    static __device__ __forceinline__ void multiply(const ef_sm80_params &params,
                                                    const WorkTile &work, int end, uint32_t stages,
                                                    WarpSums<Config> &sums) {
        if (params.loader.n_major_b)
            multiply<MMajorA, true>(params, work, end, stages, sums);
        else
            multiply<MMajorA, false>(params, work, end, stages, sums);
    }

    // An epilogue prepares only after the loop, since a small L2 would lose what it prefetched
    // before. The other CTA on the multiprocessor hides the wait.
    static __device__ __forceinline__ void finish(const ef_sm80_params &params,
                                                  const typename Epilogue::Params &epilogue_params,
                                                  const WorkTile &work, char *shared,
                                                  typename Tile::Accumulators &accumulators) {
        const int thread = fresh_thread();
        Tile tile{params.shape, params.stores[0], work.batch, work.row, work.n_tile * Tile::columns,
                  work.n_tile};
        tile.warp = thread / 32 % 4;
        tile.lane = thread % 32;
        tile.staging = shared + tile.warp * staging_bytes;
        tile.vectors = reinterpret_cast<float *>(shared + 4 * staging_bytes);
        // A warp that a low tile leaves without rows still helps to share the bias.
        if (Config::is_low && tile.warp_row(0) >= Config::tile_m) tile.row = params.shape.m;
        Epilogue epilogue;
        epilogue.prepare(epilogue_params, tile);
        epilogue.finish(epilogue_params, tile, accumulators);
    }

    static __device__ __forceinline__ void run(const ef_sm80_params &params,
                                               const typename Epilogue::Params &epilogue_params) {
        extern __shared__ __align__(1024) char shared[];
        griddepcontrol_launch_and_wait();
        Scheduler scheduler(params.shape, params.schedule);
        for (scheduler.start(); scheduler.has_tile(); scheduler.advance()) {
            const WorkTile work = scheduler.tile();
            const int end = min(work.first_k_tile + work.k_tiles, scheduler.schedule.total_k_tiles);
            WarpSums<Config> sums = {};
            if (Config::m_major_a && params.loader.m_major_a)
                multiply<Config::m_major_a>(params, work, end, shared_address(shared), sums);
            else
                multiply<false>(params, work, end, shared_address(shared), sums);
            typename Tile::Accumulators accumulators;
            if constexpr (Config::is_low)
                gather_rows<Config>(sums, reinterpret_cast<float4 *>(shared), accumulators);
            else
                exchange_rows<Config>(sums, reinterpret_cast<float4 *>(shared), accumulators);
            finish(params, epilogue_params, work, shared, accumulators);
            __syncthreads();
        }
    }
};

struct PlainGrid {
    static __device__ __forceinline__ int cluster() { return blockIdx.x; }
    static __device__ __forceinline__ int clusters() { return gridDim.x; }
    static __device__ __forceinline__ int rank() { return 0; }
};

template <typename Config>
using MmaScheduler = std::conditional_t<
    Config::groups, GroupedScheduler<Config::tile_m, Config::tile_k, Config::m_major_a, PlainGrid>,
    DenseScheduler<Config::tile_m, Config::tile_k, Config::split_k, PlainGrid>>;

// A file names its epilogue `Epilogue`, and applies one of the last four macros to its tiles. The
// host finds a kernel by the name mma_EPILOGUE_MxN or mma_grouped_EPILOGUE_MxN, and then _bf16 or
// _f16.
#define EF_SM80_KERNEL(prefix, groups, suffix, Element, kind, m, n, k, stages)                     \
    extern "C" __global__ void __launch_bounds__(EF_SM80_THREADS, 2)                               \
        prefix##kind##_##m##x##n##suffix(const __grid_constant__ ef_sm80_params params) {          \
        using Config = MmaConfig<EF_EPILOGUE_##kind, groups, m, n, k, stages>;                     \
        MmaKernel<Config, MmaScheduler<Config>, CpAsyncLoader, Element,                            \
                  Epilogue<Config::Tile, Element>>::run(params, params.epilogue.kind);             \
    }
#define EF_SM80_DENSE(...) EF_SM80_KERNEL(mma_, false, __VA_ARGS__)
#define EF_SM80_GROUPED(...) EF_SM80_KERNEL(mma_grouped_, true, __VA_ARGS__)
#define EF_SM80_KERNEL_FOR_EITHER(...) EF_SM80_DENSE(, EitherElement, __VA_ARGS__)
#define EF_SM80_KERNEL_PAIR(...)                                                                   \
    EF_SM80_DENSE(_bf16, __nv_bfloat16, __VA_ARGS__) EF_SM80_DENSE(_f16, __half, __VA_ARGS__)
#define EF_SM80_GROUPED_KERNEL_FOR_EITHER(...) EF_SM80_GROUPED(, EitherElement, __VA_ARGS__)
#define EF_SM80_GROUPED_KERNEL_PAIR(...)                                                           \
    EF_SM80_GROUPED(_bf16, __nv_bfloat16, __VA_ARGS__) EF_SM80_GROUPED(_f16, __half, __VA_ARGS__)

#endif
