/* The thread pool, which replays a list of launches.

   Each thread is given a run of a launch's tasks, so that it reads memory in order, and when that is done steals from
   the ends of the others'. A launch is over when its tasks are, not when every thread has come by: a thread that has
   lost its core holds up only what it had begun. Waiters spin briefly and then sleep, which frees a core for it. */
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

#include "kernel.h"

#define LINE _Alignas(128)
#define BUSY_NS 20000
#define CALLER_AWAKE_NS 200000
#define WORKER_AWAKE_NS 1000000 /* Long enough to outlast the Python between two tokens. */

typedef struct {
    void (*kernel)(const void *arguments, int x, int y, void *scratch);
    const void *arguments;
    int64_t grid[2]; /* Tasks along each axis, or if negative, the rows of the step that make one task. */
} Launch;

/* A number that threads wait on. */
typedef struct {
    LINE atomic_long value;
    atomic_int sleepers;
    pthread_mutex_t mutex;
    pthread_cond_t changed;
} Counter;

typedef struct Pool Pool;

typedef struct {
    LINE _Atomic uint64_t tasks; /* The next in the low half, and the end in the high half. */
    LINE Pool *pool;
    pthread_t handle;
    void *scratch;
} Thread;

struct Pool {
    Counter started, done; /* Launches, and tasks, so far. */
    LINE const Launch *launch;
    int width, count;
    atomic_bool stopping;
    Thread threads[];
};

static int64_t now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000ll + time.tv_nsec;
}

INLINE void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void add(Counter *counter, long amount) {
    atomic_fetch_add(&counter->value, amount);
    if (atomic_load(&counter->sleepers)) {
        pthread_mutex_lock(&counter->mutex);
        pthread_mutex_unlock(&counter->mutex);
        pthread_cond_broadcast(&counter->changed);
    }
}

/* Returns the counter, once it is no longer `seen`. */
static long await_change(Counter *counter, long seen, int64_t awake_ns) {
    long value;
    for (int64_t start = 0, waited = 0; waited < awake_ns; waited = now_ns() - start) {
        for (int i = 0; i < 32; i++, relax())
            if ((value = atomic_load(&counter->value)) != seen) return value;
        if (!start) start = now_ns();
        if (waited > BUSY_NS) sched_yield();
    }
    pthread_mutex_lock(&counter->mutex);
    atomic_fetch_add(&counter->sleepers, 1);
    while ((value = atomic_load(&counter->value)) == seen) pthread_cond_wait(&counter->changed, &counter->mutex);
    atomic_fetch_sub(&counter->sleepers, 1);
    pthread_mutex_unlock(&counter->mutex);
    return value;
}

/* Takes a quarter of a thread's tasks, from the front if they are the taker's own. Returns how many. */
static uint32_t claim(Thread *from, bool own, uint32_t *first) {
    uint64_t tasks = atomic_load(&from->tasks);
    for (;;) {
        const uint32_t next = tasks, end = tasks >> 32, count = (end - next + 3) / 4;
        *first = own ? next : end - count;
        const uint64_t left = own ? tasks + count : tasks - ((uint64_t)count << 32);
        if (!count || atomic_compare_exchange_weak(&from->tasks, &tasks, left)) return count;
    }
}

static void work(Pool *pool, int self, int threads) {
    long done = 0;
    for (int i = 0; i < threads; i++)
        for (uint32_t first, count; (count = claim(pool->threads + (self + i) % threads, i == 0, &first));) {
            /* The launch cannot end while these tasks are open, so it is the one that they belong to. */
            const Launch *launch = pool->launch;
            for (uint32_t task = first; task < first + count; task++)
                launch->kernel(launch->arguments, task % pool->width, task / pool->width, pool->threads[self].scratch);
            done += count;
        }
    if (done) add(&pool->done, done);
}

static void *worker(void *argument) {
    Thread *self = argument;
    Pool *pool = self->pool;
    for (long seen = 0;;) {
        seen = await_change(&pool->started, seen, WORKER_AWAKE_NS);
        if (atomic_load(&pool->stopping)) return NULL;
        work(pool, self - pool->threads, pool->count);
    }
}

EXPORT void pool_run(Pool *pool, const Launch *launches, int count, Step step) {
    for (const Launch *launch = launches; launch < launches + count; launch++) {
        int grid[2];
        for (int i = 0; i < 2; i++)
            grid[i] = launch->grid[i] < 0 ? (step_rows(step) - 1) / -launch->grid[i] + 1 : launch->grid[i];
        const uint64_t tasks = (uint64_t)grid[0] * grid[1], threads = pool->count;
        if (tasks == 1) {
            launch->kernel(launch->arguments, 0, 0, pool->threads[0].scratch);
            continue;
        }
        pool->launch = launch;
        pool->width = grid[0];
        atomic_store_explicit(&pool->done.value, 0, memory_order_relaxed);
        for (uint64_t i = 0; i < threads; i++) {
            const uint64_t first = (tasks * i + threads - 1) / threads, end = (tasks * (i + 1) + threads - 1) / threads;
            atomic_store_explicit(&pool->threads[i].tasks, end << 32 | first, memory_order_release);
        }
        add(&pool->started, 1);
        work(pool, 0, threads);
        for (long done = atomic_load(&pool->done.value); done != (long)tasks;)
            done = await_change(&pool->done, done, CALLER_AWAKE_NS);
    }
}

EXPORT void pool_stop(Pool *pool) {
    atomic_store(&pool->stopping, true);
    add(&pool->started, 1);
    for (int i = 1; i < pool->count; i++) pthread_join(pool->threads[i].handle, NULL);
    for (Counter *counter = &pool->started; counter <= &pool->done; counter++) {
        pthread_mutex_destroy(&counter->mutex);
        pthread_cond_destroy(&counter->changed);
    }
}

EXPORT size_t pool_size(int threads) {
    return sizeof(Pool) + threads * (sizeof(Thread) + SCRATCH_BYTES);
}

/* `pool` is `pool_size` zeroed bytes, aligned to a page. The caller of `pool_run` is one of the threads. Returns 0, or
   the reason why a thread could not start. */
EXPORT int pool_start(Pool *pool, int threads) {
    for (Counter *counter = &pool->started; counter <= &pool->done; counter++) {
        pthread_mutex_init(&counter->mutex, NULL);
        pthread_cond_init(&counter->changed, NULL);
    }
    for (int i = 0; i < threads; i++) {
        pool->threads[i].pool = pool;
        pool->threads[i].scratch = (char *)(pool->threads + threads) + (size_t)i * SCRATCH_BYTES;
    }
    for (pool->count = 1; pool->count < threads; pool->count++) {
        const int error = pthread_create(&pool->threads[pool->count].handle, NULL, worker, pool->threads + pool->count);
        if (error) return pool_stop(pool), error;
    }
    return 0;
}
