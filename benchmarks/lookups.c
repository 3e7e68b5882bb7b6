/* A trial, for AVX-512: one token times weights of one or two bits, by table look-ups and by the int8 dot products that
   the cpu backend uses. A lane is a row. A table has the 16 sums that four bits of weights can make of their
   activations, twice over: for the low and the high half of a lane. Building the tables is left out, in their favour.

       cc -O2 -march=native benchmarks/lookups.c -o lookups && ./lookups */
#include <immintrin.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { CHUNKS = 64, TILES = 4, BYTES = 1 << 28, ROUNDS = 15 };
#define UNROLL _Pragma("GCC unroll 8")
#define INLINE static inline __attribute__((always_inline))

int activations[CHUNKS][8];
__m512i tables[CHUNKS][8];
float scales[CHUNKS];

INLINE __m512i by_dots(int bits, const __m512i *codes, int chunk) {
    __m512i sum = _mm512_setzero_si512(), mask = _mm512_set1_epi8((1 << bits) - 1);
    UNROLL for (int step = 0; step < 8; step++) {
        const __m512i four = _mm512_srli_epi32(codes[step * bits / 8], step * bits % 8) & mask;
        sum = _mm512_dpbusd_epi32(sum, four, _mm512_set1_epi32(activations[chunk][step]));
    }
    return sum;
}

INLINE __m512i by_tables(int bits, const __m512i *codes, int chunk) {
    __m512i sum = _mm512_setzero_si512(), mask = _mm512_set1_epi16(15), half = _mm512_set1_epi32(16 << 16);
    UNROLL for (int step = 0; step < 4 * bits; step++) {
        const __m512i nibbles = _mm512_srli_epi32(codes[step / 4], step % 4 * 4);
        const __m512i index = _mm512_ternarylogic_epi32(nibbles, mask, half, 0xEA); /* nibbles & mask | half */
        sum = _mm512_add_epi16(sum, _mm512_permutexvar_epi16(index, tables[chunk][step]));
    }
    return _mm512_madd_epi16(sum, _mm512_set1_epi16(1));
}

INLINE double seconds(int bits, int looks_up, const __m512i *weights) {
    const size_t stream = BYTES / 64 / TILES - 4099;
    const clock_t start = clock();
    __m512 totals[TILES] = {0};
    for (size_t at = 0; at < stream; at += bits)
        UNROLL for (int tile = 0; tile < TILES; tile++) {
            const __m512i *codes = weights + tile * stream + at;
            const int chunk = at / bits % CHUNKS;
            __builtin_prefetch(codes + 32, 0, 2);
            const __m512i sum = looks_up ? by_tables(bits, codes, chunk) : by_dots(bits, codes, chunk);
            totals[tile] += _mm512_cvtepi32_ps(sum) * scales[chunk];
        }
    __asm__ volatile("" : : "v"(totals[0] + totals[1] + totals[2] + totals[3]));
    return (double)(clock() - start) / CLOCKS_PER_SEC;
}

static int rising(const void *a, const void *b) { return *(const double *)a < *(const double *)b ? -1 : 1; }

int main(void) {
    __m512i *weights = memset(aligned_alloc(64, BYTES), 0x5A, BYTES);
    double ratios[2][ROUNDS];
    for (int round = 0; round < ROUNDS; round++) {
        ratios[0][round] = seconds(1, 0, weights) / seconds(1, 1, weights);
        ratios[1][round] = seconds(2, 0, weights) / seconds(2, 1, weights);
    }
    for (int bits = 1; bits <= 2; bits++) {
        double *each = ratios[bits - 1];
        qsort(each, ROUNDS, sizeof *each, rising);
        printf("%d-bit: tables are %.2f (%.2f to %.2f) times as fast\n", bits, each[ROUNDS / 2], each[0],
               each[ROUNDS - 1]);
    }
}
