// Products with packed weights. Each output is one chain of multiply-adds, in the order of the inputs.
#pragma once
#include <stdlib.h>

#include "common.h"

#define PANEL (2 * LANES)           // outputs whose weights lie together, input by input
#define STREAMS 4                   // places that a panel is spread over: a core reads several faster than one
#define TURN 2                      // inputs that a stream holds, before the next one's turn
#define CYCLE (STREAMS * TURN)      // inputs until the first stream's next turn
#define TILE (LANES == 8 ? 6 : 12)  // most rows whose sums fit the registers
#define BAND 2                      // tiles that stay in the core's own cache while a group passes
#define GROUP 16                    // panels that stay in the shared cache while all bands pass
#define AHEAD 1024                  // bytes by which each stream is fetched early

const int64_t panel_size = PANEL, num_streams = STREAMS, turn_size = TURN;

// With PAIRS, two inputs a cycle apart count as one: a weight is two int8, a word two int16, and a sum int32.
typedef enum { FLOAT32, FLOAT16, PAIRS } Kind;
#define WEIGHT_BYTES(kind) ((kind) == FLOAT32 ? 4 : 2)

typedef uint32_t Words __attribute__((vector_size(4 * CYCLE), aligned(4), may_alias));
typedef float Cycle __attribute__((vector_size(4 * CYCLE), aligned(4)));

// As in linear.py.
typedef struct {
    const char *panels;          // [STREAMS, panels, cycles, TURN, PANEL]
    const float *scales, *bias;  // [outputs], or null; `scales` goes with PAIRS
    int64_t inputs, outputs, itemsize;
} Matrix;

typedef struct {
    Matrix m;
    const float *x;         // [rows, inputs]
    const float *residual;  // [rows, outputs], or null
    float *y;               // [rows, outputs]; it may be the residual
    int64_t rows;
    Kind kind;
    int64_t cycles, tiles, panel_bytes, stream_bytes;  // `panel_bytes` is within one stream
    Words *words;                                      // x, tile after tile, as [cycles, rows of the tile]
    float *row_scales;                                 // of PAIRS
} Product;

// Tiles are of nearly equal height.
INLINE int64_t first_row(const Product *p, int64_t tile) { return tile * p->rows / p->tiles; }

// The finest scale that keeps a row's values within int16, and every sum of products within int32.
static float scale_of(const float *x, int64_t size) {
    Floats sums = {0}, tops = {0};
    for (int64_t at = 0; at < size; at += LANES) {
        Floats magnitudes = (Floats)((Ints)load(x + at, size - at) & INT32_MAX);
        sums += magnitudes, tops = larger(magnitudes, tops);
    }
    float scale = MAX(total(sums) / (INT32_MAX / 128 - size), 1e-30f);
    return MAX(scale, highest(tops) / INT16_MAX);
}

// Fills `words`, so that a tile reads its rows as one stream.
static void arrange_tiles(int64_t first, int64_t stop, void *job) {
    const Product *p = job;
    for (int64_t tile = first; tile < stop; tile++)
        for (int64_t top = first_row(p, tile), rows = first_row(p, tile + 1) - top, r = 0; r < rows; r++) {
            const float *x = p->x + (top + r) * p->m.inputs;
            Words *words = p->words + top * p->cycles + r;
            if (p->kind == PAIRS) {
                float factor = 1 / (p->row_scales[top + r] = scale_of(x, p->m.inputs));
                const Cycle *two = (const Cycle *)x;
                for (int64_t cycle = 0; cycle < p->cycles; cycle++, two += 2, words += rows)
                    *words = ((Words)(two[0] * factor + ROUNDER) & 0xFFFF) | (Words)(two[1] * factor + ROUNDER) << 16;
                continue;
            }
            int64_t left = p->m.inputs;
            for (; left >= CYCLE; left -= CYCLE, x += CYCLE, words += rows) memcpy(words, x, sizeof *words);
            if (left) memcpy(memset(words, 0, sizeof *words), x, left * sizeof *x);
        }
}

// Integers travel as the bits of floats.
INLINE Floats load_weights(const char *from, Kind kind) {
    return kind == PAIRS ? (Floats)widen_pairs(from) : kind == FLOAT16 ? widen(from) : load((const float *)from, LANES);
}

INLINE Floats add_product(const void *word, Floats weights, Floats sums, Kind kind) {
    if (kind != PAIRS) return madd(splat(*(const float *)word), weights, sums);
    return (Floats)madd_pairs(*(const int32_t *)word - (Ints){0}, (Ints)weights, (Ints)sums);
}

static void finish(const Product *p, int64_t panel, int64_t top, int rows, Floats sums[][2]) {
    for (int index = 0; index < 2 * rows; index++) {
        int64_t row = top + index / 2, column = panel * PANEL + index % 2 * LANES, count = p->m.outputs - column;
        Floats y = sums[index / 2][index % 2];
        if (p->kind == PAIRS)
            y = __builtin_convertvector((Ints)y, Floats) * load(p->m.scales + column, count) * p->row_scales[row];
        if (p->m.bias) y += load(p->m.bias + column, count);
        if (p->residual) y += load(p->residual + row * p->m.outputs + column, count);
        store(p->y + row * p->m.outputs + column, y, count);
    }
}

// `rows` and `kind` are constants in each copy. Each cycle fetches `step` more bytes of each stream from `early` on.
INLINE void multiply_tile(const Product *p, int64_t panel, int64_t top, int rows, Kind kind, const char *early,
                          int step) {
    const int64_t line = PANEL * WEIGHT_BYTES(kind), apart = p->stream_bytes;
    const char *weights = p->m.panels + panel * p->panel_bytes, *end = weights + p->panel_bytes;
    const int32_t *words = (const int32_t *)(p->words + top * p->cycles);
    Floats sums[TILE][2];
    UNROLLED for (int r = 0; r < rows; r++) sums[r][0] = sums[r][1] = splat(0);
    for (; weights < end; weights += TURN * line, early += step, words += rows * CYCLE)
        UNROLLED for (int64_t stream = 0; stream < STREAMS; stream++) {
            UNROLLED for (int at = 0; at < TURN * line; at += 64) __builtin_prefetch(early + stream * apart + at);
            UNROLLED for (int turn = 0; turn < TURN; turn++) {
                const char *from = weights + stream * apart + turn * line;
                Floats low = load_weights(from, kind), high = load_weights(from + line / 2, kind);
                UNROLLED for (int r = 0; r < rows; r++) {
                    const int32_t *word = words + r * CYCLE + stream * TURN + turn;
                    sums[r][0] = add_product(word, low, sums[r][0], kind);
                    sums[r][1] = add_product(word, high, sums[r][1], kind);
                }
            }
        }
    Floats results[TILE][2];  // a copy, so that the sums can live in registers
    UNROLLED for (int r = 0; r < rows; r++) results[r][0] = sums[r][0], results[r][1] = sums[r][1];
    finish(p, panel, top, rows, results);
}

#define CASE(rows)                                                                             \
    case rows:                                                                                 \
        if (rows > TILE) break;                                                                \
        if (p->kind == PAIRS) multiply_tile(p, panel, top, rows, PAIRS, early, step);          \
        else if (p->kind == FLOAT16) multiply_tile(p, panel, top, rows, FLOAT16, early, step); \
        else multiply_tile(p, panel, top, rows, FLOAT32, early, step);                         \
        break;

// One panel for the tiles from `tile` to `stop`.
static void multiply_band(const Product *p, int64_t panel, int64_t tile, int64_t stop) {
    // A lone tile fetches just ahead of itself. Several share the next panel, so that memory is never idle.
    int64_t count = stop - tile, step = (TURN * PANEL * WEIGHT_BYTES(p->kind) + count - 1) / count;
    const char *early = p->m.panels + panel * p->panel_bytes + (count == 1 ? AHEAD : p->panel_bytes);
    for (; tile < stop; tile++, early += p->cycles * step) {
        int64_t top = first_row(p, tile);
        switch (first_row(p, tile + 1) - top) {
            CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) CASE(8) CASE(9) CASE(10) CASE(11) CASE(12)
        }
    }
}

static void multiply_panels(int64_t first, int64_t stop, void *job) {
    const Product *p = job;
    for (int64_t group = first; group < stop; group += GROUP)
        for (int64_t tile = 0, end; tile < p->tiles; tile = end) {
            end = tile + 2 * BAND > p->tiles ? p->tiles : tile + BAND;  // the last band takes the remainder too
            for (int64_t panel = group; panel < MIN(group + GROUP, stop); panel++) multiply_band(p, panel, tile, end);
        }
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

// If it is `gated`, y gets the SwiGLU of the outputs. Returns whether memory ran out.
int multiply(const Matrix *m, const float *x, const float *residual, float *y, int64_t rows, int64_t gated) {
    Kind kind = m->scales ? PAIRS : m->itemsize == 2 ? FLOAT16 : FLOAT32;
    int64_t inputs = m->inputs, outputs = m->outputs;
    int64_t count = (outputs + PANEL - 1) / PANEL, cycles = (inputs / (kind == PAIRS ? 2 : 1) + CYCLE - 1) / CYCLE;
    int64_t tiles = (rows + TILE - 1) / TILE, bytes = cycles * TURN * PANEL * m->itemsize;
    float *scratch = malloc(sizeof(float) * (1 + rows * (cycles * CYCLE + 1 + gated * outputs)));
    if (!scratch) return 1;
    float *row_scales = scratch + rows * cycles * CYCLE, *ungated = gated ? row_scales + rows : y;
    Words *words = (Words *)scratch;
    Product p = {*m, x, residual, ungated, rows, kind, cycles, tiles, bytes, count * bytes, words, row_scales};
    in_parallel(arrange_tiles, &p, tiles, inputs);
    in_parallel_unevenly(multiply_panels, &p, count, inputs * PANEL);
    if (gated) in_parallel(gate_rows, &(Gating){ungated, y, outputs / 2}, rows, outputs / 2);
    free(scratch);
    return 0;
}

typedef struct {
    const Matrix *m;  // the first head's; each of the others lies `bytes` after the one before
    const float *x;   // [heads, rows, inputs]
    float *y;         // [heads, rows, outputs]
    int64_t rows, bytes;
    int has_failed;
} Heads;

static void multiply_each_head(int64_t first, int64_t stop, void *job) {
    Heads *h = job;
    for (int64_t head = first; head < stop; head++) {
        Matrix m = *h->m;
        m.panels += head * h->bytes;
        if (multiply(&m, h->x + head * h->rows * m.inputs, 0, h->y + head * h->rows * m.outputs, h->rows, 0))
            __atomic_store_n(&h->has_failed, 1, __ATOMIC_RELAXED);
    }
}

// A product for each head. Threads share the heads, each of which is too small to share. Returns as `multiply` does.
int multiply_heads(const Matrix *m, const float *x, float *y, int64_t rows, int64_t heads, int64_t bytes) {
    Heads h = {m, x, y, rows, bytes, 0};
    in_parallel(multiply_each_head, &h, heads, m->inputs * m->outputs);
    return h.has_failed;
}
