// Products with packed floats, or a drafter's int8. Each output is one chain of multiply-adds, input after input.
//
// The panels are [STREAMS, panels, cycles, TURN, PANEL]. E4M3 has scales [panels, groups, PANEL], each times 256. With
// PAIRS, which has one for each output, two inputs a cycle apart count as one: a word is two int16, and a sum int32.
#pragma once
#include "matrix.h"

#define PANEL (2 * LANES)           // outputs whose weights lie together, input by input
#define TURN 2                      // inputs that a stream holds, before the next one's turn
#define CYCLE (STREAMS * TURN)      // inputs until the first stream's next turn
#define TILE (LANES == 8 ? 6 : 12)  // most rows whose sums fit the registers
#define BAND 2                      // tiles that stay in the core's own cache while a group passes
#define GROUP 16                    // panels that stay in the shared cache while all bands pass

const int64_t panel_size = PANEL, num_streams = STREAMS, turn_size = TURN;

#define WEIGHT_BYTES(type) ((type) == FLOAT32 ? 4 : (type) == E4M3 ? 1 : 2)

typedef uint32_t Words __attribute__((vector_size(4 * CYCLE), aligned(4), may_alias));
typedef float Cycle __attribute__((vector_size(4 * CYCLE), aligned(4)));

typedef struct {
    Matrix m;
    const float *x;  // [rows, inputs]
    const Result *to;
    int64_t rows;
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
            if (p->m.type == PAIRS) {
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
INLINE Floats load_weights(const char *from, Type type, const float *scales) {
    if (type == E4M3) return widen_e4m3(from) * load(scales, LANES);
    return type == PAIRS ? (Floats)widen_pairs(from) : type == FLOAT16 ? widen(from) : load((const float *)from, LANES);
}

INLINE Floats add_product(const void *word, Floats weights, Floats sums, Type type) {
    if (type != PAIRS) return madd(splat(*(const float *)word), weights, sums);
    return (Floats)madd_pairs(*(const int32_t *)word - (Ints){0}, (Ints)weights, (Ints)sums);
}

static void finish(const Product *p, int64_t panel, int64_t top, int rows, Floats sums[][2]) {
    const float *scales = p->m.scales;
    for (int index = 0; index < 2 * rows; index++) {
        int64_t row = top + index / 2, column = panel * PANEL + index % 2 * LANES, count = p->m.outputs - column;
        Floats y = sums[index / 2][index % 2];
        if (p->m.type == PAIRS)
            y = __builtin_convertvector((Ints)y, Floats) * load(scales + column, count) * p->row_scales[row];
        put(p->to, row, column, y, count);
    }
}

// `rows` and `type` are constants in each copy. Each cycle fetches `step` more bytes of each stream from `early` on.
INLINE void multiply_tile(const Product *p, int64_t panel, int64_t top, int rows, Type type, const char *early,
                          int step) {
    const int64_t line = PANEL * WEIGHT_BYTES(type), apart = p->stream_bytes;
    const char *weights = p->m.panels + panel * p->panel_bytes, *end = weights + p->panel_bytes;
    const int32_t *words = (const int32_t *)(p->words + top * p->cycles);
    const int64_t each = p->m.group_size / CYCLE;  // cycles that share a scale
    const float *scales = type == E4M3 ? (const float *)p->m.scales + panel * ((p->cycles - 1) / each + 1) * PANEL : 0;
    Floats sums[TILE][2];
    UNROLLED for (int r = 0; r < rows; r++) sums[r][0] = sums[r][1] = splat(0);
    for (int64_t left = each; weights < end; weights += TURN * line, early += step, words += rows * CYCLE) {
        UNROLLED for (int64_t stream = 0; stream < STREAMS; stream++) {
            UNROLLED for (int at = 0; at < TURN * line; at += 64) __builtin_prefetch(early + stream * apart + at);
            UNROLLED for (int turn = 0; turn < TURN; turn++) {
                const char *from = weights + stream * apart + turn * line;
                Floats low = load_weights(from, type, scales);
                Floats high = load_weights(from + line / 2, type, scales + LANES);
                UNROLLED for (int r = 0; r < rows; r++) {
                    const int32_t *word = words + r * CYCLE + stream * TURN + turn;
                    sums[r][0] = add_product(word, low, sums[r][0], type);
                    sums[r][1] = add_product(word, high, sums[r][1], type);
                }
            }
        }
        if (type == E4M3 && !--left) left = each, scales += PANEL;
    }
    Floats results[TILE][2];  // a copy, so that the sums can live in registers
    UNROLLED for (int r = 0; r < rows; r++) results[r][0] = sums[r][0], results[r][1] = sums[r][1];
    finish(p, panel, top, rows, results);
}

#define CASE(rows)                                                                               \
    case rows:                                                                                   \
        if (rows > TILE) break;                                                                  \
        if (p->m.type == PAIRS) multiply_tile(p, panel, top, rows, PAIRS, early, step);          \
        else if (p->m.type == FLOAT16) multiply_tile(p, panel, top, rows, FLOAT16, early, step); \
        else if (p->m.type == E4M3) multiply_tile(p, panel, top, rows, E4M3, early, step);       \
        else multiply_tile(p, panel, top, rows, FLOAT32, early, step);                           \
        break;

// One panel for the tiles from `tile` to `stop`.
static void multiply_band(const Product *p, int64_t panel, int64_t tile, int64_t stop) {
    // A lone tile fetches just ahead of itself. Several share the next panel, so that memory is never idle.
    int64_t count = stop - tile, step = (TURN * PANEL * WEIGHT_BYTES(p->m.type) + count - 1) / count;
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

// Returns whether memory ran out.
static int multiply_floats(const Matrix *m, const float *x, const Result *to, int64_t rows) {
    int64_t count = (m->outputs + PANEL - 1) / PANEL, tiles = (rows + TILE - 1) / TILE;
    int64_t cycles = (m->inputs / (m->type == PAIRS ? 2 : 1) + CYCLE - 1) / CYCLE;
    int64_t bytes = cycles * TURN * PANEL * WEIGHT_BYTES(m->type);
    float *scratch = malloc(sizeof(float) * (1 + rows * (cycles * CYCLE + 1)));
    if (!scratch) return 1;
    float *row_scales = scratch + rows * cycles * CYCLE;
    Product p = {*m, x, to, rows, cycles, tiles, bytes, count * bytes, (Words *)scratch, row_scales};
    in_parallel(arrange_tiles, &p, tiles, m->inputs);
    in_parallel_unevenly(multiply_panels, &p, count, m->inputs * PANEL);
    free(scratch);
    return 0;
}

typedef struct {
    const char *matrix;  // [outputs, inputs]
    char *panels;        // from the matrix's first on
    int64_t outputs, inputs, itemsize, panel_size, stream_bytes;
} Arranging;

// Whole cache lines of a row are moved at a time, since the rows of a panel may all fall into one set of the cache.
INLINE void arrange_panel(const Arranging *a, int64_t panel, int itemsize) {
    const int64_t size = a->panel_size, inputs = a->inputs, cycles = (inputs + CYCLE - 1) / CYCLE;
    const int64_t line = size * itemsize, apart = a->stream_bytes, outputs = MIN(a->outputs - panel * size, size);
    const char *rows = a->matrix + panel * size * inputs * itemsize;
    char *panels = a->panels + panel * cycles * TURN * line;
    for (int64_t first = 0; first < cycles; first += 8)
        for (int64_t row = 0; row < size; row++)
            for (int64_t cycle = first; cycle < MIN(first + 8, cycles); cycle++) {
                char padded[CYCLE * 4], *to = panels + cycle * TURN * line + row * itemsize;
                const char *from = rows + (MIN(row, outputs - 1) * inputs + cycle * CYCLE) * itemsize;
                int64_t count = row < outputs ? inputs - cycle * CYCLE : 0;
                if (count < CYCLE) from = memcpy(memset(padded, 0, sizeof padded), from, count * itemsize);
                UNROLLED for (int at = 0; at < CYCLE; at++)
                    memcpy(to + at / TURN * apart + at % TURN * line, from + at * itemsize, itemsize);
            }
}

static void arrange_panels(int64_t first, int64_t stop, void *job) {
    const Arranging *a = job;
    for (int64_t panel = first; panel < stop; panel++)
        if (a->itemsize == 1) arrange_panel(a, panel, 1);
        else if (a->itemsize == 2) arrange_panel(a, panel, 2);
        else arrange_panel(a, panel, 4);
}

void pack_floats(const void *matrix, void *panels, int64_t outputs, int64_t inputs, int64_t itemsize,
                 int64_t panel_size, int64_t stream_bytes) {
    Arranging a = {matrix, panels, outputs, inputs, itemsize, panel_size, stream_bytes};
    in_parallel(arrange_panels, &a, (outputs + panel_size - 1) / panel_size, inputs * panel_size);
}
