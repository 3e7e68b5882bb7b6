/* AVX-512 with VNNI, and GFNI where it is switched on. */
#include "intel.h"

#define REGISTERS 32

INLINE vf fused(vf a, vf b, vf c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vf vmax(vf a, vf b) { return _mm512_max_ps(a, b); }
INLINE vf vmin(vf a, vf b) { return _mm512_min_ps(a, b); }
INLINE float sum_lanes(vf v) { return _mm512_reduce_add_ps(v); }
INLINE float max_lanes(vf v) { return _mm512_reduce_max_ps(v); }

INLINE vf load_half(const void *p) { return _mm512_cvtph_ps(_mm256_loadu_si256(p)); }
INLINE vi load_u16(const void *p) { return (vi)_mm512_cvtepu16_epi32(_mm256_loadu_si256(p)); }
INLINE vi load_u8(const void *p) { return (vi)_mm512_cvtepu8_epi32(_mm_loadu_si128(p)); }
INLINE vi load_i8(const void *p) { return (vi)_mm512_cvtepi8_epi32(_mm_loadu_si128(p)); }
INLINE void store_half(void *p, vf v) { _mm256_storeu_si256(p, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }
INLINE void store_i8(void *p, vi v) { _mm_storeu_si128(p, _mm512_cvtepi32_epi8((__m512i)v)); }

INLINE vi translate(const void *table, vi codes) {
    return (vi)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(table)), (__m512i)codes);
}

INLINE vi load_quads(const uint8_t *p, size_t stride) {
    __m512i v = _mm512_castsi128_si512(_mm_loadu_si128((const void *)p));
    v = _mm512_inserti32x4(v, _mm_loadu_si128((const void *)(p + stride)), 1);
    v = _mm512_inserti32x4(v, _mm_loadu_si128((const void *)(p + 2 * stride)), 2);
    return (vi)_mm512_inserti32x4(v, _mm_loadu_si128((const void *)(p + 3 * stride)), 3);
}

INLINE vi zip_low(vi a, vi b) { return (vi)_mm512_unpacklo_epi32((__m512i)a, (__m512i)b); }
INLINE vi zip_high(vi a, vi b) { return (vi)_mm512_unpackhi_epi32((__m512i)a, (__m512i)b); }

INLINE vi unzip_halves(vi v) {
    const vs order = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30,
                      1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31};
    return (vi)_mm512_permutexvar_epi16((__m512i)order, (__m512i)v);
}

#ifdef __GFNI__
INLINE vu transform_bits(vu bytes, uint64_t matrix) {
    return (vu)__builtin_ia32_vgf2p8affineqb_v64qi((__v64qi)bytes, (__v64qi)_mm512_set1_epi64(matrix), 0);
}
#endif

#define DOT 1
#define DOT_UNSIGNED 1
INLINE vi dot(vi total, vi w, vi x) { return (vi)_mm512_dpbusd_epi32((__m512i)total, (__m512i)w, (__m512i)x); }
