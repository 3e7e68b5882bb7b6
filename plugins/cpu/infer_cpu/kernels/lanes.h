/* Reads a tile as it lies in the file, LANES rows one after another, so that a lane is a row. `lanes.py` prints a
   format's description in these terms. A span is the SPAN_BYTES of each row that are read together. */
#pragma once
#include "panel.h"

#define BY_LANE(type, value) ({ type v; UNROLL for (int lane = 0; lane < LANES; lane++) v[lane] = value; v; })

typedef struct {
    const uint8_t *start;
    size_t stride; /* From one row to the next. */
} Span;

typedef uint8_t Spare[LANES][SPAN_BYTES];

/* Span `n` of a tile. That of a tile which is short of rows is copied, with its last row over again. */
INLINE Span span_of(const uint8_t *tile, size_t row_bytes, int missing, size_t n, Spare spare) {
    const uint8_t *start = tile + n * SPAN_BYTES;
    if (__builtin_expect(!missing, 1)) return (Span){start, row_bytes};
    _Pragma("GCC unroll 1") for (int lane = 0; lane < LANES; lane++)
        __builtin_memcpy(spare[lane], start + min(lane, LANES - 1 - missing) * row_bytes, SPAN_BYTES);
    return (Span){spare[0], SPAN_BYTES};
}

/* Prefetches the share of a tile that falls to one of the `parts` parts of a span, if spans lay end to end. */
INLINE void prefetch_part(const uint8_t *spans, int part, int parts) {
    const int lines = (LANES * SPAN_BYTES + 63) / 64, first = lines * part / parts;
    prefetch(spans + 64 * first, 64 * (lines * (part + 1) / parts - first));
}

/* How far it is from a tile to the one that takes its place in the next panel. */
INLINE size_t to_next_panel(const Panel *p, size_t tile_bytes) {
    return p->tiles[1] == p->tiles[0] + tile_bytes ? TILES * tile_bytes : tile_bytes;
}

/* Four words, from byte `at` of each row's span on. It reads nothing past the span, which may be the file's last. */
INLINE void transpose(Span span, int at, vi *words) {
#if SPAN_BYTES < 16
    int32_t rows[LANES][4] = {0};
    for (int lane = 0; lane < LANES; lane++) __builtin_memcpy(rows[lane], span.start + lane * span.stride, SPAN_BYTES);
    UNROLL for (int i = 0; i < 4; i++) words[i] = BY_LANE(vi, rows[lane][i]);
#else
    vi rows[4];
    const uint8_t *row = span.start + at;
    UNROLL for (int i = 0; i < 4; i++, row += span.stride) {
        __asm__("" : "+r"(row)); /* Or each row's address is kept, and there are too few registers for that. */
        rows[i] = load_quads(row, 4 * span.stride);
    }
    const vi even[] = {zip_low(rows[0], rows[2]), zip_high(rows[0], rows[2])};
    const vi odd[] = {zip_low(rows[1], rows[3]), zip_high(rows[1], rows[3])};
    UNROLL for (int i = 0; i < 2; i++) {
        words[2 * i] = zip_low(even[i], odd[i]);
        words[2 * i + 1] = zip_high(even[i], odd[i]);
    }
#endif
}

INLINE vi gather(const int *table, vi index) {
#if defined(__AVX512F__)
    return (vi)_mm512_i32gather_epi32((__m512i)index, table, 4);
#elif defined(__AVX2__)
    return (vi)_mm256_i32gather_epi32(table, (__m256i)index, 4);
#else
    return BY_LANE(vi, table[index[lane]]);
#endif
}

INLINE vf from_halves(vi bits) {
    const vi halves = unzip_halves(bits);
    return load_half(&halves);
}
