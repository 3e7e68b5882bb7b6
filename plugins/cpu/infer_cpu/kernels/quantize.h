/* Rounds activations to int8, a chunk at a time. */
#pragma once
#include "panel.h"

INLINE void quantize_chunk(const float *x, Chunk *out) {
    vf values[CHUNK / LANES], largest = {0}, sums[2] = {0};
    UNROLL for (int i = 0; i < CHUNK / LANES; i++) {
        values[i] = load(x + i * LANES);
        largest = vmax(largest, (vf)((vi)values[i] & 0x7fffffff));
    }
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
    UNROLL for (int i = 0; i < 3; i++) {
        out->negated_sum[i] = (int32_t)all[i];
        out->negated_scaled_sum[i] = all[i] * out->scale;
    }
}

/* Writes one of the `rows` rows of a panel's input. */
INLINE void quantize_row(const float *x, int columns, Chunk *out, int rows, int row) {
    for (int chunk = 0; chunk < columns / CHUNK; chunk++)
        quantize_chunk(x + chunk * CHUNK, out + chunk_index(rows, row, chunk));
}
