/* RMS normalisation of one run of floats. */
#pragma once
#include "simd.h"

INLINE void normalize(const float *x, const float *weight, float *out, int size, float eps) {
    vf squares = {0};
    for (int i = 0; i < size; i += LANES) {
        const vf v = load_some(x + i, size - i);
        squares = fused(v, v, squares);
    }
    const float scale = 1 / __builtin_sqrtf(sum_lanes(squares) / size + eps);
    for (int i = 0; i < size; i += LANES)
        store_some(out + i, load_some(x + i, size - i) * scale * load_some(weight + i, size - i), size - i);
}
