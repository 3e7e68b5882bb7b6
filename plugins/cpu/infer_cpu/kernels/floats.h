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
#define TALL (REGISTERS == 32 ? 6 : 3) /* Rows whose products with a whole panel stay in registers. */

INLINE void some_tokens(int tall, const Products *slice, size_t columns, const float *x, size_t stride, Products *out,
                        bool fresh) {
    Products totals[TALL];
    UNROLL for (int r = 0; r < tall; r++)
        UNROLL for (int t = 0; t < TILES; t++) totals[r][t] = fresh ? (vf){0} : out[r][t];
    _Pragma("GCC unroll 4") for (size_t c = 0; c < columns; c++) {
        vf values[TALL];
        UNROLL for (int r = 0; r < tall; r++) values[r] = splat(x[r * stride + c]);
        UNROLL for (int t = 0; t < TILES; t++) {
            vf weights = slice[c][t];
            IN_ORDER(weights); /* Or each row loads them again, and loads are scarcer than multipliers. */
            UNROLL for (int r = 0; r < tall; r++) {
                totals[r][t] = fused(weights, values[r], totals[r][t]);
                IN_ORDER(totals[r][t]);
            }
        }
    }
    UNROLL for (int r = 0; r < tall; r++)
        UNROLL for (int t = 0; t < TILES; t++) out[r][t] = totals[r][t];
}

/* Adds the slice from column `start` on to every row's products. */
APART void many_tokens(const Panel *p, const Products *slice, int start, int columns, Products *out) {
    const size_t stride = p->columns;
    const float *x = (const float *)p->input + p->first * stride + start;
    /* A row alone would leave the multipliers idle, so the last rows go in pairs. */
    const int in_blocks = p->count - (p->count % TALL == 1 && TALL % 2 ? 2 : 0);
    int row = 0;
#define TAKE(tall, end)                    \
    for (; row + tall <= end; row += tall) \
        some_tokens(tall, slice, columns, x + row * stride, stride, out + row, !start)
    TAKE(TALL, in_blocks);
    TAKE(2, p->count);
    TAKE(1, p->count);
}
#endif
