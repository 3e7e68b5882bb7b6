/* Any weights times float32 activations: float weights always, and quantised ones when activations must stay exact.

   Float tiles are [column][lane]. A slice of the panel is widened to float32 in L1 and reused for each token, bound by
   the float multipliers. One token on float weights skips that, and is bound by memory bandwidth. */
#include "floats.h"

#ifdef BITS
#include "codes.h"

static void widen_slice(const Panel *p, int start, int columns, Products *restrict slice) {
    for (int c = 0; c < columns / CHUNK; c++)
        for (int t = 0; t < TILES; t++) {
            const unsigned chunk = start / CHUNK + c;
            prefetch_chunk(p->tiles[t], chunk, AHEAD);
            UNROLL for (int step = 0; step < STEPS; step++) {
                const Scales s = read_scales(p->tiles[t], chunk, step * PARTS / STEPS);
                const vi codes = read_codes(codes_of(p->tiles[t], chunk), step);
                UNROLL for (int i = 0; i < 4; i++)
                    slice[c * CHUNK + 4 * step + i][t] =
                        whole_scale(s) * to_floats((codes >> 8 * i & 255) - ZERO) - s.minimum;
            }
        }
}
#else
INLINE vf read_column(const uint8_t *tile, int column) {
    const uint8_t *weights = tile + column * BLOCK_BYTES;
    if (column * BLOCK_BYTES % 64 == 0) prefetch(weights + STREAMS_AHEAD, 64);
    return LOAD_WEIGHTS(weights);
}

static void widen_slice(const Panel *p, int start, int columns, Products *restrict slice) {
    for (int c = 0; c < columns; c++)
        UNROLL for (int t = 0; t < TILES; t++) slice[c][t] = read_column(p->tiles[t], start + c);
}

static void one_token(const Panel *p, Products *out) {
    const Panel panel = *p;
    const float *x = (const float *)panel.input + (size_t)panel.first * panel.columns;
    Products totals = {0};
    for (int c = 0; c < panel.columns; c++)
        UNROLL for (int t = 0; t < TILES; t++)
            totals[t] = fused(read_column(panel.tiles[t], c), splat(x[c]), totals[t]);
    UNROLL for (int t = 0; t < TILES; t++) out[0][t] = totals[t];
}
#endif

EXPORT PANEL(panel_float) {
#ifndef BITS
    if (ONE_TOKEN_IN_VECTORS && p->count == 1) return one_token(p, out);
#endif
    for (int start = 0; start < p->columns; start += COLUMNS) {
        const int columns = min(COLUMNS, p->columns - start);
        widen_slice(p, start, columns, scratch);
        many_tokens(p, scratch, start, columns, out);
    }
}
