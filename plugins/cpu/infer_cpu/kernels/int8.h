/* The arithmetic of quantised weights times int8 activations. Every such product goes through `multiply`, so that all
   round alike: for any number of tokens, from repacked tiles or from the file. */
#pragma once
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

INLINE vi operand(vi codes) { return codes ^ splat_int(SHIFT ? (int32_t)0x80808080 : 0); }

INLINE vf add_scaled_lanes(vf total, vi sums, Factors f, vf scale, vf negated_scaled_sum) {
    total = fused(to_floats(sums), f.scale * scale, total);
#ifdef BLOCK_MIN_AT
    total = fused(f.minimum, negated_scaled_sum, total);
#endif
    return total;
}

/* `total` plus the integer sums of a chunk, or of the part of it that `which` names among its sums of activations. */
INLINE vf add_scaled(vf total, vi sums, Factors f, const Chunk *x, int which) {
    return add_scaled_lanes(total, sums, f, splat(x->scale), splat(x->negated_scaled_sum[which]));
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
                w[t] = tiles ? operand(read_codes(codes_of(tiles[tile + t], chunk), step))
                             : unpacked->codes[step][tile + t];
            UNROLL for (int r = 0; r < tall; r++) {
#if !DOT_BY_LANE
                const vi four = splat_word(x[r * SLICE].q + 4 * step);
#endif
                UNROLL for (int t = 0; t < wide; t++) {
#if DOT_BY_LANE
                    sums[r][t] = dot_lane(sums[r][t], w[t], load_ints(x[r * SLICE].q + step / 4 * 16), step % 4);
                    IN_ORDER(sums[r][t]);
#elif DOT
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
            UNROLL for (int r = 0; r < tall; r++)
                totals[r][t] = add_scaled(totals[r][t], sums[r][t], f, x + r * SLICE, which);
        }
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
