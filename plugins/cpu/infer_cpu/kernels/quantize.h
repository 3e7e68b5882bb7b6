/* Rounds activations to int8, a chunk at a time. */
#pragma once
#include "panel.h"

INLINE vf magnitudes(vf v) { return (vf)((vi)v & 0x7fffffff); }

/* Each even lane gets the next one added. */
INLINE vf pair_sums(vf v) {
    typedef uint64_t Pairs VECTOR;
    return v + (vf)((Pairs)v >> 32);
}

INLINE vf rounded(vf v) { return (v + ROUNDER) - ROUNDER; }

#define TRIED_LEVELS 4

/* Of the highest levels for `largest`, the one at which the values lose least by rounding. */
INLINE float best_level(const vf *values, float largest) {
    float best = 127, least_error = __builtin_inff();
    UNROLL for (int level = 127; level > 127 - TRIED_LEVELS; level--) {
        vf squares = {0};
        UNROLL for (int i = 0; i < CHUNK / LANES; i++) {
            const vf scaled = values[i] * (level / largest), lost = scaled - rounded(scaled);
            squares = fused(lost, lost, squares);
        }
        const float error = sum_lanes(squares) * (1.f / (level * level));
        best = error < least_error ? level : best;
        least_error = error < least_error ? error : least_error;
    }
    return best;
}

/* `wide_codes` says that the weights have codes above 127. Where a pair of products saturates at 16 bits, the scale is
   then such that the sum of each pair of activations is within 128 too. That adds about a sixth to the squared error of
   a real model's activations, and trying a few scales wins half of it back. */
INLINE void quantize_chunk(const float *x, Chunk *out, bool wide_codes) {
    const bool limits_pairs = PAIRS_SATURATE && wide_codes;
    vf values[CHUNK / LANES], largest = {0}, sums[2] = {0};
    UNROLL for (int i = 0; i < CHUNK / LANES; i++) {
        values[i] = load(x + i * LANES);
        largest = vmax(largest, magnitudes(values[i]));
    }
    if (limits_pairs)
        UNROLL for (int i = 0; i < CHUNK / LANES; i++) largest = vmax(largest, magnitudes(pair_sums(values[i])));
    const float max_abs = max_lanes(largest);
    const float level = limits_pairs && max_abs > 1e-30f ? best_level(values, max_abs) : 127;
    const float inverse = max_abs > 1e-30f ? level / max_abs : 0;
    UNROLL for (int i = 0; i < CHUNK / LANES; i++) {
        const vf scaled = values[i] * inverse;
        store_i8(out->q + i * LANES, round_to_ints(scaled));
        sums[i * LANES / 16] -= rounded(scaled);
    }
    const float low = sum_lanes(sums[0]), high = sum_lanes(sums[1]), all[3] = {low, high, low + high};
    /* A NaN among the values reaches the sum, and from there the scale: it must not turn into a number. */
    out->scale = max_abs / level + all[2] * 0;
    out->has_subset_sums = false;
    const vi in_first_pair = (lane_numbers() & 2) == 0;
    float of_first_pairs[3];
    UNROLL for (int i = 0; i < 2; i++) of_first_pairs[i] = sum_lanes(choose(in_first_pair, sums[i], (vf){0}));
    of_first_pairs[2] = of_first_pairs[0] + of_first_pairs[1];
    UNROLL for (int i = 0; i < 3; i++) {
        const int32_t whole = (int32_t)all[i], first = (int32_t)of_first_pairs[i];
        out->negated_sum[i] = DOT ? whole : (first & 0xffff) + (whole - first) * 0x10000;
        out->negated_scaled_sum[i] = all[i] * out->scale;
    }
}

/* Writes one of the `rows` rows of a panel's input. */
INLINE void quantize_row(const float *x, int columns, Chunk *out, int rows, int row, bool wide_codes) {
    for (int chunk = 0; chunk < columns / CHUNK; chunk++)
        quantize_chunk(x + chunk * CHUNK, out + chunk_index(rows, row, chunk), wide_codes);
}
