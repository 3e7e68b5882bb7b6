/* A product in which each head has a matrix of its own, on the panels that dense products use.

   The input is first laid out head by head, so that a panel sees an ordinary small product. One token is bound by
   memory bandwidth, and many by the multipliers. */
#include "quantize.h"

/* The input as [head][row], in the one form that the matrix takes. The other is null. */
typedef struct {
    Step step;
    float *floats;
    Chunk *chunks;
    int64_t heads, columns, wide_codes;
} Input;

INLINE float *floats_of(const Input *input, size_t head) {
    return input->floats + head * step_rows(input->step) * input->columns;
}

INLINE Chunk *chunks_of(const Input *input, size_t head) {
    return input->chunks + head * step_rows(input->step) * ((input->columns / CHUNK + SLICE - 1) / SLICE * SLICE);
}

typedef struct {
    Input input;
    const float *x;
    int64_t head_dim;
} Gather;

/* A task is one row (y). */
KERNEL(gather_heads, Gather) {
    const Input *input = &a->input;
    for (int head = 0; head < input->heads; head++) {
        const float *from = a->x + (y * input->heads + head) * a->head_dim;
        if (input->chunks)
            quantize_row(from, input->columns, chunks_of(input, head), step_rows(input->step), y, input->wide_codes);
        else __builtin_memcpy(floats_of(input, head) + y * input->columns, from, input->columns * sizeof *from);
    }
}

typedef struct {
    Input input;
    PANEL((*panel));
    const uint8_t *weights;
    float *out;
    int64_t tile_bytes, one_stream_rows;
    int64_t outputs, panels; /* Of one head. */
} HeadMatMul;

typedef struct {
    Products products[BATCH];
    vf for_the_panel[];
} Scratch;

/* A task is BATCH rows (x) of one panel of one head (y). The panel is filled up with the head's last tile. */
KERNEL(head_matmul, HeadMatMul) {
    Scratch *s = scratch;
    const Input *input = &a->input;
    const int rows = step_rows(input->step), head = y / (int)a->panels;
    const int first_output = y % (int)a->panels * TILES * LANES;
    Panel p = {.columns = input->columns, .rows = rows, .first = x * BATCH, .one_stream = rows <= a->one_stream_rows};
    p.count = min(BATCH, rows - p.first);
    p.input = input->chunks ? (void *)chunks_of(input, head) : floats_of(input, head);
    for (int t = 0; t < TILES; t++) {
        const int64_t output = head * a->outputs + min(first_output + t * LANES, a->outputs - LANES);
        p.tiles[t] = a->weights + output / LANES * a->tile_bytes;
    }
    a->panel(&p, s->products, s->for_the_panel);
    for (int row = 0; row < p.count; row++) {
        float *out = a->out + ((p.first + row) * input->heads + head) * a->outputs + first_output;
        for (int t = 0; t < TILES && first_output + t * LANES < a->outputs; t++)
            store(out + t * LANES, s->products[row][t]);
    }
}
