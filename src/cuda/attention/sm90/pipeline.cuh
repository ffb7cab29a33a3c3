// The warp-specialised frame of the forward and the backward. Blocks are persistent. One producer
// thread takes a work tile, passes it on in shared memory and loads its operands by TMA. The
// consumer warpgroups do the MMAs and the softmax.
#ifndef EF_CUDA_ATTENTION_SM90_PIPELINE_CUH
#define EF_CUDA_ATTENTION_SM90_PIPELINE_CUH

#include "cuda/attention/scheduler.cuh"
#include "cuda/attention/sm90/tiles.cuh"
#include "cuda/ptx/sm90.cuh"

// One lane releases a buffer for its warp. racecheck cannot follow that, so in a development build
// each lane does so for itself.
#ifdef EF_DEVELOPMENT
constexpr int releasing_lanes = 32;
#else
constexpr int releasing_lanes = 1;
#endif

// An mbarrier pipeline over a ring of buffers. Both sides count the items that have gone through.
template <typename Item, int Stages> struct Pipeline {
    uint64_t full[Stages], empty[Stages];

    __device__ __forceinline__ void initialize(int warps) {
        for (int stage = 0; stage < Stages; stage++) {
            mbarrier_init(shared_address(&full[stage]), 1);
            mbarrier_init(shared_address(&empty[stage]), warps * releasing_lanes);
        }
    }
    __device__ __forceinline__ void producer_wait(uint32_t item) {
        mbarrier_wait(shared_address(&empty[item % Stages]), ~(item / Stages) & 1);
    }
    // Returns the barrier to which the loads must report.
    __device__ __forceinline__ uint32_t producer_commit(uint32_t item, int bytes) {
        const uint32_t barrier = shared_address(&full[item % Stages]);
        mbarrier_arrive_expect_tx(barrier, bytes);
        return barrier;
    }
    __device__ __forceinline__ uint32_t producer_acquire(uint32_t item, int bytes = sizeof(Item)) {
        producer_wait(item);
        return producer_commit(item, bytes);
    }
    __device__ __forceinline__ void consumer_wait(uint32_t item) {
        mbarrier_wait(shared_address(&full[item % Stages]), item / Stages & 1);
    }
    __device__ __forceinline__ void consumer_release(uint32_t item) {
        __syncwarp();
        if (releasing_lanes > 1 || elect_sync())
            mbarrier_arrive(shared_address(&empty[item % Stages]));
    }
};

// Loads `rows` rows of whichever of the bias and the mask is staged. A mask takes one atom.
template <int Queries, int Keys, int Stages>
__device__ __forceinline__ void load_staged(const ef_attention_maps &maps,
                                            const ef_attention_parameters &parameters,
                                            SwizzledTile<Queries, Keys> *tiles,
                                            Pipeline<SwizzledTile<Queries, Keys>, Stages> &pipeline,
                                            uint32_t item, TileCoord origin, int key, int rows) {
    const int atoms = parameters.scoring.staged == EF_STAGED_BIAS ? Keys / 64 : 1;
    load_tile(tiles[item % Stages], maps.staged, origin,
              pipeline.producer_acquire(item, atoms * rows * 128), key, atoms);
}

// Consumers read a work tile where it is, which spares their registers.
template <int Stages> struct WorkQueue {
    WorkTile work_tiles[Stages];
    Pipeline<WorkTile, Stages> pipeline;

    // Calls load(work) for each of the block's work tiles that plan(coord, work) finds not empty.
    template <typename Plan, typename Load>
    __device__ __forceinline__ void produce(const ef_attention_parameters &parameters, Plan plan,
                                            Load load) {
        const ef_attention_schedule &schedule = parameters.schedule;
        uint32_t item = 0;
        for (unsigned index = first_work_index(schedule);;
             index = next_work_index(schedule, index)) {
            pipeline.producer_wait(item);
            WorkTile &work = work_tiles[item % Stages];
            if (index >= schedule.count) break;
            if (!plan(work_coord(parameters.problem, schedule, index), work)) continue;
            pipeline.producer_commit(item++, 0);
            load(work);
        }
        work_tiles[item % Stages].steps = -1;
        pipeline.producer_commit(item, 0);
    }

    // Calls compute(work, steps) for each of them.
    template <typename Compute> __device__ __forceinline__ void consume(Compute compute) {
        for (uint32_t item = 0;; item++) {
            pipeline.consumer_wait(item);
            // The shuffle tells the compiler that the loops over the steps are uniform.
            const int steps = __shfl_sync(~0u, work_tiles[item % Stages].steps, 0);
            if (steps < 0) return;
            compute(work_tiles[item % Stages], steps);
            pipeline.consumer_release(item);
        }
    }
};

template <ef_attention_form Form>
__device__ __forceinline__ bool has_dropout(const ef_attention_problem &problem) {
    return Form == EF_DROPOUT_FORM || (Form == EF_FULL_FORM && problem.dropout_state.dtype);
}

// `Kernel` is the contents of shared memory, with warpgroups, blocks (of a multiprocessor),
// initialize, produce and consume. If it stages dq, the producer's other warps run write_dq.
template <typename Kernel>
__device__ __forceinline__ void run_attention(const ef_attention_maps &maps,
                                              const ef_attention_parameters &parameters) {
    static_assert(sizeof(Kernel) <= EF_ATTENTION_SHARED_BYTES(Kernel::blocks));
    // What a thread starts with, and what each role has once the producer has given up its own.
    constexpr int registers = 512 / (Kernel::blocks * (1 + Kernel::warpgroups)) / 8 * 8;
    constexpr int producer_registers = registers == 128 ? 32 : 24;
    constexpr int consumer_registers =
        registers + (registers - producer_registers) / Kernel::warpgroups;
    extern __shared__ __align__(1024) char dynamic_shared[];
    Kernel &kernel = *reinterpret_cast<Kernel *>(dynamic_shared);

    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    if (warp == 0 && elect_sync()) {
        prefetch_tensormap(maps.q);
        prefetch_tensormap(maps.k);
        prefetch_tensormap(maps.v);
        kernel.initialize(maps, parameters);
        fence_mbarrier_init();
    }
    __syncthreads();
    griddepcontrol_launch_and_wait();

    if (warp < 4) {
        setmaxnreg_dec<producer_registers>();
        if (warp == 0 && elect_sync()) kernel.produce(maps, parameters);
        if constexpr (Kernel::stages_dq)
            if (warp > 0) kernel.write_dq(parameters, warp - 1);
    } else {
        setmaxnreg_inc<consumer_registers>();
        kernel.consume(parameters, warp - 4);
    }
}

// The host finds a kernel by the name wgmma_attention_KIND_HEADDIM, and then _bf16 or _f16.
#define EF_ATTENTION_KERNEL(name, ...)                                                             \
    extern "C" __global__ void __launch_bounds__(128 + 128 * __VA_ARGS__::warpgroups,              \
                                                 __VA_ARGS__::blocks)                              \
        name(const __grid_constant__ ef_mapped_attention mapped) {                                 \
        run_attention<__VA_ARGS__>(mapped.maps, mapped.parameters);                                \
    }

#define EF_ATTENTION_KERNEL_PAIR(kind, Kernel, head_dim, ...)                                      \
    EF_ATTENTION_KERNEL(wgmma_attention_##kind##_##head_dim##_bf16,                                \
                        Kernel<__nv_bfloat16, head_dim, __VA_ARGS__>)                              \
    EF_ATTENTION_KERNEL(wgmma_attention_##kind##_##head_dim##_f16,                                 \
                        Kernel<__half, head_dim, __VA_ARGS__>)

#endif
