// The frame of both attention kernels. Blocks are persistent. One thread takes a job, works out
// where it lies, passes that on in shared memory and loads its operands; warpgroups multiply.
#ifndef EF_CUDA_ATTENTION_SM90_SCHEDULER_CUH
#define EF_CUDA_ATTENTION_SM90_SCHEDULER_CUH

#include "cuda/attention/sm90/tiles.cuh"
#include "cuda/ptx/sm90.cuh"

// ---- Slots

// Each tile of `rows` queries or keys has a slot. In a packed batch, those of sequence n begin at
// starts[n] / rows + n + 1. That leaves some slots idle, but needs no prefix sum. What lies before
// the first sequence and after the last counts as sequences -1 and `sequences`.
__device__ __forceinline__ int first_slot(int sequence, int start, int rows) {
    return start / rows + sequence + 1;
}

struct Slot {
    int sequence;
    int start, length; // the sequence's rows in the tensor
    int first;         // the tile's first row in the sequence; the slot is idle from `length` on
};

__device__ __forceinline__ Slot find_slot(const ef_attention_problem &problem,
                                          const ef_integers &starts, int extent, int rows,
                                          int batch, int slot) {
    if (!starts.dtype) return {batch, 0, extent, slot * rows};
    int low = -1, start = 0, high = int(problem.sequences) + 1, end = extent;
    while (high - low > 1) {
        const int middle = (low + high) / 2;
        const int place = int(ef_confine(ef_integer_at(starts, middle), 0, extent));
        if (first_slot(middle, place, rows) <= slot)
            low = middle, start = place;
        else
            high = middle, end = place;
    }
    return {low, start, end - start, (slot - first_slot(low, start, rows)) * rows};
}

// ---- Jobs

struct Ticket {
    int batch, head_unit, rank, part; // rank: of the tile, in the order in which they start
};

__device__ __forceinline__ Ticket read_ticket(const ef_attention_parameters &parameters,
                                              unsigned index) {
    const ef_attention_schedule &schedule = parameters.schedule;
    const unsigned parts = schedule.parts, whole = index / parts;
    const unsigned first_unit =
        min(whole / (schedule.section * schedule.slots) * schedule.section, schedule.last_section);
    const unsigned size =
        first_unit < schedule.last_section ? schedule.section : schedule.units - first_unit;
    const unsigned in_section = whole - first_unit * schedule.slots;
    const unsigned unit = first_unit + in_section % size;
    const unsigned inner = schedule.batch_first ? parameters.problem.batch : schedule.head_units;
    const int fast = unit % inner, slow = unit / inner;
    return {schedule.batch_first ? fast : slow, schedule.batch_first ? slow : fast,
            int(in_section / size), int(index % parts)};
}

// A job owns a tile of queries and streams keys past them, or the other way round. Places count
// from the start of the sequence.
struct Job {
    int sequence, batch, key_head, head, head_end, part;
    int query_start, key_start; // of the sequence, in the tensors
    int queries, keys, key_room;
    int lowest, highest;      // query i sees key j only if lowest <= j - i <= highest
    int own;                  // the first place of its own tile
    int head_unit;            // this and the next two are the backward's
    int key_slot, query_slot; // of its own tile, and of the sequence's first
    int first, steps;         // of the stream; negative steps end the block

    __device__ __forceinline__ Corner queries_from(int query_head, int query) const {
        return {batch, query_head, query_start + query};
    }
    __device__ __forceinline__ Corner keys_from(int key) const {
        return {batch, key_head, key_start + key};
    }
};

__device__ __forceinline__ bool is_made_up(const ef_attention_problem &problem, int sequence) {
    return sequence < 0 || sequence >= problem.sequences;
}

// Fills in what the job knows of its sequence. The two made-up ones have nothing to attend to.
__device__ __forceinline__ ef_sequence enter_sequence(const ef_attention_problem &problem,
                                                      const Slot &slot, Job &job) {
    constexpr int far = EF_ATTENTION_MAX_LENGTH;
    ef_sequence sequence = {0, slot.start, slot.start, 0, 0, 0, 0};
    if (!is_made_up(problem, slot.sequence)) sequence = ef_sequence_at(&problem, slot.sequence);
    job.sequence = slot.sequence;
    job.batch = int(sequence.batch);
    job.query_start = int(sequence.first_query);
    job.key_start = int(sequence.first_key);
    job.queries = int(sequence.queries);
    job.keys = int(sequence.keys);
    job.highest = problem.causal ? int(ef_confine(sequence.diagonal, -far, far)) : far;
    job.lowest =
        problem.window ? int(ef_confine(sequence.diagonal - problem.window + 1, -far, far)) : -far;
    job.own = slot.first;
    return sequence;
}

// ---- From the loading thread to the multiplying warps

// A ring of buffers. Both sides count the items that have gone through it.
template <typename Item, int Stages> struct Channel {
    uint64_t full[Stages], empty[Stages];

    __device__ __forceinline__ void initialize(int warps) {
        for (int stage = 0; stage < Stages; stage++) {
            mbarrier_init(shared_address(&full[stage]), 1);
            mbarrier_init(shared_address(&empty[stage]), warps);
        }
    }
    __device__ __forceinline__ void wait_for_room(uint32_t item) {
        mbarrier_wait(shared_address(&empty[item % Stages]), ~(item / Stages) & 1);
    }
    // Returns the barrier to which the loads must report.
    __device__ __forceinline__ uint32_t send(uint32_t item, int bytes) {
        const uint32_t barrier = shared_address(&full[item % Stages]);
        mbarrier_arrive_expect_tx(barrier, bytes);
        return barrier;
    }
    __device__ __forceinline__ uint32_t reserve(uint32_t item, int bytes = sizeof(Item)) {
        wait_for_room(item);
        return send(item, bytes);
    }
    __device__ __forceinline__ void receive(uint32_t item) {
        mbarrier_wait(shared_address(&full[item % Stages]), item / Stages & 1);
    }
    __device__ __forceinline__ void release(uint32_t item) {
        __syncwarp();
        if (elect_sync()) mbarrier_arrive(shared_address(&empty[item % Stages]));
    }
};

// The multiplying warps read a job where it is, which spares their registers.
struct JobQueue {
    Job jobs[2];
    Channel<Job, 2> channel;

    // Calls load(job) for each of the block's tickets that plan(ticket, job) finds work in.
    template <typename Plan, typename Load>
    __device__ __forceinline__ void produce(const ef_attention_parameters &parameters, Plan plan,
                                            Load load) {
        const ef_attention_schedule &schedule = parameters.schedule;
        uint32_t item = 0;
        const auto next = [&](unsigned index) {
            if (!schedule.counter) return 2 * (index / gridDim.x + 1) * gridDim.x - 1 - index;
            return atomicAdd(schedule.counter, 1) + (schedule.waits ? 0 : gridDim.x);
        };
        for (unsigned index = schedule.waits ? next(0) : blockIdx.x;; index = next(index)) {
            channel.wait_for_room(item);
            Job &job = jobs[item % 2];
            if (index >= schedule.count) break;
            if (!plan(read_ticket(parameters, index), job)) continue;
            channel.send(item++, 0);
            load(job);
        }
        jobs[item % 2].steps = -1;
        channel.send(item, 0);
    }

    // Calls work(job, steps) for each of them.
    template <typename Work> __device__ __forceinline__ void consume(Work work) {
        for (uint32_t item = 0;; item++) {
            channel.receive(item);
            // The shuffle tells the compiler that the loops over the steps are uniform.
            const int steps = __shfl_sync(~0u, jobs[item % 2].steps, 0);
            if (steps < 0) return;
            work(jobs[item % 2], steps);
            channel.release(item);
        }
    }
};

// `Kernel` is the contents of shared memory, with warpgroups, blocks (of a multiprocessor),
// initialize, produce and consume.
template <typename Kernel>
__device__ __forceinline__ void run_attention(const ef_attention_parameters &parameters) {
    static_assert(sizeof(Kernel) <= EF_ATTENTION_SHARED_BYTES(Kernel::blocks));
    // What a thread starts with, and what it has once the loading warpgroup has given up its own.
    constexpr int registers = 512 / (Kernel::blocks * (1 + Kernel::warpgroups)) / 8 * 8;
    constexpr int loading = registers == 128 ? 32 : 24;
    constexpr int multiplying = registers + (registers - loading) / Kernel::warpgroups;
    extern __shared__ __align__(1024) char dynamic_shared[];
    Kernel &kernel = *reinterpret_cast<Kernel *>(dynamic_shared);

    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    if (warp == 0 && elect_sync()) {
        prefetch_tensormap(parameters.q_map);
        prefetch_tensormap(parameters.k_map);
        prefetch_tensormap(parameters.v_map);
        kernel.initialize(parameters);
        fence_mbarrier_init();
    }
    __syncthreads();
    griddepcontrol_launch_and_wait();

    if (warp < 4) {
        setmaxnreg_dec<loading>();
        if (warp == 0 && elect_sync()) kernel.produce(parameters);
    } else {
        setmaxnreg_inc<multiplying>();
        kernel.consume(parameters, warp - 4);
    }
}

// The host finds a kernel by the name wgmma_attention_KIND_WIDTH, and then _bf16 or _f16.
#define EF_ATTENTION_KERNEL(name, ...)                                                             \
    extern "C" __global__ void __launch_bounds__(128 + 128 * __VA_ARGS__::warpgroups,              \
                                                 __VA_ARGS__::blocks)                              \
        name(const __grid_constant__ ef_attention_parameters parameters) {                         \
        run_attention<__VA_ARGS__>(parameters);                                                    \
    }

#define EF_ATTENTION_KERNEL_PAIR(kind, Kernel, width, ...)                                         \
    EF_ATTENTION_KERNEL(wgmma_attention_##kind##_##width##_bf16,                                   \
                        Kernel<__nv_bfloat16, width, __VA_ARGS__>)                                 \
    EF_ATTENTION_KERNEL(wgmma_attention_##kind##_##width##_f16, Kernel<__half, width, __VA_ARGS__>)

#endif
