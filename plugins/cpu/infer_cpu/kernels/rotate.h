/* Rotary positions for one head, in place. `angles` is the cosines of its leading pairs, and then their sines. */
#pragma once
#include "kernel.h"

INLINE void rotate_pairs(float *restrict first, float *restrict second, int stride, const float *angles, int pairs) {
    for (ptrdiff_t i = 0; i < pairs; i++) {
        const float x = first[i * stride], y = second[i * stride], cosine = angles[i], sine = angles[pairs + i];
        first[i * stride] = x * cosine - y * sine;
        second[i * stride] = y * cosine + x * sine;
    }
}

INLINE void rotate_head(float *head, const float *angles, int pairs, bool adjacent) {
    if (adjacent) rotate_pairs(head, head + 1, 2, angles, pairs);
    else rotate_pairs(head, head + pairs, 1, angles, pairs);
}
