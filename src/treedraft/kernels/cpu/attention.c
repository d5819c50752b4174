// Each row folds its keys in blocks that follow from their places in its own text, whatever else the pass holds.
#pragma once
#include "matrix.h"

#define TOGETHER 32        // queries that take turns at each block of keys, while it is in the cache
#define SHARING 4          // queries that use a key or value while it is in registers
#define BOUND_BY_MEMORY 8  // most queries for which reading a block takes longer than their arithmetic on it
#define SUMS (LANES == 8 ? 8 : 16)  // vectors of values that are summed at once, in half of the registers

// As `_Pass` in attention.py.
typedef struct {
    const int32_t *slots, *prefixes, *depths, *positions;  // [rows]
    const int32_t *paths;                                  // [rows, MAX_PATH], or null for runs of text
    const int32_t *pages;                                  // [slots, pages_each]
    int64_t pages_each, rows, kv_heads, group, key_size, value_size, value_offset, width;
    int64_t first_key, window;  // 0 for no window
    double scale;
} Pass;

// As `_CELL_TYPES` in attention.py.
typedef enum { CELLS_FLOAT32, CELLS_FLOAT16, CELLS_BFLOAT16, CELLS_E4M3 } CellType;
#define CELL_BYTES(type) ((type) == CELLS_FLOAT32 ? 4 : (type) == CELLS_E4M3 ? 1 : 2)

typedef struct {
    const Pass *pass;
    const float *queries;  // [rows, heads, key_size]
    const char *cache;     // [kv_heads, num_addresses, width]
    const float *sinks;    // [heads], or null
    float *y;              // [rows, heads, value_size]
    int64_t num_addresses, cell_bytes;
    CellType type;
} Attention;

// One head of one row, part of the way through its keys.
typedef struct {
    int64_t row, next, stop;  // `next` is the place of the first key that it has yet to fold
    const float *query;
    const char *cache;   // of its head
    float *y, top, sum;  // the weighted values, the highest score, and the sum of the weights
} Query;

typedef struct {
    const char *cells;
    int64_t num_keys;
} Page;

// The page that holds a query's key at `place`, as far as the query reads it in order. Its drafts may lie anywhere.
INLINE Page page_at(const Attention *a, const Query *q, int64_t place) {
    const Pass *p = a->pass;
    int64_t index = place / PAGE_SIZE, left = (p->paths ? p->prefixes[q->row] : q->stop) - index * PAGE_SIZE;
    if (left <= 0) return (Page){0};
    int64_t page = p->pages[p->slots[q->row] * p->pages_each + index];
    return (Page){q->cache + page * PAGE_SIZE * a->cell_bytes, MIN(left, PAGE_SIZE)};
}

// The cells of a query's next keys, if they are one whole page in order.
INLINE const char *whole_page(const Attention *a, const Query *q) {
    Page page = page_at(a, q, q->next);
    return q->next % PAGE_SIZE == 0 && page.num_keys == PAGE_SIZE ? page.cells : 0;
}

// The page that is fetched for later, evenly over a block's arithmetic, so that memory is never idle. Its two halves
// are read abreast, which is faster than one stream.
typedef struct {
    const char *next;
    int64_t half;  // bytes
    int64_t for_key, for_value, owed;  // in 256ths of a byte of each half: for a query's key, for a float of its value
} Fetching;

INLINE void fetch(Fetching *f, int64_t amount) {
    for (f->owed += amount; f->owed > 0; f->owed -= 256 * 64, f->next += 64)
        __builtin_prefetch(f->next, 0, 2), __builtin_prefetch(f->next + f->half, 0, 2);
}

// The next keys of some queries, at most a page's worth.
typedef struct {
    const float *cells[PAGE_SIZE];  // the last key's is repeated to fill a vector
    int num_keys;
    Fetching later;
} Block;

// As `load`, from fewer bits.
INLINE Floats load_narrow(const char *from, int64_t count, CellType type) {
    Halves x = {0};
    memcpy(&x, from, CELL_BYTES(type) * MIN(count, LANES));
    return type == CELLS_E4M3 ? widen_e4m3(&x) * 256 : type == CELLS_FLOAT16 ? widen(&x) : widen_bfloat16(&x);
}

INLINE const float *widen_cell(float *to, const char *from, int64_t width, CellType type) {
    int64_t at = 0, size = CELL_BYTES(type);
    for (; at + LANES <= width; at += LANES) store(to + at, load_narrow(from + at * size, LANES, type), LANES);
    if (at < width) store(to + at, load_narrow(from + at * size, width - at, type), width - at);
    return to;
}

// Narrow cells are widened into `wide` [PAGE_SIZE, width], once for all the queries that share the block.
static void find_keys(const Attention *a, const Query *q, Block *b, float *wide) {
    const Pass *p = a->pass;
    const int32_t *pages = p->pages + p->slots[q->row] * p->pages_each;
    int64_t prefix = p->prefixes[q->row], in_order = p->paths ? prefix : q->stop;
    int key = 0, num_keys = b->num_keys = MIN(PAGE_SIZE, q->stop - q->next);
    while (key < num_keys) {
        int64_t place = q->next + key;
        int64_t at = place < in_order ? place : prefix + p->paths[q->row * MAX_PATH + place - prefix];
        const char *cell = q->cache + ((int64_t)pages[at / PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE) * a->cell_bytes;
        int64_t adjacent = MAX(MIN(in_order - place, PAGE_SIZE - at % PAGE_SIZE), 1);
        for (int stop = MIN(num_keys, key + adjacent); key < stop; key++, cell += a->cell_bytes)
            b->cells[key] = (const float *)cell;
    }
    if (a->type != CELLS_FLOAT32)
        for (int each = 0; each < num_keys; each++, wide += p->width) {
            const char *cell = (const char *)b->cells[each];
            b->cells[each] = a->type == CELLS_E4M3      ? widen_cell(wide, cell, p->width, CELLS_E4M3)
                             : a->type == CELLS_FLOAT16 ? widen_cell(wide, cell, p->width, CELLS_FLOAT16)
                                                        : widen_cell(wide, cell, p->width, CELLS_BFLOAT16);
        }
    // Clang 23 vectorises this wrongly if each cell is copied from the one before.
    for (const float *last = b->cells[key - 1]; key % LANES; key++) b->cells[key] = last;
}

// Adds `count` floats of `each` keys, from `at` on, to the scores of `n` queries.
INLINE void add_products(Floats *sums, const Query *q, int n, const float *const *cells, int each, int64_t at,
                         int64_t count) {
    Floats queries[SHARING];
    UNROLLED for (int i = 0; i < n; i++) queries[i] = held(load(q[i].query + at, count));
    UNROLLED for (int key = 0; key < each; key++) {
        Floats some = held(load(cells[key] + at, count));
        UNROLLED for (int i = 0; i < n; i++) sums[i * each + key] = madd(queries[i], some, sums[i * each + key]);
    }
}

// Fills scores [n, keys]. `n` is at most SHARING.
INLINE void score(const Pass *p, const Query *q, int n, Block *b, float scores[][PAGE_SIZE]) {
    const int each = LANES / (n == 3 ? 4 : n);  // keys at a time, so that their scores fill one vector
    const int abreast = n == 1 ? 1 : each;      // a lone query waits on memory, which is faster read in order
    const int64_t size = p->key_size;
    const float scale = p->scale;
    Fetching later = b->later;  // a copy, which can live in registers
    for (int key = 0; key < b->num_keys; key += each) {
        fetch(&later, n * each * later.for_key);
        Floats sums[LANES];
        UNROLLED for (int s = 0; s < LANES; s++) sums[s] = splat(0);
        UNROLLED for (int first = 0; first < each; first += abreast) {
            const float **cells = b->cells + key + first;
            int64_t at = 0;
            for (; at + LANES <= size; at += LANES) add_products(sums + first, q, n, cells, abreast, at, LANES);
            if (at < size) add_products(sums + first, q, n, cells, abreast, at, size - at);
        }
        Floats found = totals(sums) * scale;
        UNROLLED for (int i = 0; i < n; i++) memcpy(scores[i] + key, (float *)&found + i * each, each * sizeof(float));
    }
    b->later = later;
}

// Turns `n` queries' scores into weights, and finds the factors by which their earlier sums shrink.
INLINE void weigh(Query *q, int n, float weights[][PAGE_SIZE], int num_keys, float *kept) {
    Floats tops[SHARING], sums[SHARING];
    UNROLLED for (int i = 0; i < n; i++) {
        for (int key = num_keys; key % LANES; key++) weights[i][key] = -INFINITY;
        tops[i] = splat(q[i].top), sums[i] = splat(0);
    }
    for (int key = 0; key < num_keys; key += LANES)
        UNROLLED for (int i = 0; i < n; i++) tops[i] = larger(load(weights[i] + key, LANES), tops[i]);
    UNROLLED for (int i = 0; i < n; i++) tops[i] = splat(highest(tops[i])), kept[i] = decay(q[i].top - tops[i])[0];
    for (int key = 0; key < num_keys; key += LANES)
        UNROLLED for (int i = 0; i < n; i++) {
            Floats some = decay(load(weights[i] + key, LANES) - tops[i]);
            store(weights[i] + key, some, LANES);
            sums[i] += some;
        }
    UNROLLED for (int i = 0; i < n; i++)
        q[i].next += num_keys, q[i].top = tops[i][0], q[i].sum = q[i].sum * kept[i] + total(sums[i]);
}

// For `n` queries, adds `vectors` vectors of one key's weighted value, each of `count` floats.
INLINE void add_value(Floats *sums, const float *value, int n, float weights[][PAGE_SIZE], int key, int vectors,
                      int64_t count) {
    UNROLLED for (int v = 0; v < vectors; v++) {
        Floats some = held(load(value + v * LANES, count));
        UNROLLED for (int i = 0; i < n; i++) sums[v * n + i] = madd(splat(weights[i][key]), some, sums[v * n + i]);
    }
}

// The same for all of a block's keys, from float `at` of their values on.
INLINE void add_values(const Pass *p, Query *q, int n, const float *kept, float weights[][PAGE_SIZE], Block *b,
                       int64_t at, int vectors, int64_t count) {
    Floats sums[SUMS];
    UNROLLED for (int s = 0; s < n * vectors; s++) sums[s] = load(q[s % n].y + at + s / n * LANES, count) * kept[s % n];
    if (b->later.for_value) {
        Fetching later = b->later;
        for (int key = 0; key < b->num_keys; key++) {
            fetch(&later, n * vectors * MIN(count, LANES) * later.for_value);
            add_value(sums, b->cells[key] + p->value_offset + at, n, weights, key, vectors, count);
        }
        b->later = later;
    } else
        for (int key = 0; key < b->num_keys; key++)
            add_value(sums, b->cells[key] + p->value_offset + at, n, weights, key, vectors, count);
    UNROLLED for (int s = 0; s < n * vectors; s++) store(q[s % n].y + at + s / n * LANES, sums[s], count);
}

// Folds a block into the sums of `n` queries. `n` is a constant in each copy.
INLINE void fold(const Pass *p, Query *q, int n, Block *b) {
    float weights[SHARING][PAGE_SIZE], kept[SHARING];
    score(p, q, n, b, weights);
    weigh(q, n, weights, b->num_keys, kept);
    int64_t at = 0, size = p->value_size, vectors = MIN(SUMS / (n == 3 ? 4 : n), 64 / LANES);
    for (; at + vectors * LANES <= size; at += vectors * LANES)
        add_values(p, q, n, kept, weights, b, at, vectors, LANES);
    for (; at < size; at += LANES) add_values(p, q, n, kept, weights, b, at, 1, size - at);
}

// Each copy is a function of its own. In one large function, GCC spills the innermost loops' registers.
#define FOLD(n) \
    static __attribute__((noinline)) void fold_##n(const Pass *p, Query *q, Block *b) { fold(p, q, n, b); }
FOLD(1) FOLD(2) FOLD(3) FOLD(4)
static void (*const folds[SHARING])(const Pass *, Query *, Block *) = {fold_1, fold_2, fold_3, fold_4};

// What a thread is working on.
typedef struct {
    const Query *end;
    const Query *waiting;  // the first that reads another head or another request's text, and whose turn comes next
    const char *fetched;   // the latest page
    float *wide;
} Turn;

// For `count` queries from `q` on that are about to fold so many keys: the page where their next block ends, or else
// the first of the next turn.
INLINE Fetching plan_fetching(const Attention *a, const Query *q, int count, int num_keys, Turn *turn) {
    Page page = page_at(a, q, q->next + 2 * PAGE_SIZE - 1);
    if (!page.cells && turn->waiting < turn->end) page = page_at(a, turn->waiting, turn->waiting->next);
    if (!page.cells || page.cells == turn->fetched) return (Fetching){0};
    int64_t half = page.num_keys * a->cell_bytes / 2, for_cell = 256 * half / (count * num_keys);
    int64_t size = a->pass->value_size, for_value = count > BOUND_BY_MEMORY ? 0 : for_cell / 2 / size;
    return (Fetching){turn->fetched = page.cells, half, for_cell - for_value * size, for_value};
}

// Folds one block for this query, and for those after it that have the same one next. Returns how many that was.
static int step(const Attention *a, Query *q, Turn *turn) {
    const char *page = whole_page(a, q);
    int count = 1;
    for (const Query *other = q + 1; other < turn->end; other++, count++) {
        int is_twin = other->row == q->row && other->cache == q->cache && other->next == q->next;
        if (!is_twin && !(page && whole_page(a, other) == page)) break;
    }
    Block b;
    find_keys(a, q, &b, turn->wide);
    b.later = plan_fetching(a, q, count, b.num_keys, turn);
    for (int done = 0; done < count; done += SHARING) folds[MIN(count - done, SHARING) - 1](a->pass, q + done, &b);
    return count;
}

// A task is one query head of one row. Those that read the same keys are neighbours.
static Query start(const Attention *a, int64_t task) {
    const Pass *p = a->pass;
    int64_t row = task / p->group % p->rows, kv_head = task / p->group / p->rows;
    int64_t head = (row * p->kv_heads + kv_head) * p->group + task % p->group;
    int64_t last = p->prefixes[row] + p->depths[row], lowest = MIN(last, p->first_key);
    return (Query){
        .row = row,
        .next = p->window ? MAX(lowest, p->positions[row] - p->window + 1) : lowest,
        .stop = last + 1,
        .query = a->queries + head * p->key_size,
        .cache = a->cache + kv_head * a->num_addresses * a->cell_bytes,
        .y = memset(a->y + head * p->value_size, 0, p->value_size * sizeof(float)),
        .top = a->sinks ? a->sinks[head % (p->kv_heads * p->group)] : -INFINITY,
        .sum = a->sinks ? 1 : 0,
    };
}

static void attend_heads(int64_t first, int64_t stop, void *job) {
    const Attention *a = job;
    const Pass *p = a->pass;
    float wide[a->type == CELLS_FLOAT32 ? 1 : PAGE_SIZE * p->width] __attribute__((aligned(64)));
    for (Query queries[TOGETHER]; first < stop; first += TOGETHER) {
        Query *end = queries + MIN(TOGETHER, stop - first);
        for (Query *q = queries; q < end; q++) *q = start(a, first + (q - queries));
        // One head of one request goes to its end before the next, which would evict what has been fetched early.
        for (Query *own = queries, *others = own; own < end; own = others) {
            while (others < end && others->cache == own->cache && p->slots[others->row] == p->slots[own->row]) others++;
            Turn turn = {end, others, 0, wide};
            for (int is_going = 1; is_going--;)
                for (Query *q = own; q < others;) {
                    is_going |= q->next < q->stop;
                    q += q->next < q->stop ? step(a, q, &turn) : 1;
                }
        }
        for (Query *q = queries; q < end; q++)
            for (int64_t at = 0, size = p->value_size; at < size; at += LANES)
                store(q->y + at, load(q->y + at, size - at) / q->sum, size - at);
    }
}

// `rows` counts the padding too, which gets zeros.
void attend(const Pass *p, const float *queries, const void *cache, const float *sinks, float *y, int64_t rows,
            int64_t num_addresses, int64_t type) {
    int64_t size = p->kv_heads * p->group * p->value_size;
    if (rows > p->rows) memset(y + p->rows * size, 0, (rows - p->rows) * size * sizeof *y);
    Attention a = {p, queries, cache, sinks, y, num_addresses, p->width * CELL_BYTES(type), type};
    in_parallel(attend_heads, &a, p->kv_heads * p->rows * p->group, PAGE_SIZE * p->width);
}
