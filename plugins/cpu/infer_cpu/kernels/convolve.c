/* A causal convolution of each channel by itself. Weights are [tap][channel], and a slot is [tap][channel] too.

   A task is a `block` of channels (x) for every row of the step, so it can bring their state up to date itself, and its
   weights and its last inputs stay in L1. Prefill is bound by the activation, and decode by reading the state. */
#include "activation.h"

typedef struct {
    Step step;
    const float *x, *taps, *bias;
    float *state, *out;
    int64_t width, block;
} Convolve;

INLINE float *state_of(const Convolve *a, int row) {
    return a->state + step_slot(a->step, row) * (TAPS - 1 + LOG) * a->width;
}

/* The input that came so many tokens before a row's. Those of a new sequence are in its slot, as zeros. */
INLINE const float *earlier(const Convolve *a, int row, int back) {
    const int in_step = row - step_first_row(a->step, row);
    if (back <= in_step) return a->x + (row - back) * a->width;
    return state_of(a, row) + (step_replayed(a->step, row) + TAPS - 1 + in_step - back) * a->width;
}

/* The weights of LANES channels. Rows of a round width all fall in the same sets of L1, so a task works on a copy. */
typedef struct {
    vf taps[TAPS], bias;
} Weights;

INLINE void copy_weights(const Convolve *a, int start, int end, Weights *weights) {
    for (int i = start; i < end; i += LANES, weights++) {
        UNROLL for (int n = 0; n < TAPS; n++) weights->taps[n] = load_some(a->taps + n * a->width + i, end - i);
        weights->bias = a->bias ? load_some(a->bias + i, end - i) : (vf){0};
    }
}

INLINE vf weighted_sum(const float *const *window, const Weights *weights, int i, int left) {
    vf total = weights->bias;
    UNROLL for (int n = 0; n < TAPS; n++) total = fused(load_some(window[n] + i, left), weights->taps[n], total);
    return total;
}

INLINE void convolve_row(const Convolve *a, int row, int start, int end, const Weights *weights) {
    const size_t width = a->width;
    const int full = end / LANES * LANES;
    const float *window[TAPS];
    float *out = a->out + row * width;
    UNROLL for (int n = 0; n < TAPS; n++) window[n] = earlier(a, row, TAPS - 1 - n);
    for (int i = start; i < full; i += LANES) store(out + i, weighted_sum(window, weights++, i, LANES));
    if (full < end) store_some(out + full, weighted_sum(window, weights, full, end - full), end - full);
#ifdef ACTIVATION
    /* In a loop of its own, more of these long chains of instructions overlap. Meanwhile the next row is fetched. */
    for (int i = start; i < full; i += LANES) {
        __builtin_prefetch(window[TAPS - 1] + width + i);
        __builtin_prefetch(out + width + i, 1);
        store(out + i, activate(ACTIVATION, load(out + i)));
    }
    if (full < end) store_some(out + full, activate(ACTIVATION, load_some(out + full, end - full)), end - full);
#endif
}

KERNEL(convolve, Convolve) {
    const int start = x * a->block, end = min(start + a->block, a->width);
    const size_t nbytes = (end - start) * sizeof(float);
    copy_weights(a, start, end, scratch);
    for (int first = 0, last; first < step_rows(a->step); first = last + 1) {
        last = step_last_row(a->step, first);
        float *state = state_of(a, first) + start;
        if (step_position(a->step, first) == 0)
            for (int n = 0; n < TAPS - 1; n++) __builtin_memset(state + n * a->width, 0, nbytes);
        for (int row = first; row <= last; row++) convolve_row(a, row, start, end, scratch);
        /* The last inputs and then a draft's, from the oldest, so that each is moved before it is overwritten. */
        const int kept = TAPS - 1 + step_drafted(a->step, first);
        for (int n = 0; n < kept; n++)
            __builtin_memmove(state + n * a->width, earlier(a, last, kept - 1 - n) + start, nbytes);
    }
}
