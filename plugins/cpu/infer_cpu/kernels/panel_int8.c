/* Quantised weights times int8 activations.

   One or two tokens are bound by memory bandwidth: codes are unpacked in registers, from one stream or from four at
   once. Several unpack them again for each block of rows, which costs less than a pass of its own. Many are bound by
   the integer multipliers: a slice of the panel is unpacked once into L1, and reused for each of them. */
#include "int8.h"
#include "subset_sums.h"

INLINE void few_tokens(int tall, int streams, const Panel *p, Products *out) {
    const Panel panel = *p;
    const int ahead = streams == 1 ? 3 * AHEAD : STREAMS_AHEAD;
    for (int tile = 0; tile < wanted_tiles(p); tile += streams) {
        Totals totals = {0};
        for (unsigned first = 0; first < (unsigned)panel.columns / CHUNK; first += RUN_CHUNKS) {
            const Weights weights = {NULL, panel.tiles, tile, first};
            const Chunk *x = (const Chunk *)panel.input + chunk_index(panel.rows, panel.first, first);
            for (unsigned c = 0; c < RUN_CHUNKS; c++) {
                /* A busy loop gains from hints even where an idle one streams faster without. */
                UNROLL for (int t = 0; t < streams; t++)
                    if (BITS < 8 || !STREAMS_UNAIDED) prefetch_chunk(panel.tiles[tile + t], first + c, ahead);
                multiply(tall, streams, &totals, x + c, later(weights, c));
            }
            end_run(tall, streams, &totals, x, weights);
        }
        UNROLL for (int r = 0; r < tall; r++)
            UNROLL for (int t = 0; t < streams; t++) out[r][tile + t] = totals.all[r][t];
    }
}

#if SUBSET_SUMS && BITS == 1 && PARTS == 1 && !HAS_GROUP_SCALES && !defined(TABLE) && ZERO > -32768 && ZERO < 32768
#define LOOKS_UP_SUMS 1
APART void by_subset_sums(const Panel *p, Products *out) {
    const Panel panel = *p;
    const Chunk *x = panel.input;
    const SubsetSums *tables = subset_sums_of(x, panel.columns);
    Totals totals = {0};
    for (size_t block = 0; block < (size_t)panel.columns / WEIGHTS; block++) {
        const uint8_t *blocks[TILES];
        vf scales[TILES];
        UNROLL for (int t = 0; t < TILES; t++) {
            blocks[t] = panel.tiles[t] + block * BLOCK_BYTES;
            prefetch(blocks[t] + STREAMS_AHEAD, BLOCK_BYTES);
            scales[t] = read_scales(blocks[t], 0, 0).block_scale;
        }
        for (unsigned c = 0; c < CHUNKS; c++, x++, tables++) {
            vi codes[TILES], sums[TILES];
            UNROLL for (int t = 0; t < TILES; t++) codes[t] = load_ints(codes_of(blocks[t], c));
            look_up_sums(codes, x, tables, 1 << SPACING_BITS, ZERO, sums);
            UNROLL for (int t = 0; t < TILES; t++) add_chunk(&totals, 0, t, sums[t], x, scales[t]);
            if ((c + 1) % RUN_CHUNKS) continue;
            end_run(1, TILES, &totals, x + 1 - RUN_CHUNKS, (Weights){NULL, blocks, 0, c + 1 - RUN_CHUNKS});
        }
    }
    UNROLL for (int t = 0; t < TILES; t++) out[0][t] = totals.all[0][t];
}
#endif

#ifndef CODEBOOK /* Its look-ups are too slow to repeat for each block of rows. */
#ifdef MATRIX_ROWS
#define ROWS_IN_REGISTERS min(SEVERAL_ROWS, MATRIX_ROWS - 1)
#else
#define ROWS_IN_REGISTERS SEVERAL_ROWS
#endif

/* Three rows or more, in blocks of nearly equal height. The blocks take turns to prefetch the next slice's chunks, so
   that memory is busy for as long as the multipliers are. */
APART void several_tokens(const Panel *p, Products *out) {
    const Panel panel = *p;
    const int blocks = (panel.count + TALLEST - 1) / TALLEST, tiles = wanted_tiles(p);
    const int shortest = min(3, (TALLEST + 1) / 2);
    unsigned first_turns = 0;
    for (int c = 0; c < SLICE; c += blocks) first_turns |= 1 << c;
    for (int start = 0; start < panel.columns / CHUNK; start += SLICE) {
        const int chunks = min(SLICE, panel.columns / CHUNK - start);
        const size_t ahead = (size_t)start * BLOCK_BYTES / CHUNKS + max(SLICE * BLOCK_BYTES / CHUNKS, AHEAD);
        for (int block = 0, row = 0, tall; block < blocks; block++, row += tall) {
            const Chunk *x = (const Chunk *)panel.input + chunk_index(panel.rows, panel.first + row, start);
            tall = (panel.count - row) / (blocks - block);
            for (int t = 0; t < tiles; t += 2) {
                const Weights weights = {NULL, panel.tiles, t, start};
                const Prefetches next = {{panel.tiles[t] + ahead, panel.tiles[t + 1] + ahead}, ~(first_turns << block)};
                UNROLL for (int n = shortest; n <= TALLEST; n++)
                    if (tall == n) add_slice(n, 2, weights, chunks, x, out + row, !start, next);
            }
        }
    }
}
#endif

APART void unpack(const Panel *p, unsigned chunk, Unpacked *restrict to) {
    for (int t = 0; t < TILES; t++) {
        UNROLL for (int step = 0; step < STEPS; step++)
            to->codes[step][t] = operand(read_codes(codes_of(p->tiles[t], chunk), step));
        UNROLL for (int part = 0; part < PARTS; part++)
            to->factors[part][t] = factors_of(read_scales(p->tiles[t], chunk, part));
    }
}

EXPORT PANEL(panel_int8) {
#if LOOKS_UP_SUMS
    if (p->rows == 1 && ((const Chunk *)p->input)->has_subset_sums) return by_subset_sums(p, out);
#endif
    if (p->count == 1) return p->one_stream ? few_tokens(1, 1, p, out) : few_tokens(1, TILES, p, out);
    if (p->count == 2) return p->one_stream ? few_tokens(2, 1, p, out) : few_tokens(2, TILES, p, out);
#ifdef ROWS_IN_REGISTERS
    if (p->count <= ROWS_IN_REGISTERS) return several_tokens(p, out);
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
