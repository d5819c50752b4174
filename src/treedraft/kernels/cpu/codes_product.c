// Products with matrices of codes. Each block of a row of x is rounded to int8, by a scale of its own, so that its dot
// products are exact integers. Each output is one chain of multiply-adds, block after block.
#pragma once
#include "codes.c"

#define CODED_TILE 32  // most rows that use a block's codes while those are in registers
#define STAGE 8        // most blocks that take each step together, so that no step waits for the one before

// A block of one row of x.
typedef struct {
    int32_t quads[QUADS];
    float scale;
    float sums[2];  // of the integers, negated: of all, or of each half if those may be in different groups
} Rounded;

typedef struct {
    const Matrix *m;
    const float *x;  // [rows, inputs]
    const Result *to;
    int64_t rows, tiles;
    Rounded *rounded;  // x, tile after tile, as [blocks, rows of the tile]
} CodedProduct;

INLINE int has_halves(const Matrix *m) { return m->group_size % BLOCK != 0; }

// Tiles are of nearly equal height.
INLINE int64_t tile_top(const CodedProduct *p, int64_t tile) { return tile * p->rows / p->tiles; }

// Magnitudes are compared by their bits, so that a NaN wins, and reaches the outputs through the scale.
INLINE float top_of(const float *x) {
    typedef int32_t Bits __attribute__((may_alias));
    int32_t most = 27 << 23;  // 2^-100, whose inverse is finite
    for (int at = 0; at < BLOCK; at++) most = MAX(most, ((const Bits *)x)[at] & INT32_MAX);
    return (union { int32_t bits; float value; }){most}.value;
}

INLINE void round_block(Rounded *restrict to, const float *restrict x, float top, int is_halved) {
    Floats sums[2] = {0};
    Ints integers[BLOCK / LANES];
    UNROLLED for (int at = 0; at < BLOCK; at += LANES) {
        Floats shifted = load(x + at, LANES) * (127 / top) + ROUNDER;
        integers[at / LANES] = (Ints)shifted - (Ints)splat(ROUNDER), sums[at >= BLOCK / 2] += ROUNDER - shifted;
    }
    narrow(to->quads, integers);
    to->scale = top / 127;
    to->sums[0] = total(is_halved ? sums[0] : sums[0] + sums[1]), to->sums[1] = is_halved ? total(sums[1]) : 0;
}

static void round_rows(int64_t first, int64_t stop, void *job) {
    const CodedProduct *p = job;
    const int64_t inputs = p->m->inputs, blocks = count_blocks(p->m);
    for (int64_t row = first, tile = 0; row < stop; row++) {
        while (tile_top(p, tile + 1) <= row) tile++;
        int64_t top = tile_top(p, tile), rows = tile_top(p, tile + 1) - top;
        Rounded *to = p->rounded + top * blocks + row - top;
        const float *x = p->x + row * inputs;
        float last[BLOCK] = {0};
        if (inputs % BLOCK) memcpy(last, x + inputs - BLOCK / 2, sizeof last / 2);
        for (int64_t block = 0; block < blocks; block++, to += rows)  // apart, so that neither loop waits for itself
            to->scale = top_of(block < inputs / BLOCK ? x + block * BLOCK : last);
        to -= blocks * rows;
        for (int64_t block = 0; block < blocks; block++, to += rows)
            round_block(to, block < inputs / BLOCK ? x + block * BLOCK : last, to->scale, has_halves(p->m));
    }
}

// The dot products [blocks, rows, parts, STREAMS]. Half a block of two streams at a time fills the registers.
INLINE void find_dots(Ints *dots, const char *codes, int64_t apart, const Rounded *x, int64_t blocks, int64_t rows,
                      int bits, Table table, int parts) {
    UNROLLED for (int half = 0; half < 2; half++)
        for (int64_t block = 0; block < blocks; block++)
            UNROLLED for (int first = 0; first < STREAMS; first += 2) {
                Ints weights[2][4];
                UNROLLED for (int s = 0; s < 2; s++) {
                    const char *from = codes + (first + s) * apart + block * bits * sizeof(Ints);
                    UNROLLED for (int line = 64 * half; line < bits * 4 * LANES; line += 128)
                        __builtin_prefetch(from + AHEAD + line);
                    UNROLLED for (int at = 0; at < 4; at++) weights[s][at] = unpack(from, 4 * half + at, bits, table);
                }
                Ints *to = dots + (block * rows * parts + half % parts) * STREAMS + first;
                const Rounded *row = x + block * rows, *end = row + rows;
                do {
                    Ints sums[2] = {0};
                    if (half == parts) sums[0] = to[0], sums[1] = to[1];
                    add_dots(sums, weights, row->quads + 4 * half, level_bits(bits, table));
                    to[0] = sums[0], to[1] = sums[1], to += parts * STREAMS;
                } while (++row < end);
            }
}

// Adds the dot products, scaled, to the sums [rows, STREAMS].
INLINE void scale_dots(Floats *sums, const Ints *dots, const Group *groups, const Rounded *x, int64_t blocks,
                       int64_t rows, int bits, int parts) {
    for (int64_t block = 0; block < blocks; block++, groups += parts) {
        Floats scales[2][STREAMS], offsets[2][STREAMS];  // copies, which can live in registers
        UNROLLED for (int part = 0; part < parts; part++)
            UNROLLED for (int s = 0; s < STREAMS; s++)
                scales[part][s] = groups[part].scales[s], offsets[part][s] = groups[part].offsets[s];
        Floats *sum = sums;
        do {
            Floats scale = splat(x->scale), totals[2] = {splat(x->sums[0]), splat(x->sums[1])};
            UNROLLED for (int s = 0; s < STREAMS; s++) {
                Floats term = offsets[0][s] * totals[0];
                if (parts == 2) term = madd(offsets[1][s], totals[1], term);
                UNROLLED for (int part = 0; part < parts; part++) {
                    Ints dot = finish_dots(dots[part * STREAMS + s], bits);
                    term = madd(__builtin_convertvector(dot, Floats), scales[part][s], term);
                }
                sum[s] = madd(term, scale, sum[s]);
            }
            x++, dots += parts * STREAMS, sum += STREAMS;
        } while (sum < sums + rows * STREAMS);
    }
}

// One panel for one tile. The last three arguments are constants in each copy. `parts` is 2 if blocks have halves.
INLINE void multiply_blocks(const Matrix *m, int64_t panel, const Rounded *x, int64_t rows, Floats sums[][STREAMS],
                            int bits, Table table, int parts) {
    const int64_t apart = codes_of(m, 1, 0) - m->panels, stage = MIN(CODED_TILE / rows, STAGE);
    const char *codes = codes_of(m, 0, panel);
    Walk walk;
    Group groups[2 * STAGE];
    Ints dots[CODED_TILE * 2 * STREAMS];
    start_walk(&walk, m, panel);
    for (int64_t left = count_blocks(m); left > 0; left -= stage) {
        int64_t blocks = MIN(left, stage);
        read_groups(&walk, m, groups, blocks * parts, BLOCK / parts);
        find_dots(dots, codes, apart, x, blocks, rows, bits, table, parts);
        scale_dots(sums[0], dots, groups, x, blocks, rows, level_bits(bits, table), parts);
        codes += blocks * bits * sizeof(Ints), x += blocks * rows;
    }
}

#define COPIES(bits, table)                                                   \
    (has_halves(m) ? multiply_blocks(m, panel, x, rows, sums, bits, table, 2) \
                   : multiply_blocks(m, panel, x, rows, sums, bits, table, 1))

static void multiply_coded_panels(int64_t first, int64_t stop, void *job) {
    const CodedProduct *p = job;
    const Matrix *m = p->m;
    Floats sums[CODED_TILE][STREAMS];
    for (int64_t tile = 0; tile < p->tiles; tile++) {
        int64_t top = tile_top(p, tile), rows = tile_top(p, tile + 1) - top;
        const Rounded *x = p->rounded + top * count_blocks(m);
        for (int64_t panel = first; panel < stop; panel++) {
            memset(sums, 0, rows * sizeof *sums);
            if (m->format.table == E2M1) COPIES(4, E2M1);
            else if (m->format.table == IQ4_NL) COPIES(4, IQ4_NL);
            else if (m->format.bits == 4) COPIES(4, NO_TABLE);
            else if (m->format.bits == 5) COPIES(5, NO_TABLE);
            else if (m->format.bits == 6) COPIES(6, NO_TABLE);
            else COPIES(8, NO_TABLE);
            for (int64_t index = 0; index < rows * STREAMS; index++) {
                int64_t row = index / STREAMS, column = panel * CODED_PANEL + index % STREAMS * LANES;
                put(p->to, top + row, column, sums[row][index % STREAMS], m->outputs - column);
            }
        }
    }
}

// Returns whether memory ran out.
static int multiply_codes(const Matrix *m, const float *x, const Result *to, int64_t rows) {
    Rounded *rounded = malloc(sizeof *rounded * (1 + rows * count_blocks(m)));
    if (!rounded) return 1;
    CodedProduct p = {m, x, to, rows, (rows + CODED_TILE - 1) / CODED_TILE, rounded};
    in_parallel(round_rows, &p, rows, m->inputs);
    in_parallel_unevenly(multiply_coded_panels, &p, count_panels(m), m->inputs * CODED_PANEL);
    free(rounded);
    return 0;
}
