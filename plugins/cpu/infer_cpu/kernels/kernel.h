/* What every kernel shares with the runtime. The numbers of the step table come from `infer.step`. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))
#define INLINE static inline __attribute__((always_inline))
#define APART static __attribute__((noinline)) /* For a loop that needs the registers to itself. */
#ifdef __clang__
/* Given a count, Clang 15 unrolls a loop before inlining has shown its length, and then keeps the sums in memory. */
#define UNROLL _Pragma("clang loop unroll(full)")
#pragma clang diagnostic ignored "-Wpass-failed"
#else
#define UNROLL _Pragma("GCC unroll 16")
#endif

/* A kernel runs one task of a two-dimensional grid, and `scratch` is SCRATCH_BYTES that belong to the thread. Its
   arguments are a `typedef struct` of pointers, int64_t and double, which `structs.py` reads and fills in by name. */
#define KERNEL(name, Arguments) EXPORT void name(const Arguments *a, int x, int y, void *scratch)

INLINE int min(int a, int b) { return a < b ? a : b; }
INLINE int max(int a, int b) { return a > b ? a : b; }

typedef const int32_t *Step;

INLINE int step_rows(Step step) { return step[STEP_ROWS]; }
INLINE int step_position(Step step, int row) { return step[STEP_HEADER + row * STEP_RECORD + STEP_POSITION]; }
INLINE int step_sequence(Step step, int row) { return step[STEP_HEADER + row * STEP_RECORD + STEP_PAGES]; }
INLINE int step_slot(Step step, int row) { return step[STEP_HEADER + row * STEP_RECORD + STEP_SLOT]; }
INLINE int step_first_row(Step step, int row) { return step[STEP_HEADER + row * STEP_RECORD + STEP_FIRST_ROW]; }
INLINE int step_last_row(Step step, int row) { return step[STEP_HEADER + row * STEP_RECORD + STEP_LAST_ROW]; }
INLINE int step_replayed(Step step, int row) { return step[STEP_HEADER + row * STEP_RECORD + STEP_REPLAYED]; }
INLINE int step_drafted(Step step, int row) { return step[STEP_HEADER + row * STEP_RECORD + STEP_DRAFTED]; }
INLINE int step_image_end(Step step, int row) {
    return step_position(step, row) + max(step[STEP_HEADER + row * STEP_RECORD + STEP_EXTERNAL] - 1, 0);
}
INLINE size_t step_page(Step step, int row, int kind, int position) {
    return step[step_sequence(step, row) + position / PAGE * step[STEP_KINDS] + kind];
}

typedef int32_t Ints __attribute__((vector_size(16)));
typedef float Floats __attribute__((vector_size(16)));
typedef union { float value; uint32_t bits; } Word;

INLINE float from_bits(uint32_t bits) { return (Word){.bits = bits}.value; }
INLINE uint32_t to_bits(float value) { return (Word){.value = value}.bits; }

INLINE float from_half(uint32_t half) {
    const uint32_t magnitude = half & 0x7fff;
    const float value = magnitude < 0x0400   ? (float)magnitude * 0x1p-24f
                        : magnitude < 0x7c00 ? from_bits((magnitude << 13) + ((127 - 15) << 23))
                                             : from_bits(magnitude << 13 | 0x7f800000);
    return from_bits(to_bits(value) | (half & 0x8000) << 16);
}

/* Rounds to the nearest half, ties to even. */
INLINE uint16_t to_half(float value) {
    const uint32_t sign = to_bits(value) >> 16 & 0x8000, magnitude = to_bits(value) & 0x7fffffff;
    if (magnitude >= 0x47800000) return sign | (magnitude > 0x7f800000 ? 0x7e00 : 0x7c00);
    /* Floats next to 0.5 are spaced as subnormal halves are, so the addition does the rounding. */
    if (magnitude < 0x38800000) return sign | (to_bits(from_bits(magnitude) + 0.5f) - to_bits(0.5f));
    return sign | (magnitude - ((127 - 15) << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
}

INLINE int dot4(int a, int b) {
    int total = 0;
    for (int shift = 0; shift < 32; shift += 8) total += (int8_t)(a >> shift) * (int8_t)(b >> shift);
    return total;
}
