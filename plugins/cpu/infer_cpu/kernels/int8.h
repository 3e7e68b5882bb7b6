/* The arithmetic of quantised weights times int8 activations. Every such product goes through `multiply` and `end_run`,
   so that all round alike: for any number of tokens, from repacked tiles or from the file. */
#pragma once
#include "codes.h"

/* Codes above 127 are shifted into signed bytes, unless the instruction takes unsigned ones. If its sums saturate, the
   activations must then have been quantised for `wide_codes`. */
#if LARGEST_CODE > 127 && !DOT_UNSIGNED
#define SHIFT 128
#else
#define SHIFT 0
#endif

/* The block of outputs that stays in registers. */
#define WIDE (REGISTERS == 32 ? 4 : 2)
#define TALL 3
#define TALLEST (LANES == 16 ? 6 : 4) /* For weights that are unpacked in registers, two tiles at a time. */

/* So many chunks make a run. They share a block's scale, which is applied once. Shorter runs do not pay. */
#define RUN_CHUNKS (DOT || CHUNKS % SLICE ? 1 : SLICE)

/* A group's `Scales`, as `factors_of` has prepared them for `multiply`. */
typedef struct {
    vf scale, minimum;
#if !DOT
    vi multiplier;
#endif
} Factors;

typedef struct {
    vi codes[STEPS][TILES];
    Factors factors[PARTS][TILES];
} Unpacked;

/* The weights of one chunk, from tile `tile` on. They come straight from `tiles` if there are any. */
typedef struct {
    const Unpacked *unpacked;
    const uint8_t *const *tiles;
    int tile;
    unsigned chunk;
} Weights;

/* The products of a block of rows and tiles. Those of the current run may be kept apart until it ends. */
typedef struct {
    vf all[TALLEST][TILES], run[TALLEST][TILES];
} Totals;

INLINE Factors factors_of(Scales scales);
INLINE vi operand(vi codes) { return codes ^ splat_int(SHIFT ? (int32_t)0x80808080 : 0); }

INLINE Weights later(Weights w, int chunks) {
    return (Weights){w.tiles ? NULL : w.unpacked + chunks, w.tiles, w.tile, w.chunk + chunks};
}

INLINE vi codes_from(Weights w, int t, int step) {
    if (!w.tiles) return w.unpacked->codes[step][w.tile + t];
    return operand(read_codes(codes_of(w.tiles[w.tile + t], w.chunk), step));
}

INLINE Factors factors_from(Weights w, int t, int part) {
    if (!w.tiles) return w.unpacked->factors[part][w.tile + t];
    return factors_of(read_scales(w.tiles[w.tile + t], w.chunk, part));
}

/* Each of these has `multiply`, which adds one chunk to the totals of `tall` rows and `wide` tiles, and `end_run`,
   which must follow the last chunk of a run, and is given the first. */
#if DOT
#include "int8_dot.h"
#else
#include "int8_pairs.h"
#endif

/* What a block prefetches as it works: each slice that is not null, but for the chunks whose bits are in `skipped`. */
typedef struct {
    const uint8_t *slices[2];
    unsigned skipped;
} Prefetches;

/* Adds a slice to the products of `tall` rows and `wide` tiles, which start from zero if it is `fresh`. */
INLINE void add_slice(int tall, int wide, Weights weights, int chunks, const Chunk *x, Products *out, bool fresh,
                      Prefetches next) {
    Totals totals = {0};
    UNROLL for (int r = 0; r < tall; r++)
        UNROLL for (int t = 0; t < wide; t++) totals.all[r][t] = fresh ? (vf){0} : out[r][weights.tile + t];
    for (int run = 0; run < chunks; run += RUN_CHUNKS) {
        for (int c = run; c < run + RUN_CHUNKS; c++) {
            UNROLL for (int i = 0; i < 2; i++)
                if (next.slices[i] && !(next.skipped >> c & 1)) prefetch_chunk(next.slices[i], c, 0);
            multiply(tall, wide, &totals, x + c, later(weights, c));
        }
        end_run(tall, wide, &totals, x + run, later(weights, run));
    }
    UNROLL for (int r = 0; r < tall; r++)
        UNROLL for (int t = 0; t < wide; t++) out[r][weights.tile + t] = totals.all[r][t];
}

/* Meanwhile it prefetches a slice of one tile, from `next`, if that is not null. */
INLINE void some_tokens(int tall, const Unpacked *slice, int chunks, const Chunk *x, Products *out, bool fresh,
                        const uint8_t *next) {
    for (int tile = 0; tile < TILES; tile += WIDE) {
        const Prefetches prefetches = {{tile ? NULL : next}};
        add_slice(tall, WIDE, (Weights){slice, .tile = tile}, chunks, x, out, fresh, prefetches);
    }
}

APART void whole_block(const Unpacked *slice, int chunks, const Chunk *x, Products *out, bool fresh,
                       const uint8_t *next) {
    some_tokens(TALL, slice, chunks, x, out, fresh, next);
}

/* Matrix instructions take MATRIX_ROWS rows or more, if every code less ZERO fits in a signed byte. They must first
   rewrite the slice, which fewer rows do not repay. */
#if (defined(__AMX_INT8__) || defined(__ARM_FEATURE_MATMUL_INT8)) && ZERO <= 128 && LARGEST_CODE - ZERO <= 127
INLINE vi signed_levels(vi operands) {
    typedef uint8_t Bytes VECTOR;
    return (vi)((Bytes)operands - (uint8_t)(ZERO - SHIFT));
}

#ifdef __AMX_INT8__
#include "int8_amx.h"
#else
#include "int8_i8mm.h"
#endif
#endif

_Static_assert(TALL == 3, "the rows that fill no block go in pairs");

/* Blocks of TALL rows, when there are that many. A row alone would leave the multipliers idle. */
INLINE int blocks_of_rows(const Panel *p) { return p->count / TALL - (p->count % TALL == 1); }

/* Adds the slice from chunk `start` on to every row's products. A burst of misses stalls the multipliers, so each of
   the first blocks of rows prefetches for one tile, from `ahead` bytes into it. The slice may be overwritten. */
INLINE void many_tokens(const Panel *p, Unpacked *slice, int start, int chunks, Products *out, size_t ahead) {
    const int blocks = blocks_of_rows(p);
    const Chunk *x = (const Chunk *)p->input + chunk_index(p->rows, p->first, start);
#ifdef MATRIX_ROWS
    if (p->count >= MATRIX_ROWS) return matrix_tokens(p, slice, chunks, x, out, !start, ahead);
#endif
    for (int block = 0, row = 0; block < blocks; block++, row += TALL)
        whole_block(slice, chunks, x + row * SLICE, out + row, !start, block < TILES ? p->tiles[block] + ahead : NULL);
    for (int row = blocks * TALL; row < p->count; row += 2)
        some_tokens(2, slice, chunks, x + row * SLICE, out + row, !start, NULL);
}
