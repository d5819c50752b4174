// Each row folds its keys in blocks that follow from their places in its own text, whatever else the pass holds.
#include "common.h"

#define WIDE 4  // vectors of a value that are summed at once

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

// Scales `vectors` vectors of y, of `count` floats each, and adds the weighted values that start `at` in each cell.
INLINE void add_values(float *y, float kept, const float *weights, const float **cells, int num_keys, int64_t at,
                       int vectors, int64_t count) {
    Floats sums[WIDE];
#pragma GCC unroll 4
    for (int v = 0; v < vectors; v++) sums[v] = load(y + v * LANES, count) * kept;
    for (int key = 0; key < num_keys; key++)
#pragma GCC unroll 4
        for (int v = 0; v < vectors; v++)
            sums[v] = madd(splat(weights[key]), load(cells[key] + at + v * LANES, count), sums[v]);
#pragma GCC unroll 4
    for (int v = 0; v < vectors; v++) store(y + v * LANES, sums[v], count);
}

INLINE void attend_row(const Pass *p, int64_t row, const float *query, const float *cache, float *y, int64_t key_size) {
    const int32_t *pages = p->pages + p->slots[row] * p->pages_each;
    int64_t prefix = p->prefixes[row], stop = prefix + p->depths[row] + 1, size = p->value_size;
    float top = -INFINITY, sum = 0;
    memset(y, 0, size * sizeof *y);
    for (int64_t first = p->lowest[row]; first < stop; first += PAGE_SIZE) {
        int num_keys = MIN(PAGE_SIZE, stop - first);
        const float *cells[PAGE_SIZE];
        float weights[PAGE_SIZE], before = top;
        for (int key = 0; key < num_keys; key++) {
            uint64_t place = first + key;
            if (p->paths && first + key >= prefix) place = prefix + p->paths[row * MAX_PATH + place - prefix];
            cells[key] = cache + ((int64_t)pages[place / PAGE_SIZE] * PAGE_SIZE + place % PAGE_SIZE) * p->width;
        }
        for (int key = 0; key < num_keys; key++) {
            weights[key] = dot(query, cells[key], key_size) * (float)p->scale;
            top = MAX(top, weights[key]);
        }
        for (int key = num_keys; key % LANES; key++) weights[key] = -INFINITY;

        float kept = decay(splat(before - top))[0];
        Floats sums = {0};
        for (int key = 0; key < num_keys; key += LANES) {
            Floats some = decay(load(weights + key, LANES) - top);
            store(weights + key, some, LANES);
            sums += some;
        }
        sum = sum * kept + total(sums);
        int64_t at = 0;
        for (; at + WIDE * LANES <= size; at += WIDE * LANES)
            add_values(y + at, kept, weights, cells, num_keys, p->value_offset + at, WIDE, LANES);
        for (; at < size; at += LANES)
            add_values(y + at, kept, weights, cells, num_keys, p->value_offset + at, 1, size - at);
    }
    for (int64_t at = 0; at < size; at += LANES) store(y + at, load(y + at, size - at) / sum, size - at);
}

// A task is one query head of one row. Those that read the same keys are neighbours.
static void attend_heads(int64_t first, int64_t stop, void *job) {
    const Attention *a = job;
    const Pass *p = a->pass;
    for (int64_t task = first; task < stop; task++) {
        int64_t row = task / p->group % p->rows, kv_head = task / p->group / p->rows;
        int64_t head = (row * p->kv_heads + kv_head) * p->group + task % p->group;
        const float *query = a->queries + head * p->key_size, *cache = a->cache + kv_head * a->num_addresses * p->width;
        float *y = a->y + head * p->value_size;
        // The usual sizes get unrolled copies.
        if (p->key_size == 64) attend_row(p, row, query, cache, y, 64);
        else if (p->key_size == 128) attend_row(p, row, query, cache, y, 128);
        else attend_row(p, row, query, cache, y, p->key_size);
    }
}

void attend(const Pass *p, const float *queries, const float *cache, float *y, int64_t num_addresses) {
    Attention a = {p, queries, cache, y, num_addresses};
    in_parallel(attend_heads, &a, p->kv_heads * p->rows * p->group, PAGE_SIZE * p->width);
}
