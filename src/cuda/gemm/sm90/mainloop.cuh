// The one main loop: a persistent block in which one warpgroup feeds a ring of stages, and two
// others multiply from it and run an epilogue on what they have accumulated.
#ifndef EF_CUDA_GEMM_SM90_MAINLOOP_CUH
#define EF_CUDA_GEMM_SM90_MAINLOOP_CUH

#include <type_traits>

#include "cuda/gemm/sm90/pipeline.cuh"

// An epilogue is a struct that is made afresh for each tile. It overrides what it needs of these,
// and adds finish(parameters, site, accumulators), which runs after the loop.
struct EpilogueDefaults {
    static constexpr int vector_count = 1;       // for which it wants shared memory
    static constexpr bool pairs_weights = false; // the right half of B comes from extra_map

    // Runs before the loop, to start the epilogue's own loads.
    __device__ __forceinline__ void prepare(const ef_hopper_parameters &, const Site &) {}
};

// Named barriers: one for the whole block, and one of each of the others for either warpgroup.
enum { start_barrier = 0, turn_barrier = 1, group_barrier = 3 };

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
          int Width = Tile::columns, typename Storage>
__device__ __forceinline__ void multiply(const ef_hopper_parameters &parameters,
                                         const ef_hopper_schedule &schedule, Storage &shared,
                                         const Site &site, Ring<Storage> ring, bool passes_turn,
                                         typename Tile::Accumulators &accumulators) {
    const auto release = [&](uint32_t empty) {
        if (site.lane < schedule.cluster)
            mbarrier_arrive_remote(empty, cluster_ctarank() ^ site.lane);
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
        const uint64_t a = describe<TransposedA>(ring.a() + first_slab);
        const uint64_t b = describe<TransposedB>(ring.b());
        mbarrier_wait(ring.full(), ring.parity);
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
                    reinterpret_cast<float(&)[Width / 2]>(accumulators[block]),
                    a + (block * slab_bytes + k * depth_bytes<TransposedA>) / 16,
                    b + k * depth_bytes<TransposedB> / 16, step > 0 || k > 0);
        wgmma_commit();
        wgmma_wait<1>();
        if (step > 0) release(previous);
        previous = ring.empty();
        ring.advance();
    } while (++step < schedule.steps);
    if (passes_turn) bar_arrive(turn_barrier + 1 - site.group, 2 * warpgroup_threads);
    wgmma_wait<0>();
    release(previous);
#pragma unroll
    for (int block = 0; block < Tile::blocks; block++)
        pin(reinterpret_cast<float(&)[Width / 2]>(accumulators[block]));
    if constexpr (Sums) store_sums(parameters, site, sums);
}

// The copy of the loop for the tile's width, which is between Least and Most.
template <typename Tile, typename Element, int Least, int Most, typename... Arguments>
__device__ __forceinline__ void multiply_narrow(const ef_hopper_parameters &parameters,
                                                Arguments &...arguments) {
    constexpr int step = EF_HOPPER_WIDTH_STEP, middle = (Least + Most) / 2 / step * step;
    if constexpr (Least == Most)
        multiply<Tile, Element, false, false, false, Least>(parameters, arguments...);
    else if (parameters.schedule.width <= middle)
        multiply_narrow<Tile, Element, Least, middle>(parameters, arguments...);
    else
        multiply_narrow<Tile, Element, middle + step, Most>(parameters, arguments...);
}

// An Element that stands for "whichever the parameters say".
struct EitherElement;

// Layouts are immediates of the instruction, but the loop is so small beside an epilogue that
// choosing among its copies at run time is far cheaper than a kernel for each.
template <typename Tile, typename Element, typename... Arguments>
__device__ __forceinline__ void multiply_any(const ef_hopper_parameters &parameters,
                                             Arguments &...arguments) {
    if constexpr (std::is_same_v<Element, EitherElement>) {
        if (parameters.dtype == EF_BF16)
            multiply_any<Tile, __nv_bfloat16>(parameters, arguments...);
        else
            multiply_any<Tile, __half>(parameters, arguments...);
    } else if (Tile::elastic && parameters.sums.partials) {
        multiply<Tile, Element, true, true, Tile::elastic>(parameters, arguments...);
    } else if (parameters.a.transposed) {
        if (parameters.b.transposed)
            multiply<Tile, Element, true, true, false>(parameters, arguments...);
        else
            multiply<Tile, Element, true, false, false>(parameters, arguments...);
    } else if (parameters.b.transposed) {
        multiply<Tile, Element, false, true, false>(parameters, arguments...);
    } else {
        multiply_narrow<Tile, Element, Tile::least_width, Tile::columns>(parameters, arguments...);
    }
}

// The blocks of a team have each multiplied a range of K. The rows of warp w belong to the block of
// rank w % team, which adds the others' sums to its own in the order of their ranks. Those arrive
// behind the last stage of its ring. Returns whether the warp now has rows to finish.
template <int Registers, typename Storage>
__device__ __forceinline__ bool add_up_team(const ef_hopper_parameters &parameters, Storage &shared,
                                            const Site &site, int warp, float (&sums)[Registers]) {
    if (site.row + site.warp_row(0) >= parameters.rows) return false;
    const int team = parameters.schedule.team, rank = cluster_ctarank(), owner = warp % team;
    const int registers = parameters.schedule.width / 2, letter_bytes = registers * 128;
    const uint32_t delivered = shared_address(&shared.delivered[warp]);
    const char *letter = shared.ring +
                         parameters.stages * (parameters.a.bytes + parameters.b.bytes) +
                         warp / team * (team - 1) * letter_bytes + 16 * site.lane;
    if (rank != owner) {
        const uint32_t target = shared_address(letter) + (rank - (rank > owner)) * letter_bytes;
#pragma unroll
        for (int i = 0; i < Registers; i += 4) {
            if (i % 8 == 0 && i >= registers) break;
            st_async_v4(target + i * 128, sums + i, delivered, owner);
        }
        return false;
    }
    if (site.lane == 0) mbarrier_arrive_expect_tx(delivered, (team - 1) * letter_bytes);
    mbarrier_wait(delivered, 0);
#pragma unroll 1
    for (int other = 1; other < team; other++, letter += letter_bytes)
#pragma unroll
        for (int i = 0; i < Registers; i += 4) {
            if (i % 16 == 0 && i >= registers) break;
            const float4 four = *reinterpret_cast<const float4 *>(letter + i * 128);
            sums[i] += four.x, sums[i + 1] += four.y, sums[i + 2] += four.z, sums[i + 3] += four.w;
        }
    return true;
}

template <typename Tile, typename Element, typename Epilogue, typename Storage>
__device__ __forceinline__ void consume(const ef_hopper_parameters &parameters,
                                        const ef_hopper_schedule &schedule, Storage &shared,
                                        int warp) {
    const int shift = schedule.cluster - 1, clusters = cluster_count();
    Site site;
    site.group = warp / 4;
    site.warp = warp % 4;
    site.staging = shared.staging[warp];
    site.vectors = shared.vectors[site.group];

    // Warpgroups that take turns each skip the other's tiles, and its stages in the ring.
    constexpr int stride = Tile::shared ? 1 : 2;
    const int first = Tile::shared ? 0 : site.group;
    Ring<Storage> ring{parameters, shared};
    if (first) ring.skip(schedule.steps);
    for (int index = cluster_index() + first * clusters; index < schedule.count;
         index += stride * clusters, ring.skip(stride * schedule.steps)) {
        const Work work = locate(schedule, index);
        site.batch = work.batch;
        site.row = ((work.row_stack << shift) + (cluster_ctarank() & shift)) * Tile::rows +
                   (Tile::shared ? 64 * site.group : 0);
        site.column_tile = work.column_tile;
        site.column = work.column_tile * Tile::width(parameters);

        site.lane = fresh_lane();

        Epilogue epilogue;
        epilogue.prepare(parameters, site);
        // Waiting for the turn also keeps this warpgroup within one lap of the ring's parity.
        if (!Tile::shared && index >= clusters)
            bar_sync(turn_barrier + site.group, 2 * warpgroup_threads);
        bool passes_turn = !Tile::shared && index + clusters < schedule.count;
        typename Tile::Accumulators accumulators;
        multiply_any<Tile, Element>(parameters, schedule, shared, site, ring, passes_turn,
                                    accumulators);
        site.lane = fresh_lane();
        // A warp without rows still helps to share the bias.
        if constexpr (Tile::elastic && Tile::blocks == 1)
            if (schedule.team > 1 && !add_up_team(parameters, shared, site, warp, accumulators[0]))
                site.row = parameters.rows;
        epilogue.finish(parameters, site, accumulators);
    }
    tma_store_wait_read();
}

template <typename Tile, typename Element, typename Epilogue>
__device__ __forceinline__ void run_product(const ef_hopper_parameters &parameters) {
    using Storage = Shared<Tile, Epilogue>;
    static_assert(sizeof(Storage) <= EF_HOPPER_SHARED_BYTES);
    extern __shared__ __align__(1024) char dynamic_shared[];
    Storage &shared = *reinterpret_cast<Storage *>(dynamic_shared);

    // The shuffle tells the compiler that all that follows from the warp's index is uniform.
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    const bool in_cluster = parameters.schedule.cluster > 1 || parameters.schedule.team > 1;
    // A short product is mostly the wait for its first stage. So the producers wait for no other
    // warp of the block, and in this order of the branches their code comes first.
    if (warp >= 4) {
        if (warp == 4 && elect_sync()) {
            prefetch_tensormap(parameters.a_map);
            prefetch_tensormap(parameters.b_map);
            if (parameters.a.edge_bytes) prefetch_tensormap(parameters.a_edge_map);
            if (parameters.b.edge_bytes) prefetch_tensormap(parameters.b_edge_map);
            if (parameters.has_y_map) prefetch_tensormap(parameters.y_map);
            if (parameters.has_y_map && parameters.schedule.width % EF_HOPPER_SLAB)
                prefetch_tensormap(parameters.y_tail_map);
        }
        if (Tile::elastic && warp / 2 == 3 && parameters.sums.partials &&
            !parameters.sums.weighted) {
            const uint16_t one = parameters.dtype == EF_BF16 ? 0x3f80 : 0x3c00;
            for (auto &weights : shared.sum_weights) weights[threadIdx.x % EF_HOPPER_SLAB] = one;
            fence_proxy_async();
        }
        bar_sync(start_barrier, EF_HOPPER_THREADS);
        if (in_cluster) barrier_cluster_sync();
        setmaxnreg_inc<240>();
        griddepcontrol_launch_and_wait();
        consume<Tile, Element, Epilogue>(parameters, live_part<Tile>(parameters.schedule), shared,
                                         warp - 4);
    } else {
        if (elect_sync()) open_barriers<Tile>(parameters, shared, warp);
        bar_arrive(start_barrier, EF_HOPPER_THREADS);
        if (in_cluster) barrier_cluster_sync();
        setmaxnreg_dec<24>();
        griddepcontrol_launch_and_wait();
        const ef_hopper_schedule schedule = live_part<Tile>(parameters.schedule);
        if (warp < Storage::producers && elect_sync())
            produce<Tile, Epilogue>(parameters, schedule, shared, warp);
    }
}

// The host finds a kernel by the name wgmma_EPILOGUE_ROWSxCOLUMNS, and then _bf16 or _f16.
#define EF_HOPPER_KERNEL(name, epilogue, Element, rows, columns)                                   \
    extern "C" __global__ void __launch_bounds__(EF_HOPPER_THREADS, 1)                             \
        name(const __grid_constant__ ef_hopper_parameters parameters) {                            \
        using Shape = Tile<rows, columns, EF_HOPPER_IS_ELASTIC(EF_EPILOGUE_##epilogue)>;           \
        run_product<Shape, Element, Epilogue<Shape, Element>>(parameters);                         \
    }

#define EF_HOPPER_KERNEL_FOR_EITHER(epilogue, rows, columns)                                       \
    EF_HOPPER_KERNEL(wgmma_##epilogue##_##rows##x##columns, epilogue, EitherElement, rows, columns)

#define EF_HOPPER_KERNEL_PAIR(epilogue, rows, columns)                                             \
    EF_HOPPER_KERNEL(wgmma_##epilogue##_##rows##x##columns##_bf16, epilogue, __nv_bfloat16, rows,  \
                     columns)                                                                      \
    EF_HOPPER_KERNEL(wgmma_##epilogue##_##rows##x##columns##_f16, epilogue, __half, rows, columns)

#endif
