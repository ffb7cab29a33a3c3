/* PyTorch's intra-op threads as an ef_parallel_for. A pool of our own would compete with its
 * workers, which spin for a while after each of its operators. */
#include "torch.h"

#include <stdatomic.h>

/* From PyTorch's stable C interface. Both return 0 on success. */
typedef void range_function(int64_t begin, int64_t end, void *context);
static int32_t (*torch_parallel_for)(int64_t begin, int64_t end, int64_t grain,
                                     range_function *function, void *context);
static int32_t (*torch_get_num_threads)(uint32_t *threads);

bool ef_py_find_torch_threads(void) {
    return ef_py_find_in_torch("torch_parallel_for", (void *)&torch_parallel_for) &&
           ef_py_find_in_torch("torch_get_num_threads", (void *)&torch_get_num_threads);
}

typedef struct task_queue {
    _Atomic int64_t next;
    int64_t count;
    ef_task task;
    void *argument;
} task_queue;

/* PyTorch splits a range evenly and up front. So its range only counts workers, and each draws
 * tasks until none is left. */
static void drain(int64_t begin, int64_t end, void *context) {
    (void)begin;
    (void)end;
    task_queue *queue = context;
    for (;;) {
        const int64_t index = atomic_fetch_add_explicit(&queue->next, 1, memory_order_relaxed);
        if (index >= queue->count) return;
        queue->task(queue->argument, index);
    }
}

static void parallel_for(void *context, int64_t count, ef_task task, void *argument) {
    const ef_exec *exec = context;
    task_queue queue = {.count = count, .task = task, .argument = argument};
    const int64_t workers = count < exec->threads ? count : exec->threads;
    if (workers <= 1 || torch_parallel_for(0, workers, 1, drain, &queue) != 0) drain(0, 1, &queue);
}

void ef_py_use_torch_threads(ef_exec *exec) {
    uint32_t threads = 0;
    if (torch_get_num_threads(&threads) != 0) return;
    if (exec->threads == 0 || exec->threads > (int32_t)threads) exec->threads = (int32_t)threads;
    exec->parallel_for = parallel_for;
    exec->parallel_context = exec;
}
