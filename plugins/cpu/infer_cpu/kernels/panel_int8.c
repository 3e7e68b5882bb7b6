/* Quantised weights times int8 activations.

   One or two tokens are bound by memory bandwidth: codes are unpacked in registers, from one stream or from TILES at
   once. More are bound by the integer multipliers: a slice of the panel is unpacked once into L1, and reused for each
   of them. All paths go through `multiply`, so they round alike. */
#include "codes.h"

/* Codes above 127 are shifted into signed bytes, unless the instruction takes unsigned ones. */
#if LARGEST_CODE > 127 && !DOT_UNSIGNED
#define SHIFT 128
#else
#define SHIFT 0
#endif

/* How many steps a 16-bit sum of pairs can take. */
#define PAIR (2 * 127 * (SHIFT ? 128 : LARGEST_CODE))
#define SPAN (8 * PAIR < 32768 ? 8 : 4 * PAIR < 32768 ? 4 : 2 * PAIR < 32768 ? 2 : 1)

/* The block of outputs that stays in registers. */
#define WIDE (REGISTERS == 32 ? 4 : 2)
#define TALL 3

typedef struct {
    vi codes[STEPS][TILES];
    Factors factors[PARTS][TILES];
} Unpacked;

INLINE vi operand(const uint8_t *codes, int step) {
    return read_codes(codes, step) ^ splat_int(SHIFT ? (int32_t)0x80808080 : 0);
}

/* totals[row][tile] += one chunk. The weights come straight from `tiles` if there are any, else from `unpacked`. */
INLINE void multiply(int tall, int wide, vf totals[][TILES], const Chunk *x, const Unpacked *unpacked,
                     const uint8_t *const *tiles, int tile, unsigned chunk) {
    UNROLL for (int part = 0; part < PARTS; part++) {
        const int which = PARTS == 1 ? 2 : part, steps = STEPS / PARTS;
        vi sums[TALL][TILES];
#if !DOT
        vs pairs[TALL][TILES];
#endif
        UNROLL for (int r = 0; r < tall; r++)
            UNROLL for (int t = 0; t < wide; t++)
                sums[r][t] = splat_int(x[r * SLICE].negated_sum[which]) * (ZERO - SHIFT);

        UNROLL for (int s = 0; s < steps; s++) {
            const int step = part * steps + s;
            vi w[TILES];
            UNROLL for (int t = 0; t < wide; t++)
                w[t] = tiles ? operand(codes_of(tiles[tile + t], chunk), step) : unpacked->codes[step][tile + t];
            UNROLL for (int r = 0; r < tall; r++) {
                const vi four = splat_word(x[r * SLICE].q + 4 * step);
                UNROLL for (int t = 0; t < wide; t++) {
#if DOT
                    sums[r][t] = dot(sums[r][t], w[t], four);
                    IN_ORDER(sums[r][t]);
#else
                    const vs more = SHIFT ? dot_pairs_signed(w[t], four) : dot_pairs(w[t], four);
                    pairs[r][t] = s % SPAN ? pairs[r][t] + more : more;
                    if ((s + 1) % SPAN && s + 1 < steps) {
                        IN_ORDER(pairs[r][t]);
                    } else {
                        sums[r][t] += widen(pairs[r][t]);
                        IN_ORDER(sums[r][t]);
                    }
#endif
                }
            }
        }

        UNROLL for (int t = 0; t < wide; t++) {
            const Factors f = tiles ? read_factors(tiles[tile + t], chunk, part) : unpacked->factors[part][tile + t];
            UNROLL for (int r = 0; r < tall; r++) {
                totals[r][t] = fused(to_floats(sums[r][t]), f.scale * x[r * SLICE].scale, totals[r][t]);
#ifdef BLOCK_MIN_AT
                totals[r][t] = fused(f.minimum, splat(x[r * SLICE].negated_scaled_sum[which]), totals[r][t]);
#endif
            }
        }
    }
}

INLINE void few_tokens(int tall, int streams, const Panel *p, Products *out) {
    const Panel panel = *p;
    for (int tile = 0; tile < TILES; tile += streams) {
        vf totals[TALL][TILES] = {0};
        for (unsigned chunk = 0; chunk < (unsigned)panel.columns / CHUNK; chunk++) {
            /* Hints help any processor where unpacking, and not memory, is the limit. */
            UNROLL for (int t = 0; t < streams; t++)
                if (BITS == 1 || (streams == 1 && BITS < 8) || !STREAMS_UNAIDED)
                    prefetch_chunk(panel.tiles[tile + t], chunk, streams == 1 ? 2 * AHEAD : AHEAD);
            const Chunk *x = (const Chunk *)panel.input + chunk_index(panel.rows, panel.first, chunk);
            multiply(tall, streams, totals, x, NULL, panel.tiles, tile, chunk);
        }
        UNROLL for (int r = 0; r < tall; r++)
            UNROLL for (int t = 0; t < streams; t++) out[r][tile + t] = totals[r][t];
    }
}

APART void unpack(const Panel *p, unsigned chunk, Unpacked *restrict to) {
    for (int t = 0; t < TILES; t++) {
        UNROLL for (int step = 0; step < STEPS; step++)
            to->codes[step][t] = operand(codes_of(p->tiles[t], chunk), step);
        UNROLL for (int part = 0; part < PARTS; part++) to->factors[part][t] = read_factors(p->tiles[t], chunk, part);
    }
}

/* Meanwhile it prefetches a slice of one tile, from `next`, if that is not null. */
INLINE void some_tokens(int tall, const Unpacked *slice, int chunks, const Chunk *x, Products *out, bool fresh,
                        const uint8_t *next) {
    for (int tile = 0; tile < TILES; tile += WIDE) {
        vf totals[TALL][TILES];
        UNROLL for (int r = 0; r < tall; r++)
            UNROLL for (int t = 0; t < WIDE; t++) totals[r][t] = fresh ? (vf){0} : out[r][tile + t];
        for (int c = 0; c < chunks; c++) {
            if (next && !tile) prefetch_chunk(next, c, 0);
            multiply(tall, WIDE, totals, x + c, slice + c, NULL, tile, 0);
        }
        UNROLL for (int r = 0; r < tall; r++)
            UNROLL for (int t = 0; t < WIDE; t++) out[r][tile + t] = totals[r][t];
    }
}

APART void whole_block(const Unpacked *slice, int chunks, const Chunk *x, Products *out, bool fresh,
                       const uint8_t *next) {
    some_tokens(TALL, slice, chunks, x, out, fresh, next);
}

_Static_assert(TALL == 3, "the rows that fill no block go in pairs");

EXPORT PANEL(panel_int8) {
    if (p->count == 1) return p->one_stream ? few_tokens(1, 1, p, out) : few_tokens(1, TILES, p, out);
    if (p->count == 2) return p->one_stream ? few_tokens(2, 1, p, out) : few_tokens(2, TILES, p, out);
    Unpacked *slice = scratch;
    const int blocks = p->count / TALL - (p->count % TALL == 1); /* A row alone would leave the multipliers idle. */
    for (int start = 0; start < p->columns / CHUNK; start += SLICE) {
        const int chunks = min(SLICE, p->columns / CHUNK - start);
        const size_t end = (size_t)(start + chunks) * BLOCK_BYTES / CHUNKS;
        /* A burst of misses stalls the multipliers, so each of the first blocks of rows prefetches for one tile. */
        for (int c = 0; c < chunks; c++) {
            for (int t = blocks; t < TILES; t++) prefetch_chunk(p->tiles[t], start + c, AHEAD);
            unpack(p, start + c, slice + c);
        }
        const Chunk *x = (const Chunk *)p->input + chunk_index(p->rows, p->first, start);
        for (int block = 0, row = 0; block < blocks; block++, row += TALL) {
            const uint8_t *next = block < TILES ? p->tiles[block] + end : NULL;
            whole_block(slice, chunks, x + row * SLICE, out + row, !start, next);
        }
        for (int row = blocks * TALL; row < p->count; row += 2)
            some_tokens(2, slice, chunks, x + row * SLICE, out + row, !start, NULL);
    }
}
