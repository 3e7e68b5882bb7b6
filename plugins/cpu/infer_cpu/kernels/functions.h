/* Functions of one float, with no call and no branch, so that a compiler can turn a loop over them into vector code.
   The vector code and the scalar code at the loop's end do the same arithmetic, and give the same bits. */
#pragma once
#include "kernel.h"

#if defined(__FMA__) || defined(__aarch64__)
INLINE float multiply_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
#else
INLINE float multiply_add(float a, float b, float c) { return a * b + c; }
#endif

/* Within two units in the last place, from underflow to overflow. */
INLINE float inline_exp(float x) {
    const float rounder = 0x1.8p23f, shifted = multiply_add(x, 1.44269504f, rounder), power = shifted - rounder;
    const float rest = multiply_add(power, 2.12194440e-4f, multiply_add(power, -0.693359375f, x));
    const float taylor[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
    float sum = 1.f / 5040;
    UNROLL for (int i = 0; i < 7; i++) sum = multiply_add(sum, rest, taylor[i]);
    /* The power of two is applied in halves, since it may not be a normal float itself. */
    const int32_t whole = to_bits(shifted) - to_bits(rounder), half = whole >> 1;
    const float result = sum * from_bits((half + 127u) << 23) * from_bits((whole - half + 127u) << 23);
    return x < -104 ? 0 : x > 89 ? __builtin_inff() : result;
}

/* Within three units in the last place. Near zero, where the exponential form cancels, it is Cephes' polynomial. */
INLINE float inline_tanh(float x) {
    const float size = __builtin_fabsf(x), square = x * x;
    const float series[] = {2.06390887954e-2f, -5.37397155531e-2f, 1.33314422036e-1f, -3.33332819422e-1f};
    float sum = -5.70498872745e-3f;
    UNROLL for (int i = 0; i < 4; i++) sum = multiply_add(sum, square, series[i]);
    const float small = multiply_add(sum * square, size, size), large = 1 - 2 / (inline_exp(2 * size) + 1);
    return __builtin_copysignf(size < 0.625f ? small : large, x);
}
