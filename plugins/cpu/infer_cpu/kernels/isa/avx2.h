/* AVX2 with FMA and F16C, and AVX-VNNI and GFNI where they are switched on. */
#include "intel.h"

#define REGISTERS 16

INLINE vf fused(vf a, vf b, vf c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vf vmax(vf a, vf b) { return _mm256_max_ps(a, b); }
INLINE vf vmin(vf a, vf b) { return _mm256_min_ps(a, b); }

INLINE float sum_lanes(vf v) {
    v += _mm256_permute2f128_ps(v, v, 1);
    v += _mm256_permute_ps(v, 0x4e);
    return v[0] + v[1];
}

INLINE float max_lanes(vf v) {
    v = vmax(v, _mm256_permute2f128_ps(v, v, 1));
    v = vmax(v, _mm256_permute_ps(v, 0x4e));
    return vmax(v, _mm256_permute_ps(v, 0xb1))[0];
}

INLINE vf load_half(const void *p) { return _mm256_cvtph_ps(_mm_loadu_si128(p)); }
INLINE vi load_u16(const void *p) { return (vi)_mm256_cvtepu16_epi32(_mm_loadu_si128(p)); }
INLINE vi load_u8(const void *p) { return (vi)_mm256_cvtepu8_epi32(_mm_loadl_epi64(p)); }
INLINE vi load_i8(const void *p) { return (vi)_mm256_cvtepi8_epi32(_mm_loadl_epi64(p)); }
INLINE void store_half(void *p, vf v) { _mm_storeu_si128(p, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }

INLINE void store_i8(void *p, vi v) {
    const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)v), _mm256_extracti128_si256((__m256i)v, 1));
    _mm_storel_epi64(p, _mm_packs_epi16(shorts, shorts));
}

INLINE vi translate(const void *table, vi codes) {
    return (vi)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(table)), (__m256i)codes);
}

INLINE vi load_quads(const uint8_t *p, size_t stride) {
    const __m256i low = _mm256_castsi128_si256(_mm_loadu_si128((const void *)p));
    return (vi)_mm256_inserti128_si256(low, _mm_loadu_si128((const void *)(p + stride)), 1);
}

INLINE vi zip_low(vi a, vi b) { return (vi)_mm256_unpacklo_epi32((__m256i)a, (__m256i)b); }
INLINE vi zip_high(vi a, vi b) { return (vi)_mm256_unpackhi_epi32((__m256i)a, (__m256i)b); }

INLINE vi unzip_halves(vi v) {
    const __m128i order = _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
    return (vi)_mm256_permute4x64_epi64(_mm256_shuffle_epi8((__m256i)v, _mm256_broadcastsi128_si256(order)), 0xd8);
}

#ifdef __GFNI__
INLINE vu transform_bits(vu bytes, uint64_t matrix) {
    return (vu)__builtin_ia32_vgf2p8affineqb_v32qi((__v32qi)bytes, (__v32qi)_mm256_set1_epi64x(matrix), 0);
}
#endif

#ifdef __AVXVNNI__
#define DOT 1
#define DOT_UNSIGNED 1
INLINE vi dot(vi total, vi w, vi x) { return (vi)_mm256_dpbusd_avx_epi32((__m256i)total, (__m256i)w, (__m256i)x); }
#else
#define DOT_UNSIGNED 1
#define PAIRS_SATURATE 1
INLINE vs dot_pairs(vi w, vi x) { return (vs)_mm256_maddubs_epi16((__m256i)w, (__m256i)x); }
INLINE vi multiplier(vi numbers) {
    const __m128i order = _mm_setr_epi8(0, 1, 0, 1, 4, 5, 4, 5, 8, 9, 8, 9, 12, 13, 12, 13);
    return (vi)_mm256_shuffle_epi8((__m256i)numbers, _mm256_broadcastsi128_si256(order));
}
INLINE vi widen(vs pairs, vi times) { return (vi)_mm256_madd_epi16((__m256i)pairs, (__m256i)times); }
#endif
