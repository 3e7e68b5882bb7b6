/* Reads the codes of a chunk of a codebook format. `codebook_tiles.py` defines the layout and writes it.

   One token is bound by the look-ups. Each is a plain load, since gather instructions take longer on most processors. */
#pragma once
#include "panel.h"

static const uint32_t codebook[1 << INDEX_BITS] = {CODEBOOK};

/* The entry that the chunk's index `n` names. */
INLINE uint32_t entry(const uint8_t *indices, int n) {
#if INDEX_BITS == 8
    return codebook[indices[n]];
#else
    const int shift = n * INDEX_BITS % 8;
    const size_t mask = (1u << INDEX_BITS) - 1;
    uint16_t window;
    __builtin_memcpy(&window, indices + n * INDEX_BITS / 8, sizeof window);
    /* An address can scale its index by 4, 2 or 1, which saves the shortest shifts. */
    if (shift <= 2) return *(const uint32_t *)((const uint8_t *)codebook + (window & mask << shift) * (4 >> shift));
    return codebook[(size_t)window >> shift & mask];
#endif
}

INLINE vi look_up_codes(const uint8_t *chunk, int step) {
    const int steps_in_run = RUN / 4, first = step / steps_in_run * LANES;
    const uint8_t *indices = chunk + INDICES_AT;
#define FOUR(n) entry(indices, n), entry(indices, n + 1), entry(indices, n + 2), entry(indices, n + 3)
#if LANES == 4
    vu codes = {FOUR(first)};
#elif LANES == 8
    vu codes = {FOUR(first), FOUR(first + 4)};
#else
    vu codes = {FOUR(first), FOUR(first + 4), FOUR(first + 8), FOUR(first + 12)};
#endif
#undef FOUR
    if (steps_in_run > 1) codes = bit_field(codes, step % steps_in_run * 4, 15);
#ifdef SIGN_BIT
    codes |= bit_field((vu)load_ints(chunk), step - SIGN_BIT, 1 << SIGN_BIT);
#endif
    return (vi)(codes << SPACING_BITS);
}
