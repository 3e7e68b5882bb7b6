/* AVX-VNNI, AVX-512, GFNI and AMX on a processor that has only AVX2: the intrinsics that kernels use, in plain C, as
   Intel's manual defines them. gcc reads this before a kernel, with EMULATES_ defined for each extension. What would
   fault on a real processor traps here. It checks a kernel's logic, and says nothing of its machine code. */
#include <stdint.h>

#include "isa/intel.h" /* After which <immintrin.h> adds nothing. */

/* Hints about registers, which cannot hold such vectors. */
#define __asm__(...)
#define IN_ORDER(v) (void)0

#define EMULATED static __attribute__((noinline, unused, optimize("O1")))
#define EACH(i, count) for (int i = 0; i < (int)(count); i++)
#define AS(type, vector) ((type *)&(vector))

#define DPBUSD(name, Vector)                                                                       \
    EMULATED Vector name(Vector sums, Vector a, Vector b) {                                        \
        EACH(i, sizeof a) AS(uint32_t, sums)[i / 4] += AS(uint8_t, a)[i] * AS(int8_t, b)[i];       \
        return sums;                                                                               \
    }

#define GF2P8AFFINE(name, Vector)                                                                  \
    EMULATED Vector name(Vector x, Vector matrices, int constant) {                                \
        Vector result = {0};                                                                       \
        EACH(i, sizeof x) EACH(bit, 8) {                                                           \
            const uint8_t row = AS(uint8_t, matrices)[i / 8 * 8 + 7 - bit];                        \
            AS(uint8_t, result)[i] |= (__builtin_parity(row & AS(uint8_t, x)[i]) ^ (constant >> bit & 1)) << bit; \
        }                                                                                          \
        return result;                                                                             \
    }

#ifdef EMULATES_avxvnni
#define __AVXVNNI__ 1
DPBUSD(_mm256_dpbusd_avx_epi32, __m256i)
#endif

#ifdef EMULATES_gfni
#define __GFNI__ 1
GF2P8AFFINE(gf2p8affine_256, __v32qi)
#define __builtin_ia32_vgf2p8affineqb_v32qi gf2p8affine_256
#endif

#ifdef EMULATES_avx512f
#define __AVX512F__ 1
typedef float __m512 __attribute__((vector_size(64)));
typedef long long __m512i __attribute__((vector_size(64)));

/* A function whose result has `count` elements of `type`, of which number i is `value`. */
#define ELEMENTWISE(Result, declaration, type, count, value) \
    EMULATED Result declaration {                            \
        Result result = {0};                                 \
        EACH(i, count) AS(type, result)[i] = value;          \
        return result;                                       \
    }

DPBUSD(_mm512_dpbusd_epi32, __m512i)
typedef char __v64qi __attribute__((vector_size(64)));
GF2P8AFFINE(gf2p8affine_512, __v64qi)
#define __builtin_ia32_vgf2p8affineqb_v64qi gf2p8affine_512
ELEMENTWISE(__m512, _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c), float, 16, __builtin_fmaf(a[i], b[i], c[i]))
ELEMENTWISE(__m512, _mm512_max_ps(__m512 a, __m512 b), float, 16, a[i] > b[i] ? a[i] : b[i])
ELEMENTWISE(__m512, _mm512_min_ps(__m512 a, __m512 b), float, 16, a[i] < b[i] ? a[i] : b[i])
ELEMENTWISE(__m512, _mm512_cvtph_ps(__m256i a), float, 16, _cvtsh_ss(AS(uint16_t, a)[i]))
ELEMENTWISE(__m256i, _mm512_cvtps_ph(__m512 a, int rounding), uint16_t, 16, _cvtss_sh(a[i], 0))
ELEMENTWISE(__m512i, _mm512_cvtepu16_epi32(__m256i a), int32_t, 16, AS(uint16_t, a)[i])
ELEMENTWISE(__m512i, _mm512_cvtepu8_epi32(__m128i a), int32_t, 16, AS(uint8_t, a)[i])
ELEMENTWISE(__m512i, _mm512_cvtepi8_epi32(__m128i a), int32_t, 16, AS(int8_t, a)[i])
ELEMENTWISE(__m128i, _mm512_cvtepi32_epi8(__m512i a), uint8_t, 16, AS(int32_t, a)[i])
ELEMENTWISE(__m512i, _mm512_set1_epi64(long long a), long long, 8, a)
ELEMENTWISE(__m512i, _mm512_broadcast_i32x4(__m128i a), long long, 8, a[i % 2])
ELEMENTWISE(__m512i, _mm512_castsi128_si512(__m128i a), long long, 2, a[i])
ELEMENTWISE(__m512i, _mm512_inserti32x4(__m512i a, __m128i b, int at), long long, 8, i / 2 == at ? b[i % 2] : a[i])
ELEMENTWISE(__m512i, _mm512_shuffle_epi8(__m512i a, __m512i b), uint8_t, 64,
            AS(int8_t, b)[i] < 0 ? 0 : AS(uint8_t, a)[i / 16 * 16 + (AS(uint8_t, b)[i] & 15)])
ELEMENTWISE(__m512i, _mm512_unpacklo_epi32(__m512i a, __m512i b), int32_t, 16,
            (i % 2 ? AS(int32_t, b) : AS(int32_t, a))[i / 4 * 4 + i % 4 / 2])
ELEMENTWISE(__m512i, _mm512_unpackhi_epi32(__m512i a, __m512i b), int32_t, 16,
            (i % 2 ? AS(int32_t, b) : AS(int32_t, a))[i / 4 * 4 + i % 4 / 2 + 2])
ELEMENTWISE(__m512i, _mm512_permutexvar_epi16(__m512i at, __m512i a), uint16_t, 32,
            AS(uint16_t, a)[AS(uint16_t, at)[i] & 31])
ELEMENTWISE(__m512i, _mm512_i32gather_epi32(__m512i at, const void *base, int scale), int32_t, 16,
            *(const int32_t *)((const char *)base + (long)AS(int32_t, at)[i] * scale))

EMULATED float _mm512_reduce_add_ps(__m512 a) {
    for (int half = 8; half; half /= 2) EACH(i, half) a[i] += a[i + half];
    return a[0];
}

EMULATED float _mm512_reduce_max_ps(__m512 a) {
    for (int half = 8; half; half /= 2) EACH(i, half) a[i] = a[i] > a[i + half] ? a[i] : a[i + half];
    return a[0];
}
#endif

#ifdef EMULATES_amx_int8
#define __AMX_INT8__ 1
#define REQUIRE(condition) if (!(condition)) __builtin_trap()

typedef struct {
    int rows, row_bytes; /* Both are 0 unless the register is configured. */
    int8_t data[16][64];
} AmxRegister;

static _Thread_local AmxRegister amx_registers[8];

EMULATED AmxRegister *configured(int number) {
    REQUIRE(amx_registers[number].rows);
    return amx_registers + number;
}

EMULATED void _tile_release(void) { __builtin_memset(amx_registers, 0, sizeof amx_registers); }

EMULATED void _tile_loadconfig(const void *config) {
    const uint8_t *bytes = config;
    REQUIRE(bytes[0] == 1);
    for (int i = 1; i < 64; i++) REQUIRE(!bytes[i] || (i >= 16 && i < 32) || (i >= 48 && i < 56));
    _tile_release();
    EACH(n, 8) {
        const int rows = bytes[48 + n], row_bytes = bytes[16 + 2 * n] | bytes[17 + 2 * n] << 8;
        REQUIRE(rows <= 16 && row_bytes <= 64 && row_bytes % 4 == 0 && !rows == !row_bytes);
        amx_registers[n] = (AmxRegister){rows, row_bytes};
    }
}

EMULATED void _tile_zero(int number) { __builtin_memset(configured(number)->data, 0, 16 * 64); }

EMULATED void _tile_loadd(int number, const void *base, long stride) {
    AmxRegister *to = configured(number);
    EACH(row, to->rows) __builtin_memcpy(to->data[row], (const char *)base + row * stride, to->row_bytes);
}

EMULATED void _tile_stored(int number, void *base, long stride) {
    const AmxRegister *from = configured(number);
    EACH(row, from->rows) __builtin_memcpy((char *)base + row * stride, from->data[row], from->row_bytes);
}

EMULATED void check_product(const AmxRegister *c, const AmxRegister *a, const AmxRegister *b) {
    REQUIRE(a != b && a != c && b != c);
    REQUIRE(c->rows == a->rows && c->row_bytes == b->row_bytes && a->row_bytes == 4 * b->rows);
}

EMULATED void _tile_dpbssd(int sums, int left, int right) {
    AmxRegister *c = configured(sums), *a = configured(left), *b = configured(right);
    check_product(c, a, b);
    EACH(m, c->rows) EACH(k, a->row_bytes) EACH(n, c->row_bytes / 4)
        AS(int32_t, c->data[m])[n] += a->data[m][k] * b->data[k / 4][4 * n + k % 4];
}
#endif

#ifdef EMULATES_amx_bf16
#define __AMX_BF16__ 1

static inline float flushed(float x) { return __builtin_fabsf(x) < 0x1p-126f ? __builtin_copysignf(0, x) : x; }

static inline float bf16_at(const int8_t *row, int i) {
    const uint32_t bits = (uint32_t)((const uint16_t *)row)[i] << 16;
    return flushed(*AS(const float, bits));
}

/* Even and odd columns are summed apart, and only then added to the register. */
EMULATED void _tile_dpbf16ps(int sums, int left, int right) {
    AmxRegister *c = configured(sums), *a = configured(left), *b = configured(right);
    check_product(c, a, b);
    EACH(m, c->rows) EACH(n, c->row_bytes / 4) {
        float parts[2] = {0}, *sum = AS(float, c->data[m]) + n;
        EACH(k, a->row_bytes / 2) {
            const float weight = bf16_at(b->data[k / 2], 2 * n + k % 2);
            parts[k % 2] = flushed(__builtin_fmaf(bf16_at(a->data[m], k), weight, parts[k % 2]));
        }
        *sum = flushed(flushed(*sum) + flushed(parts[0] + parts[1]));
    }
}
#endif
