/* AVX-512 with AMX: eight matrix registers of up to 16 rows of 64 bytes. Intel calls them tiles, but here a tile is
   LANES rows of weights. Registers 0 to 3 hold the sums of a panel's four tiles, 4 and 5 hold activations, and 6 and 7
   hold weights. The intrinsics take those numbers only as literals. */
#include "avx512.h"

#define AMX_ROWS 16

_Static_assert(TILES == 4, "each tile of a panel has a register for its sums");

/* GCC's intrinsics do not tell it which memory they read, so it could drop or delay the stores that they depend on. */
INLINE void publish(const void *memory) { __asm__ volatile("" : : "r"(memory) : "memory"); }

/* Shapes the registers for `rows` tokens, each with `depth` bytes of activations. It takes about 200 cycles. */
INLINE void configure_amx(int rows, int depth) {
    const struct {
        uint8_t palette, start_row, reserved[14];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } shapes = {
        .palette = 1,
        .row_bytes = {64, 64, 64, 64, depth, depth, 64, 64},
        .rows = {rows, rows, rows, rows, rows, rows, depth / 4, depth / 4},
    };
    publish(&shapes);
    _tile_loadconfig(&shapes);
    publish(&shapes);
}

/* Adds the activations in register 4 or 5 times each tile's weights, which are [four bytes of depth][tile]. */
#define MULTIPLY_TILES(instruction, activations, weights) \
    do {                                                  \
        _tile_loadd(6, (weights) + 0, TILES * 64);        \
        _tile_loadd(7, (weights) + 1, TILES * 64);        \
        instruction(0, activations, 6);                   \
        instruction(1, activations, 7);                   \
        _tile_loadd(6, (weights) + 2, TILES * 64);        \
        _tile_loadd(7, (weights) + 3, TILES * 64);        \
        instruction(2, activations, 6);                   \
        instruction(3, activations, 7);                   \
    } while (0)

INLINE void zero_sums(void) {
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
}

/* Sums in memory are [row][tile]. */
INLINE void load_sums(const vf *sums) {
    _tile_loadd(0, sums + 0, TILES * 64);
    _tile_loadd(1, sums + 1, TILES * 64);
    _tile_loadd(2, sums + 2, TILES * 64);
    _tile_loadd(3, sums + 3, TILES * 64);
}

INLINE void store_sums(vf *sums) {
    _tile_stored(0, sums + 0, TILES * 64);
    _tile_stored(1, sums + 1, TILES * 64);
    _tile_stored(2, sums + 2, TILES * 64);
    _tile_stored(3, sums + 3, TILES * 64);
    publish(sums);
}
