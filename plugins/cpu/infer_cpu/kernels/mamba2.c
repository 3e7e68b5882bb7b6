/* Mamba-2's scan, token by token, on the strips of `strips.h`.

   One pass over a strip updates it for a token and reads that token's output. A store costs as much as that arithmetic,
   so two tokens share a pass where they can, which changes no bit. A draft's tokens update a copy of the strip. An
   entry of the log has a token's rows of `xbc` and `dt`.
   Prefill is bound by the float multipliers, and decode by reading and writing the state. */
#include "strips.h"

#define INNER (HEADS * HEAD_DIM)
#define CHANNELS (INNER + 2 * GROUPS * STATE_ROWS)

typedef struct {
    Step step;
    const float *xbc, *dt, *rates, *time_biases, *skips;
    float *state, *out;
    double min_step, max_step;
} Mamba2;

/* log(1 + eˣ), by the series of the op's definition. */
INLINE vf softplus(vf x) {
    const vf small = vexp(vmin(x, -x)), s = small / (2.f + small);
    vf series = {0};
    UNROLL for (int n = 13; n > 0; n -= 2) series = fused(series, s * s, splat(2.f / n));
    return fused(s, series, vmax((vf){0}, x));
}

/* One token's rows of the inputs. */
typedef struct {
    const float *xbc, *dt;
} Inputs;

INLINE Inputs inputs_at(const Mamba2 *a, int first, int row) {
    if (LOG && row < first) {
        const float *entry = log_entry(slot_of(a->step, first, a->state), row - first_replayed(a->step, first));
        return (Inputs){entry, entry + CHANNELS};
    }
    return (Inputs){a->xbc + (size_t)row * CHANNELS, a->dt + (size_t)row * HEADS};
}

/* A head's time steps, for LANES tokens from `row` on. Past `last`, that token's is given again. */
INLINE vf time_steps(const Mamba2 *a, int first, int row, int last, int head) {
    vf dt = {0};
    UNROLL for (int lane = 0; lane < LANES; lane++) dt[lane] = inputs_at(a, first, min(row + lane, last)).dt[head];
    return vmin(splat(a->max_step), vmax(splat(a->min_step), softplus(dt + a->time_biases[head])));
}

/* What one token means to a strip. `scale` is the strip's after the token's decay. */
typedef struct {
    const float *x, *b, *c;
    float *out; /* Null for a token from the log. */
    float step, scale, skip;
} Update;

INLINE Update update_at(const Mamba2 *a, int first, int row, int column, float step, float scale) {
    const int head = column / HEAD_DIM;
    const float *xbc = inputs_at(a, first, row).xbc, *b = xbc + INNER + head / (HEADS / GROUPS) * STATE_ROWS;
    float *out = row < first ? NULL : a->out + (size_t)row * INNER + column;
    return (Update){xbc + column, b, b + GROUPS * STATE_ROWS, out, step, scale, a->skips[head]};
}

/* Applies `count` tokens to a strip, and writes their outputs. */
INLINE void apply_updates(const float *from, float *to, const Update *updates, int count) {
    const int vectors = count == 1 ? WIDE : min(WIDE, REGISTERS / 8);
    UNROLL for (int t = 0; t < count; t++) {
        prefetch_floats(updates[t].x + count * CHANNELS, STRIP_COLUMNS);
        prefetch_floats(updates[t].b + count * CHANNELS, STATE_ROWS);
        prefetch_floats(updates[t].c + count * CHANNELS, STATE_ROWS);
        if (updates[t].out) prefetch_floats(updates[t].out, STRIP_COLUMNS);
    }
    for (int column = 0; column < STRIP_COLUMNS; column += vectors * LANES) {
        vf x[2][WIDE], result[2][WIDE] = {{{0}}};
        UNROLL for (int t = 0; t < count; t++) {
            UNROLL for (int j = 0; j < vectors; j++)
                x[t][j] = load(updates[t].x + column + j * LANES) * (updates[t].step / updates[t].scale);
        }
        for (int i = 0; i < STATE_ROWS; i++) {
            if (count == 1) prefetch_floats(from + i * STRIP_COLUMNS + AHEAD / sizeof(float), STRIP_COLUMNS);
            vf cells[WIDE];
            UNROLL for (int j = 0; j < vectors; j++) cells[j] = load(from + i * STRIP_COLUMNS + column + j * LANES);
            UNROLL for (int t = 0; t < count; t++) {
                const vf b = splat(updates[t].b[i]), c = splat(updates[t].c[i]);
                UNROLL for (int j = 0; j < vectors; j++) {
                    cells[j] = fused(x[t][j], b, cells[j]);
                    result[t][j] = fused(cells[j], c, result[t][j]);
                }
            }
            UNROLL for (int j = 0; j < vectors; j++) store(to + i * STRIP_COLUMNS + column + j * LANES, cells[j]);
        }
        UNROLL for (int t = 0; t < count; t++) {
            const Update *update = updates + t;
            if (!update->out) continue;
            UNROLL for (int j = 0; j < vectors; j++) {
                const int at = column + j * LANES;
                store(update->out + at, fused(load(update->x + at), splat(update->skip), result[t][j] * update->scale));
            }
        }
    }
}

static void scan_mamba2_sequence(const Mamba2 *a, int first, int last, int number) {
    const int column = number * STRIP_COLUMNS, head = column / HEAD_DIM;
    const int start = first_replayed(a->step, first), drafted = first_drafted(a->step, first);
    float *strip = open_strip(a->step, first, a->state, number), steps[LANES], decays[LANES];
    vf copy[LOG ? STRIP_FLOATS / LANES : 1];
    __builtin_prefetch(strip + STRIP_FLOATS + STRIP_VALUES); /* The next strip's scale is wanted before its values. */
    for (int row = start; row <= last; row++) {
        const int lane = (row - start) % LANES;
        if (lane == 0) {
            store(steps, time_steps(a, first, row, last, head));
            store(decays, vexp(load(steps) * -a->rates[head]));
        }
        const float *from = strip;
        if (LOG && row == drafted) strip = (float *)copy;
        const float scale = decay_strip(&from, strip, decays[lane]);
        Update updates[2] = {update_at(a, first, row, column, steps[lane], scale)};
        const bool has_partner = row < last && row + 1 != drafted && lane + 1 < LANES;
        if (has_partner && scale * decays[lane + 1] >= LEAST_SCALE) {
            row++;
            strip[STRIP_VALUES] = scale * decays[lane + 1];
            updates[1] = update_at(a, first, row, column, steps[lane + 1], strip[STRIP_VALUES]);
            apply_updates(from, strip, updates, 2);
        } else {
            apply_updates(from, strip, updates, 1);
        }
    }
}

/* A task is a strip (y). */
KERNEL(scan_mamba2, Mamba2) {
    for (int first = 0, last; first < step_rows(a->step); first = last + 1) {
        last = step_last_row(a->step, first);
        scan_mamba2_sequence(a, first, last, y);
    }
}

typedef struct {
    Step step;
    const float *xbc, *dt;
    float *slots;
    int64_t rows;
} LogInputs;

/* A task is `rows` rows (y). It comes after the scan, which reads the old log. */
KERNEL(log_inputs, LogInputs) {
    for (int row = y * a->rows; row < min((y + 1) * a->rows, step_rows(a->step)); row++) {
        const int index = row - first_drafted(a->step, row);
        if (index < 0) continue;
        float *entry = log_entry(slot_of(a->step, row, a->slots), index);
        __builtin_memcpy(entry, a->xbc + (size_t)row * CHANNELS, CHANNELS * sizeof *entry);
        __builtin_memcpy(entry + CHANNELS, a->dt + (size_t)row * HEADS, HEADS * sizeof *entry);
    }
}
