/* Flash attention over pages, and the launch before it that norms, rotates and stores the step's heads.

   Page n of a sequence belongs to split n % SPLITS. Within a split the softmax keeps a running maximum, a page at a
   time, and the splits are then merged in order: by the task that did them all, or by a launch of its own if they went
   to several. So a query meets the same pages in the same order whatever else is in the step, and for any number of
   threads. A key that it must not see gets a weight of exactly zero. */
#include "norm.h"
#include "rotate.h"
#include "softmax.h"

typedef struct {
    Cache cache;
    float *queries;
    int64_t tokens, pairs, adjacent;
    double scale, eps;
    const float *q, *k, *v, *angles, *q_norm, *k_norm, *v_norm;
} Store;

static void prepare(const Store *a, int row, const float *from, const float *norm, float *head) {
    if (norm) normalize(from, norm, head, HEAD_DIM, a->eps);
    else __builtin_memcpy(head, from, HEAD_DIM * sizeof *head);
    if (a->angles) rotate_head(head, a->angles + (size_t)row * 2 * a->pairs, a->pairs, a->adjacent);
}

#define ROWS_AHEAD 4

/* A row's heads are too short, and rows too far apart, for a processor to see a stream. */
INLINE void prefetch_heads(const Store *a, size_t row, int kv_head) {
    const int group = a->cache.heads / a->cache.kv_heads;
    const size_t at = (row * a->cache.kv_heads + kv_head) * HEAD_DIM;
    for (size_t i = 0; i < (size_t)group * HEAD_DIM; i += 16) {
        __builtin_prefetch(a->q + at * group + i);
        __builtin_prefetch(a->queries + at * group + i);
    }
    for (size_t i = 0; a->k && i < HEAD_DIM; i += 16) {
        __builtin_prefetch(a->k + at + i);
        __builtin_prefetch(a->v + at + i);
    }
}

/* A task is `tokens` rows (x) of one KV head (y), with the query heads that read it. */
KERNEL(store_heads, Store) {
    const Cache *cache = &a->cache;
    const int group = cache->heads / cache->kv_heads;
    for (int row = x * a->tokens; row < min((x + 1) * a->tokens, step_rows(cache->step)); row++) {
        if (row + ROWS_AHEAD < step_rows(cache->step)) prefetch_heads(a, row + ROWS_AHEAD, y);
        for (int head = y * group; head < (y + 1) * group; head++) {
            const size_t at = (row * cache->heads + head) * HEAD_DIM;
            float *query = a->queries + at;
            prepare(a, row, a->q + at, a->q_norm, query);
            for (int i = 0; i < HEAD_DIM; i++) query[i] *= (float)a->scale;
            transform(query);
        }
        if (!a->k) continue; /* The layer only reads the cache. */
        const int position = step_position(cache->step, row), slot = position % PAGE;
        const size_t at = (row * cache->kv_heads + y) * HEAD_DIM, page = head_in_page(cache, row, position, y);
        float key[HEAD_DIM], value[HEAD_DIM];
        prepare(a, row, a->k + at, a->k_norm, key);
        if (a->v_norm) normalize(a->v + at, a->v_norm, value, HEAD_DIM, a->eps);
        store_key(cache->keys + page, slot, key);
        store_value(cache->values + page, slot, a->v_norm ? value : a->v + at);
    }
}

typedef struct {
    Cache cache;
    const float *queries, *sinks;
    float *out;
    Partial *partials; /* [row][head][split], in a step of at most `split_rows`. */
    int64_t tokens, heads_per_task, parts, split_rows, window, causal, bidirectional_images;
} Attend;

typedef struct {
    Query queries[TASK_QUERIES];
    Partial totals[TASK_QUERIES];
} Scratch;

_Static_assert(sizeof(Scratch) <= SCRATCH_BYTES, "a task's queries live in the thread's scratch");

INLINE int first_seen(const Attend *a, int row) {
    return a->window ? max(step_position(a->cache.step, row) + 1 - a->window, 0) : 0;
}

INLINE int last_seen(const Attend *a, int row) {
    const Step step = a->cache.step;
    const int position = step_position(step, row), newest = step_position(step, step_last_row(step, row));
    if (a->causal) return a->bidirectional_images ? step_image_end(step, row) : position;
    return a->window ? min(position + a->window - 1, newest) : newest;
}

INLINE const float *sink_of(const Attend *a, int head) { return a->sinks ? a->sinks + head : 0; }

INLINE bool is_split(const Attend *a) { return step_rows(a->cache.step) <= a->split_rows; }

/* A way through the pages from `first` to `last` that lie in every `stride`-th split, one split after another. It has
   ended when `split` reaches SPLITS. */
typedef struct { int first, last, stride, split, page; } Walk;

/* Moves on to the first page of the first split, from `split` on, that has any. */
INLINE Walk enter_split(Walk walk, int split) {
    for (walk.split = split; walk.split < SPLITS; walk.split += walk.stride) {
        walk.page = walk.first + (unsigned)(walk.split - walk.first) % SPLITS;
        if (walk.page <= walk.last) break;
    }
    return walk;
}

INLINE Walk start_walk(const Attend *a, int row, int rows, int split, int stride) {
    return enter_split((Walk){first_seen(a, row) / PAGE, last_seen(a, row + rows - 1) / PAGE, stride}, split);
}

INLINE Walk next_page(Walk walk) {
    walk.page += SPLITS;
    return walk.page <= walk.last ? walk : enter_split(walk, walk.split + walk.stride);
}

INLINE size_t page_of(const Cache *cache, int row, int page, int head) {
    return head_in_page(cache, row, page * PAGE, head / (cache->heads / cache->kv_heads));
}

/* Rows of one sequence, and `heads_per_task` heads of one KV head. `then` is the page that is read after theirs. */
static void attend_rows(const Attend *a, int row, int rows, int head, Walk walk, size_t then, Scratch *s) {
    const Cache *cache = &a->cache;
    const int heads = a->heads_per_task, count = rows * heads;
    size_t places[TASK_QUERIES]; /* row * heads + head */
    for (int i = 0; i < count; i++) {
        Query *query = s->queries + i;
        places[i] = (row + i / heads) * cache->heads + head + i % heads;
        query->first = first_seen(a, row + i / heads);
        query->last = last_seen(a, row + i / heads);
        __builtin_memcpy(query->q, a->queries + places[i] * HEAD_DIM, sizeof query->q);
        clear_sums(query);
    }
    for (bool is_first = true; walk.split < SPLITS;) {
        const Walk ahead = next_page(walk);
        const size_t at = page_of(cache, row, walk.page, head);
        const size_t next = ahead.split < SPLITS ? page_of(cache, row, ahead.page, head) : then;
        const int start = walk.page * PAGE;
        const Page page = {cache->keys + at, cache->keys + next, cache->values + at, cache->values + next, start};
        attend_page(s->queries, count, page);
        if (ahead.split != walk.split) {
            for (int i = 0; i < count; i++) {
                if (is_split(a)) end_split(s->queries + i, a->partials + places[i] * SPLITS + walk.split, true);
                else end_split(s->queries + i, s->totals + i, is_first);
            }
            is_first = false;
        }
        walk = ahead;
    }
    for (int i = 0; !is_split(a) && i < count; i++)
        write_result(s->totals + i, sink_of(a, head + i % heads), a->out + places[i] * HEAD_DIM);
}

/* A task is `tokens` rows (x) of `heads_per_task` heads, and one of `parts` (y). In a step of few rows, a part is some
   of the splits. In any other it is some of the sequences, and which ones changes with x to spread a prompt's tasks. */
KERNEL(attend, Attend) {
    const Cache *cache = &a->cache;
    const Step step = cache->step;
    const int rows = step_rows(step), end = min((x + 1) * a->tokens, rows), parts = a->parts;
    const int head = y / parts * a->heads_per_task, part = y % parts;
    const int split = is_split(a) ? part : 0, stride = is_split(a) ? parts : 1;
    for (int row = x * a->tokens, next, turn = x; row < end; row = next, turn++) {
        for (next = row + 1; next < end && step_sequence(step, next) == step_sequence(step, row);) next++;
        const Walk walk = start_walk(a, row, next - row, split, stride);
        if (walk.split >= SPLITS || (!is_split(a) && turn % parts != part)) continue;

        /* The thread's next work is likely to be the next row's, or else the next heads'. */
        const int then_row = next < rows ? next : 0;
        const int then_head = next < rows ? head : min(head + a->heads_per_task, cache->heads - 1);
        const Walk then = start_walk(a, then_row, 1, split, stride);
        const int then_page = then.split < SPLITS ? then.page : then.first;
        attend_rows(a, row, next - row, head, walk, page_of(cache, then_row, then_page, then_head), scratch);
    }
}

/* A task is one row (x) of one head (y). */
KERNEL(merge_splits, Attend) {
    if (!is_split(a)) return;
    const size_t place = x * a->cache.heads + y;
    const Partial *partials = a->partials + place * SPLITS;
    Walk walk = start_walk(a, x, 1, 0, 1);
    Partial total = partials[walk.split];
    while ((walk = enter_split(walk, walk.split + 1)).split < SPLITS) {
        const Partial *next = partials + walk.split;
        merge(&total, next->mixed, next->row_sum, next->row_max);
    }
    write_result(&total, sink_of(a, y), a->out + place * HEAD_DIM);
}
