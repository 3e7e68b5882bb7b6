/* Weights as they lie in the file, in any format, times float32 activations.

   A tile is LANES rows, one after another. A panel turns a span of each row sideways, so that a lane is a row, and
   runs the format's description on all lanes at once: `in_place.py` prints that as DECODE. Each output
   is summed in column order, however many tokens there are. One token is bound by decoding, and many by the float
   multipliers. */
#include "panel.h"

#define WORDS ((SPAN_BYTES + 3) / 4)
#define WIDE (REGISTERS == 32 ? 4 : 2)
#define TALL 6

typedef struct {
    vf weights[TILES][CHUNK];
    vi words[TILES][WORDS];
} Scratch;
_Static_assert(sizeof(Scratch) <= SCRATCH_BYTES / 2, "`in_place.py` bounds a span");

#define BY_LANE(type, value) ({ type v; UNROLL for (int lane = 0; lane < LANES; lane++) v[lane] = value; v; })

INLINE vi gather(const int *table, vi index) {
#if defined(__AVX512F__)
    return (vi)_mm512_i32gather_epi32((__m512i)index, table, 4);
#elif defined(__AVX2__)
    return (vi)_mm256_i32gather_epi32(table, (__m256i)index, 4);
#else
    return BY_LANE(vi, table[index[lane]]);
#endif
}

INLINE vf from_halves(vi bits) {
    typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));
    const Halves halves = __builtin_convertvector(bits, Halves);
    return load_half(&halves);
}

static __attribute__((noinline)) void decode(const vi *restrict words, int chunk, vf *restrict weights) { DECODE }

/* Reads no byte past the span, which may be the file's last. */
INLINE void turn(const uint8_t *restrict span, vi *restrict words, int lane) {
    for (int ahead = 0; ahead < SPAN_BYTES; ahead += 64) __builtin_prefetch(span + 2 * SPAN_BYTES + ahead);
    int32_t *column = (int32_t *)words + lane;
    UNROLL for (int word = 0; word < SPAN_BYTES / 4; word++)
        __builtin_memcpy(column + word * LANES, span + 4 * word, 4);
    __builtin_memcpy(column + SPAN_BYTES / 4 * LANES, span + SPAN_BYTES / 4 * 4, SPAN_BYTES % 4);
}

INLINE void add_chunk(int tall, const float *x, size_t stride, const Scratch *s, Products *out, int row) {
    const int wide = tall == 1 ? TILES : WIDE;
    for (int tile = 0; tile < TILES; tile += wide) {
        vf totals[TALL][TILES];
        UNROLL for (int r = 0; r < tall; r++)
            UNROLL for (int t = 0; t < wide; t++) totals[r][t] = out[row + r][tile + t];
        for (int c = 0; c < CHUNK; c++)
            UNROLL for (int r = 0; r < tall; r++)
                UNROLL for (int t = 0; t < wide; t++)
                    totals[r][t] = fused(s->weights[tile + t][c], splat(x[(row + r) * stride + c]), totals[r][t]);
        UNROLL for (int r = 0; r < tall; r++)
            UNROLL for (int t = 0; t < wide; t++) out[row + r][tile + t] = totals[r][t];
    }
}

EXPORT PANEL(panel_in_place) {
    Scratch *s = scratch;
    const size_t columns = p->columns, spans = columns / SPAN;
    __builtin_memset(out, 0, p->count * sizeof *out);
    for (size_t span = 0; span < spans; span++) {
        for (int t = 0; t < TILES; t++)
            for (int lane = 0; lane < LANES; lane++) {
                const size_t row = min(lane, LANES - 1 - p->missing[t]);
                turn(p->tiles[t] + (row * spans + span) * SPAN_BYTES, s->words[t], lane);
            }
        for (int chunk = 0; chunk < SPAN / CHUNK; chunk++) {
            for (int t = 0; t < TILES; t++) decode(s->words[t], chunk, s->weights[t]);
            const float *values = (const float *)p->input + p->first * columns + span * SPAN + chunk * CHUNK;
            int row = 0;
            for (; row + TALL <= p->count; row += TALL) add_chunk(TALL, values, columns, s, out, row);
            for (; row < p->count; row++) add_chunk(1, values, columns, s, out, row);
        }
    }
}
