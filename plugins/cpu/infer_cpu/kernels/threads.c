/* The thread pool, which replays a list of launches.

   Each thread has a run of a launch's tasks, so that it reads memory in order. When that is done it reports, and then
   steals from the ends of the others' runs while it waits, the nearest first. A launch is over when its tasks are, not
   when every thread has come by: a thread that has lost its core holds up only what it had begun. Waiters spin briefly
   and then sleep, which frees a core for it.

   No thread does anything for each of the others before a launch can end. One word starts a launch, from which every
   thread works out its own run, and reports are added up in groups. */
#define _GNU_SOURCE
#include <errno.h>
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
#define STEAL_PAUSES 8          /* Between looks at other threads' runs. */
#define GROUP 8                 /* Threads whose runs are reported to one counter. */

/* Tasks are dealt out in units, so that a run's state fits in a word. A unit is one task, unless they are many. */
#define UNIT_BITS 12
#define MOST_UNITS ((1 << UNIT_BITS) - 1) /* In one run. */
#define SERIAL_SHIFT (2 * UNIT_BITS)

typedef struct {
    void (*kernel)(const void *arguments, int x, int y, void *scratch);
    const void *arguments;
    int64_t grid[2]; /* Tasks along each axis, or if negative, the rows of the step that make one task. */
} Launch;

/* A number that threads wait on. */
typedef struct {
    LINE _Atomic uint64_t value;
    atomic_int sleepers;
    pthread_mutex_t mutex;
    pthread_cond_t changed;
} Counter;

typedef struct Pool Pool;

typedef struct {
    /* A launch's serial number, and the units that have been taken from the back and from the front of this thread's
       run. If the number is an earlier launch's, the run is whole. */
    LINE _Atomic uint64_t taken;
    LINE atomic_uint group_done; /* In a group's first thread: the units of the group's runs that are done. */
    LINE Pool *pool;
    pthread_t handle;
    void *scratch;
} Thread;

struct Pool {
    Counter started; /* The latest launch's ticket: its serial number, and below that its count of units. */
    Counter done;    /* Units so far. */
    LINE const Launch *launch;
    uint64_t tasks;
    int width;
    LINE int count;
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

static void add(Counter *counter, uint64_t amount) {
    atomic_fetch_add(&counter->value, amount);
    if (atomic_load(&counter->sleepers)) {
        pthread_mutex_lock(&counter->mutex);
        pthread_mutex_unlock(&counter->mutex);
        pthread_cond_broadcast(&counter->changed);
    }
}

/* Returns the counter, once it is no longer `seen`. */
static uint64_t await_change(Counter *counter, uint64_t seen, int64_t awake_ns) {
    uint64_t value;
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

INLINE uint32_t units_of(uint64_t ticket) { return ticket & ((1 << SERIAL_SHIFT) - 1); }

/* The first unit of a thread's run, which is where the run before it ends. */
INLINE uint32_t run_start(const Pool *pool, uint64_t ticket, int thread) {
    return ((uint64_t)units_of(ticket) * thread + pool->count - 1) / pool->count;
}

/* Takes a quarter of what is left of a run of `size` units, from the front of the taker's own. Returns how many. */
static uint32_t claim(Pool *pool, uint64_t ticket, int owner, uint32_t size, bool own, uint32_t *first) {
    const uint64_t whole = ticket - units_of(ticket);
    for (uint64_t seen = atomic_load(&pool->threads[owner].taken);;) {
        const bool is_current = seen >> SERIAL_SHIFT == ticket >> SERIAL_SHIFT;
        /* A launch cannot end without changing the word, so if it is open now, the exchange is in time or fails. */
        if (!is_current && atomic_load(&pool->started.value) != ticket) return 0;
        const uint64_t taken = is_current ? seen : whole;
        const uint32_t front = taken & MOST_UNITS, back = taken >> UNIT_BITS & MOST_UNITS;
        const uint32_t count = (size - front - back + 3) / 4;
        *first = own ? front : size - back - count;
        const uint64_t after = taken + (own ? count : count << UNIT_BITS);
        if (!count || atomic_compare_exchange_weak(&pool->threads[owner].taken, &seen, after)) return count;
    }
}

/* Counts units of a thread's run as done. Whoever completes a group reports it to the caller. */
static void report(Pool *pool, uint64_t ticket, int owner, uint32_t units) {
    if (pool->count > GROUP) {
        const int first = owner / GROUP * GROUP;
        const uint32_t all = run_start(pool, ticket, min(first + GROUP, pool->count)) - run_start(pool, ticket, first);
        if (atomic_fetch_add(&pool->threads[first].group_done, units) + units < all) return;
        atomic_store_explicit(&pool->threads[first].group_done, 0, memory_order_relaxed);
        units = all;
    }
    add(&pool->done, units);
}

static void run_tasks(const Launch *launch, uint32_t width, uint32_t first, uint32_t end, void *scratch) {
    for (uint32_t task = first; task < end; task++)
        launch->kernel(launch->arguments, task % width, task / width, scratch);
}

/* Does what is left of one thread's run, and reports it. */
static void work_through(Pool *pool, uint64_t ticket, int self, int owner) {
    const uint32_t start = run_start(pool, ticket, owner), size = run_start(pool, ticket, owner + 1) - start;
    uint32_t done = 0;
    for (uint32_t first, count; size && (count = claim(pool, ticket, owner, size, owner == self, &first));) {
        /* The launch cannot end while these units are open, so it is the one that they belong to. */
        const uint32_t first_task = (start + first) * pool->tasks / units_of(ticket);
        const uint32_t end_task = (start + first + count) * pool->tasks / units_of(ticket);
        run_tasks(pool->launch, pool->width, first_task, end_task, pool->threads[self].scratch);
        done += count;
    }
    if (done) report(pool, ticket, owner, done);
}

/* Works through the thread's own run, and then the others', until the launch is over. The caller knows that by
   `all_done`, and a worker by the start of the next. Neighbours by number are neighbours in the machine. */
static void work(Pool *pool, uint64_t ticket, int self, uint64_t all_done) {
    for (int distance = 0, visited = 0; visited < pool->count; distance++) {
        const int owner = self ^ distance;
        if (owner >= pool->count) continue;
        for (int i = 0; visited > 1 && i < STEAL_PAUSES; i++) relax();
        if (self ? atomic_load(&pool->started.value) != ticket : atomic_load(&pool->done.value) == all_done) return;
        work_through(pool, ticket, self, owner);
        visited++;
    }
}

static void *worker(void *argument) {
    Thread *self = argument;
    Pool *pool = self->pool;
    for (uint64_t ticket = 0;;) {
        ticket = await_change(&pool->started, ticket, WORKER_AWAKE_NS);
        if (atomic_load(&pool->stopping)) return NULL;
        work(pool, ticket, self - pool->threads, 0);
    }
}

/* Starts the next launch, of so many units, and returns its ticket. */
static uint64_t announce(Pool *pool, uint32_t units) {
    const uint64_t last = atomic_load(&pool->started.value);
    const uint64_t ticket = last - units_of(last) + (1 << SERIAL_SHIFT) + units;
    add(&pool->started, ticket - last);
    return ticket;
}

EXPORT void pool_run(Pool *pool, const Launch *launches, int count, Step step) {
    for (const Launch *launch = launches; launch < launches + count; launch++) {
        int grid[2];
        for (int i = 0; i < 2; i++)
            grid[i] = launch->grid[i] < 0 ? (step_rows(step) - 1) / -launch->grid[i] + 1 : launch->grid[i];
        const uint64_t tasks = (uint64_t)grid[0] * grid[1], most_units = pool->count * MOST_UNITS;
        if (tasks <= 1 || pool->count == 1) {
            run_tasks(launch, grid[0], 0, tasks, pool->threads[0].scratch);
            continue;
        }
        pool->launch = launch;
        pool->tasks = tasks;
        pool->width = grid[0];
        const uint32_t units = tasks < most_units ? tasks : most_units;
        const uint64_t all_done = atomic_load(&pool->done.value) + units;
        work(pool, announce(pool, units), 0, all_done);
        for (uint64_t done = atomic_load(&pool->done.value); done != all_done;)
            done = await_change(&pool->done, done, CALLER_AWAKE_NS);
    }
}

/* Keeps a worker to the processors whose bits are set in `mask`. Returns 0, or the reason why not. */
EXPORT int pool_set_affinity(Pool *pool, int thread, const void *mask, size_t bytes) {
#if defined(__linux__) && defined(CPU_SET) && !defined(__ANDROID__)
    return pthread_setaffinity_np(pool->threads[thread].handle, bytes, mask);
#else
    return ENOSYS;
#endif
}

EXPORT void pool_stop(Pool *pool) {
    atomic_store(&pool->stopping, true);
    announce(pool, 0);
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
