/* Norms of rows of floats, a row to a task. They are bound by the cache's bandwidth. */
#include "norm.h"

typedef struct {
    const float *x, *weight;
    float *out;
    int64_t width, size;
    double eps;
} Norm;

KERNEL(rms_norm, Norm) {
    for (int64_t start = y * a->width; start < (y + 1) * a->width; start += a->size)
        normalize(a->x + start, a->weight, a->out + start, a->size, a->eps);
}

typedef struct {
    const float *residual, *x, *weight, *x_weight;
    float *total, *normed;
    int64_t width;
    double eps;
} AddNorm;

KERNEL(add_norm, AddNorm) {
    const int width = a->width;
    const float *residual = a->residual + y * a->width, *in = a->x + y * a->width;
    float *total = a->total + y * a->width;
    if (a->x_weight) {
        normalize(in, a->x_weight, total, width, a->eps);
        in = total;
    }
    for (int i = 0; i < width; i += LANES)
        store_some(total + i, load_some(residual + i, width - i) + load_some(in + i, width - i), width - i);
    normalize(total, a->weight, a->normed + y * a->width, width, a->eps);
}

typedef struct {
    const float *x, *weight, *bias;
    float *out;
    int64_t width;
    double eps;
} LayerNorm;

KERNEL(layer_norm, LayerNorm) {
    const int width = a->width;
    const float *in = a->x + y * a->width, *bias = a->bias;
    float *out = a->out + y * a->width;
    vf total = {0};
    for (int i = 0; i < width; i += LANES) total += load_some(in + i, width - i);
    const float mean = sum_lanes(total) / width;
    for (int i = 0; i < width; i++) out[i] = in[i] - mean;
    normalize(out, a->weight, out, width, a->eps);
    for (int i = 0; i < width; i++) out[i] += bias[i];
}
