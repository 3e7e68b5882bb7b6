/* A causal convolution of each channel by itself. Weights are [tap][channel], and a slot is [tap][channel] too.

   An output needs only inputs, so a task is a `block` of channels (x) of a row (y), and the state is brought up to
   date by a second launch. Both are bound by the cache's bandwidth. */
#include "activation.h"

typedef struct {
    Step step;
    const float *x, *taps;
    float *state, *out;
    int64_t width, block;
} Convolve;

INLINE float *state_of(const Convolve *a, int row) {
    return a->state + step_slot(a->step, row) * (TAPS - 1 + LOG) * a->width;
}

/* The input that came so many tokens before a row's, or null if the sequence is not that long. */
INLINE const float *earlier(const Convolve *a, int row, int back) {
    const int in_step = row - step_first_row(a->step, row);
    if (back > step_position(a->step, row)) return NULL;
    if (back <= in_step) return a->x + (row - back) * a->width;
    return state_of(a, row) + (step_replayed(a->step, row) + TAPS - 1 + in_step - back) * a->width;
}

INLINE void convolve_some(const float *const *window, const float *taps, float *out, size_t width, int i, int left) {
    vf total = {0};
    UNROLL for (int n = 0; n < TAPS; n++)
        if (window[n]) total = fused(load_some(window[n] + i, left), load_some(taps + n * width + i, left), total);
#ifdef ACTIVATION
    total = activate(ACTIVATION, total);
#endif
    store_some(out + i, total, left);
}

KERNEL(convolve, Convolve) {
    const int width = a->width, start = x * a->block, end = min(start + a->block, width), full = end / LANES * LANES;
    const float *window[TAPS], *taps = a->taps;
    float *out = a->out + y * a->width;
    UNROLL for (int n = 0; n < TAPS; n++) window[n] = earlier(a, y, TAPS - 1 - n);
    for (int i = start; i < full; i += LANES) convolve_some(window, taps, out, width, i, LANES);
    if (full < end) convolve_some(window, taps, out, width, full, end - full);
}

/* The last inputs and then a draft's. It goes from the oldest, so that each is moved before it is overwritten. */
KERNEL(save_state, Convolve) {
    if (y != step_last_row(a->step, y)) return;
    const int kept = TAPS - 1 + step_drafted(a->step, y), start = x * a->block;
    const size_t nbytes = min(a->block, a->width - start) * sizeof(float);
    for (int n = 0; n < kept; n++) {
        const float *from = earlier(a, y, kept - 1 - n);
        float *to = state_of(a, y) + n * a->width + start;
        if (from) __builtin_memcpy(to, from + start, nbytes);
        else __builtin_memset(to, 0, nbytes);
    }
}
