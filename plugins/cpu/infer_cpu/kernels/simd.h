/* Vectors of LANES 32-bit lanes. The compiler's own vector types do the arithmetic; a header in isa/ adds what they
   lack:

     fused, vmax, vmin                    a * b + c, and comparisons in which a NaN in the second operand survives
     sum_lanes, max_lanes                 reductions, in a fixed order
     load_half, load_u16, load_u8, load_i8  widening loads
     store_half, store_i8                 narrowing stores
     translate                            each byte, below 16, through a table
     load_quads                           a quad is four lanes; quad q is the 16 bytes at p + q * stride
     zip_low, zip_high                    in each quad, the first or the last two lanes of two vectors, in turns
     unzip_halves                         the low 16 bits of every lane, and then the high 16 bits
     REGISTERS                            how many vectors the processor holds

   and one of two ways to multiply four bytes of a lane by four signed bytes (DOT_UNSIGNED if the first are unsigned):

     dot                                  adds the four products to the lane; DOT
     dot_pairs                            sums them in two 16-bit halves; PAIRS_SATURATE if those are clamped
     widen, multiplier                    adds up a lane's halves, times a small number that `multiplier` has prepared

   Some also have:

     dot_lane                             `dot` with one lane of the second operand in every lane; DOT_BY_LANE
     transform_bits                       each byte times a matrix of 8 by 8 bits, with GFNI */
#pragma once
#include "kernel.h"

#define VECTOR __attribute__((vector_size(4 * LANES)))
typedef float vf VECTOR;
typedef int32_t vi VECTOR;
typedef uint32_t vu VECTOR;
typedef int16_t vs VECTOR;

#include ISA_HEADER

#ifndef DOT
#define DOT 0
#endif
#ifndef PAIRS_SATURATE
#define PAIRS_SATURATE 0
#endif

#define COPY(to, from) __builtin_memcpy(to, from, 4 * LANES)
INLINE vf load(const void *p) { vf v; COPY(&v, p); return v; }
INLINE vi load_ints(const void *p) { vi v; COPY(&v, p); return v; }
INLINE void store(void *p, vf v) { COPY(p, &v); }
INLINE vf load_bf16(const void *p) { return (vf)((vu)load_u16(p) << 16); }

INLINE vf splat(float x) { return x - (vf){0}; }
INLINE vi splat_int(int32_t x) { return x + (vi){0}; }
INLINE vi splat_word(const void *p) { int32_t x; __builtin_memcpy(&x, p, 4); return splat_int(x); }
INLINE vf to_floats(vi v) { return __builtin_convertvector(v, vf); }
INLINE vf choose(vi mask, vf then, vf otherwise) { return (vf)((mask & (vi)then) | (~mask & (vi)otherwise)); }

/* Each byte, shifted right (or left, if `shift` is negative) and masked. No bit of the mask may be another byte's. */
INLINE vu bit_field(vu bytes, int shift, unsigned mask) {
#ifdef __GFNI__
    /* Byte 7 - i of a matrix picks the bit that becomes bit i. These are the identity's bytes for the mask's bits. */
    const uint64_t picks = 0x0102040810204080ull & 0x0101010101010101ull * mask;
    if (shift) return transform_bits(bytes, shift > 0 ? picks << shift : picks >> -shift);
#endif
    return (shift >= 0 ? bytes >> shift : bytes << -shift) & 0x01010101u * mask;
}

INLINE vi lane_numbers(void) {
    static const int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return load_ints(numbers);
}

/* The first `count` lanes, or all of them; the rest read as zero. */
INLINE vf load_some(const float *p, int count) {
    if (count >= LANES) return load(p);
    vf v = {0};
    for (int i = 0; i < count; i++) v[i] = p[i];
    return v;
}

INLINE void store_some(float *p, vf v, int count) {
    if (count >= LANES) store(p, v);
    else for (int i = 0; i < count; i++) p[i] = v[i];
}

/* Adding this to a float below 2^22 rounds it to an integer, which is then in the low bits. */
#define ROUNDER 0x1.8p23f
INLINE vi round_to_ints(vf v) { return (vi)(v + ROUNDER) - (vi)splat(ROUNDER); }

/* Within two units in the last place. It gives 0 below -87, so no result is subnormal, and stops growing at 88. */
INLINE vf vexp(vf x) {
    const vf bounded = vmin(splat(88), vmax(splat(-87), x));
    const vf shifted = fused(bounded, splat(1.44269504f), splat(ROUNDER)), power = shifted - ROUNDER;
    const vf rest = fused(power, splat(2.12194440e-4f), fused(power, splat(-0.693359375f), bounded));
    static const float taylor[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
    vf sum = splat(1.f / 5040);
    UNROLL for (int i = 0; i < 7; i++) sum = fused(sum, rest, splat(taylor[i]));
    return choose(x < -87.f, (vf){0}, sum * (vf)(((vu)shifted + 127) << 23));
}

/* Keeps a sum where it is written. Left alone, compilers gather up an unrolled loop's sums at its end, and spill. */
#if defined(IN_ORDER) /* An emulation of the intrinsics brings its own. */
#elif defined(__x86_64__)
#define IN_ORDER(v) __asm__ volatile("" : "+v"(v))
#elif defined(__aarch64__)
#define IN_ORDER(v) __asm__ volatile("" : "+w"(v))
#else
#define IN_ORDER(v) (void)0
#endif
