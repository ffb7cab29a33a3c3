// A kernel's configuration, its shared memory, and the mbarrier pipeline through which the producer
// hands K tiles to the consumers.
#ifndef EF_CUDA_GEMM_SM90_PIPELINE_CUH
#define EF_CUDA_GEMM_SM90_PIPELINE_CUH

#include "cuda/gemm/epilogue/tile.cuh"
#include "cuda/gemm/sm90/store.cuh"

// Cooperative consumers share a tile, which moves the fewest operand bytes but leaves the tensor
// cores idle during its epilogue. In ping-pong each has a tile of its own, and one multiplies while
// the other runs the epilogue.
template <int TileM, int TileN, int Features> struct GemmConfig {
    static constexpr int tile_m = TileM, tile_n = TileN;
    static constexpr bool runtime_tile_n = Features & EF_SM90_RUNTIME_TILE_N;
    static constexpr bool split_k = Features & EF_SM90_SPLIT_K;
    static constexpr bool terms = Features & EF_SM90_TERMS;
    static constexpr bool a_sums = Features & EF_SM90_A_SUMS;
    static constexpr bool paired_b = Features & EF_SM90_PAIRED_B;
    static constexpr bool groups = Features & EF_SM90_GROUPS,
                          groups_k = Features & EF_SM90_GROUPS_K;
    static constexpr bool gathers = Features & EF_SM90_GATHERS;
    static constexpr bool cooperative = EF_SM90_IS_COOPERATIVE(TileN);
    static constexpr int least_tile_n = runtime_tile_n ? EF_SM90_LEAST_TILE_N(TileM, TileN) : TileN;
    // One thread takes longer to ask for a narrow stage than the memory takes to bring it, so the
    // stages are dealt out to this many warps.
    static constexpr int producer_warps = runtime_tile_n ? 4 : 1;
    static_assert(runtime_tile_n || !split_k, "cluster split-K needs room behind packed stages");

    static constexpr int producer_registers = gathers ? 40 : 24,
                         consumer_registers = gathers ? 232 : 240;
    // A gate's 96 columns are staged in two parts, which leaves room for a fifth stage.
    static constexpr int staged_columns = Features & EF_SM90_WIDE_STAGING ? 256
                                          : TileN == 192                  ? (paired_b ? 64 : 192)
                                                                          : 128;

    // What one consumer holds.
    using Tile = OutputTile<cooperative ? 1 : TileM / 64, TileN, least_tile_n,
                            TmaStore<staged_columns, groups>>;
};

// The stages get whatever the epilogue leaves.
template <typename Configuration, int VectorCount> struct SharedStorage {
    using Config = Configuration;
    static constexpr int a_bytes = Config::tile_m * EF_SM90_TILE_K * 2;
    static constexpr int stage_bytes = a_bytes + Config::tile_n * EF_SM90_TILE_K * 2;
    using Staging = char[8][EF_SM90_STORE_ROWS * Config::Tile::span * 2];
    using Vectors = float[2][VectorCount * Config::tile_n];
    static constexpr int pipeline_bytes =
        Config::runtime_tile_n
            ? EF_SM90_PIPELINE_BYTES(Config::tile_n)
            : (EF_HOPPER_SHARED_BYTES - sizeof(Staging) - sizeof(Vectors) - 512) / 1024 * 1024;
    static constexpr int stages = pipeline_bytes / stage_bytes; // of whole tiles
    static_assert(stages >= EF_SM90_LEAST_STAGES);

    char operands[pipeline_bytes];
    Staging staging;
    // One more than the stages, since wgmma_with_vector reads past its vector.
    uint16_t sum_weights[Config::a_sums ? stages + 1 : 1][EF_SM90_TILE_K];
    Vectors vectors;
    uint64_t full[EF_SM90_MOST_STAGES];  // the stage's bytes have arrived
    uint64_t empty[EF_SM90_MOST_STAGES]; // every warp that reads it, in any CTA, has finished
    uint64_t partials_arrived[8];        // for each consumer warp, in cluster split-K

    // Each producer warp initialises the barriers that it will use.
    __device__ __forceinline__ void init_barriers(const ef_gemm_schedule &schedule, int warp,
                                                  int gathering_threads) {
        constexpr int count = Config::runtime_tile_n ? EF_SM90_MOST_STAGES : stages;
        if (warp >= Config::producer_warps) return;
#pragma unroll
        for (int first = 0; first < count; first += Config::producer_warps) {
            mbarrier_init(shared_address(&full[first + warp]), 1 + gathering_threads);
            mbarrier_init(shared_address(&empty[first + warp]),
                          (Config::cooperative ? 8 : 4) * schedule.cluster_m);
            if (Config::split_k && first < 8)
                mbarrier_init(shared_address(&partials_arrived[first + warp]), 1);
        }
        fence_mbarrier_init();
    }
};

// A position in the pipeline. It runs on from tile to tile, so loads overlap the previous epilogue.
// With a run-time tile N the stages are packed. The rows that a short operand lacks are then read
// from whatever follows it, which spoils only results that do not exist.
template <typename Storage> struct Pipeline {
    static constexpr bool packed = Storage::Config::runtime_tile_n;
    const ef_tma_loader &loader;
    Storage &shared;
    uint32_t stage = 0, parity = 0;

    __device__ __forceinline__ uint32_t stages() const {
        return packed ? loader.stages : Storage::stages;
    }
    __device__ __forceinline__ uint32_t stage_bytes() const {
        return packed ? loader.a.bytes + loader.b.bytes : Storage::stage_bytes;
    }
    __device__ __forceinline__ uint32_t a() const {
        return shared_address(shared.operands) + stage * stage_bytes();
    }
    __device__ __forceinline__ uint32_t b() const {
        return a() + (packed ? loader.a.bytes : Storage::a_bytes);
    }
    __device__ __forceinline__ uint32_t full() const { return shared_address(&shared.full[stage]); }
    __device__ __forceinline__ uint32_t empty() const {
        return shared_address(&shared.empty[stage]);
    }
    __device__ __forceinline__ void advance() {
        if (++stage == stages()) stage = 0, parity ^= 1;
    }
    __device__ __forceinline__ void skip(uint32_t k_tiles) {
        stage += k_tiles;
        parity ^= stage / stages() & 1;
        stage %= stages();
    }
};

#endif
