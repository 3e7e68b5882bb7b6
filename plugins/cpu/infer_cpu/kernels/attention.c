/* Flash attention over pages, and the launch before it that norms, rotates and stores the step's heads.

   The softmax keeps a running maximum, a page at a time. A query meets the same pages in the same order whatever else
   is in the step, and a key that it must not see gets a weight of exactly zero. */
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

/* A task is `tokens` rows (x) of one KV head (y), with the query heads that read it. */
KERNEL(store_heads, Store) {
    const Cache *cache = &a->cache;
    const int group = cache->heads / cache->kv_heads;
    for (int row = x * a->tokens; row < min((x + 1) * a->tokens, step_rows(cache->step)); row++) {
        for (int head = y * group; head < (y + 1) * group; head++) {
            const size_t at = (row * cache->heads + head) * HEAD_DIM;
            float *query = a->queries + at;
            prepare(a, row, a->q + at, a->q_norm, query);
            for (int i = 0; i < HEAD_DIM; i++) query[i] *= (float)a->scale;
            transform(query);
        }
        const int position = step_position(cache->step, row), slot = position % PAGE;
        const size_t at = (row * cache->kv_heads + y) * HEAD_DIM, page = head_in_page(cache, row, position, y);
        float key[HEAD_DIM], value[HEAD_DIM];
        prepare(a, row, a->k + at, a->k_norm, key);
        if (a->v_norm) normalize(a->v + at, a->v_norm, value, HEAD_DIM, a->eps);
        store_token(cache->keys + page, cache->values + page, slot, key, a->v_norm ? value : a->v + at);
    }
}

typedef struct {
    Cache cache;
    const float *queries;
    float *out;
    int64_t tokens, heads_per_task, window, causal;
} Attend;

_Static_assert(TASK_QUERIES * sizeof(Query) <= SCRATCH_BYTES, "a task's queries live in the thread's scratch");

INLINE int first_seen(const Attend *a, int row) {
    return a->window ? max(step_position(a->cache.step, row) + 1 - a->window, 0) : 0;
}

INLINE int kv_head_of(const Cache *cache, int head) { return head / (cache->heads / cache->kv_heads); }

INLINE size_t first_page(const Attend *a, int row, int head) {
    const Cache *cache = &a->cache;
    return head_in_page(cache, row, first_seen(a, row), kv_head_of(cache, min(head, cache->heads - 1)));
}

/* Rows of one sequence, and `heads_per_task` heads of one KV head. `then` is the page that is read after theirs. */
static void attend_rows(const Attend *a, int row, int rows, int head, size_t then, Query *queries) {
    const Cache *cache = &a->cache;
    const int heads = a->heads_per_task, count = rows * heads, kv_head = kv_head_of(cache, head);
    const int newest = step_position(cache->step, step_last_row(cache->step, row));
    for (int i = 0; i < count; i++) {
        Query *query = queries + i;
        const int position = step_position(cache->step, row + i / heads);
        query->first = first_seen(a, row + i / heads);
        query->last = a->causal ? position : a->window ? min(position + a->window - 1, newest) : newest;
        query->row_max = NO_SCORE;
        query->row_sum = (vf){0};
        for (int v = 0; v < STRIPS * STRIP; v++) query->mixed[v] = (vf){0};
        const size_t at = ((row + i / heads) * cache->heads + head + i % heads) * HEAD_DIM;
        __builtin_memcpy(query->q, a->queries + at, sizeof query->q);
    }
    for (int start = queries[0].first / PAGE * PAGE, last = queries[count - 1].last; start <= last; start += PAGE) {
        const size_t at = head_in_page(cache, row, start, kv_head);
        const size_t next = start + PAGE <= last ? head_in_page(cache, row, start + PAGE, kv_head) : then;
        const Page page = {cache->keys + at, cache->keys + next, cache->values + at, cache->values + next, start};
        attend_page(queries, count, page);
    }
    for (int i = 0; i < count; i++) {
        float *out = a->out + ((row + i / heads) * cache->heads + head + i % heads) * HEAD_DIM;
        const float inverse = 1 / sum_lanes(queries[i].row_sum);
        for (int v = 0; v < DIM_VECTORS; v++) store(out + dim_at(v), queries[i].mixed[v] * inverse);
    }
}

/* A task is `tokens` rows (x) of `heads_per_task` heads (y). */
KERNEL(attend, Attend) {
    const Step step = a->cache.step;
    const int rows = step_rows(step), end = min((x + 1) * a->tokens, rows), head = y * a->heads_per_task;
    for (int row = x * a->tokens, next; row < end; row = next) {
        for (next = row + 1; next < end && step_sequence(step, next) == step_sequence(step, row);) next++;
        const size_t then = next < rows ? first_page(a, next, head) : first_page(a, 0, head + a->heads_per_task);
        attend_rows(a, row, next - row, head, then, scratch);
    }
}
