/* The products of one chunk on a processor that has a dot instruction, as a part of int8.h. Each group's sum is scaled
   in floats. */
#pragma once

INLINE Factors factors_of(Scales scales) { return (Factors){whole_scale(scales), scales.minimum}; }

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

INLINE void multiply(int tall, int wide, Totals *totals, const Chunk *x, Weights weights) {
    UNROLL for (int part = 0; part < PARTS; part++) {
        const int which = PARTS == 1 ? 2 : part, steps = STEPS / PARTS;
        vi sums[TALLEST][TILES];
        UNROLL for (int r = 0; r < tall; r++)
            UNROLL for (int t = 0; t < wide; t++)
                sums[r][t] = splat_int(x[r * SLICE].negated_sum[which]) * (ZERO - SHIFT);

        UNROLL for (int step = part * steps; step < (part + 1) * steps; step++) {
            vi w[TILES];
            UNROLL for (int t = 0; t < wide; t++) w[t] = codes_from(weights, t, step);
            UNROLL for (int r = 0; r < tall; r++)
                UNROLL for (int t = 0; t < wide; t++) {
#if DOT_BY_LANE
                    sums[r][t] = dot_lane(sums[r][t], w[t], load_ints(x[r * SLICE].q + step / 4 * 16), step % 4);
#else
                    sums[r][t] = dot(sums[r][t], w[t], splat_word(x[r * SLICE].q + 4 * step));
#endif
                    IN_ORDER(sums[r][t]);
                }
        }

        UNROLL for (int t = 0; t < wide; t++) {
            const Factors f = factors_from(weights, t, part);
            UNROLL for (int r = 0; r < tall; r++)
                totals->all[r][t] = add_scaled(totals->all[r][t], sums[r][t], f, x + r * SLICE, which);
        }
    }
}

INLINE void end_run(int tall, int wide, Totals *totals, const Chunk *x, Weights weights) {}
