/* Mamba-2's scan, token by token, on the strips of `strips.h`.

   One pass over a strip updates it for a token and reads that token's output. A draft's tokens update a copy of the
   strip. An entry of the log has a token's rows of `xbc` and `dt`.
   Prefill is bound by the stores to L1, and decode by reading and writing the state. */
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

/* Adds b ⊗ x to a strip, and gives what c finds there. `streams` says that the strip is not yet in the cache. */
INLINE void add_and_read(const float *from, float *to, const vf *x, const float *b, const float *c, vf *result,
                         bool streams) {
    UNROLL for (int j = 0; j < WIDE; j++) result[j] = (vf){0};
    for (int i = 0; i < STATE_ROWS; i++) {
        const vf b_i = splat(b[i]), c_i = splat(c[i]);
        if (streams) prefetch_floats(from + i * STRIP_COLUMNS + AHEAD / sizeof(float), STRIP_COLUMNS);
        UNROLL for (int j = 0; j < WIDE; j++) {
            const int at = i * STRIP_COLUMNS + j * LANES;
            const vf updated = fused(x[j], b_i, load(from + at));
            store(to + at, updated);
            result[j] = fused(updated, c_i, result[j]);
        }
    }
}

static void scan_mamba2_sequence(const Mamba2 *a, int first, int last, int number) {
    const int column = number * STRIP_COLUMNS, head = column / HEAD_DIM;
    const int b_at = INNER + head / (HEADS / GROUPS) * STATE_ROWS, c_at = b_at + GROUPS * STATE_ROWS;
    const int start = first_replayed(a->step, first), drafted = first_drafted(a->step, first);
    float *strip = open_strip(a->step, first, a->state, number), steps[LANES], decays[LANES];
    vf copy[LOG ? STRIP_FLOATS / LANES : 1], x[WIDE], result[WIDE];
    __builtin_prefetch(strip + STRIP_FLOATS + STRIP_VALUES); /* The next strip's scale is wanted before its values. */
    for (int row = start; row <= last; row++) {
        const int lane = (row - start) % LANES;
        if (lane == 0) {
            store(steps, time_steps(a, first, row, last, head));
            store(decays, vexp(load(steps) * -a->rates[head]));
        }
        const float *xbc = inputs_at(a, first, row).xbc, *from = strip;
        float *out = a->out + (size_t)max(row, first) * INNER + column;
        prefetch_floats(xbc + CHANNELS + column, STRIP_COLUMNS);
        prefetch_floats(xbc + CHANNELS + b_at, STATE_ROWS);
        prefetch_floats(xbc + CHANNELS + c_at, STATE_ROWS);
        prefetch_floats(out, STRIP_COLUMNS);
        if (LOG && row == drafted) strip = (float *)copy;
        const float scale = decay_strip(&from, strip, decays[lane]);
        UNROLL for (int j = 0; j < WIDE; j++) x[j] = load(xbc + column + j * LANES) * (steps[lane] / scale);
        if (row == start) add_and_read(from, strip, x, xbc + b_at, xbc + c_at, result, true);
        else add_and_read(from, strip, x, xbc + b_at, xbc + c_at, result, false);
        if (row < first) continue;
        UNROLL for (int j = 0; j < WIDE; j++)
            store(out + j * LANES, fused(load(xbc + column + j * LANES), splat(a->skips[head]), result[j] * scale));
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
