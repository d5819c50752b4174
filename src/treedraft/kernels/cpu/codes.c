// How matrices of codes are kept, at the size that they have in their files.
//
// A panel has LANES outputs in each stream. The codes are [STREAMS, panels, blocks, bits, LANES] words, where a block
// of 32 inputs is 8 quads. Each of its first `bits` quads has the low bits of one word's bytes. The other quads' bits
// fill what is left above those, in order.
//
// A panel's scales are apart from its codes, in the order of their use: for each span its factors, and then for each of
// its groups the scales, any mins and any zeros. Each is one number for every output of the panel.
#pragma once
#include "dots.h"
#include "matrix.h"

#define BLOCK 32
#define QUADS (BLOCK / 4)
#define CODED_PANEL (STREAMS * LANES)
#define EACH_BYTE 0x01010101u

const int64_t coded_panel_size = CODED_PANEL;

// As `_TABLES` in codes.py. E2M1's levels are doubled, and raised by 16. The others are as `add_dots` takes 8 bits.
typedef enum { NO_TABLE, E2M1, IQ4_NL } Table;
#define BYTE(level) (uint8_t)(level + (SIGNED_BYTES ? 0 : 128))
static const uint8_t LEVELS[][16] = {
    [E2M1] = {16, 17, 18, 19, 20, 22, 24, 28, 16, 15, 14, 13, 12, 10, 8, 4},
    [IQ4_NL] = {BYTE(-127), BYTE(-104), BYTE(-83), BYTE(-65), BYTE(-49), BYTE(-35), BYTE(-22), BYTE(-10), BYTE(1),
                BYTE(13), BYTE(25), BYTE(38), BYTE(53), BYTE(69), BYTE(89), BYTE(113)},
};

INLINE int level_bits(int bits, Table table) { return table == E2M1 ? 5 : table == IQ4_NL ? 8 : bits; }

INLINE int64_t count_blocks(const Matrix *m) { return (m->inputs + BLOCK - 1) / BLOCK; }

INLINE int64_t count_panels(const Matrix *m) { return (m->outputs + CODED_PANEL - 1) / CODED_PANEL; }

INLINE const char *codes_of(const Matrix *m, int64_t stream, int64_t panel) {
    return m->panels + (stream * count_panels(m) + panel) * count_blocks(m) * m->format.bits * sizeof(Ints);
}

// The bits of a late quad that lie in a word: a mask of them, and how much higher they are there.
typedef struct {
    uint32_t mask, shift;
} Piece;

INLINE Piece piece(int bits, int quad, int word) {
    int spare = 8 - bits, start = word * spare - (quad - bits) * bits;
    int low = MAX(start, 0), high = MIN(start + spare, bits);
    return low < high ? (Piece){((1 << high) - (1 << low)) * EACH_BYTE, bits - start} : (Piece){0, 0};
}

// The levels of one quad of a stream's block, as `add_dots` takes them.
INLINE Ints unpack(const char *block, int quad, int bits, Table table) {
    typedef uint32_t Words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
    const Words *words = (const Words *)block;
    Words codes = {0};
    if (quad < bits) codes = words[quad] & ((1 << bits) - 1) * EACH_BYTE;
    else UNROLLED for (int word = 0; word < QUADS; word++)
        if (word < bits) codes |= words[word] >> piece(bits, quad, word).shift & piece(bits, quad, word).mask;
    return table ? translate(LEVELS[table], (Ints)codes) : (Ints)codes;
}

// A weight is its level, as `unpack` gives it, times the scale, less the offset.
typedef struct {
    Floats scales[STREAMS], offsets[STREAMS];
} Group;

// A walk through a panel's scales.
typedef struct {
    Floats factors[2][STREAMS];  // of scales and of mins
    const Group *latest;
    const char *next;
    int64_t at, group_end, span_end;  // inputs
    float unit, zero;
} Walk;

INLINE void start_walk(Walk *w, const Matrix *m, int64_t panel) {
    const Format *f = &m->format;
    w->next = (const char *)m->scales + panel * f->panel_bytes;
    w->at = w->group_end = 0, w->span_end = f->span ? 0 : -1;
    w->unit = f->table == E2M1 ? 0.5f : 1;
    w->zero = f->table == E2M1 ? 16 : f->table == IQ4_NL ? 128 : f->zero;
    if (SIGNED_BYTES && level_bits(f->bits, f->table) == 8) w->zero -= 128;
    for (int s = 0; s < STREAMS; s++) w->factors[0][s] = splat(w->unit), w->factors[1][s] = splat(1);
}

// Reads one number for each output, and returns their end.
INLINE const char *read_numbers(Floats to[STREAMS], const char *from, Type type) {
    const int bytes = type == FLOAT32 ? 4 : type == FLOAT16 || type == BFLOAT16 ? 2 : 1;
    for (int line = 0; line < bytes * CODED_PANEL; line += 64) __builtin_prefetch(from + AHEAD + line);
    UNROLLED for (int s = 0; s < STREAMS; s++, from += bytes * LANES)
        to[s] = type == INT8       ? __builtin_convertvector(widen_bytes(from), Floats)
                : type == UINT8    ? __builtin_convertvector(widen_bytes(from) & 255, Floats)
                : type == FLOAT16  ? widen(from)
                : type == BFLOAT16 ? widen_bfloat16(from)
                : type == E4M3     ? widen_e4m3(from) * 256
                                   : load((const float *)from, LANES);
    return from;
}

INLINE void read_groups_of(Type type, Walk *restrict w, const Matrix *restrict m, Group *g, int count, int size) {
    const Format *f = &m->format;
    const char *from = w->next;
    const Floats zero = splat(w->zero);
    const Group *latest = w->latest;
    int64_t at = w->at, group_end = w->group_end;
    for (Group *end = g + count; g < end; latest = g++, at += size) {
        if (at < group_end || at == m->inputs) {
            UNROLLED for (int s = 0; s < STREAMS; s++)
                g->scales[s] = latest->scales[s], g->offsets[s] = latest->offsets[s];
            continue;
        }
        group_end += m->group_size;
        if (at == w->span_end) {
            w->span_end += f->span * m->group_size;
            for (int each = 0; each <= f->has_mins; each++)
                from = f->factor_type == FLOAT16 ? read_numbers(w->factors[each], from, FLOAT16)
                                                 : read_numbers(w->factors[each], from, FLOAT32);
            if (f->table == E2M1) UNROLLED for (int s = 0; s < STREAMS; s++) w->factors[0][s] *= w->unit;
        }
        Floats scales[STREAMS], others[STREAMS];
        from = read_numbers(scales, from, type);
        UNROLLED for (int s = 0; s < STREAMS; s++) g->scales[s] = scales[s] *= w->factors[0][s];
        if (f->has_mins) {
            from = read_numbers(others, from, type);
            UNROLLED for (int s = 0; s < STREAMS; s++) others[s] *= w->factors[1][s];
            if (f->bits == 8) UNROLLED for (int s = 0; s < STREAMS; s++) others[s] = madd(scales[s], zero, others[s]);
        } else if (f->has_zeros) {
            from = read_numbers(others, from, UINT8);
            UNROLLED for (int s = 0; s < STREAMS; s++) others[s] = scales[s] * (others[s] + zero);
        } else UNROLLED for (int s = 0; s < STREAMS; s++) others[s] = scales[s] * zero;
        UNROLLED for (int s = 0; s < STREAMS; s++) g->offsets[s] = others[s];
    }
    w->next = from, w->latest = latest, w->at = at, w->group_end = group_end;
}

// The groups of the next `count` runs of `size` inputs. The last of them must be left as it is until the next call.
static __attribute__((noinline)) void read_groups(Walk *w, const Matrix *m, Group *groups, int count, int size) {
    if (m->format.scale_type == INT8) read_groups_of(INT8, w, m, groups, count, size);
    else if (m->format.scale_type == FLOAT16) read_groups_of(FLOAT16, w, m, groups, count, size);
    else if (m->format.scale_type == BFLOAT16) read_groups_of(BFLOAT16, w, m, groups, count, size);
    else if (m->format.scale_type == E4M3) read_groups_of(E4M3, w, m, groups, count, size);
    else read_groups_of(FLOAT32, w, m, groups, count, size);
}

typedef struct {
    const Matrix *m;
    const uint8_t *codes;  // [outputs, inputs]
} Packing;

// One output's codes, or zeros for padding. `bits` is a constant in each copy.
INLINE void pack_row(uint32_t *to, const uint8_t *codes, int64_t count, int64_t blocks, int bits) {
    for (int64_t at = 0; at < blocks * BLOCK; at += BLOCK) {
        uint32_t quads[QUADS] = {0};
        if (at + BLOCK <= count) memcpy(quads, codes + at, BLOCK);
        else if (at < count) memcpy(quads, codes + at, BLOCK / 2);
        UNROLLED for (int word = 0; word < bits; word++, to += LANES) {
            uint32_t all = bits == 8 && SIGNED_BYTES ? quads[word] ^ 128 * EACH_BYTE : quads[word];
            UNROLLED for (int quad = bits; quad < QUADS; quad++)
                all |= (quads[quad] & piece(bits, quad, word).mask) << piece(bits, quad, word).shift;
            *to = all;
        }
    }
}

static void pack_panels(int64_t first, int64_t stop, void *job) {
    const Packing *p = job;
    const Matrix *m = p->m;
    for (int64_t row = first * CODED_PANEL, blocks = count_blocks(m); row < stop * CODED_PANEL; row++) {
        uint32_t *to = (uint32_t *)codes_of(m, row / LANES % STREAMS, row / CODED_PANEL) + row % LANES;
        const uint8_t *codes = p->codes + MIN(row, m->outputs) * m->inputs;
        int64_t count = row < m->outputs ? m->inputs : 0;
        if (m->format.bits == 4) pack_row(to, codes, count, blocks, 4);
        else if (m->format.bits == 5) pack_row(to, codes, count, blocks, 5);
        else if (m->format.bits == 6) pack_row(to, codes, count, blocks, 6);
        else pack_row(to, codes, count, blocks, 8);
    }
}

// Fills the matrix's panels from a byte for each code.
void pack_codes(const Matrix *m, const uint8_t *codes) {
    in_parallel(pack_panels, &(Packing){m, codes}, count_panels(m), m->inputs * CODED_PANEL);
}

typedef struct {
    const Matrix *m;
    const int64_t *rows;
    float *y;  // [rows, inputs]
} LookUp;

static void widen_rows(int64_t first, int64_t stop, void *job) {
    const LookUp *l = job;
    const Matrix *m = l->m;
    const int bits = m->format.bits, table = m->format.table, is_signed = SIGNED_BYTES && level_bits(bits, table) == 8;
    for (int64_t index = first; index < stop; index++) {
        int64_t panel = l->rows[index] / CODED_PANEL, stream = l->rows[index] / LANES % STREAMS;
        int64_t lane = l->rows[index] % LANES;
        const char *codes = codes_of(m, stream, panel);
        Walk walk;
        Group g;
        start_walk(&walk, m, panel);
        for (int64_t at = 0; at < m->inputs; at += 4) {
            if (at % (BLOCK / 2) == 0) read_groups(&walk, m, &g, 1, BLOCK / 2);
            Ints quads = unpack(codes + at / BLOCK * bits * sizeof(Ints), at % BLOCK / 4, bits, table);
            for (int byte = 0; byte < 4; byte++) {
                uint8_t level = quads[lane] >> 8 * byte;
                l->y[index * m->inputs + at + byte] =
                    fmaf(is_signed ? (int8_t)level : level, g.scales[stream][lane], -g.offsets[stream][lane]);
            }
        }
    }
}

// Widens `count` of the matrix's rows. Returns whether one of them does not exist.
int look_up(const Matrix *m, const int64_t *rows, float *y, int64_t count) {
    for (int64_t index = 0; index < count; index++)
        if (rows[index] < 0 || rows[index] >= m->outputs) return 1;
    in_parallel(widen_rows, &(LookUp){m, rows, y}, count, m->inputs);
    return 0;
}
