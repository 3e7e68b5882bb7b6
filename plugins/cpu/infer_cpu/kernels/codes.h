/* Reads a tile of quantised weights, knowing only its format's traits. `tiles.py` defines the layout and writes it. */
#pragma once
#include "panel.h"

#define STEPS (CHUNK / 4)                 /* Vectors of codes in a chunk: four weights of each row. */
#define PARTS (GROUP < CHUNK ? 2 : 1)     /* Runs of a chunk that have one scale. */
#define CHUNKS (WEIGHTS / CHUNK)
#ifndef CODEBOOK
#define CODE_BYTES (BITS * 4 * LANES)
#endif

#ifdef GROUP_SCALE_AT
#define HAS_GROUP_SCALES 1
#else
#define HAS_GROUP_SCALES 0
#endif

/* A group's weights are block_scale * group_scale * (code - ZERO) - minimum. */
typedef struct {
    vf block_scale;
    vi group_scale;
    vf minimum;
} Scales;

INLINE vf whole_scale(Scales s) { return HAS_GROUP_SCALES ? s.block_scale * to_floats(s.group_scale) : s.block_scale; }

INLINE const uint8_t *block_of(const uint8_t *tile, unsigned chunk) { return tile + chunk / CHUNKS * BLOCK_BYTES; }

INLINE const uint8_t *codes_of(const uint8_t *tile, unsigned chunk) {
    return block_of(tile, chunk) + CODES_AT + chunk % CHUNKS * CODE_BYTES;
}

INLINE vi through_table(vi codes) {
#ifdef TABLE
    static const uint8_t table[16] = {TABLE};
    return translate(table, codes);
#else
    return codes;
#endif
}

#ifdef CODEBOOK
#include "codebook.h"
#endif

/* A code for each byte, from 0 to LARGEST_CODE. */
INLINE vi read_codes(const uint8_t *codes, int step) {
#ifdef CODEBOOK
    return through_table(look_up_codes(codes, step));
#else
    vu result = {0};
    int filled = 0;
    UNROLL for (int width = 8; width; width /= 2) {
        if (!(BITS & width)) continue;
        const int per_byte = 8 / width, shift = step % per_byte * width - filled - SPACING_BITS;
        vu plane = (vu)load_ints(codes + (filled + step / per_byte) * 4 * LANES);
#ifdef __AVX512F__
        __asm__("" : "+v"(plane)); /* Or each step loads it again, and loads are scarcer than registers. */
#endif
        result |= bit_field(plane, shift, ((1u << width) - 1) << (filled + SPACING_BITS));
        filled += width;
    }
    return through_table((vi)result);
#endif
}

INLINE Scales read_scales(const uint8_t *tile, unsigned chunk, int part) {
    const uint8_t *block = block_of(tile, chunk);
#if defined(GROUP_SCALE_AT) || defined(GROUP_MIN_AT)
    const unsigned group = (chunk % CHUNKS * CHUNK + part * (CHUNK / 2)) / GROUP;
#endif
    Scales scales = {LOAD_BLOCK_SCALE(block + BLOCK_SCALE_AT), splat_int(1)};
#ifdef GROUP_SCALE_AT
    scales.group_scale = LOAD_GROUP_SCALE(block + GROUP_SCALE_AT + group * LANES);
#endif
#ifdef BLOCK_MIN_AT
    scales.minimum = LOAD_BLOCK_MIN(block + BLOCK_MIN_AT);
#endif
#ifdef GROUP_MIN_AT
    scales.minimum *= to_floats(LOAD_GROUP_MIN(block + GROUP_MIN_AT + group * LANES));
#endif
    return scales;
}

INLINE void prefetch_chunk(const uint8_t *tile, unsigned chunk, int ahead) {
    prefetch(tile + (size_t)chunk * BLOCK_BYTES / CHUNKS + ahead, BLOCK_BYTES / CHUNKS);
}
