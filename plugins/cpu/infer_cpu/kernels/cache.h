/* The KV cache. A page of keys is [KV head][dimension][token], so that a lane is a key and scores need no sum across
   lanes. A page of values is [KV head][token][dimension]. */
#pragma once
#include "simd.h"

#if HALF_CACHE
typedef uint16_t Cached;
INLINE vf load_cached(const Cached *p) { return load_half(p); }
INLINE void store_cached(Cached *p, vf v) { store_half(p, vmin(splat(65504), vmax(splat(-65504), v))); }
#else
typedef float Cached;
INLINE vf load_cached(const Cached *p) { return load(p); }
INLINE void store_cached(Cached *p, vf v) { store(p, v); }
#endif

typedef struct {
    Step step;
    Cached *keys, *values;
    int64_t kind, heads, kv_heads;
} Cache;

/* Where a KV head starts, in the page that holds a position of the row's sequence. */
INLINE size_t head_in_page(const Cache *cache, int row, int position, int kv_head) {
    return (step_page(cache->step, row, cache->kind, position) * cache->kv_heads + kv_head) * PAGE * HEAD_DIM;
}
