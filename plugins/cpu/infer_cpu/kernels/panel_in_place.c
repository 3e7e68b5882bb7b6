/* Weights as they lie in the file, in any format, times float32 activations.

   A tile is LANES rows, one after another. A panel transposes a span of each row, so that a lane is a row, and
   runs the format's description on all lanes at once: `in_place.py` prints that as DECODE. Each output is summed in
   column order, however many tokens there are. One token is bound by decoding, and many by the float multipliers. */
#include "lanes.h"

#define WORDS ((SPAN_BYTES + 3) / 4)
#define WIDE (REGISTERS == 32 ? 4 : 2)
#define TALL 6

typedef struct {
    vf weights[TILES][CHUNK];
    vi words[TILES][(WORDS + 3) / 4 * 4];
    Spare spare;
} Scratch;
_Static_assert(sizeof(Scratch) <= SCRATCH_BYTES / 2, "`in_place.py` bounds a span");

static __attribute__((noinline)) void decode(const vi *restrict words, int chunk, vf *restrict weights) { DECODE }

/* The last quads are moved back, to end with the span. */
INLINE void transpose_all(Span span, vi *restrict words) {
    UNROLL for (int quad = 0; quad < (WORDS + 3) / 4; quad++) {
        const int word = max(min(4 * quad, SPAN_BYTES / 4 - 4), 0);
        transpose(span, 4 * word, words + word);
    }
    if (SPAN_BYTES > 16 && SPAN_BYTES % 4) {
        vi last[4];
        transpose(span, SPAN_BYTES - 16, last);
        words[WORDS - 1] = (vi)((vu)last[3] >> (4 * WORDS - SPAN_BYTES) * 8);
    }
}

INLINE void add_chunk(int tall, const float *x, size_t stride, const Scratch *s, Products *out, int row) {
    const int wide = tall == 1 ? TILES : WIDE;
    for (int tile = 0; tile < TILES; tile += wide) {
        vf totals[TALL][TILES];
        UNROLL for (int r = 0; r < tall; r++)
            UNROLL for (int t = 0; t < wide; t++) totals[r][t] = out[row + r][tile + t];
        for (int c = 0; c < CHUNK; c++)
            UNROLL for (int r = 0; r < tall; r++)
                UNROLL for (int t = 0; t < wide; t++)
                    totals[r][t] = fused(s->weights[tile + t][c], splat(x[(row + r) * stride + c]), totals[r][t]);
        UNROLL for (int r = 0; r < tall; r++)
            UNROLL for (int t = 0; t < wide; t++) out[row + r][tile + t] = totals[r][t];
    }
}

EXPORT PANEL(panel_in_place) {
    Scratch *s = scratch;
    const size_t columns = p->columns, spans = columns / SPAN, ahead = to_next_panel(p, spans * SPAN_BYTES * LANES);
    __builtin_memset(out, 0, p->count * sizeof *out);
    for (size_t span = 0; span < spans; span++) {
        for (int t = 0; t < TILES; t++) {
            prefetch_part(p->tiles[t] + ahead + span * LANES * SPAN_BYTES, 0, 1);
            transpose_all(span_of(p->tiles[t], spans * SPAN_BYTES, p->missing[t], span, s->spare), s->words[t]);
        }
        for (int chunk = 0; chunk < SPAN / CHUNK; chunk++) {
            for (int t = 0; t < TILES; t++) decode(s->words[t], chunk, s->weights[t]);
            const float *values = (const float *)p->input + p->first * columns + span * SPAN + chunk * CHUNK;
            int row = 0;
            for (; row + TALL <= p->count; row += TALL) add_chunk(TALL, values, columns, s, out, row);
            for (; row < p->count; row++) add_chunk(1, values, columns, s, out, row);
        }
    }
}
