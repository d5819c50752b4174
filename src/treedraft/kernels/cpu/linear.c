// Products with packed weights. Each output is one chain of multiply-adds, in the order of the inputs.
#include "common.h"

#define PANEL (2 * LANES)           // outputs whose weights lie together, input by input
#define TILE (LANES == 8 ? 6 : 12)  // rows whose sums fill the registers
#define BAND (2 * TILE)             // rows that stay in the core's own cache while a group passes
#define GROUP 16                    // panels that stay in the shared cache while all bands pass
#define AHEAD 2048                  // bytes by which weights are fetched early

const int64_t panel_size = PANEL;

typedef struct {
    const float *x;                // [rows, inputs]
    const char *panels;            // [panels, inputs, PANEL] of float16 or float32
    const float *bias, *residual;  // or null
    float *y;                      // [rows, outputs]
    int64_t rows, inputs, outputs, itemsize;
} Product;

static void finish(const Product *p, int64_t panel, int64_t row, int rows, Floats sums[][2]) {
    for (int index = 0; index < 2 * rows; index++) {
        int64_t column = panel * PANEL + index % 2 * LANES, count = p->outputs - column;
        int64_t cell = (row + index / 2) * p->outputs + column;
        Floats y = sums[index / 2][index % 2];
        if (p->bias) y += load(p->bias + column, count);
        if (p->residual) y += load(p->residual + cell, count);
        store(p->y + cell, y, count);
    }
}

// `rows` and `itemsize` are constants in each copy. Each input fetches `step` more bytes from `early` on.
INLINE void tile(const Product *p, int64_t panel, int64_t row, int rows, int itemsize, const char *early, int step) {
    const char *weights = p->panels + panel * p->inputs * PANEL * itemsize;
    const int64_t inputs = p->inputs;
    const float *x = p->x + row * inputs;
    Floats sums[TILE][2];
    UNROLLED for (int r = 0; r < rows; r++) sums[r][0] = sums[r][1] = splat(0);
#pragma GCC unroll 2
    for (int64_t input = 0; input < inputs; input++, weights += PANEL * itemsize, early += step) {
        __builtin_prefetch(early);
        Floats low = itemsize == 2 ? widen(weights) : load((const float *)weights, LANES);
        Floats high = itemsize == 2 ? widen(weights + 2 * LANES) : load((const float *)weights + LANES, LANES);
        UNROLLED for (int r = 0; r < rows; r++) {
            Floats value = splat(x[r * inputs + input]);
            sums[r][0] = madd(value, low, sums[r][0]);
            sums[r][1] = madd(value, high, sums[r][1]);
        }
    }
    Floats results[TILE][2];  // a copy, so that the sums can live in registers
    UNROLLED for (int r = 0; r < rows; r++) results[r][0] = sums[r][0], results[r][1] = sums[r][1];
    finish(p, panel, row, rows, results);
}

#define CASE(rows)                                                       \
    case rows:                                                           \
        if (rows > TILE) break;                                          \
        if (p->itemsize == 2) tile(p, panel, row, rows, 2, early, step); \
        else tile(p, panel, row, rows, 4, early, step);                  \
        break;

// One panel for rows `row` to `stop`, in tiles of nearly equal height.
static void multiply_band(const Product *p, int64_t panel, int64_t row, int64_t stop) {
    int64_t tiles = (stop - row + TILE - 1) / TILE, line = PANEL * p->itemsize;
    // A lone tile fetches just ahead of itself. Several share the next panel, so that memory is never idle.
    int64_t step = (line + tiles - 1) / tiles;
    const char *early = p->panels + panel * p->inputs * line + (tiles == 1 ? AHEAD : p->inputs * line);
    for (int64_t rows; row < stop; row += rows, early += p->inputs * step, tiles--) {
        switch (rows = (stop - row) / tiles) {
            CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) CASE(8) CASE(9) CASE(10) CASE(11) CASE(12)
        }
    }
}

static void multiply_panels(int64_t first, int64_t stop, void *job) {
    const Product *p = job;
    for (int64_t group = first; group < stop; group += GROUP)
        for (int64_t row = 0, end; row < p->rows; row = end) {
            end = row + 2 * BAND > p->rows ? p->rows : row + BAND;  // the last band takes the remainder too
            for (int64_t panel = group; panel < MIN(group + GROUP, stop); panel++) multiply_band(p, panel, row, end);
        }
}

void multiply(const float *x, const char *panels, const float *bias, const float *residual, float *y, int64_t rows,
              int64_t inputs, int64_t outputs, int64_t itemsize) {
    Product p = {x, panels, bias, residual, y, rows, inputs, outputs, itemsize};
    in_parallel(multiply_panels, &p, (outputs + PANEL - 1) / PANEL, inputs * PANEL);
}

typedef struct {
    const float *x;  // [rows, 2 * size]: gates, then what they scale
    float *y;        // [rows, size]
    int64_t size;
} Gating;

static void gate_rows(int64_t first, int64_t stop, void *job) {
    const Gating *g = job;
    for (int64_t row = first; row < stop; row++)
        for (int64_t at = 0; at < g->size; at += LANES) {
            const float *x = g->x + 2 * row * g->size + at;
            Floats gate = load(x, g->size - at), small = decay(where(gate < 0, gate, -gate));
            Floats sigmoid = where(gate < 0, small, splat(1)) / (1 + small);
            store(g->y + row * g->size + at, gate * sigmoid * load(x + g->size, g->size - at), g->size - at);
        }
}

void swiglu(const float *x, float *y, int64_t rows, int64_t size) {
    in_parallel(gate_rows, &(Gating){x, y, size}, rows, size);
}
