/* 64-bit Arm, with the dot-product instructions where they are switched on. */
#include <arm_neon.h>

#define REGISTERS 32

INLINE vf fused(vf a, vf b, vf c) { return (vf)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b); }
INLINE vf vmax(vf a, vf b) { return (vf)vmaxq_f32((float32x4_t)a, (float32x4_t)b); }
INLINE vf vmin(vf a, vf b) { return (vf)vminq_f32((float32x4_t)a, (float32x4_t)b); }
INLINE float sum_lanes(vf v) { return vaddvq_f32((float32x4_t)v); }
INLINE float max_lanes(vf v) { return vmaxvq_f32((float32x4_t)v); }

INLINE uint8x8_t four_bytes(const void *p) {
    uint32_t word;
    __builtin_memcpy(&word, p, 4);
    return vreinterpret_u8_u32(vdup_n_u32(word));
}

INLINE vf load_half(const void *p) { return (vf)vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(p))); }
INLINE vi load_u16(const void *p) { return (vi)vmovl_u16(vld1_u16(p)); }
INLINE vi load_u8(const void *p) { return (vi)vmovl_u16(vget_low_u16(vmovl_u8(four_bytes(p)))); }
INLINE vi load_i8(const void *p) { return (vi)vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_u8(four_bytes(p))))); }
INLINE void store_half(void *p, vf v) { vst1_u16(p, vreinterpret_u16_f16(vcvt_f16_f32((float32x4_t)v))); }

INLINE void store_i8(void *p, vi v) {
    const int16x4_t shorts = vmovn_s32((int32x4_t)v);
    const int8x8_t bytes = vmovn_s16(vcombine_s16(shorts, shorts));
    __builtin_memcpy(p, &bytes, 4);
}

INLINE vi translate(const void *table, vi codes) { return (vi)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)codes); }

INLINE vi load_quads(const uint8_t *p, size_t stride) { return (vi)vld1q_u8(p); }
INLINE vi zip_low(vi a, vi b) { return (vi)vzip1q_s32((int32x4_t)a, (int32x4_t)b); }
INLINE vi zip_high(vi a, vi b) { return (vi)vzip2q_s32((int32x4_t)a, (int32x4_t)b); }

INLINE vi unzip_halves(vi v) {
    return (vi)vcombine_u16(vmovn_u32((uint32x4_t)v), vshrn_n_u32((uint32x4_t)v, 16));
}

#ifdef __ARM_FEATURE_DOTPROD
#define DOT 1
INLINE vi dot(vi total, vi w, vi x) { return (vi)vdotq_s32((int32x4_t)total, (int8x16_t)w, (int8x16_t)x); }

#define DOT_BY_LANE 1
INLINE vi dot_lane(vi total, vi w, vi x, int lane) {
#define BY(n) (vi)vdotq_laneq_s32((int32x4_t)total, (int8x16_t)w, (int8x16_t)x, n) /* It takes only a literal. */
    return lane == 0 ? BY(0) : lane == 1 ? BY(1) : lane == 2 ? BY(2) : BY(3);
#undef BY
}
#else
INLINE vs dot_pairs(vi w, vi x) {
    const int8x16_t a = (int8x16_t)w, b = (int8x16_t)x;
    return (vs)vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
}
INLINE vi multiplier(vi numbers) { return numbers; }
INLINE vi widen(vs pairs, vi times) { return (vi)vpaddlq_s16((int16x8_t)pairs) * times; }
#endif
