/* The gated delta rule, token by token.

   The columns of a head's state do not depend on each other, so a task is a strip of WIDE vectors of them, for every
   sequence in the step. A slot is [value head][strip][key dimension][column], so a strip is contiguous and stays in L1.
   One pass over it updates it for a token, reads that token's output, and recalls what the next one's key finds.
   Prefill is bound by the float multipliers, and decode by reading and writing the state. */
#include "functions.h"
#include "simd.h"

#define STRIPS (VALUE_DIM / LANES / WIDE)
#define INPUTS (2 * KEY_HEADS * KEY_DIM + VALUE_HEADS * VALUE_DIM)
#define STRIP_FLOATS (KEY_DIM * WIDE * LANES)

/* What a token means to a value head, besides its q, k and v. The scales bring q and k to their lengths. */
typedef struct {
    float decay, beta, q_scale, k_scale;
} Gates;

INLINE const float *query_of(const float *qkv, size_t row, int head) {
    return qkv + row * INPUTS + (TILED ? head % KEY_HEADS : head / (VALUE_HEADS / KEY_HEADS)) * KEY_DIM;
}

INLINE const float *key_of(const float *qkv, size_t row, int head) {
    return query_of(qkv, row, head) + KEY_HEADS * KEY_DIM;
}

INLINE float squared_length(const float *x) {
    vf squares = {0};
    for (int i = 0; i < KEY_DIM; i += LANES) {
        const vf v = load_some(x + i, KEY_DIM - i);
        squares = fused(v, v, squares);
    }
    return sum_lanes(squares) + L2_EPS;
}

typedef struct {
    const float *qkv, *a, *b, *rates, *time_biases;
    Gates *gates;
} Prepare;

/* A task is a row (y). */
KERNEL(prepare, Prepare) {
    for (int head = 0, at = y * VALUE_HEADS; head < VALUE_HEADS; head++, at++) {
        const float time = a->a[at] + a->time_biases[head];
        const float softplus = (time > 0 ? time : 0) + __builtin_log1pf(inline_exp(-__builtin_fabsf(time)));
        a->gates[at] = (Gates){
            .decay = inline_exp(-a->rates[head] * softplus),
            .beta = 1 / (1 + inline_exp(-a->b[at])),
            .q_scale = 1 / __builtin_sqrtf(squared_length(query_of(a->qkv, y, head)) * KEY_DIM),
            .k_scale = 1 / __builtin_sqrtf(squared_length(key_of(a->qkv, y, head))),
        };
    }
}

typedef struct {
    Step step;
    const float *qkv;
    const Gates *gates;
    float *slots, *out;
} Scan;

/* Tokens lie too far apart for the processor to foresee. */
INLINE void prefetch_floats(const float *p, int count) {
    UNROLL for (int i = 0; i < count; i += 16) __builtin_prefetch(p + i);
}

static void scan_sequence(const Scan *a, int first, int last, int head, int column, float *restrict state) {
    vf recalled[WIDE] = {0};
    const float *key = key_of(a->qkv, first, head);
    for (int i = 0; i < KEY_DIM; i++) {
        prefetch_floats(state + i * WIDE * LANES + AHEAD / sizeof(float), WIDE * LANES);
        UNROLL for (int j = 0; j < WIDE; j++)
            recalled[j] = fused(load(state + (i * WIDE + j) * LANES), splat(key[i]), recalled[j]);
    }
    for (size_t row = first; row <= (size_t)last; row++) {
        const Gates gates = a->gates[row * VALUE_HEADS + head];
        const float *query = query_of(a->qkv, row, head), *next_key = key_of(a->qkv, min(row + 1, last), head);
        const float *value = a->qkv + row * INPUTS + 2 * KEY_HEADS * KEY_DIM + column;
        float *out = a->out + row * VALUE_HEADS * VALUE_DIM + column;
        prefetch_floats(query + INPUTS, KEY_DIM);
        prefetch_floats(next_key + INPUTS, KEY_DIM);
        prefetch_floats(value + INPUTS, WIDE * LANES);
        vf delta[WIDE], result[WIDE] = {0};
        UNROLL for (int j = 0; j < WIDE; j++) {
            const vf error = load(value + j * LANES) - recalled[j] * (gates.decay * gates.k_scale);
            delta[j] = error * (gates.beta * gates.k_scale);
            recalled[j] = (vf){0};
        }
        for (int i = 0; i < KEY_DIM; i++) {
            const vf k = splat(key[i]), q = splat(query[i]), next_k = splat(next_key[i]);
            UNROLL for (int j = 0; j < WIDE; j++) {
                float *at = state + (i * WIDE + j) * LANES;
                const vf updated = fused(delta[j], k, load(at) * gates.decay);
                store(at, updated);
                result[j] = fused(updated, q, result[j]);
                recalled[j] = fused(updated, next_k, recalled[j]);
            }
        }
        UNROLL for (int j = 0; j < WIDE; j++) store(out + j * LANES, result[j] * gates.q_scale);
        key = next_key;
    }
}

/* A task is a strip (y). */
KERNEL(scan, Scan) {
    for (int first = 0, last; first < step_rows(a->step); first = last + 1) {
        last = step_last_row(a->step, first);
        float *state = a->slots + ((size_t)step_slot(a->step, first) * VALUE_HEADS * STRIPS + y) * STRIP_FLOATS;
        if (step_position(a->step, first) == 0) __builtin_memset(state, 0, STRIP_FLOATS * sizeof *state);
        scan_sequence(a, first, last, y / STRIPS, y * WIDE * LANES, state);
    }
}
