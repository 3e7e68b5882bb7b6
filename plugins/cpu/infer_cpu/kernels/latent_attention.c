/* Latent attention over pages, and the launch before it that norms, rotates and stores the step's tokens.

   A lane is a query, which is one head of one row, and a block is up to BLOCK queries of one sequence. Each value of
   the cache is broadcast to all of them, so one copy serves as key and as value, and nothing is summed across lanes.
   Even one token is bound by the float multipliers.

   A page is slices of HEAD_DIM dimensions, each laid out as `cache.h` has a head's values. A slice is widened to
   float32 in L1 before it is used.

   Page n of a sequence belongs to split n % SPLITS. Within a split the softmax keeps a running maximum, and the splits
   are then merged in order: by the task that did them all, or by a launch of its own if they went to several. So a
   query's sums have one order whatever else is in the step, and for any number of threads. */
#include "cache.h"
#include "norm.h"
#include "rotate.h"

#define KEY_DIM (RANK + ROPE_DIM)
#define KEY_SLICES (KEY_DIM / HEAD_DIM)
#define LATENT_SLICES (RANK / HEAD_DIM)
#define BLOCK (WIDE * LANES)
#define NO_SCORE -3e38f
#define TALLEST 8 /* The most tokens or dimensions whose sums stay in registers together. */
_Static_assert(WIDE == 3 && HEAD_DIM % LANES == 0 && HEAD_DIM % TALLEST == 0, "a slice is whole vectors and tiles");

typedef struct {
    Step step;
    Values *slices;
    const float *angles;
    int64_t kind, adjacent;
} Latents;

INLINE Values *page_at(const Latents *cache, int row, int position) {
    return cache->slices + step_page(cache->step, row, cache->kind, position) * KEY_SLICES;
}

/* Completes a query or a key whose latent part is in place, and brings it to the cache's basis. */
static void prepare(const Latents *cache, int row, const float *rotary, float factor, float *head) {
    __builtin_memcpy(head + RANK, rotary, ROPE_DIM * sizeof *head);
    rotate_head(head + RANK, cache->angles + (size_t)row * ROPE_DIM, ROPE_DIM / 2, cache->adjacent);
    for (int i = 0; i < KEY_DIM; i += LANES) store(head + i, load(head + i) * factor);
    for (int i = 0; i < KEY_DIM; i += HEAD_DIM) transform(head + i);
}

typedef struct {
    Latents cache;
    const float *kv, *latent_norm;
    double eps;
} Store;

/* A task is one row (y). */
KERNEL(store_latent, Store) {
    const float *kv = a->kv + (size_t)y * KEY_DIM;
    const int position = step_position(a->cache.step, y);
    float key[KEY_DIM];
    normalize(kv, a->latent_norm, key, RANK, a->eps);
    prepare(&a->cache, y, kv + RANK, CACHE_BITS < 16 ? 1.f / 32 : 1, key);
    Values *page = page_at(&a->cache, y, position);
    for (int s = 0; s < KEY_SLICES; s++) store_value(page + s, position % PAGE, key + s * HEAD_DIM);
}

typedef vf Line[WIDE]; /* A number for each query of a block. */

/* What a block has gathered from some splits. `latent.py` knows its size. */
typedef struct {
    Line row_max, row_sum, mixed[RANK];
} Partial;

typedef struct {
    Latents cache;
    const float *absorbed, *q;
    float *out;
    Partial *partials; /* [block][split], in a step of at most `split_rows`. */
    double scale;
    int64_t heads, q_dim, tokens, parts, split_rows;
} Attend;

typedef struct {
    Line queries[KEY_DIM], weights[PAGE];
    float strip[PAGE][HEAD_DIM], heads[LANES][KEY_DIM];
    vi positions[WIDE];
    Partial total, split;
} Scratch;

_Static_assert(sizeof(Scratch) <= SCRATCH_BYTES, "a block's queries and sums live in the thread's scratch");

typedef struct {
    int number;       /* Among the blocks of a task's rows. */
    int first, count; /* Its queries, each numbered row * heads + head. With none, the rows have no more blocks. */
    int row, length;  /* Its last row, and the context which that one sees. */
} Block;

/* The block after another, among rows that end before `end_row`. */
static Block next_block(const Attend *a, Block before, int end_row) {
    const Step step = a->cache.step;
    Block block = {before.number + 1, before.first + before.count};
    const int first_row = block.first / a->heads;
    if (first_row >= end_row) return block;
    int end = first_row + 1;
    while (end < end_row && step_sequence(step, end) == step_sequence(step, first_row)) end++;
    block.count = min(BLOCK, end * a->heads - block.first);
    block.row = (block.first + block.count - 1) / a->heads;
    block.length = step_position(step, block.row) + 1;
    return block;
}

INLINE int splits_of(const Block *block) { return min((block->length + PAGE - 1) / PAGE, SPLITS); }
INLINE int vectors_of(const Block *block) { return (block->count + LANES - 1) / LANES; }
INLINE bool is_split(const Attend *a) { return step_rows(a->cache.step) <= a->split_rows; }

/* Transposes each quad of four vectors. */
INLINE void transpose(vi *four) {
    const vi even[] = {zip_low(four[0], four[2]), zip_high(four[0], four[2])};
    const vi odd[] = {zip_low(four[1], four[3]), zip_high(four[1], four[3])};
    UNROLL for (int i = 0; i < 2; i++) {
        four[2 * i] = zip_low(even[i], odd[i]);
        four[2 * i + 1] = zip_high(even[i], odd[i]);
    }
}

/* Lanes past the block's end repeat its last query. */
static void load_queries(const Attend *a, const Block *block, Scratch *s) {
    for (int v = 0; v < vectors_of(block); v++) {
        for (int lane = 0; lane < LANES; lane++) {
            const size_t query = block->first + min(v * LANES + lane, block->count - 1);
            const int row = query / a->heads;
            __builtin_memcpy(s->heads[lane], a->absorbed + query * RANK, RANK * sizeof(float));
            prepare(&a->cache, row, a->q + (query + 1) * a->q_dim - ROPE_DIM, a->scale, s->heads[lane]);
            s->positions[v][lane] = step_position(a->cache.step, row);
        }
        for (int i = 0; i < KEY_DIM; i += 4) {
            vi four[4];
            UNROLL for (int n = 0; n < 4; n++) four[n] = load_quads((uint8_t *)&s->heads[n][i], 4 * sizeof *s->heads);
            transpose(four);
            UNROLL for (int n = 0; n < 4; n++) s->queries[i + n][v] = (vf)four[n];
        }
    }
}

/* Writes the block's results in the dimensions of one slice. */
static void write_slice(const Attend *a, const Block *block, const Partial *total, int slice) {
    for (int v = 0; v < vectors_of(block); v++) {
        const vf inverse = 1 / total->row_sum[v];
        float results[LANES][HEAD_DIM];
        for (int i = 0; i < HEAD_DIM; i += 4) {
            vi four[4];
            UNROLL for (int n = 0; n < 4; n++) four[n] = (vi)(total->mixed[slice * HEAD_DIM + i + n][v] * inverse);
            transpose(four);
            UNROLL for (int lane = 0; lane < LANES; lane++)
                __builtin_memcpy(&results[lane][i], (Ints *)&four[lane % 4] + lane / 4, sizeof(Ints));
        }
        for (int lane = 0; lane < min(LANES, block->count - v * LANES); lane++) {
            transform(results[lane]);
            float *out = a->out + (size_t)(block->first + v * LANES + lane) * RANK + slice * HEAD_DIM;
            __builtin_memcpy(out, results[lane], sizeof *results);
        }
    }
}

INLINE void widen_tokens(const Values *slice, int first, int count, Scratch *s) {
    for (int slot = first; slot < first + count; slot++)
        UNROLL for (int v = 0; v < DIM_VECTORS; v++)
            store(&s->strip[slot][v * LANES], load_value(slice, slot, v - v % PACKED, v % PACKED));
}

/* sums[r] += Σ cached[r * across + i * along] * lines[i], for `tall` lines of sums that stay in registers. */
INLINE void accumulate(int tall, int wide, Line *sums, const float *cached, int across, int along, const Line *lines,
                       int count) {
    _Pragma("GCC unroll 4") for (int i = 0; i < count; i++)
        UNROLL for (int r = 0; r < tall; r++) {
            const vf value = splat(cached[r * across + i * along]);
            UNROLL for (int v = 0; v < wide; v++) sums[r][v] = fused(lines[i][v], value, sums[r][v]);
        }
}

INLINE int tall_for(int wide) { return REGISTERS == 32 || wide == 1 ? TALLEST : TALLEST / 2; }

/* Scores a page's first tokens, and perhaps a few slots after them. */
INLINE void score(int wide, const Values *page, int tokens, Scratch *s) {
    const int tall = tall_for(wide);
    for (int slice = 0; slice < KEY_SLICES; slice++)
        for (int slot = 0; slot < tokens; slot += tall) {
            widen_tokens(page + slice, slot, tall, s);
            Line sums[TALLEST];
            UNROLL for (int r = 0; r < tall; r++)
                UNROLL for (int v = 0; v < wide; v++) sums[r][v] = slice ? s->weights[slot + r][v] : (vf){0};
            accumulate(tall, wide, sums, s->strip[slot], HEAD_DIM, 1, s->queries + slice * HEAD_DIM, HEAD_DIM);
            UNROLL for (int r = 0; r < tall; r++)
                UNROLL for (int v = 0; v < wide; v++) s->weights[slot + r][v] = sums[r][v];
        }
}

/* Turns the scores of the page at `start` into weights, and gives the factor that rescales all earlier ones. A token
   that a query must not see gets a weight of exactly zero. */
APART void weigh(int wide, int start, int tokens, Partial *partial, Scratch *s, vf *rescale) {
    for (int v = 0; v < wide; v++) {
        vf row_max = partial->row_max[v];
        for (int slot = 0; slot < tokens; slot++) {
            const vi seen = s->positions[v] >= start + slot;
            s->weights[slot][v] = choose(seen, s->weights[slot][v], splat(-__builtin_inff()));
            row_max = vmax(row_max, s->weights[slot][v]);
        }
        rescale[v] = vexp(partial->row_max[v] - row_max);
        vf row_sum = partial->row_sum[v] * rescale[v];
        for (int slot = 0; slot < tokens; slot++) row_sum += s->weights[slot][v] = vexp(s->weights[slot][v] - row_max);
        partial->row_max[v] = row_max;
        partial->row_sum[v] = row_sum;
    }
}

/* Adds a page's weighted latents to the earlier ones, if there is a `rescale` for those. Meanwhile the `next` page is
   prefetched, as far as L2. */
INLINE void mix(int wide, const Values *page, const Values *next, int tokens, const vf *rescale, Line *mixed,
                Scratch *s) {
    const int tall = tall_for(wide), share = (KEY_SLICES * sizeof(Values) * tall + RANK - 1) / RANK;
    const char *ahead = (const char *)next;
    for (int slice = 0; slice < LATENT_SLICES; slice++) {
        widen_tokens(page + slice, 0, tokens, s);
        for (int i = 0; i < HEAD_DIM; i += tall, mixed += tall, ahead += share) {
            UNROLL for (int at = 0; at < share; at += 64) __builtin_prefetch(ahead + at, 0, 2);
            Line sums[TALLEST];
            UNROLL for (int r = 0; r < tall; r++)
                UNROLL for (int v = 0; v < wide; v++) sums[r][v] = rescale ? mixed[r][v] * rescale[v] : (vf){0};
            accumulate(tall, wide, sums, &s->strip[0][i], 1, HEAD_DIM, s->weights, tokens);
            UNROLL for (int r = 0; r < tall; r++)
                UNROLL for (int v = 0; v < wide; v++) mixed[r][v] = sums[r][v];
        }
    }
}

INLINE void attend_pages(int wide, const Attend *a, const Block *block, int split, Partial *partial, Scratch *s) {
    for (int v = 0; v < wide; v++) {
        partial->row_max[v] = splat(NO_SCORE);
        partial->row_sum[v] = (vf){0};
    }
    for (int start = split * PAGE; start < block->length; start += SPLITS * PAGE) {
        const int tokens = min(block->length - start, PAGE);
        const int then = start + SPLITS * PAGE < block->length ? start + SPLITS * PAGE : (split + 1) * PAGE;
        const Values *page = page_at(&a->cache, block->row, start);
        const Values *next = page_at(&a->cache, block->row, then < block->length ? then : 0);
        Line rescale;
        score(wide, page, tokens, s);
        weigh(wide, start, tokens, partial, s, rescale);
        mix(wide, page, next, tokens, start == split * PAGE ? NULL : rescale, partial->mixed, s);
    }
}

APART void attend_split(const Attend *a, const Block *block, int split, Partial *partial, Scratch *s) {
    if (vectors_of(block) == 3) attend_pages(3, a, block, split, partial, s);
    else if (vectors_of(block) == 2) attend_pages(2, a, block, split, partial, s);
    else attend_pages(1, a, block, split, partial, s);
}

/* Adds a split to those before it, in some of the dimensions. One in which a query saw nothing changes nothing. */
static void merge(const Block *block, Partial *total, const Partial *split, int first, int end) {
    const int wide = vectors_of(block);
    Line of_total, of_split;
    for (int v = 0; v < wide; v++) {
        const vf row_max = vmax(total->row_max[v], split->row_max[v]);
        of_total[v] = vexp(total->row_max[v] - row_max);
        of_split[v] = vexp(split->row_max[v] - row_max);
        total->row_max[v] = row_max;
        total->row_sum[v] = fused(total->row_sum[v], of_total[v], split->row_sum[v] * of_split[v]);
    }
    for (int i = first; i < end; i++)
        UNROLL for (int v = 0; v < WIDE; v++)
            if (v < wide) total->mixed[i][v] = fused(total->mixed[i][v], of_total[v], split->mixed[i][v] * of_split[v]);
}

/* A task is one of `parts` (y) of the work for `tokens` rows (x). The parts take turns: at the blocks, or in a step of
   few rows at each block's splits. */
KERNEL(attend_latents, Attend) {
    Scratch *s = scratch;
    const int end_row = min((x + 1) * a->tokens, step_rows(a->cache.step));
    int turn = x * ((a->tokens * a->heads + BLOCK - 1) / BLOCK);
    for (Block block = {-1, x * a->tokens * a->heads}; (block = next_block(a, block, end_row)).count;) {
        if (is_split(a)) {
            const int first = (y + a->parts - turn % a->parts) % a->parts;
            if (first < splits_of(&block)) load_queries(a, &block, s);
            for (int split = first; split < splits_of(&block); split += a->parts)
                attend_split(a, &block, split, a->partials + block.number * SPLITS + split, s);
            turn += splits_of(&block);
        } else if (turn++ % a->parts == y) {
            load_queries(a, &block, s);
            attend_split(a, &block, 0, &s->total, s);
            for (int split = 1; split < splits_of(&block); split++) {
                attend_split(a, &block, split, &s->split, s);
                merge(&block, &s->total, &s->split, 0, RANK);
            }
            for (int slice = 0; slice < LATENT_SLICES; slice++) write_slice(a, &block, &s->total, slice);
        }
    }
}

/* A task is one slice (x) of every block's results. */
KERNEL(merge_latents, Attend) {
    if (!is_split(a)) return;
    Partial *total = &((Scratch *)scratch)->total;
    for (Block block = {-1}; (block = next_block(a, block, step_rows(a->cache.step))).count;) {
        const Partial *partials = a->partials + block.number * SPLITS;
        __builtin_memcpy(total, partials, offsetof(Partial, mixed));
        __builtin_memcpy(total->mixed + x * HEAD_DIM, partials->mixed + x * HEAD_DIM, HEAD_DIM * sizeof(Line));
        for (int split = 1; split < splits_of(&block); split++)
            merge(&block, total, partials + split, x * HEAD_DIM, (x + 1) * HEAD_DIM);
        write_slice(a, &block, total, x);
    }
}
