/* The exact GELU of rows of floats, a row to a task, after any bias. It is bound by the float multipliers.

   The formula is that of `exact_gelu` in `infer.ops.elementwise`, with fused multiply-adds. */
#include "simd.h"

typedef struct {
    const float *x, *bias;
    float *out;
    int64_t width;
} Gelu;

/* x * Phi(x) is max(x, 0) - |x| * Phi(-|x|). Beyond 16 the second term is zero. */
INLINE vf gelu(vf x) {
    static const float series[] = {-1.453152027f / 2, 1.421413741f / 2, -0.284496736f / 2, 0.254829592f / 2};
    const vf size = vmin(splat(16), (vf)((vi)x & 0x7fffffff));
    const vf t = 1.f / fused(size, splat(0.3275911f * 0.70710678f), splat(1));
    vf sum = splat(1.061405429f / 2);
    UNROLL for (int i = 0; i < 4; i++) sum = fused(sum, t, splat(series[i]));
    return fused(sum * (t * size), -vexp(size * size * -0.5f), vmax(splat(0), x));
}

INLINE vf biased(const Gelu *a, const float *row, int i, int count) {
    const vf x = load_some(row + i, count);
    return a->bias ? x + load_some(a->bias + i, count) : x;
}

#define TOGETHER 4 /* Vectors, whose long chains of dependent instructions then overlap. */

KERNEL(exact_gelu, Gelu) {
    const Gelu args = *a;
    const int width = args.width;
    const float *in = args.x + y * args.width;
    float *out = args.out + y * args.width;
    int i = 0;
    for (; i + TOGETHER * LANES <= width; i += TOGETHER * LANES) {
        vf values[TOGETHER];
        UNROLL for (int v = 0; v < TOGETHER; v++) values[v] = gelu(biased(&args, in, i + v * LANES, LANES));
        UNROLL for (int v = 0; v < TOGETHER; v++) store(out + i + v * LANES, values[v]);
    }
    for (; i < width; i += LANES) store_some(out + i, gelu(biased(&args, in, i, width - i)), width - i);
}
