// Each row folds its keys in blocks that follow from their places in its own text, whatever else the pass holds.
#pragma once
#include "common.h"

#define TOGETHER 32  // queries that take turns at each block of keys, while it is in the cache
#define SHARING 4    // queries that use a key or value while it is in registers
#define SUMS 8       // vectors that are summed at once

// As `_Pass` in attention.py.
typedef struct {
    const int32_t *slots, *prefixes, *depths, *lowest;  // [rows]; `lowest` is the first place that a row sees
    const int32_t *paths;                               // [rows, MAX_PATH], or null for runs of text
    const int32_t *pages;                               // [slots, pages_each]
    int64_t pages_each, rows, kv_heads, group, key_size, value_size, value_offset, width;
    double scale;
} Pass;

typedef struct {
    const Pass *pass;
    const float *queries;  // [rows, heads, key_size]
    const float *cache;    // [kv_heads, num_addresses, width]
    float *y;              // [rows, heads, value_size]
    int64_t num_addresses;
} Attention;

// One head of one row, part of the way through its keys.
typedef struct {
    int64_t row, next, stop;     // `next` is the place of the first key that it has yet to fold
    const float *query, *cache;  // of its head
    float *y, top, sum;          // the weighted values, the highest score, and the sum of the weights
} Query;

// The cells of a query's next keys, if they are one whole page in order.
INLINE const float *whole_page(const Pass *p, const Query *q) {
    if (q->next % PAGE_SIZE || q->next + PAGE_SIZE > (p->paths ? p->prefixes[q->row] : q->stop)) return 0;
    return q->cache + (int64_t)p->pages[p->slots[q->row] * p->pages_each + q->next / PAGE_SIZE] * PAGE_SIZE * p->width;
}

INLINE const float *cell_at(const Pass *p, const Query *q, int64_t place) {
    int64_t prefix = p->prefixes[q->row];
    uint64_t at = p->paths && place >= prefix ? prefix + p->paths[q->row * MAX_PATH + place - prefix] : place;
    int64_t page = p->pages[p->slots[q->row] * p->pages_each + at / PAGE_SIZE];
    return q->cache + (page * PAGE_SIZE + at % PAGE_SIZE) * p->width;
}

// Adds `count` floats of a key, from `at` on, to the scores of `n` queries.
INLINE void add_products(Floats *sums, const Query *q, int n, const float *cell, int64_t at, int64_t count) {
    Floats key = load(cell + at, count);
    UNROLLED for (int i = 0; i < n; i++) sums[i] = madd(load(q[i].query + at, count), key, sums[i]);
}

// Turns a query's scores into weights. Returns the factor by which its earlier sums shrink.
INLINE float weigh(Query *q, float *weights, int num_keys, float top) {
    for (int key = num_keys; key % LANES; key++) weights[key] = -INFINITY;
    float kept = decay(splat(q->top - top))[0];
    Floats sums = {0};
    for (int key = 0; key < num_keys; key += LANES) {
        Floats some = decay(load(weights + key, LANES) - top);
        store(weights + key, some, LANES);
        sums += some;
    }
    q->next += num_keys, q->top = top, q->sum = q->sum * kept + total(sums);
    return kept;
}

// For `n` queries, adds `vectors` vectors of the weighted values, each of `count` floats, from `at` on.
INLINE void add_values(const Pass *p, Query *q, int n, const float *kept, float weights[][PAGE_SIZE],
                       const float **cells, int num_keys, int64_t at, int vectors, int64_t count) {
    Floats sums[SUMS];
    UNROLLED for (int s = 0; s < n * vectors; s++) sums[s] = load(q[s % n].y + at + s / n * LANES, count) * kept[s % n];
    for (int key = 0; key < num_keys; key++) {
        const float *value = cells[key] + p->value_offset + at;
        UNROLLED for (int s = 0; s < n * vectors; s++)
            sums[s] = madd(splat(weights[s % n][key]), load(value + s / n * LANES, count), sums[s]);
    }
    UNROLLED for (int s = 0; s < n * vectors; s++) store(q[s % n].y + at + s / n * LANES, sums[s], count);
}

// Folds the next keys, at most a page's worth, into the sums of `n` queries that all have the same ones.
INLINE void fold(const Pass *p, Query *q, int n, int64_t key_size) {
    int num_keys = MIN(PAGE_SIZE, q->stop - q->next);
    const float *cells[PAGE_SIZE], *page = whole_page(p, q);
    for (int key = 0; key < num_keys; key++) cells[key] = page ? page + key * p->width : cell_at(p, q, q->next + key);

    float weights[SHARING][PAGE_SIZE], tops[SHARING], kept[SHARING], scale = p->scale;
    UNROLLED for (int i = 0; i < n; i++) tops[i] = q[i].top;
    for (int key = 0; key < num_keys; key++) {
        Floats sums[SHARING] = {0};
        int64_t at = 0;
        UNROLLED for (; at + LANES <= key_size; at += LANES) add_products(sums, q, n, cells[key], at, LANES);
        if (at < key_size) add_products(sums, q, n, cells[key], at, key_size - at);
        UNROLLED for (int i = 0; i < n; i++) {
            weights[i][key] = total(sums[i]) * scale;
            tops[i] = MAX(tops[i], weights[i][key]);
        }
    }
    UNROLLED for (int i = 0; i < n; i++) kept[i] = weigh(q + i, weights[i], num_keys, tops[i]);

    int64_t at = 0, size = p->value_size, vectors = n == 1 ? 4 : SUMS / n;
    for (; at + vectors * LANES <= size; at += vectors * LANES)
        add_values(p, q, n, kept, weights, cells, num_keys, at, vectors, LANES);
    for (; at < size; at += LANES) add_values(p, q, n, kept, weights, cells, num_keys, at, 1, size - at);
}

// Takes one step for this query, and for its neighbours if they share a page with it. Returns how many that was.
INLINE int step(const Pass *p, Query *q, const Query *end, int64_t key_size) {
    const float *page = q + SHARING <= end ? whole_page(p, q) : 0;
    for (int i = 1; page && i < SHARING; i++) page = whole_page(p, q + i) == page ? page : 0;
    if (page) fold(p, q, SHARING, key_size);
    else fold(p, q, 1, key_size);
    return page ? SHARING : 1;
}

// A task is one query head of one row. Those that read the same keys are neighbours.
static Query start(const Attention *a, int64_t task) {
    const Pass *p = a->pass;
    int64_t row = task / p->group % p->rows, kv_head = task / p->group / p->rows;
    int64_t head = (row * p->kv_heads + kv_head) * p->group + task % p->group;
    return (Query){
        .row = row,
        .next = p->lowest[row],
        .stop = p->prefixes[row] + p->depths[row] + 1,
        .query = a->queries + head * p->key_size,
        .cache = a->cache + kv_head * a->num_addresses * p->width,
        .y = memset(a->y + head * p->value_size, 0, p->value_size * sizeof(float)),
        .top = -INFINITY,
    };
}

static void attend_heads(int64_t first, int64_t stop, void *job) {
    const Pass *p = ((const Attention *)job)->pass;
    for (Query queries[TOGETHER]; first < stop; first += TOGETHER) {
        Query *end = queries + MIN(TOGETHER, stop - first);
        for (Query *q = queries; q < end; q++) *q = start(job, first + (q - queries));
        for (int is_going = 1; is_going--;)
            for (Query *q = queries; q < end;) {
                is_going |= q->next < q->stop;
                if (q->next >= q->stop) q++;
                else if (p->key_size == 64) q += step(p, q, end, 64);  // the usual sizes get unrolled copies
                else if (p->key_size == 128) q += step(p, q, end, 128);
                else q += step(p, q, end, p->key_size);
            }
        for (Query *q = queries; q < end; q++)
            for (int64_t at = 0, size = p->value_size; at < size; at += LANES)
                store(q->y + at, load(q->y + at, size - at) / q->sum, size - at);
    }
}

// `rows` counts the padding too, which gets zeros.
void attend(const Pass *p, const float *queries, const float *cache, float *y, int64_t rows, int64_t num_addresses) {
    int64_t size = p->kv_heads * p->group * p->value_size;
    if (rows > p->rows) memset(y + p->rows * size, 0, (rows - p->rows) * size * sizeof *y);
    Attention a = {p, queries, cache, y, num_addresses};
    in_parallel(attend_heads, &a, p->kv_heads * p->rows * p->group, PAGE_SIZE * p->width);
}
