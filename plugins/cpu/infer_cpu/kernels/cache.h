/* The KV cache, of CACHE_BITS a value. A page of keys is [KV head][dimension][token], so that a lane is a key and
   scores need no sum across lanes. A page of values is [KV head][token][dimension].

   Under 16 bits it is rounded as `infer.ops.kv_quantization` defines, and a head's codes are followed by their scales. A byte of
   4-bit codes holds two neighbouring dimensions of a key, or the same lane of two neighbouring vectors of a value. */
#pragma once
#include "simd.h"

/* If a head is not whole vectors, its last one overlaps the one before. */
#define DIM_VECTORS ((HEAD_DIM + LANES - 1) / LANES)
INLINE int dim_at(int v) { return HEAD_DIM % LANES ? min(v * LANES, HEAD_DIM - LANES) : v * LANES; }

#if CACHE_BITS >= 16
#define PACKED 1 /* Vectors that come from one load. */

#if CACHE_BITS == 16
typedef uint16_t Cached;
INLINE vf load_cached(const Cached *p) { return load_half(p); }
INLINE void store_cached(Cached *p, vf v) { store_half(p, vmin(splat(65504), vmax(splat(-65504), v))); }
#else
typedef float Cached;
INLINE vf load_cached(const Cached *p) { return load(p); }
INLINE void store_cached(Cached *p, vf v) { store(p, v); }
#endif

typedef struct { Cached at[HEAD_DIM][PAGE]; } Keys;
typedef struct { Cached at[PAGE][HEAD_DIM]; } Values;

/* The n-th vector of a load: from dimension `i` of the keys at `slot` on, or from vector `v` of one value on. */
INLINE vf load_keys(const Keys *keys, int slot, int i, int n) { return load_cached(&keys->at[i][slot]); }
INLINE vf load_value(const Values *values, int slot, int v, int n) { return load_cached(&values->at[slot][dim_at(v)]); }

INLINE void transform(float *head) {}

INLINE void store_value(Values *values, int slot, const float *value) {
    for (int v = 0; v < DIM_VECTORS; v++) store_cached(&values->at[slot][dim_at(v)], load(value + dim_at(v)));
}

INLINE void store_key(Keys *keys, int slot, float *key) {
    Cached rounded[HEAD_DIM];
    for (int v = 0; v < DIM_VECTORS; v++) store_cached(rounded + dim_at(v), load(key + dim_at(v)));
    for (int i = 0; i < HEAD_DIM; i++) keys->at[i][slot] = rounded[i];
}

#else
#define PACKED (8 / CACHE_BITS)
#define RUN 32
#define LOWEST (-(1 << (CACHE_BITS - 1)))
_Static_assert(HEAD_DIM % RUN == 0 && RUN % (PACKED * LANES) == 0, "a head is whole runs, and a run whole loads");

typedef struct { int8_t codes[HEAD_DIM / PACKED][PAGE]; float scales[HEAD_DIM / RUN][PAGE]; } Keys;
typedef struct { int8_t codes[PAGE][HEAD_DIM / PACKED]; float scales[HEAD_DIM / RUN][PAGE]; } Values;

INLINE vf load_codes(const int8_t *p, int n) {
    const vi bytes = load_i8(p);
    return to_floats(PACKED == 1 ? bytes : n ? bytes >> 4 : (vi)((vu)bytes << 28) >> 28);
}

INLINE vf load_keys(const Keys *keys, int slot, unsigned i, int n) {
    return load_codes(&keys->codes[i / PACKED][slot], n) * load(&keys->scales[i / RUN][slot]);
}

INLINE vf load_value(const Values *values, int slot, unsigned v, int n) {
    return load_codes(&values->codes[slot][v / PACKED * LANES], n) * values->scales[v / (RUN / LANES)][slot];
}

/* Hadamard's, in the form whose stages are all alike. */
APART void transform(float *head) {
    for (float *run = head; run < head + HEAD_DIM; run += RUN)
        for (int size = 1; size < RUN; size *= 2) {
            float x[RUN];
            __builtin_memcpy(x, run, sizeof x);
            for (int i = 0; i < RUN / 2; i++) {
                run[i] = x[2 * i] + x[2 * i + 1];
                run[RUN / 2 + i] = x[2 * i] - x[2 * i + 1];
            }
        }
}

/* Gives a run's codes, and returns its scale. */
APART float encode(const float *run, int32_t *codes) {
    int max_rank = 0;
    for (int i = 0; i < RUN; i++) max_rank = max(max_rank, (to_bits(run[i]) & 0x7ffffffe) | to_bits(run[i]) >> 31);
    const float scale = from_bits((max_rank & 0x7ffffffe) | (uint32_t)max_rank << 31) / LOWEST;
    for (int i = 0; i < RUN; i += LANES) {
        const vi rounded = round_to_ints(vmin(splat(-1 - LOWEST), vmax(splat(LOWEST), load(run + i) / scale)));
        COPY(codes + i, &rounded);
    }
    return scale;
}

INLINE int8_t pack(const int32_t *codes, int apart) { return PACKED == 1 ? *codes : (*codes & 15) + 16 * codes[apart]; }

INLINE void store_value(Values *values, int slot, const float *value) {
    for (int run = 0; run < HEAD_DIM / RUN; run++) {
        int32_t codes[RUN];
        values->scales[run][slot] = encode(value + run * RUN, codes);
        for (int i = 0; i < RUN / PACKED; i++)
            values->codes[slot][run * RUN / PACKED + i] = pack(codes + i / LANES * PACKED * LANES + i % LANES, LANES);
    }
}

INLINE void store_key(Keys *keys, int slot, float *key) {
    for (int i = 0; i < HEAD_DIM; i++) key[i] /= RUN;
    transform(key);
    for (int run = 0; run < HEAD_DIM / RUN; run++) {
        int32_t codes[RUN];
        keys->scales[run][slot] = encode(key + run * RUN, codes);
        for (int i = 0; i < RUN / PACKED; i++) keys->codes[run * RUN / PACKED + i][slot] = pack(codes + i * PACKED, 1);
    }
}
#endif

typedef struct {
    Step step;
    Keys *keys;
    Values *values;
    int64_t kind, heads, kv_heads;
} Cache;

/* Which of the cache's `keys` and `values` are a KV head's, in the page that holds a position of the row's sequence. */
INLINE size_t head_in_page(const Cache *cache, int row, int position, int kv_head) {
    return step_page(cache->step, row, cache->kind, position) * cache->kv_heads + kv_head;
}
