// The twins of reference/scores.py. One thread works out a whole row, so no batch changes its bits.
#pragma once
#include "tables.h"

#define NEIGHBOURS (8 * LANES)  // scores that a search passes over at once

// A NaN counts as impossible, and infinity as LARGEST_SCORE. So do the lanes past `count`.
INLINE Floats load_scores(const float *from, int64_t count) {
    Floats x = load(from, count);
    for (int64_t lane = count; lane < LANES; lane++) x[lane] = -INFINITY;
    return where(x == INFINITY, splat(LARGEST_SCORE), larger(x, splat(-INFINITY)));
}

// As that, for one score, but a NaN stays: it fails every comparison.
INLINE float capped(float score) { return score == INFINITY ? LARGEST_SCORE : score; }

INLINE float peak_of(const float *scores, int64_t size) {
    Floats peaks = splat(-INFINITY);
    for (int64_t at = 0; at < size; at += LANES) peaks = larger(load_scores(scores + at, size - at), peaks);
    return highest(peaks);
}

// The unnormalised probability of scores [size], in which the peak counts 1. One float sum would lose the long tail.
static double mass_of(const float *scores, int64_t size, float peak) {
    double mass = 0;
    for (int64_t first = 0; first < size; first += NEIGHBOURS) {
        Floats sums = {0};
        for (int64_t at = first; at < MIN(first + NEIGHBOURS, size); at += LANES)
            sums += decay(load_scores(scores + at, size - at) - peak);
        mass += total(sums);
    }
    return mass;
}

// Ties go to the lower place.
INLINE int is_ahead(float score, int32_t place, float other, int32_t other_place) {
    return score > other || (score == other && place < other_place);
}

// Replaces the root of a heap of `count`, which is the entry that ranks last.
static void replace_last(float *heap, int32_t *places, int64_t count, float score, int32_t place) {
    int64_t at = 0;
    for (int64_t child = 1; child < count; at = child, child = 2 * at + 1) {
        child += child + 1 < count && is_ahead(heap[child], places[child], heap[child + 1], places[child + 1]);
        if (!is_ahead(score, place, heap[child], places[child])) break;
        heap[at] = heap[child], places[at] = places[child];
    }
    heap[at] = score, places[at] = place;
}

// The places of the `count` highest of scores [size], best first, and those scores. Impossible ones get -1.
static void highest_scores(const float *scores, int32_t *places, float *best, int64_t size, int64_t count) {
    for (int64_t rank = 0; rank < count; rank++) places[rank] = -1, best[rank] = -INFINITY;
    for (int64_t first = 0; first < size; first += NEIGHBOURS) {
        int64_t stop = MIN(first + NEIGHBOURS, size);
        if (peak_of(scores + first, stop - first) <= best[0]) continue;
        for (int64_t at = first; at < stop; at++) {
            float score = capped(scores[at]);
            if (score > best[0]) replace_last(best, places, count, score, at);
        }
    }
    for (int64_t rank = count - 1; rank > 0; rank--) {
        float score = best[rank];
        int32_t place = places[rank];
        best[rank] = best[0], places[rank] = places[0];
        replace_last(best, places, rank, score, place);
    }
}

// The row that a draw follows, and the tables that say how to draw.
typedef struct {
    const Rows *rows;
    const Sequences *sequences;
    const Sampling *sampling;
    int64_t row, slot;
} Position;

// `adjusted_scores`, of logits [size] whose columns are the tokens `ids`, or are in order if that is null.
// `marks` is scratch for the vocabulary.
static void adjust(const Position *p, const float *logits, const int32_t *ids, int64_t size, float *scores,
                   int32_t *marks) {
    const Sampling *s = p->sampling;
    const int64_t slot = p->slot, row = p->row;
    memcpy(scores, logits, size * sizeof *scores);
    if (s->adjusted[slot]) {
        const int32_t *drafts = p->sequences->tokens + slot * p->sequences->width + p->rows->prefixes[row];
        const float *bias = s->bias + slot * s->vocab_size, repetition = s->repetition[slot];
        const int is_early = p->rows->positions[row] + 1 < s->first_stop[slot];
        memcpy(marks, s->marks + slot * s->vocab_size, s->vocab_size * sizeof *marks);
        // A user's drafter may map columns to tokens that do not exist. Those are dropped when its tree is ranked.
        for (int depth = 1; depth <= p->rows->depths[row]; depth++) {
            uint32_t id = drafts[p->rows->paths[row * MAX_PATH + depth]];
            if (id < s->vocab_size) marks[id] += ONE_OUTPUT;
        }
        for (int64_t at = 0; at < size; at++) {
            uint32_t id = ids ? ids[at] : at;
            if (id >= s->vocab_size) continue;
            int32_t mark = marks[id], count = mark / ONE_OUTPUT;
            float score = scores[at] += bias[id];
            if (!mark) continue;
            if (count || mark & IN_PROMPT) score = score > 0 ? score / repetition : score * repetition;
            score = score - s->frequency[slot] * count - s->presence[slot] * (count > 0);
            scores[at] = is_early && mark & IS_STOP ? -INFINITY : score;
        }
    }
    const float temperature = s->temperature[slot];
    for (int64_t at = 0; at < size && temperature > 0; at += LANES)
        store(scores + at, load(scores + at, size - at) / temperature, size - at);
}

// Output number `counter` of SplitMix64 from `state`.
INLINE uint64_t mix(uint64_t state, uint64_t counter) {
    uint64_t z = state + (counter + 1) * GOLDEN;
    z = (z ^ z >> 30) * MIX_1;
    z = (z ^ z >> 27) * MIX_2;
    return z ^ z >> 31;
}

// ln x, as n ln 2 + 2 atanh((m - 1) / (m + 1)) for x = 2^n m. `excess` is x - 1, and may be more exact than x is.
INLINE Floats logarithm(Floats x, Floats excess) {
    Ints n = ((Ints)x - (Ints)splat(0.70710678f)) >> 23;
    Floats f = where(n == 0, excess, (Floats)((Ints)x - n * (1 << 23)) - 1), r = f / (f + 2), series = splat(2.0f / 9);
    UNROLLED for (int power = 7; power > 0; power -= 2) series = madd(series, r * r, splat(2.0f / power));
    return madd(__builtin_convertvector(n, Floats), splat(0.693147181f), series * r);
}

#define NOISE_RANGE 48  // the noise lies between -2.9 and 44.4

// `with_noise`, for a request that is not greedy. `ids` is as in `adjust`.
static void add_noise(const Position *p, const float *scores, const int32_t *ids, int64_t size, float *noisy) {
    const uint64_t state = mix(mix(p->sampling->seeds[p->slot], 0), p->rows->positions[p->row] + 1);
    for (int64_t first = 0; first < size; first += NEIGHBOURS) {
        int64_t count = MIN(NEIGHBOURS, size - first);
        float noise[NEIGHBOURS];
        for (int64_t at = 0; at < count; at++)
            noise[at] = (int64_t)(mix(state, ids ? ids[first + at] : first + at) >> 1);
        for (int64_t at = 0; at < count; at += LANES) {
            Floats minus_uniform = larger((load(noise + at, count - at) + 0.5f) * -0x1p-63f, splat(0x1p-24f - 1));
            store(noise + at, -logarithm(1 + minus_uniform, minus_uniform), count - at);
        }
        for (int64_t at = 0; at < count; at += LANES) {  // a loop of its own, so that more vectors are in flight
            Floats wait = load(noise + at, count - at);
            store(noisy + first + at, load(scores + first + at, count - at) - logarithm(wait, wait - 1), count - at);
        }
    }
}

// Work on each row of a pass, with scratch of a thread's own.
typedef struct {
    float *scores, *noisy;
    int32_t *ids;
} Scratch;  // each for the vocabulary

typedef struct {
    void (*work)(const void *job, const Position *p, Scratch scratch);
    const void *job;
    Position tables;
    int is_out_of_memory;
} ByRow;

static void work_on_rows(int64_t first, int64_t stop, void *by_row) {
    ByRow *b = by_row;
    Position p = b->tables;
    int64_t size = p.sampling->vocab_size;
    float *cells = malloc(3 * size * sizeof *cells);
    if (!cells) __atomic_store_n(&b->is_out_of_memory, 1, __ATOMIC_RELAXED);
    for (p.row = first; cells && p.row < stop; p.row++) {
        p.slot = p.rows->slots[p.row];
        b->work(b->job, &p, (Scratch){cells, cells + size, (int32_t *)(cells + 2 * size)});
    }
    free(cells);
}

// Returns whether memory ran out.
static int for_each_row(ByRow by_row, int64_t count, int64_t size) {
    in_parallel(work_on_rows, &by_row, count, size);
    return by_row.is_out_of_memory;
}
