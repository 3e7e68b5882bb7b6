/* Tables of the sums of one row's activations, with which weights of one bit need no multiplications.

   A nibble of codes picks a subset of four activations, so a byte shuffle looks up its sum for 32 rows of weights at
   once. A sum must fit in a byte, so each activation is split into two digits of base 16, which have a table each. The
   results are exactly those of the dot products, in about 70% of their time. With a dot instruction there is
   nothing to gain. */
#pragma once
#include "panel.h"

#if defined(__AVX2__) && !DOT
#define SUBSET_SUMS 1

/* For each byte of a lane's codes and each of its nibbles, the sums of the low digits and of the high ones. */
typedef struct {
    int8_t sums[4][2][2][16];
} SubsetSums;

/* The tables follow the chunks of a step that has one row. */
INLINE SubsetSums *subset_sums_of(const Chunk *row, int columns) {
    return (SubsetSums *)(row + (columns / CHUNK + SLICE - 1) / SLICE * SLICE);
}

typedef int8_t vb VECTOR;

INLINE void tabulate_chunk(Chunk *x, SubsetSums *out) {
    const vb entries = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15,
                        0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const vb q = (vb)load_ints(x->q);
    /* Four entries of low digits add up to 240 at most. Less 128 that is a signed byte; the high ones repay it. */
    const __m256i bias = _mm256_setr_m128i(_mm_set1_epi8(-128), _mm_set1_epi8(128 / 16));
    const __m256i low = (__m256i)(q & 15), high = (__m256i)(q >> 4);
    const __m256i digits[2] = {_mm256_permute2x128_si256(low, high, 0x20), _mm256_permute2x128_si256(low, high, 0x31)};
    UNROLL for (int byte = 0; byte < 4; byte++)
        UNROLL for (int nibble = 0; nibble < 2; nibble++) {
            vb sums = byte % 2 || nibble ? (vb){0} : (vb)bias;
            UNROLL for (int bit = 0; bit < 4; bit++) {
                const vb picks = ((entries & (int8_t)(1 << bit)) == 0) | (int8_t)(4 * bit + byte);
                sums += (vb)_mm256_shuffle_epi8(digits[nibble], (__m256i)picks);
            }
            COPY(out->sums[byte][nibble], &sums);
        }
    x->has_subset_sums = true;
}

/* Each tile's sums of a chunk: `step` times the activations whose code is 1, less `zero` times all of them. */
INLINE void look_up_sums(const vi codes[TILES], const Chunk *x, const SubsetSums *tables, int step, int zero,
                         vi sums[TILES]) {
    /* Transpose, so that a vector has the same byte of every row of the panel. */
    const __m128i order = _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    const __m256i by_byte = _mm256_broadcastsi128_si256(order);
    vi tiles[TILES];
    UNROLL for (int t = 0; t < TILES; t++) tiles[t] = (vi)_mm256_shuffle_epi8((__m256i)codes[t], by_byte);
    vs words[2] = {0};
    UNROLL for (int half = 0; half < 2; half++) {
        const __m256i first = (__m256i)(half ? zip_high(tiles[0], tiles[1]) : zip_low(tiles[0], tiles[1]));
        const __m256i second = (__m256i)(half ? zip_high(tiles[2], tiles[3]) : zip_low(tiles[2], tiles[3]));
        const vu bytes[2] = {(vu)_mm256_unpacklo_epi64(first, second), (vu)_mm256_unpackhi_epi64(first, second)};
        vb digits[2] = {0};
        UNROLL for (int n = 0; n < 4; n++) {
            const vi nibbles = (vi)(bytes[n / 2] >> n % 2 * 4 & 0x0f0f0f0f);
            UNROLL for (int d = 0; d < 2; d++)
                digits[d] += (vb)translate(tables->sums[2 * half + n / 2][n % 2][d], nibbles);
        }
        const vi places = splat_int(0x10011001);
        words[0] += dot_pairs(places, (vi)_mm256_unpacklo_epi8((__m256i)digits[0], (__m256i)digits[1]));
        words[1] += dot_pairs(places, (vi)_mm256_unpackhi_epi8((__m256i)digits[0], (__m256i)digits[1]));
    }
    const __m256i negated_sum = _mm256_set1_epi16(x->negated_sum[2] + (x->negated_sum[2] >> 16));
    const __m256i weights = _mm256_set1_epi32(step | (unsigned)zero << 16);
    UNROLL for (int t = 0; t < TILES; t++) {
        const __m256i own = (__m256i)words[t / 2];
        const __m256i pairs =
            t % 2 ? _mm256_unpackhi_epi16(own, negated_sum) : _mm256_unpacklo_epi16(own, negated_sum);
        sums[t] = (vi)_mm256_madd_epi16(pairs, weights);
    }
}
#endif

/* Adds the tables to a step's one quantised row, which must have room for five times its size. */
INLINE void tabulate_row(Chunk *row, int columns) {
#if SUBSET_SUMS
    for (int chunk = 0; chunk < columns / CHUNK; chunk++)
        tabulate_chunk(row + chunk, subset_sums_of(row, columns) + chunk);
#endif
}
