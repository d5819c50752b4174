#pragma once
#include "common.h"

typedef struct {
    const float *heads;                    // [rows, query_heads + 2 * kv_heads, size]
    const float *turns;                    // [rows, size]: cosines, then sines
    const float *query_gains, *key_gains;  // or null
    const int32_t *addresses;              // [rows]
    float *cache;                          // [kv_heads, num_addresses, 2 * size]
    float *queries;                        // [rows, query_heads, size]
    int64_t query_heads, kv_heads, size, num_addresses;
    float eps;
    int64_t of_values;  // whether they are normalised
} Rotation;

INLINE void rotate(const Rotation *r, float *y, const float *x, const float *gains, const float *turns) {
    if (gains) normalise(y, x, gains, r->size, r->eps), x = y;
    for (int64_t at = 0, half = r->size / 2; at < half; at += LANES) {
        Floats low = load(x + at, half - at), high = load(x + half + at, half - at);
        Floats cosine = load(turns + at, half - at), sine = load(turns + half + at, half - at);
        store(y + at, low * cosine - high * sine, half - at);
        store(y + half + at, high * cosine + low * sine, half - at);
    }
}

static void rotate_rows(int64_t first, int64_t stop, void *job) {
    const Rotation *r = job;
    for (int64_t row = first, size = r->size; row < stop; row++) {
        const float *x = r->heads + row * (r->query_heads + 2 * r->kv_heads) * size, *turns = r->turns + row * size;
        for (int64_t head = 0; head < r->query_heads; head++, x += size)
            rotate(r, r->queries + (row * r->query_heads + head) * size, x, r->query_gains, turns);
        for (int64_t head = 0; head < r->kv_heads; head++, x += size) {
            float *cell = r->cache + (head * r->num_addresses + r->addresses[row]) * 2 * size;
            rotate(r, cell, x, r->key_gains, turns);
            if (r->of_values) normalise(cell + size, x + r->kv_heads * size, 0, size, r->eps);
            else memcpy(cell + size, x + r->kv_heads * size, size * sizeof *x);
        }
    }
}

void rotate_and_store(const float *heads, const float *turns, const float *query_gains, const float *key_gains,
                      const int32_t *addresses, float *cache, float *queries, int64_t rows, int64_t query_heads,
                      int64_t kv_heads, int64_t size, int64_t num_addresses, double eps, int64_t of_values) {
    Rotation r = {heads, turns, query_gains, key_gains, addresses, cache, queries, query_heads, kv_heads, size,
                  num_addresses, eps, of_values};
    in_parallel(rotate_rows, &r, rows, (query_heads + 2 * kv_heads) * size);
}

typedef struct {
    const int32_t *positions;  // [rows]
    const float *frequencies;  // [half]
    float *turns;
    int64_t rows, half;
} Turns;

void find_turns(const Turns *t, double gain) {
    for (int64_t row = 0; row < t->rows; row++)
        for (int64_t at = 0; at < t->half; at++) {
            float angle = t->positions[row] * t->frequencies[at], *cell = t->turns + 2 * row * t->half + at;
            cell[0] = cosf(angle) * (float)gain, cell[t->half] = sinf(angle) * (float)gain;
        }
}
