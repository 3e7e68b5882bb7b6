/* F16 or BF16 weights times float32 activations on AMX, as a part of floats.h.

   AMX multiplies bfloat16 numbers, which have 8 significant bits, and sums in float32. Nothing is rounded to them: an
   activation is the exact sum of three such terms and an F16 weight of two, and every pair of terms is multiplied. AMX
   sums in an order of its own, so a single token comes here too. Many are bound by AMX's multipliers. */
#pragma once

#define DEPTH 32 /* Columns in one product. Column c shares a word with column c + LANES. */
#define ACTIVATION_TERMS 3

/* Takes the leading 8 bits off two vectors, and returns them as pairs of bfloat16. */
INLINE vi take_terms(vf *low, vf *high) {
    const vu low_term = (vu)*low & 0xffff0000, high_term = (vu)*high & 0xffff0000;
    *low -= (vf)low_term;
    *high -= (vf)high_term;
    return (vi)(low_term >> 16 | high_term);
}

typedef vi WeightTerms[WEIGHT_TERMS][LANES][TILES];
typedef vi ActivationTerms[ACTIVATION_TERMS][AMX_ROWS];

/* Both functions pad with zeros, if there are fewer than DEPTH columns. */
INLINE void split_weights(const Products *slice, int columns, WeightTerms terms) {
    for (int c = 0; c < LANES; c++)
        UNROLL for (int t = 0; t < TILES; t++) {
            vf low = c < columns ? slice[c][t] : (vf){0}, high = c + LANES < columns ? slice[c + LANES][t] : (vf){0};
            UNROLL for (int term = 0; term < WEIGHT_TERMS; term++) terms[term][c][t] = take_terms(&low, &high);
        }
}

INLINE void split_activations(const float *x, size_t stride, int rows, int columns, ActivationTerms terms) {
    for (int r = 0; r < rows; r++, x += stride) {
        vf low = load_some(x, columns), high = load_some(x + LANES, columns - LANES);
        UNROLL for (int term = 0; term < ACTIVATION_TERMS; term++) terms[term][r] = take_terms(&low, &high);
    }
}

/* Adds the slice from column `start` on to every row's products. */
APART void many_tokens(const Panel *p, const Products *slice, int start, int columns, Products *out) {
    const int products = (columns + DEPTH - 1) / DEPTH;
    WeightTerms weights[COLUMNS / DEPTH];
    ActivationTerms activations[COLUMNS / DEPTH];
    for (int n = 0; n < products; n++) split_weights(slice + n * DEPTH, columns - n * DEPTH, weights[n]);
    publish(weights);
    for (int row = 0; row < p->count; row += AMX_ROWS) {
        const int rows = min(AMX_ROWS, p->count - row);
        const float *x = (const float *)p->input + (size_t)(p->first + row) * p->columns + start;
        if (!row || rows < AMX_ROWS) configure_amx(rows, 2 * DEPTH);
        for (int n = 0; n < products; n++)
            split_activations(x + n * DEPTH, p->columns, rows, columns - n * DEPTH, activations[n]);
        publish(activations);
        if (start) load_sums(out[row]);
        else zero_sums();
        for (int n = 0; n < products; n++)
            for (int term = 0; term < WEIGHT_TERMS; term++) {
                _tile_loadd(4, activations[n][2], sizeof(vi));
                MULTIPLY_TILES(_tile_dpbf16ps, 4, weights[n][term][0]);
                _tile_loadd(5, activations[n][1], sizeof(vi));
                MULTIPLY_TILES(_tile_dpbf16ps, 5, weights[n][term][0]);
                _tile_loadd(4, activations[n][0], sizeof(vi));
                MULTIPLY_TILES(_tile_dpbf16ps, 4, weights[n][term][0]);
            }
        store_sums(out[row]);
    }
    _tile_release();
}
