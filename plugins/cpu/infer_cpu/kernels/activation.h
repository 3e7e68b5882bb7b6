/* The activations that kernels apply to their own results. Both are x * sigmoid(linear * x + cubic * x³). */
#pragma once
#include "simd.h"

typedef enum { SILU, GELU } Activation;

INLINE vf activate(Activation activation, vf x) {
    const float linear = 1.5957691216f, cubic = linear * 0.044715f;
    return x / (1.f + vexp(activation == SILU ? -x : x * fused(x * x, splat(-cubic), splat(-linear))));
}
