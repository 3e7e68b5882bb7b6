/* Quantised weights times int8 activations.

   One or two tokens are bound by memory bandwidth: codes are unpacked in registers, from one stream or from TILES at
   once. More are bound by the integer multipliers: a slice of the panel is unpacked once into L1, and reused for each
   of them, unless they are few enough for `in_pairs`. */
#include "int8.h"
#include "subset_sums.h"

INLINE void few_tokens(int tall, int streams, const Panel *p, Products *out) {
    const Panel panel = *p;
    for (int tile = 0; tile < wanted_tiles(p); tile += streams) {
        vf totals[TALL][TILES] = {0};
        for (unsigned chunk = 0; chunk < (unsigned)panel.columns / CHUNK; chunk++) {
            /* Codes that need unpacking gain from hints even where whole bytes stream faster without. */
            UNROLL for (int t = 0; t < streams; t++)
                if (BITS < 8 || !STREAMS_UNAIDED)
                    prefetch_chunk(panel.tiles[tile + t], chunk, streams == 1 ? 3 * AHEAD : STREAMS_AHEAD);
            const Chunk *x = (const Chunk *)panel.input + chunk_index(panel.rows, panel.first, chunk);
            multiply(tall, streams, totals, x, NULL, panel.tiles, tile, chunk);
        }
        UNROLL for (int r = 0; r < tall; r++)
            UNROLL for (int t = 0; t < streams; t++) out[r][tile + t] = totals[r][t];
    }
}

#if SUBSET_SUMS && BITS == 1 && PARTS == 1 && !defined(TABLE) && ZERO > -32768 && ZERO < 32768
#define LOOKS_UP_SUMS 1
APART void by_subset_sums(const Panel *p, Products *out) {
    const Panel panel = *p;
    const Chunk *x = panel.input;
    const SubsetSums *tables = subset_sums_of(x, panel.columns);
    vf totals[TILES] = {0};
    for (unsigned chunk = 0; chunk < (unsigned)panel.columns / CHUNK; chunk++) {
        vi codes[TILES], sums[TILES];
        UNROLL for (int t = 0; t < TILES; t++) {
            prefetch_chunk(panel.tiles[t], chunk, STREAMS_AHEAD);
            codes[t] = load_ints(codes_of(panel.tiles[t], chunk));
        }
        look_up_sums(codes, x + chunk, tables + chunk, 1 << SPACING_BITS, ZERO, sums);
        UNROLL for (int t = 0; t < TILES; t++)
            totals[t] = add_scaled(totals[t], sums[t], read_factors(panel.tiles[t], chunk, 0), x + chunk, 2);
    }
    UNROLL for (int t = 0; t < TILES; t++) out[0][t] = totals[t];
}
#endif

#if !DOT && !defined(CODEBOOK)
/* Without a dot instruction, unpacking is a small part of the work, and a few pairs of rows do not repay a trip
   through L1. */
APART void in_pairs(const Panel *p, Products *restrict out) {
    const Panel panel = *p;
    for (int r = 0; r < panel.count; r++)
        UNROLL for (int t = 0; t < TILES; t++) out[r][t] = (vf){0};
    for (unsigned chunk = 0; chunk < (unsigned)panel.columns / CHUNK; chunk++) {
        UNROLL for (int t = 0; t < TILES; t++) prefetch_chunk(panel.tiles[t], chunk, AHEAD);
        const Chunk *x = (const Chunk *)panel.input + chunk_index(panel.rows, panel.first, chunk);
        for (int r = 0; r < panel.count; r += 2)
            multiply(2, TILES, out + r, x + r * SLICE, NULL, panel.tiles, 0, chunk);
    }
}
#endif

APART void unpack(const Panel *p, unsigned chunk, Unpacked *restrict to) {
    for (int t = 0; t < TILES; t++) {
        UNROLL for (int step = 0; step < STEPS; step++)
            to->codes[step][t] = operand(read_codes(codes_of(p->tiles[t], chunk), step));
        UNROLL for (int part = 0; part < PARTS; part++) to->factors[part][t] = read_factors(p->tiles[t], chunk, part);
    }
}

EXPORT PANEL(panel_int8) {
#if LOOKS_UP_SUMS
    if (p->rows == 1 && ((const Chunk *)p->input)->has_subset_sums) return by_subset_sums(p, out);
#endif
    if (p->count == 1) return p->one_stream ? few_tokens(1, 1, p, out) : few_tokens(1, TILES, p, out);
    if (p->count == 2) return p->one_stream ? few_tokens(2, 1, p, out) : few_tokens(2, TILES, p, out);
#if !DOT && !defined(CODEBOOK)
    if (p->count <= FEW_ROWS && p->count % 2 == 0) return in_pairs(p, out);
#endif
    Unpacked *slice = scratch;
    const int blocks = blocks_of_rows(p);
    for (int start = 0; start < p->columns / CHUNK; start += SLICE) {
        const int chunks = min(SLICE, p->columns / CHUNK - start);
        for (int c = 0; c < chunks; c++) {
            for (int t = blocks; t < TILES; t++) prefetch_chunk(p->tiles[t], start + c, AHEAD);
            unpack(p, start + c, slice + c);
        }
        many_tokens(p, slice, start, chunks, out, (size_t)(start + chunks) * BLOCK_BYTES / CHUNKS);
    }
}
