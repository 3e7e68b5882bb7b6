/* The gated delta rule, token by token, on the strips of `strips.h`. A row of the state is a key dimension.

   One pass over a strip updates it for a token, reads that token's output, and recalls what the next one's key finds.
   A draft's tokens update a copy of the strip. An entry of the log has a token's keys, its values and its gates.
   Prefill is bound by the float multipliers, and decode by reading and writing the state. */
#include "functions.h"
#include "strips.h"

#define KEY_DIM STATE_ROWS
#define INPUTS (2 * KEY_HEADS * KEY_DIM + VALUE_HEADS * VALUE_DIM)
#define KEYS (KEY_HEADS * KEY_DIM)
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

/* One token's inputs to a strip. */
typedef struct {
    const float *query, *key, *value;
    Gates gates;
} Token;

INLINE Token token_at(const Scan *a, int first, int row, int column) {
    const int head = column / VALUE_DIM;
    if (LOG && row < first) { /* Its output is not wanted, so any query will do. */
        const float *entry = log_entry(slot_of(a->step, first, a->slots), row - first_replayed(a->step, first));
        const float *key = query_of(entry, 0, head);
        return (Token){key, key, entry + KEYS + column, ((const Gates *)(entry + LOGGED_INPUTS))[head]};
    }
    const float *value = a->qkv + (size_t)row * INPUTS + 2 * KEYS + column;
    return (Token){query_of(a->qkv, row, head), key_of(a->qkv, row, head), value, a->gates[row * VALUE_HEADS + head]};
}

/* What a token's query and the next token's key find in a strip, before any scaling. */
typedef struct {
    vf result[WIDE], recalled[WIDE];
} Found;

/* Adds key ⊗ delta to a strip. `following`, unless it is null, is a strip to fetch meanwhile. */
INLINE Found update_strip(const float *from, float *to, const vf *delta, const Token *token, const float *next_key,
                          const float *following) {
    Found found = {{{0}}, {{0}}};
    for (int i = 0; i < KEY_DIM; i++) {
        const vf k = splat(token->key[i]), q = splat(token->query[i]), next_k = splat(next_key[i]);
        if (following) prefetch_floats(following + i * STRIP_COLUMNS, STRIP_COLUMNS);
        UNROLL for (int j = 0; j < WIDE; j++) {
            const int at = i * STRIP_COLUMNS + j * LANES;
            vf updated = load(from + at);
            IN_ORDER(updated);
            updated = fused(delta[j], k, updated);
            store(to + at, updated);
            found.result[j] = fused(updated, q, found.result[j]);
            found.recalled[j] = fused(updated, next_k, found.recalled[j]);
            IN_ORDER(found.recalled[j]);
        }
    }
    return found;
}

static void scan_sequence(const Scan *a, int first, int last, int number, const float *following) {
    const int column = number * STRIP_COLUMNS, start = first_replayed(a->step, first);
    const int drafted = first_drafted(a->step, first);
    float *strip = open_strip(a->step, first, a->slots, number);
    vf copy[LOG ? STRIP_FLOATS / LANES : 1], delta[WIDE];
    Found found = {{{0}}, {{0}}};
    Token token = token_at(a, first, start, column);
    for (int i = 0; i < KEY_DIM; i++) {
        const vf k = splat(token.key[i]);
        UNROLL for (int j = 0; j < WIDE; j++)
            found.recalled[j] = fused(load(strip + i * STRIP_COLUMNS + j * LANES), k, found.recalled[j]);
    }
    for (int row = start; row <= last; row++) {
        const Token next = token_at(a, first, min(row + 1, last), column);
        const Gates gates = token.gates;
        float *out = a->out + (size_t)max(row, first) * VALUE_HEADS * VALUE_DIM + column;
        prefetch_floats(next.query, KEY_DIM);
        prefetch_floats(next.key + INPUTS, KEY_DIM);
        prefetch_floats(next.value, STRIP_COLUMNS);
        prefetch_floats(out, STRIP_COLUMNS);
        const float *from = strip, recall_scale = strip[STRIP_VALUES] * gates.decay * gates.k_scale;
        if (LOG && row == drafted) strip = (float *)copy;
        const float scale = decay_strip(&from, strip, gates.decay), delta_scale = gates.beta * gates.k_scale / scale;
        UNROLL for (int j = 0; j < WIDE; j++)
            delta[j] = (load(token.value + j * LANES) - found.recalled[j] * recall_scale) * delta_scale;
        if (row == last) found = update_strip(from, strip, delta, &token, next.key, following);
        else found = update_strip(from, strip, delta, &token, next.key, NULL);
        if (row >= first) {
            UNROLL for (int j = 0; j < WIDE; j++) store(out + j * LANES, found.result[j] * (gates.q_scale * scale));
        }
        token = next;
    }
}

/* A task is a strip (y). After it in the last sequence, a thread most likely gets the next strip of the first. */
KERNEL(scan, Scan) {
    for (int first = 0, last; first < step_rows(a->step); first = last + 1) {
        last = step_last_row(a->step, first);
        const bool is_last = last + 1 == step_rows(a->step);
        const float *following = slot_of(a->step, is_last ? 0 : last + 1, a->slots) + (y + is_last) * STRIP_FLOATS;
        scan_sequence(a, first, last, y, following);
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
        const int index = row - first_drafted(a->step, row);
        if (index < 0) continue;
        float *entry = log_entry(slot_of(a->step, row, a->slots), index);
        __builtin_memcpy(entry, a->qkv + (size_t)row * INPUTS + KEYS, LOGGED_INPUTS * sizeof *entry);
        __builtin_memcpy(entry + LOGGED_INPUTS, a->gates + row * VALUE_HEADS, VALUE_HEADS * sizeof(Gates));
    }
}
