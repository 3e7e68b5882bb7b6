/* Products with several matrices in one launch, whatever their formats, and the quantising of their input.

   A task is one panel (y) for BATCH rows (x). For a few rows, a panel takes one tile from each quarter of its matrix,
   so that a thread working through neighbouring panels reads four long streams. For many, its tiles are neighbours, so
   that their outputs are too. So they are for one row, on a processor that reads one stream faster than four, and for
   any number of rows if the weights lie in their file. */
#include "activation.h"
#include "quantize.h"

typedef struct {
    Step step;
    const float *x;
    Chunk *out;
    int64_t columns;
} Quantize;

KERNEL(quantize, Quantize) {
    quantize_row(a->x + y * a->columns, a->columns, a->out, step_rows(a->step), y);
}

typedef struct {
    PANEL((*panel));
    const uint8_t *weights;
    int64_t tile_bytes, outputs, panels;
    const void *input;
    float *out;
} Matrix;

typedef struct {
    Step step;
    int64_t columns, one_stream_rows;
    Matrix matrices[];
} MatMul;

typedef struct {
    Products products[2][BATCH];
    vf for_the_panel[];
} Scratch;

INLINE bool one_stream(const MatMul *a) { return step_rows(a->step) <= a->one_stream_rows; }

INLINE int tile_of(const MatMul *a, const Matrix *m, int panel, int t) {
    return step_rows(a->step) <= FEW_ROWS && !one_stream(a) ? t * m->panels + panel : panel * TILES + t;
}

/* Returns how many rows there were. */
static int multiply(const MatMul *a, const Matrix *m, int batch, int panel, Products *out, Scratch *scratch) {
    const int rows = step_rows(a->step), last_tile = (m->outputs - 1) / LANES;
    Panel p = {{0}, a->columns, m->input, rows, batch * BATCH, min(BATCH, rows - batch * BATCH), {0}, one_stream(a)};
    for (int t = 0; t < TILES; t++) {
        const int tile = min(tile_of(a, m, panel, t), last_tile);
        p.tiles[t] = m->weights + tile * m->tile_bytes;
        p.missing[t] = max((tile + 1) * LANES - m->outputs, 0);
    }
    m->panel(&p, out, scratch->for_the_panel);
    return p.count;
}

static void write_out(const MatMul *a, const Matrix *m, int batch, int count, int panel, const Products *products) {
    for (int t = 0; t < TILES; t++) {
        const int output = tile_of(a, m, panel, t) * LANES, left = m->outputs - output;
        for (int row = 0; left > 0 && row < count; row++)
            store_some(m->out + (batch * BATCH + row) * m->outputs + output, products[row][t], left);
    }
}

KERNEL(matmul, MatMul) {
    Scratch *s = scratch;
    const Matrix *m = a->matrices;
    for (; y >= m->panels; m++) y -= m->panels;
    write_out(a, m, x, multiply(a, m, x, y, s->products[0], s), y, s->products[0]);
}

INLINE void gated(const MatMul *a, int x, int y, Scratch *s, Activation activation) {
    const int count = multiply(a, a->matrices, x, y, s->products[0], s);
    multiply(a, a->matrices + 1, x, y, s->products[1], s);
    for (int row = 0; row < count; row++)
        UNROLL for (int t = 0; t < TILES; t++)
            s->products[0][row][t] = activate(activation, s->products[0][row][t]) * s->products[1][row][t];
    write_out(a, a->matrices, x, count, y, s->products[0]);
}

KERNEL(gated_silu, MatMul) { gated(a, x, y, scratch, SILU); }
KERNEL(gated_gelu, MatMul) { gated(a, x, y, scratch, GELU); }
