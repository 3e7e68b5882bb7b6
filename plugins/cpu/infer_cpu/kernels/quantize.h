/* Rounds activations to int8, a chunk at a time. */
#pragma once
#include "panel.h"

INLINE vf magnitudes(vf v) { return (vf)((vi)v & 0x7fffffff); }

/* Each even lane gets the next one added. */
INLINE vf pair_sums(vf v) {
    typedef uint64_t Pairs VECTOR;
    return v + (vf)((Pairs)v >> 32);
}

/* `wide_codes` says that the weights have codes above 127. Where a pair of products saturates at 16 bits, the scale is
   then such that the sum of each pair of activations is within 128 too. */
INLINE void quantize_chunk(const float *x, Chunk *out, bool wide_codes) {
    vf values[CHUNK / LANES], largest = {0}, sums[2] = {0};
    UNROLL for (int i = 0; i < CHUNK / LANES; i++) {
        values[i] = load(x + i * LANES);
        largest = vmax(largest, magnitudes(values[i]));
    }
    if (PAIRS_SATURATE && wide_codes)
        UNROLL for (int i = 0; i < CHUNK / LANES; i++) largest = vmax(largest, magnitudes(pair_sums(values[i])));
    const float max_abs = max_lanes(largest), inverse = max_abs > 1e-30f ? 127 / max_abs : 0;
    UNROLL for (int i = 0; i < CHUNK / LANES; i++) {
        const vf scaled = values[i] * inverse;
        store_i8(out->q + i * LANES, round_to_ints(scaled));
        sums[i * LANES / 16] -= (scaled + ROUNDER) - ROUNDER;
    }
    const float low = sum_lanes(sums[0]), high = sum_lanes(sums[1]), all[3] = {low, high, low + high};
    /* A NaN among the values reaches the sum, and from there the scale: it must not turn into a number. */
    out->scale = max_abs * (1.f / 127) + all[2] * 0;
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
