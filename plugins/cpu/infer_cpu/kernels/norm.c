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
    const float *left, *right, *weight, *right_weight;
    float *sum, *out;
    int64_t width;
    double eps;
} AddNorm;

KERNEL(add_norm, AddNorm) {
    const int width = a->width;
    const float *left = a->left + y * a->width, *right = a->right + y * a->width;
    float *sum = a->sum + y * a->width;
    if (a->right_weight) normalize(right, a->right_weight, sum, width, a->eps), right = sum;
    for (int i = 0; i < width; i += LANES)
        store_some(sum + i, load_some(left + i, width - i) + load_some(right + i, width - i), width - i);
    normalize(sum, a->weight, a->out + y * a->width, width, a->eps);
}
