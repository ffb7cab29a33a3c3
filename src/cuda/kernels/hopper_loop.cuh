// The one main loop: a persistent block in which a single thread feeds a ring of stages by TMA, and
// two warpgroups multiply from it and run an epilogue on what they have accumulated.
#ifndef EF_CUDA_KERNELS_HOPPER_LOOP_CUH
#define EF_CUDA_KERNELS_HOPPER_LOOP_CUH

#include <type_traits>

#include "cuda/kernels/hopper_ptx.cuh"
#include "cuda/kernels/hopper_tile.cuh"
#include "cuda/kernels/hopper_wgmma.cuh"

// An epilogue is a struct that is made afresh for each tile. It overrides what it needs of these,
// and adds finish(parameters, site, accumulators), which runs after the loop.
struct EpilogueDefaults {
    static constexpr int vector_count = 1;       // for which it wants shared memory
    static constexpr bool is_linear = false;     // the loop is built for ef_hopper_sums and b_depth
    static constexpr bool pairs_weights = false; // the right half of B comes from extra_map

    // Runs before the loop, to start the epilogue's own loads.
    __device__ __forceinline__ void prepare(const ef_hopper_parameters &, const Site &) {}
};

// Named barriers, one of each for either warpgroup. Barrier 0 is __syncthreads.
enum { turn_barrier = 1, group_barrier = 3 };

// The ring gets whatever the epilogue leaves.
template <typename Tile, int VectorCount> struct Shared {
    static constexpr int a_bytes = Tile::rows * 128, b_bytes = Tile::columns * 128;
    using Staging = char[8][EF_HOPPER_STORE_ROWS * Tile::span * 2];
    using Vectors = float[2][VectorCount * Tile::columns];
    using SumWeights = uint16_t[EF_HOPPER_SLAB];
    static constexpr int stages =
        (EF_HOPPER_SHARED_BYTES - sizeof(Staging) - sizeof(Vectors) - sizeof(SumWeights)) /
        (a_bytes + b_bytes + sizeof(SumWeights) + 2 * sizeof(uint64_t));
    static_assert(stages >= 4, "fewer stages do not cover the latency of L2");

    char a[stages][a_bytes];
    char b[stages][b_bytes];
    Staging staging;
    SumWeights sum_weights[stages + 1]; // wgmma_with_vector reads past the last
    Vectors vectors;
    uint64_t full[stages];  // the stage's bytes have arrived
    uint64_t empty[stages]; // every warp that reads it, in the whole cluster, has finished
};

// A position in the ring. It runs on from tile to tile, so loads overlap the previous epilogue.
template <int Stages> struct Ring {
    uint32_t stage = 0, parity = 0;

    __device__ __forceinline__ void advance() {
        if (++stage == Stages) stage = 0, parity ^= 1;
    }
    __device__ __forceinline__ void skip(uint32_t steps) {
        stage += steps;
        parity ^= stage / Stages & 1;
        stage %= Stages;
    }
};

// Loads 64 of K for `Extent` rows of A or B. In a cluster, each block sends half of B to both.
template <int Extent>
__device__ __forceinline__ void load_operand(uint32_t target, const CUtensorMap &map,
                                             ef_hopper_operand operand, int batch, int first,
                                             int depth, bool halves, int rank, uint32_t barrier) {
    const auto load = [&](uint32_t offset, int dense, int other) {
        const int3 at = {dense, other, operand.batched ? batch : 0};
        if (halves)
            load_box_for_both(target + offset, map, at, barrier);
        else
            load_box(target + offset, map, at, barrier);
    };
    if (operand.transposed) {
#pragma unroll
        for (int slab = 0; slab < Extent / EF_HOPPER_SLAB; slab++)
            load(slab * slab_bytes + rank * (slab_bytes / 2), first + slab * EF_HOPPER_SLAB,
                 depth + rank * (EF_HOPPER_SLAB / 2));
    } else {
        load(rank * (Extent / 2 * 128), depth, first + rank * (Extent / 2));
    }
}

// One slab from each of two weights. In a cluster, each block sends one of them to both.
__device__ __forceinline__ void load_pair(uint32_t target, const ef_hopper_parameters &parameters,
                                          int first, int depth, bool halves, int rank,
                                          uint32_t barrier) {
    const int3 at = parameters.b.transposed ? int3{first, depth, 0} : int3{depth, first, 0};
    if (halves) {
        load_box_for_both(target + rank * slab_bytes,
                          rank ? parameters.extra_map : parameters.b_map, at, barrier);
    } else {
        load_box(target, parameters.b_map, at, barrier);
        load_box(target + slab_bytes, parameters.extra_map, at, barrier);
    }
}

template <typename Tile, typename Epilogue, typename Storage>
__device__ __forceinline__ void produce(const ef_hopper_parameters &parameters,
                                        const ef_hopper_schedule &schedule, Storage &shared) {
    constexpr int past_any_depth = 1 << 30;
    const int rank = rank_in_cluster(), shift = schedule.cluster - 1;
    const bool weighted = Epilogue::is_linear && parameters.sums.weighted;
    const int bytes =
        parameters.a.bytes + parameters.b.bytes + (weighted ? sizeof shared.sum_weights[0] : 0);
    Ring<Storage::stages> ring;
    for (int index = blockIdx.x >> shift; index < schedule.count; index += gridDim.x >> shift) {
        const Work work = locate(schedule, index);
        const int row = ((work.row_stack << shift) + rank) * Tile::rows;
        const int column = work.column_tile * Tile::columns;
        const int first_step = schedule.splits > 1 ? work.batch * schedule.steps : 0;
#pragma unroll 1
        for (int step = first_step; step < first_step + schedule.steps; step++, ring.advance()) {
            const int depth = step < schedule.total_steps ? step * EF_HOPPER_SLAB : past_any_depth;
            const uint32_t full = shared_address(&shared.full[ring.stage]);
            const uint32_t b = shared_address(shared.b[ring.stage]);
            barrier_wait(shared_address(&shared.empty[ring.stage]), ring.parity ^ 1);
            barrier_arrive_expecting(full, bytes);
            load_operand<Tile::rows>(shared_address(shared.a[ring.stage]), parameters.a_map,
                                     parameters.a, work.batch, row, depth, false, 0, full);
            const bool second =
                Epilogue::is_linear && parameters.b_depth && depth >= parameters.b_depth;
            if constexpr (Epilogue::pairs_weights)
                load_pair(b, parameters, column / 2, depth, shift, rank, full);
            else
                load_operand<Tile::columns>(
                    b, second ? parameters.extra_map : parameters.b_map, parameters.b, work.batch,
                    column, second ? depth - parameters.b_depth : depth, shift, rank, full);
            if (weighted)
                load_box(shared_address(shared.sum_weights[ring.stage]), parameters.extra_map,
                         {depth, 0, 0}, full);
        }
    }
    // The block must outlive the last arrivals of its partner's warps at its barriers.
    for (int i = 0; i < Storage::stages; i++, ring.advance())
        barrier_wait(shared_address(&shared.empty[ring.stage]), ring.parity ^ 1);
}

template <int Blocks>
__device__ __forceinline__ void store_sums(const ef_hopper_parameters &parameters, const Site &site,
                                           float (&sums)[Blocks][4]) {
    const int64_t part = int64_t(site.batch) * parameters.schedule.column_tiles + site.column_tile;
    float *const partials = parameters.sums.partials + part * parameters.sums.stride;
#pragma unroll
    for (int index = 0; index < 2 * Blocks; index++) {
        pin(sums[index / 2]);
        const int row = site.row + site.thread_row(index);
        if (site.lane % 4 == 0 && row < parameters.rows)
            partials[row] = sums[index / 2][index % 2 * 2];
    }
}

// One tile. A stage is released a step late, so that the tensor cores always have work queued.
template <typename Tile, typename Element, bool TransposedA, bool TransposedB, bool Sums,
          typename Storage>
__device__ __forceinline__ void
multiply(const ef_hopper_parameters &parameters, const ef_hopper_schedule &schedule,
         Storage &shared, const Site &site, Ring<Storage::stages> ring, bool passes_turn,
         typename Tile::Accumulators &accumulators) {
    const auto release = [&](uint32_t stage) {
        if (site.lane < schedule.cluster)
            barrier_arrive_in(shared_address(&shared.empty[stage]), site.lane);
    };
    const uint32_t first_slab = Tile::shared ? site.group * slab_bytes : 0;
    uint32_t previous = 0;
    float sums[Tile::blocks][4] = {};
    int step = 0, next_summed_step = site.column_tile;
    if constexpr (Sums)
        for (auto &block : sums) pin(block);
            // Were there a way around the loop, ptxas would serialise the products in it.
#pragma unroll 1
    do {
        barrier_wait(shared_address(&shared.full[ring.stage]), ring.parity);
        const uint64_t a = describe<TransposedA>(shared_address(shared.a[ring.stage]) + first_slab);
        const uint64_t b = describe<TransposedB>(shared_address(shared.b[ring.stage]));
        if (Sums && step == next_summed_step) {
            wgmma_fence();
            next_summed_step += schedule.column_tiles;
#pragma unroll
            for (int k = 0; k < 4; k++)
#pragma unroll
                for (int block = 0; block < Tile::blocks; block++)
                    wgmma_with_vector<Element, TransposedA>(
                        sums[block], a + (block * slab_bytes + k * depth_bytes<TransposedA>) / 16,
                        shared_address(shared.sum_weights[ring.stage] + 16 * k));
        }
        wgmma_fence();
#pragma unroll
        for (int k = 0; k < 4; k++)
#pragma unroll
            for (int block = 0; block < Tile::blocks; block++)
                wgmma<Element, TransposedA, TransposedB>(
                    accumulators[block],
                    a + (block * slab_bytes + k * depth_bytes<TransposedA>) / 16,
                    b + k * depth_bytes<TransposedB> / 16, step > 0 || k > 0);
        wgmma_commit();
        wgmma_wait<1>();
        if (step > 0) release(previous);
        previous = ring.stage;
        ring.advance();
    } while (++step < schedule.steps);
    if (passes_turn) named_barrier_arrive(turn_barrier + 1 - site.group, 2 * warpgroup_threads);
    wgmma_wait<0>();
    release(previous);
#pragma unroll
    for (int block = 0; block < Tile::blocks; block++) pin(accumulators[block]);
    if constexpr (Sums) store_sums(parameters, site, sums);
}

// An Element that stands for "whichever the parameters say".
struct EitherElement;

// Layouts are immediates of the instruction, but the loop is so small beside an epilogue that
// choosing among its copies at run time is far cheaper than a kernel for each.
template <typename Tile, typename Element, bool MaySum, typename... Arguments>
__device__ __forceinline__ void multiply_any(const ef_hopper_parameters &parameters,
                                             Arguments &...arguments) {
    if constexpr (std::is_same_v<Element, EitherElement>) {
        if (parameters.dtype == EF_BF16)
            multiply_any<Tile, __nv_bfloat16, MaySum>(parameters, arguments...);
        else
            multiply_any<Tile, __half, MaySum>(parameters, arguments...);
    } else if (MaySum && parameters.sums.partials) {
        multiply<Tile, Element, true, true, MaySum>(parameters, arguments...);
    } else if (parameters.a.transposed) {
        if (parameters.b.transposed)
            multiply<Tile, Element, true, true, false>(parameters, arguments...);
        else
            multiply<Tile, Element, true, false, false>(parameters, arguments...);
    } else if (parameters.b.transposed) {
        multiply<Tile, Element, false, true, false>(parameters, arguments...);
    } else {
        multiply<Tile, Element, false, false, false>(parameters, arguments...);
    }
}

template <typename Tile, typename Element, typename Epilogue, typename Storage>
__device__ __forceinline__ void consume(const ef_hopper_parameters &parameters,
                                        const ef_hopper_schedule &schedule, Storage &shared,
                                        int warp) {
    const int shift = schedule.cluster - 1, clusters = gridDim.x >> shift;
    Site site;
    site.group = warp / 4;
    site.warp = warp % 4;
    site.staging = shared.staging[warp];
    site.vectors = shared.vectors[site.group];

    // Warpgroups that take turns each skip the other's tiles, and its stages in the ring.
    constexpr int stride = Tile::shared ? 1 : 2;
    const int first = Tile::shared ? 0 : site.group;
    Ring<Storage::stages> ring;
    ring.skip(first * schedule.steps);
    for (int index = (blockIdx.x >> shift) + first * clusters; index < schedule.count;
         index += stride * clusters, ring.skip(stride * schedule.steps)) {
        const Work work = locate(schedule, index);
        site.batch = work.batch;
        site.row = ((work.row_stack << shift) + rank_in_cluster()) * Tile::rows +
                   (Tile::shared ? 64 * site.group : 0);
        site.column_tile = work.column_tile;
        site.column = work.column_tile * Tile::columns;

        site.lane = fresh_lane();

        Epilogue epilogue;
        epilogue.prepare(parameters, site);
        // Waiting for the turn also keeps this warpgroup within one lap of the ring's parity.
        if (!Tile::shared && index >= clusters)
            named_barrier_wait(turn_barrier + site.group, 2 * warpgroup_threads);
        bool passes_turn = !Tile::shared && index + clusters < schedule.count;
        typename Tile::Accumulators accumulators;
        multiply_any<Tile, Element, Epilogue::is_linear>(parameters, schedule, shared, site, ring,
                                                         passes_turn, accumulators);
        site.lane = fresh_lane();
        epilogue.finish(parameters, site, accumulators);
    }
    wait_for_stores();
}

template <typename Tile, typename Element, typename Epilogue>
__device__ __forceinline__ void run_product(const ef_hopper_parameters &parameters) {
    using Storage = Shared<Tile, Epilogue::vector_count>;
    static_assert(sizeof(Storage) <= EF_HOPPER_SHARED_BYTES);
    extern __shared__ __align__(1024) char dynamic_shared[];
    Storage &shared = *reinterpret_cast<Storage *>(dynamic_shared);

    // The shuffle tells the compiler that all that follows from the warp's index is uniform.
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    if (warp == 0 && elect_one()) {
        prefetch_map(parameters.a_map);
        prefetch_map(parameters.b_map);
        if (parameters.has_y_map) prefetch_map(parameters.y_map);
        for (int stage = 0; stage < Storage::stages; stage++) {
            barrier_initialize(shared_address(&shared.full[stage]), 1);
            barrier_initialize(shared_address(&shared.empty[stage]),
                               (Tile::shared ? 8 : 4) * parameters.schedule.cluster);
        }
        fence_barrier_initialization();
    }
    if (Epilogue::is_linear && parameters.sums.partials && !parameters.sums.weighted) {
        const uint16_t one = parameters.dtype == EF_BF16 ? 0x3f80 : 0x3c00;
        if (threadIdx.x < EF_HOPPER_SLAB)
            for (auto &weights : shared.sum_weights) weights[threadIdx.x] = one;
        fence_for_stores();
    }
    __syncthreads();
    synchronize_cluster();
    join_stream_order();
    const ef_hopper_schedule schedule = live_part<Tile>(parameters.schedule);

    if (warp < 4) {
        lower_registers_to<24>();
        if (warp == 0 && elect_one()) produce<Tile, Epilogue>(parameters, schedule, shared);
    } else {
        raise_registers_to<240>();
        consume<Tile, Element, Epilogue>(parameters, schedule, shared, warp - 4);
    }
}

// The host finds a kernel by the name wgmma_EPILOGUE_ROWSxCOLUMNS, and then _bf16 or _f16.
#define EF_HOPPER_KERNEL(name, Epilogue, Element, rows, columns)                                   \
    extern "C" __global__ void __launch_bounds__(EF_HOPPER_THREADS, 1)                             \
        name(const __grid_constant__ ef_hopper_parameters parameters) {                            \
        using Shape = Tile<rows, columns>;                                                         \
        run_product<Shape, Element, Epilogue<Shape, Element>>(parameters);                         \
    }

#define EF_HOPPER_KERNEL_FOR_EITHER(epilogue, rows, columns)                                       \
    EF_HOPPER_KERNEL(wgmma_##epilogue##_##rows##x##columns, Epilogue, EitherElement, rows, columns)

#define EF_HOPPER_KERNEL_PAIR(epilogue, rows, columns)                                             \
    EF_HOPPER_KERNEL(wgmma_##epilogue##_##rows##x##columns##_bf16, Epilogue, __nv_bfloat16, rows,  \
                     columns)                                                                      \
    EF_HOPPER_KERNEL(wgmma_##epilogue##_##rows##x##columns##_f16, Epilogue, __half, rows, columns)

#endif
