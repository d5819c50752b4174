// The twin of reference/sampling.py.
#pragma once
#include "scores.h"

// Copies those of scores [size] that reach `floor`, and their tokens, to the front of the scratch. Returns how many.
static int64_t list_contenders(const float *scores, const int32_t *ids, int64_t size, float floor, Scratch to) {
    int64_t count = 0;
    for (int64_t first = 0; first < size; first += NEIGHBOURS) {
        int64_t stop = MIN(first + NEIGHBOURS, size);
        if (peak_of(scores + first, stop - first) < floor) continue;
        for (int64_t at = first; at < stop; at++) {
            float score = capped(scores[at]);
            to.scores[count] = score, to.ids[count] = ids ? ids[at] : at;
            count += score >= floor;
        }
    }
    return count;
}

// From the scratch's scores: the highest noisy one among the tokens that top-k, then top-p, then min-p keep, or -1.
static int32_t draw(const Position *p, Scratch s) {
    const int64_t top_k = p->sampling->top_k[p->slot], size = top_k ? top_k : p->sampling->vocab_size;
    const float top_p = p->sampling->top_p[p->slot], *scores = top_k ? s.noisy : s.scores;
    if (top_k) highest_scores(s.scores, s.ids, s.noisy, p->sampling->vocab_size, top_k);
    const float peak = peak_of(scores, size);
    if (peak == -INFINITY) return -1;

    // Noise is the dear part, so only tokens that could win get it. Top-p drops all with a chance below
    // (1 - top_p) / size, since together they have less than 1 - top_p.
    const double mass = top_p < 1 ? mass_of(scores, size, peak) : 0;
    float gap = MAX(p->sampling->log_min_p[p->slot], -NOISE_RANGE), best;
    if (top_p < 1) gap = MAX(gap, logf((1 - top_p) * mass / size));
    int64_t count = list_contenders(scores, top_k ? s.ids : NULL, size, peak + MIN(gap, 0), s);
    add_noise(p, s.scores, s.ids, count, s.noisy);

    // If the winner fails top-p, so does every token that ranks behind it.
    for (int32_t winner;;) {
        highest_scores(s.noisy, &winner, &best, count, 1);
        const int32_t token = s.ids[winner];
        if (top_p == 1) return token;
        const float score = s.scores[winner];
        int64_t ahead = 0;
        for (int64_t at = 0; at < count; at++) {
            s.scores[ahead] = s.scores[at], s.noisy[ahead] = s.noisy[at], s.ids[ahead] = s.ids[at];
            ahead += is_ahead(s.scores[at], s.ids[at], score, token);
        }
        count = ahead;
        if (!count || mass_of(s.scores, count, peak) < top_p * mass) return token;
    }
}

typedef struct {
    Rows rows;
    Sequences sequences;
    Sampling sampling;
    const float *logits;  // [count, V]
    int32_t *draws;
    int64_t count;
} Drawing;

static void sample_row(const void *job, const Position *p, Scratch scratch) {
    const Drawing *d = job;
    const Sampling *s = p->sampling;
    const int64_t size = s->vocab_size, words = (size + 31) / 32;
    const float *scores = d->logits + p->row * size;
    const int is_sampled = s->temperature[p->slot] > 0;
    if (is_sampled || s->adjusted[p->slot] || s->constrained[p->slot]) {
        adjust(p, scores, NULL, size, scratch.scores, scratch.ids);
        scores = scratch.scores;
    }
    for (int64_t word = 0; word < words && s->constrained[p->slot]; word++) {
        uint32_t allowed = s->allowed[p->row * words + word];
        for (int64_t at = 32 * word; at < MIN(32 * word + 32, size); at++, allowed >>= 1)
            scratch.scores[at] = allowed & 1 ? scratch.scores[at] : -INFINITY;
    }
    float best;
    if (is_sampled) d->draws[p->row] = draw(p, scratch);
    else highest_scores(scores, d->draws + p->row, &best, size, 1);
}

// Returns whether memory ran out.
int sample(const Drawing *d) {
    Position tables = {&d->rows, &d->sequences, &d->sampling};
    return for_each_row((ByRow){sample_row, d, tables}, d->count, d->sampling.vocab_size);
}
