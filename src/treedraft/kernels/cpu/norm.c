#pragma once
#include "common.h"

typedef struct {
    const float *x, *gains;  // [rows, size] and [size]
    float *y;
    int64_t size;
    float eps;
} Norm;

static void normalise_rows(int64_t first, int64_t stop, void *job) {
    const Norm *n = job;
    for (int64_t row = first; row < stop; row++)
        normalise(n->y + row * n->size, n->x + row * n->size, n->gains, n->size, n->eps);
}

void rms_norm(const float *x, const float *gains, float *y, int64_t rows, int64_t size, double eps) {
    in_parallel(normalise_rows, &(Norm){x, gains, y, size, eps}, rows, size);
}
