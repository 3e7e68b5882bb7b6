/* Rotary positions outside attention, a row of heads to a task. It is bound by the cache's bandwidth. */
#include "rotate.h"

typedef struct {
    const float *x, *angles;
    float *out;
    int64_t width, head_dim, pairs, adjacent;
} Rotate;

KERNEL(rotate, Rotate) {
    float *out = a->out + y * a->width;
    __builtin_memmove(out, a->x + y * a->width, a->width * sizeof *out);
    for (int head = 0; head < a->width; head += a->head_dim)
        rotate_head(out + head, a->angles + y * 2 * a->pairs, a->pairs, a->adjacent);
}
