/* Queries meet one page of the cache, in either of two ways that give the same bits.

   A few read it as it lies, and are bound by memory. Many are bound by the float multipliers: a strip of the page is
   widened to float32 in L1, and serves them all. Both cross the page in strides that no processor foresees, so the
   next page is prefetched meanwhile, from end to end. */
#pragma once
#include "cache.h"
#include "functions.h"

#define KEY_VECTORS (PAGE / LANES)
#define NO_SCORE -3e38f
#define STRIP (REGISTERS == 32 && LANES == 4 ? 4 : 2) /* Vectors. */
#define STRIPS ((DIM_VECTORS + STRIP - 1) / STRIP)    /* In a value. The last may be padded. */

typedef struct {
    vf mixed[STRIPS * STRIP], row_sum, rescale, scores[KEY_VECTORS];
    float q[HEAD_DIM], row_max;
    int first, last; /* The positions that it sees. */
} Query;

/* What a query has gathered from some splits. `attention.py` knows its size. */
typedef struct {
    vf mixed[DIM_VECTORS], row_sum, row_max;
} Partial;

INLINE void clear_sums(Query *query) {
    query->row_max = NO_SCORE;
    query->row_sum = (vf){0};
    UNROLL for (int v = 0; v < STRIPS * STRIP; v++) query->mixed[v] = (vf){0};
}

/* Adds a split to those before it. One in which the query saw nothing changes nothing, and nor does adding to one. */
INLINE void merge(Partial *total, const vf *mixed, vf row_sum, vf row_max) {
    const vi grows = row_max > total->row_max;
    const vf rescale = vexp(choose(grows, total->row_max - row_max, row_max - total->row_max));
    const vf of_total = choose(grows, rescale, splat(1)), of_split = choose(grows, splat(1), rescale);
    total->row_max = choose(grows, row_max, total->row_max);
    total->row_sum = fused(total->row_sum, of_total, row_sum * of_split);
    UNROLL for (int v = 0; v < DIM_VECTORS; v++)
        total->mixed[v] = fused(total->mixed[v], of_total, mixed[v] * of_split);
}

/* Moves what the query has gathered into `total`, and starts its next split. */
INLINE void end_split(Query *query, Partial *total, bool is_first) {
    if (is_first) {
        UNROLL for (int v = 0; v < DIM_VECTORS; v++) total->mixed[v] = query->mixed[v];
        total->row_sum = query->row_sum;
        total->row_max = splat(query->row_max);
    } else {
        merge(total, query->mixed, query->row_sum, splat(query->row_max));
    }
    query->row_max = NO_SCORE; /* The next page then rescales the sums by zero. */
}

/* A `sink`, if there is one, is a score without a value. It joins the softmax once, after all the splits. */
INLINE void write_result(const Partial *total, const float *sink, float *out) {
    const float row_sum = sum_lanes(total->row_sum);
    const float inverse = 1 / (sink ? row_sum + inline_exp(*sink - total->row_max[0]) : row_sum);
    for (int v = 0; v < DIM_VECTORS; v++) store(out + dim_at(v), total->mixed[v] * inverse);
}

typedef struct {
    const Keys *keys, *next_keys;
    const Values *values, *next_values;
    int start; /* Its first position. */
} Page;

/* The slots of a page that any of these queries sees. */
typedef struct { int begin, end; } Seen;

INLINE Seen seen_by(const Query *queries, int count, const Page *page) {
    return (Seen){max(queries[0].first - page->start, 0), min(queries[count - 1].last + 1 - page->start, PAGE)};
}

/* One of so many parts of the next page's keys and of its values, as far as L2. */
INLINE void prefetch_next(const Page *page, unsigned part, unsigned parts) {
    const unsigned bytes = (sizeof(Keys) + parts - 1) / parts;
    UNROLL for (unsigned at = 0; at < bytes; at += 64) {
        __builtin_prefetch((const char *)page->next_keys + part * bytes + at, 0, 2);
        __builtin_prefetch((const char *)page->next_values + part * bytes + at, 0, 2);
    }
}

/* Turns the scores of the page at `start` into weights, and notes the factor that rescales all earlier ones. */
APART void weigh(Query *query, int start) {
#ifdef CAP
    float *scores = (float *)query->scores;
    for (int key = 0; key < PAGE; key++) scores[key] = CAP * inline_tanh(scores[key] * (1 / CAP));
#endif
    if (start < query->first || start + PAGE - 1 > query->last)
        UNROLL for (int v = 0; v < KEY_VECTORS; v++) {
            const vi position = lane_numbers() + (start + v * LANES);
            const vi seen = (position >= query->first) & (position <= query->last);
            query->scores[v] = choose(seen, query->scores[v], splat(-__builtin_inff()));
        }
    vf largest = splat(query->row_max);
    UNROLL for (int v = 0; v < KEY_VECTORS; v++) largest = vmax(largest, query->scores[v]);
    const float row_max = max_lanes(largest);
    query->rescale = query->row_max == NO_SCORE ? (vf){0} : vexp(splat(query->row_max - row_max));
    query->row_max = row_max;
    query->row_sum *= query->rescale;
    UNROLL for (int v = 0; v < KEY_VECTORS; v++)
        query->row_sum += query->scores[v] = vexp(query->scores[v] - row_max);
}

#define FEW 4 /* Queries that share each load from the cache. */
/* Vectors that stay in registers. */
#define SUMS (REGISTERS == 32 && DIM_VECTORS % 5 == 0 && PACKED == 1 ? 20 : REGISTERS / 2)

INLINE void score(int tall, Query *queries, const Page *page, Seen seen) {
    const int wide = min(KEY_VECTORS, REGISTERS / 2 / tall), loads = HEAD_DIM / PACKED;
    for (int v = seen.begin / LANES / wide * wide; v * LANES < seen.end; v += wide) {
        vf sums[FEW][SUMS] = {0};
        for (int i = 0; i < HEAD_DIM; i += PACKED) {
            prefetch_next(page, v / wide * loads + i / PACKED, 2 * KEY_VECTORS / wide * loads);
            UNROLL for (int j = 0; j < wide; j++)
                UNROLL for (int n = 0; n < PACKED; n++) {
                    const vf key = load_keys(page->keys, (v + j) * LANES, i, n);
                    UNROLL for (int r = 0; r < tall; r++)
                        sums[r][j] = fused(key, splat(queries[r].q[i + n]), sums[r][j]);
                }
        }
        UNROLL for (int r = 0; r < tall; r++)
            UNROLL for (int j = 0; j < wide; j++) queries[r].scores[v + j] = sums[r][j];
    }
}

INLINE void mix(int tall, int wide, Query *queries, const Page *page, Seen seen, int v, int pass, int passes) {
    vf sums[FEW][SUMS];
    UNROLL for (int r = 0; r < tall; r++)
        UNROLL for (int j = 0; j < wide; j++) sums[r][j] = queries[r].mixed[v + j] * queries[r].rescale;
    for (int key = seen.begin; key < seen.end; key++) {
        prefetch_next(page, (passes + pass) * PAGE + key, 2 * passes * PAGE);
        UNROLL for (int j = 0; j < wide; j++) {
            const vf value = load_value(page->values, key, v + j - j % PACKED, j % PACKED);
            UNROLL for (int r = 0; r < tall; r++)
                sums[r][j] = fused(value, splat(((const float *)queries[r].scores)[key]), sums[r][j]);
        }
    }
    UNROLL for (int r = 0; r < tall; r++)
        UNROLL for (int j = 0; j < wide; j++) queries[r].mixed[v + j] = sums[r][j];
}

INLINE void few_queries(int tall, Query *queries, const Page *page) {
    const Seen seen = seen_by(queries, tall, page);
    if (seen.begin >= seen.end) return;
    score(tall, queries, page, seen);
    for (int r = 0; r < tall; r++) weigh(queries + r, page->start);
    const int wide = min(DIM_VECTORS, SUMS / tall), full = DIM_VECTORS / wide, rest = DIM_VECTORS % wide;
    for (int pass = 0; pass < full; pass++) mix(tall, wide, queries, page, seen, pass * wide, pass, full + !!rest);
    if (rest) mix(tall, rest, queries, page, seen, full * wide, full, full + 1);
}

#define TALL 6 /* Queries that share each load from a strip. */
typedef vf Strip[STRIP];

/* Either the scores from vector `v` on, with a line of the strip for each dimension, or the mixed values, with a line
   for each slot. */
INLINE void multiply(int tall, bool mixing, Query *queries, const Strip *strip, const Page *page, int v) {
    const Seen seen = seen_by(queries, tall, page), lines = mixing ? seen : (Seen){0, HEAD_DIM};
    if (!mixing && (seen.end <= v * LANES || seen.begin >= (v + STRIP) * LANES)) return;
    Strip sums[TALL];
    UNROLL for (int r = 0; r < tall; r++)
        UNROLL for (int j = 0; j < STRIP; j++)
            sums[r][j] = mixing ? queries[r].mixed[v + j] * queries[r].rescale : (vf){0};
    _Pragma("GCC unroll 4") for (int i = lines.begin; i < lines.end; i++)
        UNROLL for (int r = 0; r < tall; r++) {
            const vf x = splat(mixing ? ((const float *)queries[r].scores)[i] : queries[r].q[i]);
            UNROLL for (int j = 0; j < STRIP; j++) sums[r][j] = fused(strip[i][j], x, sums[r][j]);
        }
    UNROLL for (int r = 0; r < tall; r++)
        UNROLL for (int j = 0; j < STRIP; j++) (mixing ? queries[r].mixed : queries[r].scores)[v + j] = sums[r][j];
}

#define VALUE_STRIPS (16384 / (PAGE * (int)sizeof(Strip))) /* Strips of values that lie in L1 together. */

/* Each block of queries meets all of so many strips in turn, which are PAGE lines apart. */
INLINE void multiply_all(bool mixing, Query *queries, int count, const Strip *strip, int strips, const Page *page,
                         int v) {
    int i = 0;
    for (; i + TALL <= count; i += TALL)
        for (int s = 0; s < strips; s++) multiply(TALL, mixing, queries + i, strip + s * PAGE, page, v + s * STRIP);
    for (; i + 4 <= count; i += 4)
        for (int s = 0; s < strips; s++) multiply(4, mixing, queries + i, strip + s * PAGE, page, v + s * STRIP);
    for (; i < count; i++)
        for (int s = 0; s < strips; s++) multiply(1, mixing, queries + i, strip + s * PAGE, page, v + s * STRIP);
}

APART void many_queries(Query *queries, int count, const Page *page) {
    const Seen seen = seen_by(queries, count, page);
    Strip strip[HEAD_DIM > VALUE_STRIPS * PAGE ? HEAD_DIM : VALUE_STRIPS * PAGE];
    for (int v = seen.begin / LANES / STRIP * STRIP; v * LANES < seen.end; v += STRIP) {
        for (int i = 0; i < HEAD_DIM; i += PACKED)
            UNROLL for (int j = 0; j < STRIP; j++)
                UNROLL for (int n = 0; n < PACKED; n++) strip[i + n][j] = load_keys(page->keys, (v + j) * LANES, i, n);
        multiply_all(false, queries, count, strip, 1, page, v);
    }
    for (int i = 0; i < count; i++) {
        for (int part = i; part < TASK_QUERIES; part += count) prefetch_next(page, part, TASK_QUERIES);
        weigh(queries + i, page->start);
    }
    for (int first = 0; first < STRIPS; first += VALUE_STRIPS) {
        const int strips = min(VALUE_STRIPS, STRIPS - first);
        for (int key = seen.begin; key < seen.end; key++)
            UNROLL for (int s = 0; s < strips; s++)
                UNROLL for (int j = 0; j < STRIP; j++) {
                    const int vector = min((first + s) * STRIP + j - j % PACKED, DIM_VECTORS - PACKED);
                    strip[s * PAGE + key][j] = load_value(page->values, key, vector, j % PACKED);
                }
        multiply_all(true, queries, count, strip, strips, page, first * STRIP);
    }
}

INLINE void attend_page(Query *queries, int count, Page page) {
    if (count >= 4 * TALL) return many_queries(queries, count, &page);
    int i = 0;
    for (; i + FEW <= count; i += FEW) few_queries(FEW, queries + i, &page);
    for (; i + 2 <= count; i += 2) few_queries(2, queries + i, &page);
    if (i < count) few_queries(1, queries + i, &page);
}
