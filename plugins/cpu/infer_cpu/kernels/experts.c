/* A mixture of experts, on the panels that dense products use.

   The step's choices are sorted by expert, and cut into batches of at most BATCH that share one. A batch's rows of
   input lie together, so a panel sees an ordinary small product. There is a task for each panel of each place in the
   sorted order, and those at the start of a batch do its work. That spreads the work evenly over the grid, for one
   token as for many. A few tokens are bound by memory bandwidth, and tens of tokens to an expert by the multipliers. */
#include "activation.h"
#include "quantize.h"

/* Entry n tells of place n in the sorted order, except for `place`, which is that of choice n. */
typedef struct {
    int32_t choice; /* row * chosen + rank */
    int32_t expert; /* In the stack, or `experts` for any that is not. */
    int32_t first, count; /* The batch. */
    int32_t place;
} Entry;

typedef struct {
    Entry *entries;
    int64_t chosen, experts;
} Order;

typedef struct {
    Order order;
    Step step;
    const float *routing;
    int64_t first_expert;
} Sort;

INLINE int expert_of(const Sort *a, int row, int rank) {
    const float expert = a->routing[row * 2 * a->order.chosen + rank] - a->first_expert;
    return expert >= 0 && expert < a->order.experts ? (int)expert : a->order.experts;
}

/* A counting sort, in one task. */
KERNEL(sort, Sort) {
    const int rows = step_rows(a->step), chosen = a->order.chosen, experts = a->order.experts;
    struct { int start, count, placed; } *bins = scratch;
    __builtin_memset(bins, 0, (experts + 1) * sizeof *bins);
    for (int row = 0; row < rows; row++)
        for (int rank = 0; rank < chosen; rank++) bins[expert_of(a, row, rank)].count++;
    for (int e = 0; e < experts; e++) bins[e + 1].start = bins[e].start + bins[e].count;
    for (int row = 0, choice = 0; row < rows; row++)
        for (int rank = 0; rank < chosen; rank++, choice++) {
            const int e = expert_of(a, row, rank), n = bins[e].placed++, before = n / BATCH * BATCH;
            Entry *entry = a->order.entries + (a->order.entries[choice].place = bins[e].start + n);
            entry->choice = choice;
            entry->expert = e;
            entry->first = bins[e].start + before;
            entry->count = min(BATCH, bins[e].count - before);
        }
}

/* Rows of input in sorted order. A form that no matrix takes is null. */
typedef struct {
    float *floats;
    Chunk *chunks;
    int64_t columns, wide_codes;
    int64_t terms; /* Rows of chunks that add up to a row. Each holds what the rounding of those before it lost. */
} Input;

INLINE Chunk *chunks_of(const Input *input, const Entry *batch) {
    return input->chunks + batch->first * input->terms * ((input->columns / CHUNK + SLICE - 1) / SLICE * SLICE);
}

typedef struct {
    Order order;
    Input input;
    const float *x;
} Scatter;

/* Copies a row (y) to the sorted place of each of its choices. */
KERNEL(scatter, Scatter) {
    const int columns = a->input.columns;
    const float *row = a->x + (size_t)y * columns;
    for (int rank = 0; a->input.floats && rank < a->order.chosen; rank++) {
        const size_t place = a->order.entries[y * a->order.chosen + rank].place;
        __builtin_memcpy(a->input.floats + place * columns, row, columns * sizeof *row);
    }
    for (int start = 0; a->input.chunks && start < columns; start += SLICE * CHUNK) {
        Chunk *slice = scratch;
        quantize_row(row + start, min(SLICE * CHUNK, columns - start), slice, 1, 0, a->input.wide_codes);
        for (int rank = 0; rank < a->order.chosen; rank++) {
            const int place = a->order.entries[y * a->order.chosen + rank].place;
            const Entry *batch = a->order.entries + place;
            Chunk *to = chunks_of(&a->input, batch) + chunk_index(batch->count, place - batch->first, start / CHUNK);
            __builtin_memcpy(to, slice, SLICE * sizeof *slice);
        }
    }
}

typedef struct {
    Order order;
    Input input;
} Quantize;

/* Turns the floats of `chosen` places (y) into chunks. */
KERNEL(quantize, Quantize) {
    const Input *input = &a->input;
    for (int place = y * a->order.chosen; place < (y + 1) * a->order.chosen; place++) {
        const Entry *batch = a->order.entries + place;
        if (batch->expert == a->order.experts) continue;
        for (int chunk = 0; chunk < input->columns / CHUNK; chunk++) {
            float left[CHUNK];
            __builtin_memcpy(left, input->floats + place * input->columns + chunk * CHUNK, sizeof left);
            for (int term = 0; term < input->terms; term++) {
                const int row = term * batch->count + place - batch->first;
                Chunk *to = chunks_of(input, batch) + chunk_index(input->terms * batch->count, row, chunk);
                quantize_chunk(left, to, input->wide_codes);
                UNROLL for (int i = 0; i < CHUNK; i += LANES)
                    store(left + i, load(left + i) - to_floats(load_i8(to->q + i)) * to->scale);
            }
        }
    }
}

typedef struct {
    PANEL((*panel));
    const uint8_t *weights;
    int64_t tile_bytes, takes_int8;
    int64_t bias_start; /* Among an expert's biases. */
} Stack;

typedef struct {
    Order order;
    Input input;
    float *out;
    int64_t outputs, panels; /* Of one expert. */
    Step step;
    int64_t one_stream_rows;
    const float *biases; /* `bias_stride` for each expert, or null. */
    int64_t bias_stride;
    double alpha, limit; /* Of the clamped SwiGLU. */
    Stack stacks[];
} Stage;

typedef struct {
    Products products[2 * BATCH]; /* Gates and then ups, or two terms. */
    vf for_the_panel[];
} Scratch;

/* The batch that a task is to multiply, if any. The grid is `chosen` places of `panels` each (x), for each row (y). */
INLINE const Entry *batch_of(const Stage *a, int x, int y) {
    const int place = y * a->order.chosen + x / (int)a->panels;
    return a->order.entries[place].first == place ? a->order.entries + place : NULL;
}

INLINE bool one_stream(const Stage *a) { return step_rows(a->step) <= a->one_stream_rows; }

/* Neighbouring panels read one long stream, or four: then a panel takes a tile from each quarter of the expert. */
INLINE int output_of(const Stage *a, int x, int t) {
    const int panel = x % (int)a->panels;
    return (one_stream(a) ? panel * TILES + t : t * a->panels + panel) * LANES;
}

static void multiply(const Stage *a, const Stack *stack, const Entry *batch, int x, Products *out, Scratch *scratch) {
    const Input *input = &a->input;
    const int rows = batch->count * (stack->takes_int8 ? input->terms : 1);
    Panel p = {.columns = input->columns, .rows = rows, .count = rows, .one_stream = one_stream(a)};
    p.input = stack->takes_int8 ? (void *)chunks_of(input, batch) : input->floats + batch->first * input->columns;
    for (int t = 0; t < TILES; t++) {
        const int64_t output = batch->expert * a->outputs + min(output_of(a, x, t), a->outputs - LANES);
        p.tiles[t] = stack->weights + output / LANES * stack->tile_bytes;
    }
    stack->panel(&p, out, scratch->for_the_panel);
    for (int row = rows - 1; row >= batch->count; row--)
        UNROLL for (int t = 0; t < TILES; t++) out[row - batch->count][t] += out[row][t];
    for (int t = 0; a->biases && t < TILES && output_of(a, x, t) < a->outputs; t++) {
        const vf bias = load(a->biases + batch->expert * a->bias_stride + stack->bias_start + output_of(a, x, t));
        for (int row = 0; row < batch->count; row++) out[row][t] += bias;
    }
}

/* The ways to join gate and up. */
typedef vf Gating(const Stage *a, vf gate, vf up);

INLINE vf silu_gating(const Stage *a, vf gate, vf up) { return activate(SILU, gate) * up; }
INLINE vf gelu_gating(const Stage *a, vf gate, vf up) { return activate(GELU, gate) * up; }

/* `vmin` and `vmax` pass on a NaN in their second argument. */
INLINE vf clamped_swiglu(const Stage *a, vf gate, vf up) {
    const vf limit = splat(a->limit), capped = vmin(limit, gate);
    return capped / (1.f + vexp(capped * (float)-a->alpha)) * (vmax(-limit, vmin(limit, up)) + 1.f);
}

/* Its results stay in sorted order. */
INLINE void gated(const Stage *a, int x, int y, Scratch *s, Gating *gating) {
    const Entry *batch = batch_of(a, x, y);
    if (!batch || batch->expert == a->order.experts) return;
    for (int i = 0; i < 2; i++) multiply(a, a->stacks + i, batch, x, s->products + i * BATCH, s);
    for (int t = 0; t < TILES && output_of(a, x, t) < a->outputs; t++) {
        float *out = a->out + batch->first * a->outputs + output_of(a, x, t);
        for (int row = 0; row < batch->count; row++)
            store(out + row * a->outputs, gating(a, s->products[row][t], s->products[BATCH + row][t]));
    }
}

KERNEL(gated_silu, Stage) { gated(a, x, y, scratch, silu_gating); }
KERNEL(gated_gelu, Stage) { gated(a, x, y, scratch, gelu_gating); }
KERNEL(gated_clamped_swiglu, Stage) { gated(a, x, y, scratch, clamped_swiglu); }

/* Its results go back to the order of the choices. */
KERNEL(down, Stage) {
    Scratch *s = scratch;
    const Entry *batch = batch_of(a, x, y);
    if (!batch) return;
    if (batch->expert < a->order.experts) multiply(a, a->stacks, batch, x, s->products, s);
    else __builtin_memset(s->products, 0, batch->count * sizeof(Products));
    for (int t = 0; t < TILES && output_of(a, x, t) < a->outputs; t++) {
        float *out = a->out + output_of(a, x, t);
        for (int row = 0; row < batch->count; row++) store(out + batch[row].choice * a->outputs, s->products[row][t]);
    }
}
