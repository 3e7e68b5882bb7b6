/* The products of one chunk on a processor that has no dot instruction, as a part of int8.h.

   Products are summed in the two 16-bit halves of a lane for as long as they fit, and then widened. This is bound by
   the number of vector instructions, so each does what it can: widening also applies the group's scale, and the block's
   scale and the minima wait for the end of a run of chunks. */
#pragma once

#define LARGEST_LEVEL (ZERO > LARGEST_CODE - ZERO ? ZERO : LARGEST_CODE - ZERO)
#define STEPS_THAT_FIT(largest) (32767 / (2 * 127 * (largest)))

/* A 16-bit sum may wrap around on its way, if it ends within range. So one that starts from the zero point's share can
   go on for longer. */
#define CENTRED (ZERO > 0 && ZERO <= LARGEST_CODE && STEPS_THAT_FIT(LARGEST_LEVEL) >= STEPS / 2)
#define FITTING (CENTRED ? STEPS_THAT_FIT(LARGEST_LEVEL) : STEPS_THAT_FIT(LARGEST_CODE))
/* How many steps are summed before they are widened. */
#define SPAN (FITTING >= 8 && PARTS == 1 ? 8 : FITTING >= 4 ? 4 : FITTING >= 2 ? 2 : 1)

#define ONE multiplier(splat_int(1))

INLINE Factors factors_of(Scales scales) {
    return (Factors){scales.block_scale, scales.minimum, multiplier(scales.group_scale)};
}

/* The negated sums of the activations around `step`, for so many steps as are half of a chunk or all of it. */
INLINE vs negated_sums(const Chunk *x, int steps, int step) {
    return (vs)splat_word(&x->negated_sum[steps == STEPS ? 2 : step / (STEPS / 2)]);
}

/* Adds the integer sums of a chunk, with their groups' scales in them. */
INLINE void add_chunk(Totals *totals, int r, int t, vi sums, const Chunk *x, vf block_scale) {
    if (RUN_CHUNKS > 1) totals->run[r][t] = fused(to_floats(sums), splat(x->scale), totals->run[r][t]);
    else totals->all[r][t] = fused(to_floats(sums), block_scale * splat(x->scale), totals->all[r][t]);
}

INLINE void multiply(int tall, int wide, Totals *totals, const Chunk *x, Weights weights) {
    vi sums[TALLEST][TILES] = {0};
    vs pairs[TALLEST][TILES];
    UNROLL for (int step = 0; step < STEPS; step++) {
        const int part = step * PARTS / STEPS;
        vi w[TILES];
        UNROLL for (int t = 0; t < wide; t++) w[t] = codes_from(weights, t, step);
        UNROLL for (int r = 0; r < tall; r++) {
            const Chunk *row = x + r * SLICE;
            const vi four = splat_word(row->q + 4 * step);
            UNROLL for (int t = 0; t < wide; t++) {
                if (step % SPAN == 0) pairs[r][t] = CENTRED ? negated_sums(row, SPAN, step) * (int16_t)ZERO : (vs){0};
                pairs[r][t] += dot_pairs(w[t], four);
                if ((step + 1) % SPAN) {
                    IN_ORDER(pairs[r][t]);
                    continue;
                }
                const vi times = HAS_GROUP_SCALES ? factors_from(weights, t, part).multiplier : ONE;
                sums[r][t] += widen(pairs[r][t], times);
                if (!CENTRED && ZERO != SHIFT && (step + 1) % (STEPS / PARTS) == 0)
                    sums[r][t] += widen(negated_sums(row, STEPS / PARTS, step), times) * (ZERO - SHIFT);
                IN_ORDER(sums[r][t]);
            }
        }
    }
    UNROLL for (int r = 0; r < tall; r++)
        UNROLL for (int t = 0; t < wide; t++)
            add_chunk(totals, r, t, sums[r][t], x + r * SLICE, factors_from(weights, t, 0).scale);
}

INLINE void end_run(int tall, int wide, Totals *totals, const Chunk *x, Weights weights) {
    UNROLL for (int t = 0; RUN_CHUNKS > 1 && t < wide; t++) {
        const vf block_scale = factors_from(weights, t, 0).scale;
        UNROLL for (int r = 0; r < tall; r++) {
            totals->all[r][t] = fused(totals->run[r][t], block_scale, totals->all[r][t]);
            totals->run[r][t] = (vf){0};
        }
    }
#ifdef BLOCK_MIN_AT
    UNROLL for (int group = 0; group < RUN_CHUNKS * PARTS; group++)
        UNROLL for (int t = 0; t < wide; t++) {
            const int chunk = group / PARTS, part = group % PARTS;
            const vf minimum = factors_from(later(weights, chunk), t, part).minimum;
            UNROLL for (int r = 0; r < tall; r++) {
                const float sum = x[r * SLICE + chunk].negated_scaled_sum[PARTS == 1 ? 2 : part];
                totals->all[r][t] = fused(minimum, splat(sum), totals->all[r][t]);
            }
        }
#endif
}
