// The two steps of drafting that would cost most in PyTorch.
#pragma once
#include "common.h"

// A NaN counts as impossible, and infinity as LARGEST_SCORE in scores.py. So do the lanes past `count`.
INLINE Floats load_scores(const float *from, int64_t count) {
    Floats x = load(from, count);
    for (int64_t lane = count; lane < LANES; lane++) x[lane] = -INFINITY;
    return where(x == INFINITY, splat(3e38f), larger(x, splat(-INFINITY)));
}

// The places of the `count` highest of scores [size], best first, and their softmax. Impossible ones get -1 and 0.
void best_tokens(const float *scores, int32_t *tokens, float *chances, int64_t size, int64_t count) {
    float *best = chances;
    for (int64_t rank = 0; rank < count; rank++) tokens[rank] = -1, best[rank] = -INFINITY;
    for (int64_t first = 0; first < size; first += 8 * LANES) {
        int64_t stop = MIN(first + 8 * LANES, size);
        Floats tops = splat(-INFINITY);
        for (int64_t at = first; at < stop; at += LANES) tops = larger(load_scores(scores + at, stop - at), tops);
        if (highest(tops) <= best[count - 1]) continue;
        for (int64_t at = first; at < stop; at++) {
            float score = scores[at] == INFINITY ? 3e38f : scores[at];
            if (!(score > best[count - 1])) continue;
            int64_t rank = count - 1;
            for (; rank && score > best[rank - 1]; rank--) best[rank] = best[rank - 1], tokens[rank] = tokens[rank - 1];
            best[rank] = score, tokens[rank] = at;
        }
    }
    float top = best[0];
    Floats sums = {0};
    for (int64_t at = 0; at < size; at += LANES) sums += decay(load_scores(scores + at, size - at) - top);
    for (int64_t rank = 0; rank < count; rank++)
        chances[rank] = tokens[rank] < 0 ? 0 : expf(best[rank] - top) / total(sums);
}

// As `Candidates` and `Trees` in tables.py.
typedef struct {
    const int32_t *tokens, *parents;
    const float *chances;
    int32_t *node_tokens, *node_parents, *node_depths;
    float *node_survivals, *node_chances;
} Ranking;

INLINE float clamped(float chance) { return chance > 0 ? MIN(chance, 1) : 0; }

// For each of `requests`, from `count` candidates to a tree of `width` nodes.
void rank_candidates(const Ranking *r, int64_t requests, int64_t count, int64_t width, int64_t max_depth,
                     int64_t max_nodes, int64_t vocab_size) {
    float survivals[1 + count];  // of the root, and then of each candidate; -1 once it has its node
    int32_t depths[1 + count], nodes[1 + count];
    for (int64_t request = 0; request < requests; request++) {
        const int32_t *tokens = r->tokens + request * count, *parents = r->parents + request * count;
        const float *chances = r->chances + request * count;
        survivals[0] = 1, depths[0] = 0;
        for (int64_t at = 0; at < count; at++) {
            int64_t above = (int64_t)parents[at] + 1;
            int is_sound = tokens[at] >= 0 && tokens[at] < vocab_size && above >= 0 && above <= at;
            is_sound = is_sound && survivals[above] >= 0 && depths[above] < max_depth;
            survivals[1 + at] = is_sound ? survivals[above] * clamped(chances[at]) : -1;
            depths[1 + at] = is_sound ? depths[above] + 1 : 0;
        }
        for (int64_t node = 0, cell = request * width; node < width; node++, cell++) {
            int64_t best = 0;  // the root goes first, and after it stands for none
            for (int64_t at = 1; at <= count && node < max_nodes; at++)
                if (survivals[at] > survivals[best] || (survivals[at] == survivals[best] && depths[at] < depths[best]))
                    best = at;
            r->node_tokens[cell] = best ? tokens[best - 1] : -1;
            r->node_parents[cell] = best ? nodes[parents[best - 1] + 1] : -1;
            r->node_depths[cell] = depths[best], r->node_survivals[cell] = survivals[best];
            r->node_chances[cell] = best ? clamped(chances[best - 1]) : 0;
            survivals[best] = -1, nodes[best] = best ? node : 0;
        }
    }
}
