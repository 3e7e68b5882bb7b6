/* Many tokens of int8 activations on AMX, as a part of int8.h.

   AMX makes the integer sums of one group of columns that share a scale, for 16 tokens and a whole panel. Vectors then
   scale them with `add_scaled`, so the bits are those of `multiply`. The scaling is the limit, so the next group's sums
   are made meanwhile. */
#pragma once

#define MATRIX_ROWS 12
#define DEPTH (CHUNK / PARTS) /* Columns in a group. */

/* Prefetches a chunk of the tiles that fall to one of the `blocks` blocks of rows. */
INLINE void prefetch_share(const Panel *p, int block, int blocks, int chunk, size_t ahead) {
    for (int t = block; t < TILES; t += blocks) prefetch_chunk(p->tiles[t] + ahead, chunk, 0);
}

/* Starts on the sums of a group of the slice, which end up in registers 0 to 3. */
INLINE void multiply_group(const Unpacked *slice, const Chunk *x, unsigned group) {
    const unsigned chunk = group / PARTS, part = group % PARTS;
    zero_sums();
    _tile_loadd(4, x[chunk].q + part * DEPTH, SLICE * sizeof(Chunk));
    MULTIPLY_TILES(_tile_dpbssd, 4, slice[chunk].codes[part * STEPS / PARTS]);
}

INLINE void scale_rows(int first, int end, const Products *sums, const Factors *factors, const Chunk *x, int which,
                       Products *restrict out) {
    _Pragma("GCC unroll 2") for (int r = first; r < end; r++)
        UNROLL for (int t = 0; t < TILES; t++)
            out[r][t] = add_scaled(out[r][t], (vi)sums[r][t], factors[t], x + r * SLICE, which);
}

APART void matrix_tokens(const Panel *p, Unpacked *slice, int chunks, const Chunk *x, Products *out, bool fresh,
                         size_t ahead) {
    for (int c = 0; c < chunks; c++)
        UNROLL for (int step = 0; step < STEPS; step++)
            UNROLL for (int t = 0; t < TILES; t++) slice[c].codes[step][t] = signed_levels(slice[c].codes[step][t]);
    publish(slice);

    const int blocks = (p->count + AMX_ROWS - 1) / AMX_ROWS;
    const unsigned groups = chunks * PARTS;
    Products sums[2][AMX_ROWS];
    for (int block = 0; block < blocks; block++, x += AMX_ROWS * SLICE, out += AMX_ROWS) {
        const int rows = min(AMX_ROWS, p->count - block * AMX_ROWS);
        if (!block || rows < AMX_ROWS) configure_amx(rows, DEPTH);
        multiply_group(slice, x, 0);
        if (fresh) __builtin_memset(out, 0, rows * sizeof(Products));
        store_sums(sums[0][0]);
        for (unsigned group = 0; group < groups; group++) {
            const unsigned chunk = group / PARTS, part = group % PARTS, which = PARTS == 1 ? 2 : part;
            if (!part) prefetch_share(p, block, blocks, chunk, ahead);
            if (group + 1 < groups) multiply_group(slice, x, group + 1);
            Factors factors[TILES];
            UNROLL for (int t = 0; t < TILES; t++) factors[t] = slice[chunk].factors[part][t];
            scale_rows(0, rows / 2, sums[group % 2], factors, x + chunk, which, out);
            if (group + 1 < groups) store_sums(sums[(group + 1) % 2][0]);
            scale_rows(rows / 2, rows, sums[group % 2], factors, x + chunk, which, out);
        }
    }
    _tile_release();
}
