/* Quantised weights as they lie in the file, times int8 activations, with the same bits as from repacked tiles.

   A tile is LANES rows, one after another. READ_BLOCK, which `in_place.py` prints, transposes a block of each row.
   For each chunk it fills `codes`, `scales` and `minima` as a repacked tile would, and says TAKE(chunk). One or two
   tokens multiply those in registers, and are bound by memory bandwidth or, for narrow codes, by shuffles and shifts.
   More are bound by the integer multipliers, and share an unpacked slice in L1. No processor foresees reads that hop
   between rows, so the tiles to come are prefetched from end to end. */
#include "int8.h"
#include "lanes.h"

_Static_assert(RING * sizeof(Unpacked) <= SCRATCH_BYTES / 2, "`in_place.py` bounds a block");

INLINE void put(const vi *codes, vf block_scale, const vi *group_scales, const vf *minima, Unpacked *to, int t) {
    UNROLL for (int step = 0; step < STEPS; step++) to->codes[step][t] = operand(through_table(codes[step]));
    UNROLL for (int part = 0; part < PARTS; part++)
        to->factors[part][t] = factors_of((Scales){block_scale, group_scales[part], minima[part]});
}

/* For chunk `c` of a block. Where blocks are in line with slices, most of this is worked out once a block. */
INLINE const Chunk *input_of(const Panel *p, unsigned block, unsigned c) {
    const unsigned apart = SLICE % CHUNKS && CHUNKS % SLICE ? 0 : c;
    const Chunk *first = (const Chunk *)p->input + chunk_index(p->rows, p->first, block * CHUNKS + c - apart);
    return first + chunk_index(p->rows, 0, apart);
}

/* Adds chunk `c` of a block to the totals of one tile. `run` keeps the factors that the end of its run needs. */
INLINE void add_from_block(int tall, Totals *totals, const Chunk *x, const Unpacked *chunk, Unpacked *run, int c) {
    multiply(tall, 1, totals, x, (Weights){chunk});
    UNROLL for (int part = 0; part < PARTS; part++) run[c % RUN_CHUNKS].factors[part][0] = chunk->factors[part][0];
    if ((c + 1) % RUN_CHUNKS == 0) end_run(tall, 1, totals, x + 1 - RUN_CHUNKS, (Weights){run});
}

INLINE void few_tokens(int tall, const Panel *p, Products *out) {
    const Panel panel = *p;
    const unsigned blocks = panel.columns / WEIGHTS;
    Spare spare;
    for (int t = 0; t < wanted_tiles(p); t++) {
        const uint8_t *next = panel.tiles[t] + (size_t)blocks * BLOCK_BYTES + AHEAD;
        Totals totals = {0};
        for (unsigned block = 0; block < blocks; block++, next += BLOCK_BYTES) {
            const Span span = span_of(panel.tiles[t], blocks * SPAN_BYTES, panel.missing[t], block, spare);
            vi codes[STEPS], group_scales[PARTS];
            vf block_scale[1], minima[PARTS] = {0};
            Unpacked chunk, run[RUN_CHUNKS];
#define TAKE(c)                                                \
    prefetch_part(next, c, CHUNKS);                            \
    put(codes, *block_scale, group_scales, minima, &chunk, 0); \
    add_from_block(tall, &totals, input_of(&panel, block, c), &chunk, run, c)
            READ_BLOCK
#undef TAKE
        }
        UNROLL for (int r = 0; r < tall; r++) out[r][t] = totals.all[r][0];
    }
}

APART void unpack(Span span, Unpacked *restrict to, int t) {
    vi codes[STEPS], group_scales[PARTS];
    vf block_scale[1], minima[PARTS] = {0};
#define TAKE(c) put(codes, *block_scale, group_scales, minima, to + c, t)
    READ_BLOCK
#undef TAKE
}

EXPORT PANEL(panel_in_place_int8) {
    if (p->count == 1) return few_tokens(1, p, out);
    if (p->count == 2) return few_tokens(2, p, out);
    const size_t row_bytes = p->columns / WEIGHTS * SPAN_BYTES, ahead = to_next_panel(p, LANES * row_bytes);
    Spare spare;
    Unpacked *ring = scratch; /* Of whole blocks and of whole slices. */
    for (int start = 0, block = 0; start < p->columns / CHUNK; start += SLICE) {
        const int chunks = min(SLICE, p->columns / CHUNK - start);
        for (; block * CHUNKS < start + chunks; block++)
            for (int t = 0; t < TILES; t++) {
                if (t >= blocks_of_rows(p)) prefetch_part(p->tiles[t] + ahead + (size_t)block * BLOCK_BYTES, 0, 1);
                unpack(span_of(p->tiles[t], row_bytes, p->missing[t], block, spare), ring + block * CHUNKS % RING, t);
            }
        many_tokens(p, ring + start % RING, start, chunks, out, ahead + (size_t)start * BLOCK_BYTES / CHUNKS);
    }
}
