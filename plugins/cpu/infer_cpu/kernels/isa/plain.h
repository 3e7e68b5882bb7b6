/* Any little-endian processor. The compiler uses whatever vectors it has. */

#define REGISTERS 16

#define EACH_LANE(type, value) \
    type v;                    \
    UNROLL for (int i = 0; i < LANES; i++) v[i] = value; \
    return v

INLINE vf fused(vf a, vf b, vf c) { return a * b + c; }
INLINE vf vmax(vf a, vf b) { EACH_LANE(vf, a[i] > b[i] ? a[i] : b[i]); }
INLINE vf vmin(vf a, vf b) { EACH_LANE(vf, a[i] < b[i] ? a[i] : b[i]); }
INLINE float sum_lanes(vf v) { return (v[0] + v[2]) + (v[1] + v[3]); }
INLINE float max_lanes(vf v) {
    v = vmax(v, (vf){v[2], v[3], v[0], v[1]});
    return v[0] > v[1] ? v[0] : v[1];
}

INLINE vi load_u16(const void *p) { EACH_LANE(vi, ((const uint16_t *)p)[i]); }
INLINE vi load_u8(const void *p) { EACH_LANE(vi, ((const uint8_t *)p)[i]); }
INLINE vi load_i8(const void *p) { EACH_LANE(vi, ((const int8_t *)p)[i]); }

/* `from_half`, without branches. */
INLINE vf load_half(const void *p) {
    const vi half = load_u16(p), magnitude = half & 0x7fff, tiny = magnitude < 0x0400;
    const vi subnormal = (vi)(__builtin_convertvector(magnitude, vf) * 0x1p-24f);
    const vi normal = ((magnitude << 13) + ((127 - 15) << 23)) | ((magnitude >= 0x7c00) & 0x7f800000);
    return (vf)((vu)((tiny & subnormal) | (~tiny & normal)) | ((vu)half & 0x8000) << 16);
}

INLINE void store_half(void *p, vf v) { for (int i = 0; i < LANES; i++) ((uint16_t *)p)[i] = to_half(v[i]); }
INLINE void store_i8(void *p, vi v) { for (int i = 0; i < LANES; i++) ((int8_t *)p)[i] = v[i]; }

INLINE vi translate(const void *table, vi codes) {
    uint8_t bytes VECTOR = (__typeof__(bytes))codes;
    for (int i = 0; i < 4 * LANES; i++) bytes[i] = ((const uint8_t *)table)[bytes[i]];
    return (vi)bytes;
}

INLINE vi load_quads(const uint8_t *p, size_t stride) {
    vi v;
    __builtin_memcpy(&v, p, sizeof v);
    return v;
}

INLINE vi zip_low(vi a, vi b) { return (vi){a[0], b[0], a[1], b[1]}; }
INLINE vi zip_high(vi a, vi b) { return (vi){a[2], b[2], a[3], b[3]}; }

INLINE vi unzip_halves(vi v) {
    const vs h = (vs)v;
    return (vi)(vs){h[0], h[2], h[4], h[6], h[1], h[3], h[5], h[7]};
}

INLINE vs low_bytes(vi v) { return (vs)((vu)v << 8) >> 8; }
INLINE vs dot_pairs(vi w, vi x) { return low_bytes(w) * low_bytes(x) + ((vs)w >> 8) * ((vs)x >> 8); }
INLINE vi multiplier(vi numbers) { return numbers; }
INLINE vi widen(vs pairs, vi times) { return (((vi)((vu)pairs << 16) >> 16) + ((vi)pairs >> 16)) * times; }
