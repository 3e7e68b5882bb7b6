/* Flash attention over pages, and the launch before it that norms, turns and stores the step's heads.

   The softmax keeps a running maximum, a page at a time. A query meets the same pages in the same order whatever else
   is in the step, and a key that it must not see gets a weight of exactly zero. Prefill is bound by the float
   multipliers, and decode by reading the cache. */
#include "cache.h"
#include "functions.h"
#include "norm.h"
#include "rotate.h"

typedef struct {
    Cache cache;
    float *queries;
    int64_t tokens, pairs, adjacent;
    double scale, eps;
    const float *q, *k, *v, *angles, *q_norm, *k_norm;
} Store;

static void prepare(const Store *a, int row, const float *from, const float *norm, float *head) {
    if (norm) normalize(from, norm, head, HEAD_DIM, a->eps);
    else __builtin_memcpy(head, from, HEAD_DIM * sizeof *head);
    if (a->angles) turn(head, a->angles + (size_t)row * 2 * a->pairs, a->pairs, a->adjacent);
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
        float key[HEAD_DIM];
        prepare(a, row, a->k + at, a->k_norm, key);
        store_token(cache->keys + page, cache->values + page, slot, key, a->v + at);
    }
}

typedef struct {
    Cache cache;
    const float *queries;
    float *out;
    int64_t tokens, heads_per_task, window, causal;
} Attend;

#define TALL 4 /* Queries that share each load from the cache. */
/* Vectors that stay in registers. */
#define SUMS (REGISTERS == 32 && DIM_VECTORS % 5 == 0 && PACKED == 1 ? 20 : REGISTERS / 2)
#define KEY_VECTORS (PAGE / LANES)
#define NO_SCORE -3e38f

typedef struct {
    vf mixed[DIM_VECTORS], total, scores[KEY_VECTORS];
    float q[HEAD_DIM], top;
    int first, last; /* The positions that it sees. */
} Query;
_Static_assert(TASK_QUERIES * sizeof(Query) <= SCRATCH_BYTES, "a task's queries live in the thread's scratch");

INLINE void score(int tall, Query *queries, const Keys *keys, int begin, int end) {
    const int wide = min(KEY_VECTORS, REGISTERS / 2 / tall);
    for (int v = begin / LANES / wide * wide; v * LANES < end; v += wide) {
        vf sums[TALL][SUMS] = {0};
        for (int i = 0; i < HEAD_DIM; i += PACKED)
            UNROLL for (int j = 0; j < wide; j++)
                UNROLL for (int n = 0; n < PACKED; n++) {
                    const vf key = load_keys(keys, (v + j) * LANES, i, n);
                    UNROLL for (int r = 0; r < tall; r++)
                        sums[r][j] = fused(key, splat(queries[r].q[i + n]), sums[r][j]);
                }
        UNROLL for (int r = 0; r < tall; r++)
            UNROLL for (int j = 0; j < wide; j++) queries[r].scores[v + j] = sums[r][j];
    }
}

/* Turns the scores of the page at `start` into weights, and returns how much all earlier ones fade. */
INLINE vf weigh(Query *query, int start) {
#ifdef CAP
    float *scores = (float *)query->scores;
    for (int key = 0; key < PAGE; key++) scores[key] = CAP * inline_tanh(scores[key] * (1 / CAP));
#endif
    vf largest = splat(query->top);
    UNROLL for (int v = 0; v < KEY_VECTORS; v++) {
        const vi position = lane_numbers() + (start + v * LANES);
        const vi seen = (position >= query->first) & (position <= query->last);
        query->scores[v] = choose(seen, query->scores[v], splat(-__builtin_inff()));
        largest = vmax(largest, query->scores[v]);
    }
    const float top = max_lanes(largest);
    const vf fade = vexp(splat(query->top - top));
    query->top = top;
    query->total *= fade;
    UNROLL for (int v = 0; v < KEY_VECTORS; v++) query->total += query->scores[v] = vexp(query->scores[v] - top);
    return fade;
}

INLINE void mix(int tall, int wide, Query *queries, const vf *fades, const Values *values, int v, int begin, int end) {
    vf sums[TALL][SUMS];
    UNROLL for (int r = 0; r < tall; r++)
        UNROLL for (int j = 0; j < wide; j++) sums[r][j] = queries[r].mixed[v + j] * fades[r];
    for (int key = begin; key < end; key++)
        UNROLL for (int j = 0; j < wide; j++) {
            const vf value = load_value(values, key, v + j - j % PACKED, j % PACKED);
            UNROLL for (int r = 0; r < tall; r++)
                sums[r][j] = fused(value, splat(((const float *)queries[r].scores)[key]), sums[r][j]);
        }
    UNROLL for (int r = 0; r < tall; r++)
        UNROLL for (int j = 0; j < wide; j++) queries[r].mixed[v + j] = sums[r][j];
}

INLINE void attend_page(int tall, Query *queries, const Keys *keys, const Values *values, int start) {
    const int begin = max(queries[0].first - start, 0), end = min(queries[tall - 1].last + 1 - start, PAGE);
    if (begin >= end) return;
    score(tall, queries, keys, begin, end);
    vf fades[TALL];
    for (int r = 0; r < tall; r++) fades[r] = weigh(queries + r, start);
    const int wide = min(DIM_VECTORS, SUMS / tall), whole = DIM_VECTORS / wide * wide;
    for (int v = 0; v < whole; v += wide) mix(tall, wide, queries, fades, values, v, begin, end);
    if (whole < DIM_VECTORS) mix(tall, DIM_VECTORS - whole, queries, fades, values, whole, begin, end);
}

/* Rows of one sequence, and `heads_per_task` heads of one KV head. */
static void attend_rows(const Attend *a, int row, int rows, int head, Query *queries) {
    const Cache *cache = &a->cache;
    const int heads = a->heads_per_task, count = rows * heads, kv_head = head / (cache->heads / cache->kv_heads);
    const int newest = step_position(cache->step, step_last_row(cache->step, row));
    for (int i = 0; i < count; i++) {
        Query *query = queries + i;
        const int position = step_position(cache->step, row + i / heads);
        query->first = a->window ? max(position + 1 - a->window, 0) : 0;
        query->last = a->causal ? position : a->window ? min(position + a->window - 1, newest) : newest;
        query->top = NO_SCORE;
        query->total = (vf){0};
        for (int v = 0; v < DIM_VECTORS; v++) query->mixed[v] = (vf){0};
        const size_t at = ((row + i / heads) * cache->heads + head + i % heads) * HEAD_DIM;
        __builtin_memcpy(query->q, a->queries + at, sizeof query->q);
    }
    for (int start = queries[0].first / PAGE * PAGE; start <= queries[count - 1].last; start += PAGE) {
        const size_t page = head_in_page(cache, row, start, kv_head);
        int i = 0;
#define TAKE(tall) \
    for (; i + tall <= count; i += tall) attend_page(tall, queries + i, cache->keys + page, cache->values + page, start)
        TAKE(TALL);
        TAKE(2);
        TAKE(1);
    }
    for (int i = 0; i < count; i++) {
        float *out = a->out + ((row + i / heads) * cache->heads + head + i % heads) * HEAD_DIM;
        const float inverse = 1 / sum_lanes(queries[i].total);
        for (int v = 0; v < DIM_VECTORS; v++) store(out + dim_at(v), queries[i].mixed[v] * inverse);
    }
}

/* A task is `tokens` rows (x) of `heads_per_task` heads (y). */
KERNEL(attend, Attend) {
    const Step step = a->cache.step;
    const int end = min((x + 1) * a->tokens, step_rows(step));
    for (int row = x * a->tokens, next; row < end; row = next) {
        for (next = row + 1; next < end && step_sequence(step, next) == step_sequence(step, row);) next++;
        attend_rows(a, row, next - row, y * a->heads_per_task, scratch);
    }
}
