/* AVX-512 with VNNI. */
#include <immintrin.h>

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

#define DOT 1
#define DOT_UNSIGNED 1
INLINE vi dot(vi total, vi w, vi x) { return (vi)_mm512_dpbusd_epi32((__m512i)total, (__m512i)w, (__m512i)x); }
