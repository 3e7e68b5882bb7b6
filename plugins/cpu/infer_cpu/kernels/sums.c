/* The sum of each RUN floats, bound by memory bandwidth. A task takes a run from each of some distant streams. */
#include "simd.h"

#define MOST_STREAMS 8
#define STEP 64 /* Floats that are read from a stream before moving to the next. */

typedef struct {
    const float *values;
    float *out;
    int64_t runs, streams, ahead;
} Sums;

KERNEL(sums, Sums) {
    const int64_t apart = (a->runs + a->streams - 1) / a->streams, streams = (a->runs - x + apart - 1) / apart;
    vf totals[MOST_STREAMS] = {0};
    for (int at = 0; at < RUN; at += STEP)
        for (int stream = 0; stream < streams; stream++) {
            const float *values = a->values + (stream * apart + x) * RUN + at;
            UNROLL for (int i = 0; i < STEP; i += 16) if (a->ahead) __builtin_prefetch(values + a->ahead / 4 + i);
            vf some = load(values);
            UNROLL for (int i = LANES; i < STEP; i += LANES) some += load(values + i);
            totals[stream] += some;
        }
    for (int stream = 0; stream < streams; stream++) a->out[stream * apart + x] = sum_lanes(totals[stream]);
}
