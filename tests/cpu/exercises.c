/* Kernels that bring the headers' small functions, and the thread pool, within reach of tests. */
#include "simd.h"

typedef struct {
    const void *in;
    void *out;
    int64_t count;
} Apply;

#define EACH(name, From, To, stride, statement)                    \
    KERNEL(name, Apply) {                                          \
        const From *in = a->in;                                    \
        To *out = a->out;                                          \
        for (int64_t i = 0; i < a->count; i += stride) statement;  \
    }

EACH(scalar_from_half, uint16_t, float, 1, out[i] = from_half(in[i]))
EACH(vector_from_half, uint16_t, float, LANES, store(out + i, load_half(in + i)))
EACH(scalar_to_half, float, uint16_t, 1, out[i] = to_half(in[i]))
EACH(vector_to_half, float, uint16_t, LANES, store_half(out + i, load(in + i)))
EACH(vector_exp, float, float, LANES, store(out + i, vexp(load(in + i))))

typedef struct {
    const int32_t *from;
    int32_t *to;
    int64_t width, cells;
} Accumulate;

/* Adds to its own cell what another task of the last launch left. One run twice, never or early spoils the sums. */
KERNEL(accumulate, Accumulate) {
    const int cell = y * a->width + x;
    a->to[cell] += a->from[a->cells - 1 - cell] + 1;
}
