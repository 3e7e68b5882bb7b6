/* The arithmetic of many tokens of float32 activations, on a slice of a panel that has been widened to float32. */
#pragma once
#include "panel.h"

#define COLUMNS (1024 / LANES) /* In a slice: 16 KiB. */

/* How many bfloat16 numbers add up to a weight, by the function that loads it. */
#define TERMS_load_bf16 1
#define TERMS_load_half 2
#define TERMS_OF(loader) TERMS_##loader
#define TERMS(loader) TERMS_OF(loader)

#if defined(__AMX_BF16__) && TERMS(LOAD_WEIGHTS)
#define WEIGHT_TERMS TERMS(LOAD_WEIGHTS)
#define ONE_TOKEN_IN_VECTORS 0
#include "floats_amx.h"
#else
#define ONE_TOKEN_IN_VECTORS 1 /* Whether a plain loop of `fused` rounds one token as `many_tokens` does. */
#define WIDE (REGISTERS == 32 ? 4 : 2)
#define TALL 6

INLINE void some_tokens(int tall, const Products *slice, int columns, const float *x, int stride, Products *out,
                        bool fresh) {
    for (int tile = 0; tile < TILES; tile += WIDE) {
        vf totals[TALL][WIDE];
        UNROLL for (int r = 0; r < tall; r++)
            UNROLL for (int t = 0; t < WIDE; t++) totals[r][t] = fresh ? (vf){0} : out[r][tile + t];
        for (int c = 0; c < columns; c++)
            UNROLL for (int r = 0; r < tall; r++)
                UNROLL for (int t = 0; t < WIDE; t++)
                    totals[r][t] = fused(slice[c][tile + t], splat(x[r * stride + c]), totals[r][t]);
        UNROLL for (int r = 0; r < tall; r++)
            UNROLL for (int t = 0; t < WIDE; t++) out[r][tile + t] = totals[r][t];
    }
}

/* Adds the slice from column `start` on to every row's products. */
INLINE void many_tokens(const Panel *p, const Products *slice, int start, int columns, Products *out) {
    const int stride = p->columns;
    const float *x = (const float *)p->input + (size_t)p->first * stride + start;
    int row = 0;
#define TAKE(tall)                              \
    for (; row + tall <= p->count; row += tall) \
        some_tokens(tall, slice, columns, x + row * stride, stride, out + row, !start)
    TAKE(TALL);
    TAKE(2);
    TAKE(1);
}
#endif
