// The shared memory of a product's block: a ring of stages, and the warps that fill it by TMA.
#ifndef EF_CUDA_GEMM_SM90_PIPELINE_CUH
#define EF_CUDA_GEMM_SM90_PIPELINE_CUH

#include "cuda/gemm/sm90/tile.cuh"
#include "cuda/ptx/sm90.cuh"

// The ring gets whatever the epilogue leaves.
template <typename Tile, typename Epilogue> struct Shared {
    static constexpr bool elastic = Tile::elastic;
    // One thread takes longer to ask for a narrow stage than the memory takes to bring it, so the
    // stages are dealt out to this many warps.
    static constexpr int producers = elastic ? 4 : 1;
    static constexpr int a_bytes = Tile::rows * 128, stage_bytes = a_bytes + Tile::columns * 128;
    using Staging = char[8][EF_HOPPER_STORE_ROWS * Tile::span * 2];
    using Vectors = float[2][Epilogue::vector_count * Tile::columns];
    static constexpr int ring_bytes =
        elastic ? EF_HOPPER_RING_BYTES(Tile::columns)
                : (EF_HOPPER_SHARED_BYTES - sizeof(Staging) - sizeof(Vectors) - 512) / 1024 * 1024;
    static constexpr int stages = ring_bytes / stage_bytes; // of whole tiles
    static_assert(stages >= 4, "fewer stages do not cover the latency of L2");

    char ring[ring_bytes];
    Staging staging;
    uint16_t sum_weights[elastic ? stages + 1 : 1][EF_HOPPER_SLAB]; // wgmma_with_vector reads on
    Vectors vectors;
    uint64_t full[EF_HOPPER_MOST_STAGES];  // the stage's bytes have arrived
    uint64_t empty[EF_HOPPER_MOST_STAGES]; // every warp that reads it, in any block, has finished
    uint64_t delivered[8];                 // a warp has the sums of the rest of its team
};

// A position in the ring. It runs on from tile to tile, so loads overlap the previous epilogue.
// An elastic kernel packs its stages. The rows that a short operand lacks are then read from
// whatever follows it, which spoils only results that do not exist.
template <typename Storage> struct Ring {
    const ef_hopper_parameters &parameters;
    Storage &shared;
    uint32_t stage = 0, parity = 0;

    __device__ __forceinline__ uint32_t stages() const {
        return Storage::elastic ? parameters.stages : Storage::stages;
    }
    __device__ __forceinline__ uint32_t stage_bytes() const {
        return Storage::elastic ? parameters.a.bytes + parameters.b.bytes : Storage::stage_bytes;
    }
    __device__ __forceinline__ uint32_t a() const {
        return shared_address(shared.ring) + stage * stage_bytes();
    }
    __device__ __forceinline__ uint32_t b() const {
        return a() + (Storage::elastic ? parameters.a.bytes : Storage::a_bytes);
    }
    __device__ __forceinline__ uint32_t full() const { return shared_address(&shared.full[stage]); }
    __device__ __forceinline__ uint32_t empty() const {
        return shared_address(&shared.empty[stage]);
    }
    __device__ __forceinline__ void advance() {
        if (++stage == stages()) stage = 0, parity ^= 1;
    }
    __device__ __forceinline__ void skip(uint32_t steps) {
        stage += steps;
        parity ^= stage / stages() & 1;
        stage %= stages();
    }
};

// Each warp of the first warpgroup opens the barriers that it will use.
template <typename Tile, typename Storage>
__device__ __forceinline__ void open_barriers(const ef_hopper_parameters &parameters,
                                              Storage &shared, int warp) {
    constexpr int stages = Storage::elastic ? EF_HOPPER_MOST_STAGES : Storage::stages;
    if (warp >= Storage::producers) return;
#pragma unroll
    for (int first = 0; first < stages; first += Storage::producers) {
        mbarrier_init(shared_address(&shared.full[first + warp]), 1);
        mbarrier_init(shared_address(&shared.empty[first + warp]),
                      (Tile::shared ? 8 : 4) * parameters.schedule.cluster);
        if (Storage::elastic && first < 8)
            mbarrier_init(shared_address(&shared.delivered[first + warp]), 1);
    }
    fence_mbarrier_init();
}

// Loads 64 of K for `Extent` rows of A or B. In a cluster, each block sends half of B to both.
template <int Extent, bool MayStream>
__device__ __forceinline__ void
load_operand(uint32_t target, const CUtensorMap &map, ef_hopper_operand operand, int batch,
             int first, int extent, int depth, bool halves, int rank, uint32_t barrier) {
    const auto load = [&](uint32_t offset, int dense, int other) {
        const int3 at = {dense, other, operand.batched ? batch : 0};
        if (halves)
            tma_load_multicast(target + offset, map, at, barrier);
        else if (MayStream && operand.streams)
            tma_load_evict_first(target + offset, map, at, barrier);
        else
            tma_load(target + offset, map, at, barrier);
    };
    if (operand.transposed) {
#pragma unroll
        for (int slab = 0; slab < Extent / EF_HOPPER_SLAB; slab++)
            load(slab * slab_bytes + rank * (slab_bytes / 2), first + slab * EF_HOPPER_SLAB,
                 depth + rank * (EF_HOPPER_SLAB / 2));
    } else {
        load(rank * extent * 64, depth, first + rank * (extent >> 1));
    }
}

// One slab from each of two weights. In a cluster, each block sends one of them to both.
__device__ __forceinline__ void load_pair(uint32_t target, const ef_hopper_parameters &parameters,
                                          int first, int depth, bool halves, int rank,
                                          uint32_t barrier) {
    const int3 at = parameters.b.transposed ? int3{first, depth, 0} : int3{depth, first, 0};
    if (halves) {
        tma_load_multicast(target + rank * slab_bytes,
                           rank ? parameters.extra_map : parameters.b_map, at, barrier);
    } else if (parameters.b.streams) {
        tma_load_evict_first(target, parameters.b_map, at, barrier);
        tma_load_evict_first(target + slab_bytes, parameters.extra_map, at, barrier);
    } else {
        tma_load(target, parameters.b_map, at, barrier);
        tma_load(target + slab_bytes, parameters.extra_map, at, barrier);
    }
}

// What the box of an operand at row `first` brings, if a whole one brings `bytes`.
__device__ __forceinline__ int box_bytes(const ef_hopper_operand &operand, int first, int bytes) {
    return first < operand.edge ? bytes : first == operand.edge ? operand.edge_bytes : 0;
}

template <typename Tile, typename Epilogue, typename Storage>
__device__ __forceinline__ void produce(const ef_hopper_parameters &parameters,
                                        const ef_hopper_schedule &schedule, Storage &shared,
                                        int warp) {
    constexpr int past_any_depth = 1 << 30;
    const int shift = schedule.cluster - 1, rank = cluster_ctarank() & shift;
    const int width = Tile::width(parameters);
    const bool weighted = Tile::elastic && parameters.sums.weighted;
    Ring<Storage> ring{parameters, shared};
    for (int index = cluster_index(); index < schedule.count; index += cluster_count()) {
        const Work work = locate(schedule, index);
        const int row = ((work.row_stack << shift) + rank) * Tile::rows;
        const int column = work.column_tile * width;
        const int own_column = column + (rank ? width / 2 : 0);
        const int a_bytes = box_bytes(parameters.a, row, parameters.a.bytes);
        const int bytes =
            a_bytes + box_bytes(parameters.b, column, parameters.b.bytes >> shift) +
            (shift ? box_bytes(parameters.b, column + width / 2, parameters.b.bytes / 2) : 0) +
            (weighted ? sizeof shared.sum_weights[0] : 0);
        const CUtensorMap &a_map =
            row < parameters.a.edge ? parameters.a_map : parameters.a_edge_map;
        const CUtensorMap &b_map =
            own_column < parameters.b.edge ? parameters.b_map : parameters.b_edge_map;
        const bool loads_b = box_bytes(parameters.b, own_column, 1) > 0;
        const int range = schedule.splits > 1 ? work.batch : cluster_ctarank() >> shift;
        const int first_step = Tile::elastic ? range * schedule.steps : 0;
#pragma unroll 1
        for (int step = first_step; step < first_step + schedule.steps; step++, ring.advance()) {
            if (ring.stage % Storage::producers != warp) continue;
            const int depth = step < schedule.total_steps ? step * EF_HOPPER_SLAB : past_any_depth;
            const uint32_t full = ring.full(), b = ring.b();
            mbarrier_wait(ring.empty(), ring.parity ^ 1);
            mbarrier_arrive_expect_tx(full, bytes);
            if (a_bytes > 0)
                load_operand<Tile::rows, false>(ring.a(), a_map, parameters.a, work.batch, row,
                                                Tile::rows, depth, false, 0, full);
            const bool second = Tile::elastic && parameters.b_depth && depth >= parameters.b_depth;
            if constexpr (Epilogue::pairs_weights)
                load_pair(b, parameters, column / 2, depth, shift, rank, full);
            else if (loads_b)
                load_operand<Tile::columns, true>(
                    b, second ? parameters.extra_map : b_map, parameters.b, work.batch, column,
                    width, second ? depth - parameters.b_depth : depth, shift, rank, full);
            if (weighted)
                tma_load(shared_address(shared.sum_weights[ring.stage]), parameters.extra_map,
                         {depth, 0, 0}, full);
        }
    }
    // The block must outlive the last arrivals of its partner's warps at its barriers.
#pragma unroll 1
    for (int i = 0; i < shift * ring.stages(); i++, ring.advance())
        if (ring.stage % Storage::producers == warp) mbarrier_wait(ring.empty(), ring.parity ^ 1);
}

#endif
