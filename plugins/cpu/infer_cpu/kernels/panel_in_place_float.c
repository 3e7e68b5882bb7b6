/* Float weights as they lie in the file, times float32 activations, with the same bits as from repacked tiles.

   A tile is LANES rows, one after another. A span of it is transposed into [column][lane], as a repacked tile
   lies. A span is as long as a cache line, since rows whose length is a power of two push each other out of L1. One
   token is bound by memory bandwidth and by the shuffles, and more by the float multipliers. */
#define SPAN_BYTES 64
#include "floats.h"
#include "lanes.h"

#define SPAN (LANES * SPAN_BYTES / BLOCK_BYTES) /* Columns. */

typedef vi Transposed[SPAN_BYTES / 4];

typedef struct {
    Transposed transposed[2][TILES];
    Products slice[COLUMNS];
    Spare spare;
} Scratch;

INLINE size_t row_bytes(const Panel *p) { return (size_t)p->columns * BLOCK_BYTES / LANES; }

INLINE void transpose_span(const Panel *p, int t, size_t n, Transposed to, Spare spare) {
    const Span span = span_of(p->tiles[t], row_bytes(p), p->missing[t], n, spare);
    UNROLL for (int at = 0; at < SPAN_BYTES; at += 16) {
        vi words[4];
        transpose(span, at, words);
        UNROLL for (int i = 0; i < 4; i++) to[at / 4 + i] = BLOCK_BYTES < 4 * LANES ? unzip_halves(words[i]) : words[i];
    }
}

INLINE vf read_column(const Transposed transposed, int column) {
    return LOAD_WEIGHTS((const uint8_t *)transposed + column * BLOCK_BYTES);
}

/* Each tile's next span is transposed between parts of this one's sums, so that loads, shuffles and sums overlap. */
static void one_token(const Panel *p, Products *out, Scratch *s) {
    const Panel panel = *p;
    const size_t spans = panel.columns / SPAN, ahead = to_next_panel(p, LANES * row_bytes(p));
    const float *x = (const float *)panel.input + (size_t)panel.first * panel.columns;
    Products totals = {0};
    for (int t = 0; t < TILES; t++) transpose_span(&panel, t, 0, s->transposed[0][t], s->spare);
    for (size_t n = 0; n < spans; n++)
        for (int part = 0; part < TILES; part++) {
            if (n + 1 < spans) transpose_span(&panel, part, n + 1, s->transposed[(n + 1) % 2][part], s->spare);
            UNROLL for (int i = 0; i < SPAN / TILES; i++) {
                const int c = part * SPAN / TILES + i;
                prefetch_part(panel.tiles[part] + ahead + n * LANES * SPAN_BYTES, i, SPAN / TILES);
                UNROLL for (int t = 0; t < TILES; t++)
                    totals[t] = fused(read_column(s->transposed[n % 2][t], c), splat(x[n * SPAN + c]), totals[t]);
            }
        }
    UNROLL for (int t = 0; t < TILES; t++) out[0][t] = totals[t];
}

static void widen_slice(const Panel *p, int start, int columns, Scratch *s) {
    const size_t ahead = to_next_panel(p, LANES * row_bytes(p));
    for (int first = 0; first < columns; first += SPAN)
        for (int t = 0; t < TILES; t++) {
            const size_t n = (start + first) / SPAN;
            transpose_span(p, t, n, s->transposed[0][0], s->spare);
            _Pragma("GCC unroll 32") for (int c = 0; c < SPAN; c++) {
                prefetch_part(p->tiles[t] + ahead + n * LANES * SPAN_BYTES, c, SPAN);
                s->slice[first + c][t] = read_column(s->transposed[0][0], c);
            }
        }
}

EXPORT PANEL(panel_in_place_float) {
    Scratch *s = scratch;
    if (ONE_TOKEN_IN_VECTORS && p->count == 1) return one_token(p, out, s);
    for (int start = 0; start < p->columns; start += COLUMNS) {
        const int columns = min(COLUMNS, p->columns - start);
        widen_slice(p, start, columns, s);
        many_tokens(p, s->slice, start, columns, out);
    }
}
