/* Each caller lists an offer of seats, and idle threads take them. The lock guards the list and is
 * never held while a task runs. */
#include "cpu/pool.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <time.h>

#include "cpu/machine.h"

/* About what a sleep and a wake-up cost, and enough to bridge two calls in a row. */
enum { SPIN_NANOSECONDS = 100000 };

typedef struct offer {
    ef_task task;
    void *argument;
    int seats, taken;   /* for the pool's threads */
    atomic_int running; /* those that took a seat and have not finished */
    struct offer *next;
} offer;

static struct {
    pthread_mutex_t lock;
    pthread_cond_t offered, finished;
    offer *offers;
    atomic_int free_seats; /* over all offers; changed under the lock, watched without it */
    atomic_int size;       /* 0 until counted */
    int threads;
    bool survives_fork;
} pool = {.lock = PTHREAD_MUTEX_INITIALIZER,
          .offered = PTHREAD_COND_INITIALIZER,
          .finished = PTHREAD_COND_INITIALIZER};

/* A child has none of the threads, and may have got the lock in any state. */
static void reset_in_child(void) {
    pthread_mutex_init(&pool.lock, NULL);
    pthread_cond_init(&pool.offered, NULL);
    pthread_cond_init(&pool.finished, NULL);
    pool.offers = NULL;
    pool.free_seats = 0;
    pool.size = 0;
    pool.threads = 0;
}

static void watch_forks(void) {
    pool.survives_fork = pthread_atfork(NULL, NULL, reset_in_child) == 0;
}

int ef_pool_size(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    int size = pool.size;
    if (size == 0) {
        pthread_once(&once, watch_forks);
        pool.size = size = pool.survives_fork ? ef_count_processors() : 1;
    }
    return size;
}

static int64_t nanoseconds(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

/* Spins briefly until the counter is zero, or is not. Returns whether that happened. */
static bool spin_until(const atomic_int *counter, bool zero) {
    const int64_t deadline = nanoseconds() + SPIN_NANOSECONDS;
    do {
        for (int i = 0; i < 16; i++) {
            if ((*counter == 0) == zero) return true;
            ef_pause();
        }
    } while (nanoseconds() < deadline);
    return false;
}

/* The lock is held for a few instructions at a time, so it is rarely worth sleeping on. */
static void lock_pool(void) {
    for (int i = 0; i < 64; i++) {
        if (pthread_mutex_trylock(&pool.lock) == 0) return;
        ef_pause();
    }
    pthread_mutex_lock(&pool.lock);
}

static void *serve(void *unused) {
    (void)unused;
    for (;;) {
        const bool idle = !spin_until(&pool.free_seats, false);
        lock_pool();
        if (idle && pool.free_seats == 0) pthread_cond_wait(&pool.offered, &pool.lock);
        offer *job = pool.offers;
        while (job && job->taken == job->seats) job = job->next;
        if (job) {
            const int seat = ++job->taken;
            job->running++;
            pool.free_seats--;
            pthread_mutex_unlock(&pool.lock);
            job->task(job->argument, seat);
            lock_pool();
            /* The offer is on its caller's stack, and may be gone right after this. */
            if (--job->running == 0) pthread_cond_broadcast(&pool.finished);
        }
        pthread_mutex_unlock(&pool.lock);
    }
    return NULL;
}

/* The threads block every signal, which thus reach the program's own threads. */
static void start_threads(int wanted) {
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    pthread_t thread;
    for (; pool.threads < wanted && pthread_create(&thread, NULL, serve, NULL) == 0; pool.threads++)
        pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
}

void ef_pool_run(int count, ef_task task, void *argument) {
    offer job = {.task = task, .argument = argument, .seats = count - 1};
    lock_pool();
    if (pool.threads < job.seats) start_threads(job.seats);
    job.next = pool.offers;
    pool.offers = &job;
    pool.free_seats += job.seats;
    pthread_mutex_unlock(&pool.lock);
    for (int i = 0; i < job.seats; i++) pthread_cond_signal(&pool.offered);

    task(argument, 0);

    lock_pool();
    offer **link = &pool.offers;
    while (*link != &job) link = &(*link)->next;
    *link = job.next;
    pool.free_seats -= job.seats - job.taken;
    pthread_mutex_unlock(&pool.lock);

    if (spin_until(&job.running, true)) return;
    lock_pool();
    while (job.running > 0) pthread_cond_wait(&pool.finished, &pool.lock);
    pthread_mutex_unlock(&pool.lock);
}
