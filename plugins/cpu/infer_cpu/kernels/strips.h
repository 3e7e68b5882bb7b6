/* The state of a recurrence that has a matrix for each head, in strips of WIDE vectors of columns.

   Columns do not depend on each other, so a task is one strip, for every sequence in the step. A strip is contiguous,
   as [STATE_ROWS][column], and stays in L1. A slot has the strips, and then LOG entries for the tokens of a draft.

   Every token multiplies the whole matrix by a decay. To save that work, the strip's values stand for themselves times
   a scale, which is kept in a spare row after them. A token decays only the scale, and divides its update by it. The
   scale is part of the state, so the bits do not depend on how a sequence is cut into steps. */
#pragma once
#include "simd.h"

#define STRIP_COLUMNS (WIDE * LANES)
#define STRIP_VALUES (STATE_ROWS * STRIP_COLUMNS)
#define STRIP_FLOATS (STRIP_VALUES + STRIP_COLUMNS)
#define SLOT_FLOATS (STATE_FLOATS + LOG * ENTRY_FLOATS)
#define LEAST_SCALE 0x1p-60f /* Values that are divided by this stay far from overflow. */

INLINE float *slot_of(Step step, int row, float *slots) { return slots + (size_t)step_slot(step, row) * SLOT_FLOATS; }

/* A strip of the sequence whose first row is given. A new sequence starts from zeros. */
INLINE float *open_strip(Step step, int first, float *slots, int number) {
    float *strip = slot_of(step, first, slots) + number * STRIP_FLOATS;
    if (step_position(step, first) == 0) {
        __builtin_memset(strip, 0, STRIP_VALUES * sizeof *strip);
        strip[STRIP_VALUES] = 1;
    }
    return strip;
}

/* Decays a strip for one token, and returns its new scale. The token's update then reads `*from` and writes `to`, which
   differ for the first token of a draft. A scale that has become too small is first moved into the values. */
INLINE float decay_strip(const float **from, float *to, float decay) {
    float scale = (*from)[STRIP_VALUES] * decay;
    if (scale < LEAST_SCALE) {
        for (int i = 0; i < STRIP_VALUES; i += LANES) store(to + i, load(*from + i) * scale);
        *from = to;
        scale = 1;
    }
    return to[STRIP_VALUES] = scale;
}

/* Tokens are numbered by their rows. The rows before a sequence's first stand for the accepted tokens in its log. */
INLINE int first_replayed(Step step, int first) { return LOG ? first - step_replayed(step, first) : first; }
INLINE int first_drafted(Step step, int row) {
    return step_last_row(step, row) + 1 - (LOG ? step_drafted(step, row) : 0);
}
INLINE float *log_entry(float *slot, int index) { return slot + STATE_FLOATS + index * ENTRY_FLOATS; }

/* Tokens lie too far apart for the processor to foresee. */
INLINE void prefetch_floats(const float *p, int count) {
    UNROLL for (int i = 0; i < count; i += 16) __builtin_prefetch(p + i);
}
