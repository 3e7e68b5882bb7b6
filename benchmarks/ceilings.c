/* Loops that do nothing but read memory, or nothing but multiply bytes. One call is one thread's share.
   They are built as the cpu backend's kernels are, and each returns a result so that it is not optimised away. */
#include "simd.h"

#define LINE 64
#define CHAINS 12 /* Independent sums: enough to hide an instruction's latency, and few enough to stay in registers. */

/* Reads equal parts of the data side by side, and prefetches `ahead` bytes further on in each, unless that is 0. */
EXPORT int read_streams(const char *data, size_t bytes, int streams, int ahead) {
    const size_t length = bytes / streams / LINE * LINE;
    vi total = {0};
    for (size_t at = 0; at < length; at += LINE)
        for (int stream = 0; stream < streams; stream++) {
            const char *line = data + stream * length + at;
            if (ahead) __builtin_prefetch(line + ahead);
            UNROLL for (int i = 0; i < LINE; i += sizeof(vi)) total ^= load_ints(line + i);
        }
    IN_ORDER(total);
    return total[0];
}

EXPORT const int multiply_adds_per_step = CHAINS * sizeof(vi);

EXPORT int multiply_bytes(int steps) {
    vi w = lane_numbers(), x = splat_int(steps), totals[CHAINS] = {0};
    for (int step = 0; step < steps; step++)
        UNROLL for (int i = 0; i < CHAINS; i++) {
            IN_ORDER(w); /* Or the product would be computed once. */
#if DOT
            totals[i] = dot(totals[i], w, x);
#else
            totals[i] = (vi)((vs)totals[i] + dot_pairs(w, x));
#endif
            IN_ORDER(totals[i]);
        }
    UNROLL for (int i = 0; i < CHAINS; i++) w += totals[i];
    return w[0];
}
