// What the kernels for floats and for codes have in common.
#pragma once
#include <stdlib.h>

#include "common.h"

#define STREAMS 4   // places that a panel is spread over: a core reads several faster than one
#define AHEAD 1024  // bytes by which each stream is fetched early

// As `TYPES` in linear.py. With PAIRS, a weight is two int8, for two inputs.
typedef enum { FLOAT32, FLOAT16, BFLOAT16, E4M3, INT8, UINT8, PAIRS, CODES } Type;

// As `CodeFormat` in tables.py.
typedef struct {
    int64_t bits, table, zero, span, scale_type, factor_type, has_mins, has_zeros, panel_bytes;
} Format;

// As in linear.py.
typedef struct {
    const char *panels;
    const void *scales;    // in a form that depends on the type, or null
    const int32_t *order;  // [inputs] the input that each column multiplies, or null for its own
    int64_t inputs, outputs, type;
    int64_t group_size;  // inputs that share a scale
    Format format;       // of CODES
} Matrix;

// Where a product goes. It may be only some of the columns.
typedef struct {
    const float *bias;      // [outputs], or null
    const float *residual;  // [rows, stride], or null
    float *y;               // [rows, stride]; it may be the residual
    int64_t stride;
} Result;

INLINE void put(const Result *to, int64_t row, int64_t column, Floats y, int64_t count) {
    if (to->bias) y += load(to->bias + column, count);
    if (to->residual) y += load(to->residual + row * to->stride + column, count);
    store(to->y + row * to->stride + column, y, count);
}

// E4M3 numbers, over 256: their bits fit those of a float16.
INLINE Floats widen_e4m3(const void *bytes) {
    Halves halves = extend(bytes) << 7 & 0xBF80;
    return widen(&halves);
}
