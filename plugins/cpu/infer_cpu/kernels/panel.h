/* The contract between the matmul driver and the code for one kind of weights.

   A tile is LANES rows of a matrix, interleaved so that a lane is a row and nothing is summed across lanes. Each
   output is then summed in column order, however many tokens there are. A panel is TILES tiles, which need not be
   neighbours. */
#pragma once
#include "simd.h"

typedef struct {
    const uint8_t *tiles[TILES];
    int columns;
    const void *input; /* Floats [rows][columns], or Chunks. */
    int rows;          /* In the whole step. */
    int first, count;  /* The rows of this task. */
    int missing[TILES]; /* How many rows a tile is short of, at the end of a matrix that is not padded. */
    bool one_stream;    /* The tiles are neighbours, and are best read one after another. */
} Panel;

typedef vf Products[TILES];

/* Tiles that repeat the one before are padding: their products are never read, and need not be written. */
INLINE int wanted_tiles(const Panel *p) {
    int count = TILES;
    while (count > 1 && p->tiles[count - 1] == p->tiles[count - 2]) count--;
    return count;
}

#define FEW_ROWS 8 /* As in the decode of several sequences. */
/* Up to so many rows still wait on memory for much of their time, as an expert's do in a prompt. */
#define SEVERAL_ROWS (LANES == 16 ? 48 : FEW_ROWS)

/* Writes `count` Products. */
#define PANEL(name) void name(const Panel *p, Products *out, void *scratch)

/* 32 activations of one row as int8: x ≈ scale * q. A weight's zero point and minimum multiply sums of activations,
   which are kept for the first 16, the last 16, and all 32. */
typedef struct {
    int8_t q[CHUNK];
    float scale;
    int32_t negated_sum[3]; /* Without DOT, in two 16-bit halves, as `dot_pairs` would sum them. */
    float negated_scaled_sum[3];
    int32_t has_subset_sums; /* Whether the tables of subset_sums.h follow the row. */
} Chunk;

/* Chunks lie in the order that a panel reads them: [slice of columns][row][chunk of the slice]. */
INLINE size_t chunk_index(int rows, int row, unsigned chunk) {
    return ((size_t)(chunk / SLICE) * rows + row) * SLICE + chunk % SLICE;
}

/* How far ahead each of TILES streams is prefetched. Narrower vectors take longer to get there. */
#define STREAMS_AHEAD (LANES > 8 ? AHEAD : AHEAD / 2)

/* Decode is bound by how many cache misses are in flight. L2 has room for more of them than L1, so that is as far
   as weights are prefetched. */
INLINE void prefetch(const uint8_t *p, int bytes) {
    UNROLL for (int offset = 0; offset < bytes; offset += 64) __builtin_prefetch(p + offset, 0, 2);
}
