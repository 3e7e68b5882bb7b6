/* Products with several matrices in one launch, whatever their formats, and the quantising of their input.

   A task is one panel (y) for BATCH rows (x). For up to SEVERAL_ROWS, a panel takes one tile from each quarter of its
   matrix, so that a thread working through neighbouring panels reads four long streams. For many, its tiles are
   neighbours, so that their outputs are too. So they are for one row, on a processor that reads one stream faster than
   four, and for any number of rows if the weights lie in their file.

   If panels are too few for the threads, the grid has `parts` tasks for each, and in a step of few rows each takes
   some of its tiles. On several NUMA nodes, each node's share of a matrix is listed as a matrix of its own. */
#include "activation.h"
#include "quantize.h"
#include "subset_sums.h"

typedef struct {
    Step step;
    const float *x;
    Chunk *out;
    int64_t columns, wide_codes, tabulate;
} Quantize;

KERNEL(quantize, Quantize) {
    quantize_row(a->x + y * a->columns, a->columns, a->out, step_rows(a->step), y, a->wide_codes);
    if (a->tabulate && step_rows(a->step) == 1) tabulate_row(a->out, a->columns);
}

typedef struct {
    PANEL((*panel));
    const uint8_t *weights;
    int64_t tile_bytes, outputs;
    int64_t first_panel, panels; /* The share of the matrix that this entry is for. */
    const void *input;
    float *out;
} Matrix;

typedef struct {
    Step step;
    int64_t columns, one_stream_rows;
    int64_t parts, few_rows_parts; /* Of a panel: for one or two rows, and for up to FEW_ROWS. */
    Matrix matrices[];
} MatMul;

typedef struct {
    Products products[2][BATCH];
    vf for_the_panel[];
} Scratch;

/* The tiles that a task multiplies, for one batch of rows. */
typedef struct {
    const Matrix *matrix;
    int batch, first_tile, stride, tiles;
    bool one_stream;
} Task;

/* Each share of the work has `together` entries in the list of matrices. A task with nothing to do gets no tiles. */
INLINE Task task_at(const MatMul *a, int x, int y, int together) {
    const int rows = step_rows(a->step), in_grid = a->parts;
    const int parts = rows <= 2 ? in_grid : rows <= FEW_ROWS ? a->few_rows_parts : 1, tasks_to_a_part = in_grid / parts;
    /* Which of a part's tasks does its work changes with the batch, so that every thread's run has some. */
    if ((x + y) % tasks_to_a_part) return (Task){0};
    const Matrix *m = a->matrices;
    int panel = y / in_grid;
    for (; panel >= m->panels; m += together) panel -= m->panels;

    Task task = {m, x, m->first_panel * TILES, 1, TILES / parts, parts > 1 || rows <= a->one_stream_rows};
    if (rows <= SEVERAL_ROWS && !task.one_stream) {
        task.first_tile += panel;
        task.stride = m->panels;
    } else {
        task.first_tile += panel * TILES + y % in_grid / tasks_to_a_part * task.tiles;
    }
    if (task.first_tile * LANES >= m->outputs) task.tiles = 0;
    return task;
}

/* Returns how many rows there were. The panel is filled up with its last tile. */
static int multiply(const MatMul *a, const Matrix *m, const Task *task, Products *out, Scratch *scratch) {
    const int rows = step_rows(a->step), first = task->batch * BATCH, last_tile = (m->outputs - 1) / LANES;
    Panel p = {.columns = a->columns, .input = m->input, .rows = rows, .first = first, .one_stream = task->one_stream};
    p.count = min(BATCH, rows - first);
    for (int t = 0; t < TILES; t++) {
        const int tile = min(task->first_tile + min(t, task->tiles - 1) * task->stride, last_tile);
        p.tiles[t] = m->weights + tile * m->tile_bytes;
        p.missing[t] = max((tile + 1) * LANES - m->outputs, 0);
    }
    m->panel(&p, out, scratch->for_the_panel);
    return p.count;
}

static void write_out(const Task *task, int count, const Products *products) {
    const Matrix *m = task->matrix;
    const int first = task->first_tile * LANES, stride = task->stride * LANES, tiles = task->tiles;
    const int64_t outputs = m->outputs;
    float *out = m->out + task->batch * BATCH * outputs;
    /* Row by row, since neighbouring tiles share cache lines, and rows often share a cache set. */
    for (int row = 0; row < count; row++, out += outputs)
        for (int t = 0, output = first; t < tiles && output < outputs; t++, output += stride)
            store_some(out + output, products[row][t], outputs - output);
}

/* The outputs of many rows are a few lines in each, which no processor foresees. */
static void prefetch_outputs(const MatMul *a, const Task *task) {
    const Matrix *m = task->matrix;
    const int count = min(BATCH, step_rows(a->step) - task->batch * BATCH);
    const float *out = m->out + task->batch * BATCH * m->outputs + task->first_tile * LANES;
    for (int row = 0; count > FEW_ROWS && row < count; row++, out += m->outputs)
        UNROLL for (int t = 0; t < TILES; t += 64 / sizeof(vf))
            prefetch((const uint8_t *)(out + t * task->stride * LANES), sizeof(vf));
}

KERNEL(matmul, MatMul) {
    Scratch *s = scratch;
    const Task task = task_at(a, x, y, 1);
    if (!task.tiles) return;
    prefetch_outputs(a, &task);
    write_out(&task, multiply(a, task.matrix, &task, s->products[0], s), s->products[0]);
}

/* The list of matrices has a gate and then an up for each share. */
INLINE void gated(const MatMul *a, int x, int y, Scratch *s, Activation activation) {
    const Task task = task_at(a, x, y, 2);
    if (!task.tiles) return;
    const int count = multiply(a, task.matrix, &task, s->products[0], s);
    prefetch_outputs(a, &task);
    multiply(a, task.matrix + 1, &task, s->products[1], s);
    for (int row = 0; row < count; row++)
        UNROLL for (int t = 0; t < TILES; t++)
            s->products[0][row][t] = activate(activation, s->products[0][row][t]) * s->products[1][row][t];
    write_out(&task, count, s->products[0]);
}

KERNEL(gated_silu, MatMul) { gated(a, x, y, scratch, SILU); }
KERNEL(gated_gelu, MatMul) { gated(a, x, y, scratch, GELU); }
