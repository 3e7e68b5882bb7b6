/* The gated delta rule, token by token.

   The columns of a head's state do not depend on each other, so a task is a strip of WIDE vectors of them, for every
   sequence in the step. A slot is [value head][strip][key dimension][column], so a strip is contiguous and stays in L1.
   One pass over it updates it for a token, reads that token's output, and recalls what the next one's key finds.
   A draft's tokens update a copy of the strip. After its strips, a slot has LOG entries for those tokens: the key heads,
   the value heads, and the gates.
   Prefill is bound by the float multipliers, and decode by reading and writing the state. */
#include "functions.h"
#include "simd.h"

#define STRIPS (VALUE_DIM / LANES / WIDE)
#define INPUTS (2 * KEY_HEADS * KEY_DIM + VALUE_HEADS * VALUE_DIM)
#define KEYS (KEY_HEADS * KEY_DIM)
#define STRIP_FLOATS (KEY_DIM * WIDE * LANES)
#define STATE_FLOATS (VALUE_HEADS * STRIPS * STRIP_FLOATS)
#define SLOT_FLOATS (STATE_FLOATS + LOG * ENTRY_FLOATS)
#define LOGGED_INPUTS (INPUTS - KEYS)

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

/* One token's inputs to a strip. */
typedef struct {
    const float *query, *key, *value;
    Gates gates;
} Token;

/* The rows before a sequence's first are the accepted tokens in its log. Their outputs are not wanted. */
INLINE Token token_at(const Scan *a, int first, int row, int head, int column, const float *slot) {
    if (LOG && row < first) {
        const float *entry = slot + STATE_FLOATS + (row - first + step_replayed(a->step, first)) * ENTRY_FLOATS;
        const float *key = query_of(entry, 0, head);
        return (Token){key, key, entry + KEYS + column, ((const Gates *)(entry + LOGGED_INPUTS))[head]};
    }
    const float *value = a->qkv + (size_t)row * INPUTS + 2 * KEYS + column;
    return (Token){query_of(a->qkv, row, head), key_of(a->qkv, row, head), value, a->gates[row * VALUE_HEADS + head]};
}

static void scan_sequence(const Scan *a, int first, int last, int strip, float *slot) {
    const int head = strip / STRIPS, column = strip * WIDE * LANES;
    const int start = LOG ? first - step_replayed(a->step, first) : first;
    const int first_drafted = last + 1 - (LOG ? step_drafted(a->step, first) : 0);
    float *state = slot + strip * STRIP_FLOATS;
    vf copy[LOG ? KEY_DIM * WIDE : 1], recalled[WIDE] = {0};
    Token token = token_at(a, first, start, head, column, slot);
    for (int i = 0; i < KEY_DIM; i++) {
        prefetch_floats(state + i * WIDE * LANES + AHEAD / sizeof(float), WIDE * LANES);
        UNROLL for (int j = 0; j < WIDE; j++)
            recalled[j] = fused(load(state + (i * WIDE + j) * LANES), splat(token.key[i]), recalled[j]);
    }
    for (int row = start; row <= last; row++) {
        const Token next = token_at(a, first, min(row + 1, last), head, column, slot);
        const Gates gates = token.gates;
        const float *before = state;
        if (LOG && row == first_drafted) state = (float *)copy;
        prefetch_floats(token.query + INPUTS, KEY_DIM);
        prefetch_floats(next.key + INPUTS, KEY_DIM);
        prefetch_floats(token.value + INPUTS, WIDE * LANES);
        vf delta[WIDE], result[WIDE] = {0};
        UNROLL for (int j = 0; j < WIDE; j++) {
            const vf error = load(token.value + j * LANES) - recalled[j] * (gates.decay * gates.k_scale);
            delta[j] = error * (gates.beta * gates.k_scale);
            recalled[j] = (vf){0};
        }
        for (int i = 0; i < KEY_DIM; i++) {
            const vf k = splat(token.key[i]), q = splat(token.query[i]), next_k = splat(next.key[i]);
            UNROLL for (int j = 0; j < WIDE; j++) {
                const int at = (i * WIDE + j) * LANES;
                const vf updated = fused(delta[j], k, load(before + at) * gates.decay);
                store(state + at, updated);
                result[j] = fused(updated, q, result[j]);
                recalled[j] = fused(updated, next_k, recalled[j]);
            }
        }
        if (row >= first) {
            float *out = a->out + (size_t)row * VALUE_HEADS * VALUE_DIM + column;
            UNROLL for (int j = 0; j < WIDE; j++) store(out + j * LANES, result[j] * gates.q_scale);
        }
        token = next;
    }
}

/* A task is a strip (y). */
KERNEL(scan, Scan) {
    for (int first = 0, last; first < step_rows(a->step); first = last + 1) {
        last = step_last_row(a->step, first);
        float *slot = a->slots + (size_t)step_slot(a->step, first) * SLOT_FLOATS;
        if (step_position(a->step, first) == 0) __builtin_memset(slot + y * STRIP_FLOATS, 0, STRIP_FLOATS * sizeof *slot);
        scan_sequence(a, first, last, y, slot);
    }
}

typedef struct {
    Step step;
    const float *qkv;
    const Gates *gates;
    float *slots;
    int64_t rows;
} LogDrafts;

/* A task is `rows` rows (y). It comes after the scan, which reads the old log. */
KERNEL(log_drafts, LogDrafts) {
    for (int row = y * a->rows; row < min((y + 1) * a->rows, step_rows(a->step)); row++) {
        const int index = row - (step_last_row(a->step, row) + 1 - step_drafted(a->step, row));
        if (index < 0) continue;
        float *entry = a->slots + (size_t)step_slot(a->step, row) * SLOT_FLOATS + STATE_FLOATS + index * ENTRY_FLOATS;
        __builtin_memcpy(entry, a->qkv + (size_t)row * INPUTS + KEYS, LOGGED_INPUTS * sizeof *entry);
        __builtin_memcpy(entry + LOGGED_INPUTS, a->gates + row * VALUE_HEADS, VALUE_HEADS * sizeof(Gates));
    }
}
