/* Many tokens of int8 activations with Arm's i8mm, as a part of int8.h.

   `smmla` multiplies eight columns of two tokens by those of two rows of weights, twice the work of `sdot`. Its result
   is a square: [token][row]. Totals stay in squares for a whole slice, and each lane is scaled as `add_scaled` does it,
   so the bits are those of `multiply`. Two tokens go through a whole panel, bound by the vector units. */
#pragma once

#define MATRIX_ROWS 16

/* The first or the second half of one vector, and then that of another. */
INLINE vi zip_halves(vi a, vi b, int half) {
    return (vi)(half ? vzip2q_s64((int64x2_t)a, (int64x2_t)b) : vzip1q_s64((int64x2_t)a, (int64x2_t)b));
}

/* The same value of two tokens, as a square. */
INLINE vf by_token(float first, float second) {
    return (vf)zip_halves((vi)splat(first), (vi)splat(second), 0);
}

typedef Factors SquareFactors[PARTS][TILES][2];

/* Two steps of a tile become eight columns of its first two rows, and eight of its last two. */
INLINE void to_squares(Unpacked *chunk, SquareFactors factors) {
    for (int t = 0; t < TILES; t++) {
        UNROLL for (int step = 0; step < STEPS; step += 2) {
            const vi first = signed_levels(chunk->codes[step][t]), second = signed_levels(chunk->codes[step + 1][t]);
            chunk->codes[step][t] = zip_low(first, second);
            chunk->codes[step + 1][t] = zip_high(first, second);
        }
        UNROLL for (int part = 0; part < PARTS; part++)
            UNROLL for (int half = 0; half < 2; half++) {
                const Factors f = chunk->factors[part][t];
                factors[part][t][half].scale = (vf)zip_halves((vi)f.scale, (vi)f.scale, half);
#ifdef BLOCK_MIN_AT
                factors[part][t][half].minimum = (vf)zip_halves((vi)f.minimum, (vi)f.minimum, half);
#endif
            }
    }
}

/* totals[tile][half of its rows] += one chunk of two tokens. */
INLINE void multiply_squares(vf totals[TILES][2], const Chunk *first, const Chunk *second, const Unpacked *chunk,
                             SquareFactors factors) {
    UNROLL for (int part = 0; part < PARTS; part++) {
        vi sums[TILES][2] = {0};
        UNROLL for (int step = part * STEPS / PARTS; step < (part + 1) * STEPS / PARTS; step += 2) {
            const int at = step / 4 * 16;
            const vi tokens = zip_halves(load_ints(first->q + at), load_ints(second->q + at), step / 2 % 2);
            UNROLL for (int half = 0; half < 2; half++)
                UNROLL for (int t = 0; t < TILES; t++) {
                    const int8x16_t weights = (int8x16_t)chunk->codes[step + half][t];
                    sums[t][half] = (vi)vmmlaq_s32((int32x4_t)sums[t][half], (int8x16_t)tokens, weights);
                    IN_ORDER(sums[t][half]);
                }
        }
        const int which = PARTS == 1 ? 2 : part;
        const vf scale = by_token(first->scale, second->scale);
        const vf negated = by_token(first->negated_scaled_sum[which], second->negated_scaled_sum[which]);
        UNROLL for (int t = 0; t < TILES; t++)
            UNROLL for (int half = 0; half < 2; half++) {
                const Factors f = factors[part][t][half];
                totals[t][half] = add_scaled_lanes(totals[t][half], sums[t][half], f, scale, negated);
            }
    }
}

APART void matrix_tokens(const Panel *p, Unpacked *slice, int chunks, const Chunk *x, Products *out, bool fresh,
                         size_t ahead) {
    SquareFactors factors[SLICE];
    for (int c = 0; c < chunks; c++) to_squares(slice + c, factors[c]);

    for (int first = 0; first < p->count; first += 2) {
        const int second = min(first + 1, p->count - 1); /* An odd row is paired with itself. */
        const uint8_t *next = first < 2 * TILES ? p->tiles[first / 2] + ahead : NULL;
        vf totals[TILES][2];
        UNROLL for (int t = 0; t < TILES; t++)
            UNROLL for (int half = 0; half < 2; half++)
                totals[t][half] = fresh ? (vf){0} : (vf)zip_halves((vi)out[first][t], (vi)out[second][t], half);
        for (int c = 0; c < chunks; c++) {
            if (next) prefetch_chunk(next, c, 0);
            multiply_squares(totals, x + first * SLICE + c, x + second * SLICE + c, slice + c, factors[c]);
        }
        UNROLL for (int t = 0; t < TILES; t++) {
            out[first][t] = (vf)zip_halves((vi)totals[t][0], (vi)totals[t][1], 0);
            out[second][t] = (vf)zip_halves((vi)totals[t][0], (vi)totals[t][1], 1);
        }
    }
}
