// The twins of reference/drafting.py, and the greedy draw.
#pragma once
#include "tables.h"

// A NaN counts as impossible, and infinity as LARGEST_SCORE in scores.py. So do the lanes past `count`.
INLINE Floats load_scores(const float *from, int64_t count) {
    Floats x = load(from, count);
    for (int64_t lane = count; lane < LANES; lane++) x[lane] = -INFINITY;
    return where(x == INFINITY, splat(3e38f), larger(x, splat(-INFINITY)));
}

// The places of the `count` highest of scores [size], best first, and those scores. Impossible ones get -1.
static void highest_scores(const float *scores, int32_t *tokens, float *best, int64_t size, int64_t count) {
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
}

// The same places, and their softmax.
static void best_tokens(const float *scores, int32_t *tokens, float *chances, int64_t size, int64_t count) {
    highest_scores(scores, tokens, chances, size, count);
    float top = chances[0];
    Floats sums = {0};
    for (int64_t at = 0; at < size; at += LANES) sums += decay(load_scores(scores + at, size - at) - top);
    for (int64_t rank = 0; rank < count; rank++)
        chances[rank] = tokens[rank] < 0 ? 0 : expf(chances[rank] - top) / total(sums);
}

typedef struct {
    const float *scores;         // [rows, stride]
    const int32_t *ids, *above;  // [maps, size] or null; and [rows] each row's own candidate
    Candidates candidates;
    int64_t rows, stride, size, maps, requests, num_candidates, first, count;
} Children;

void add_children(const Children *c) {
    for (int64_t row = 0, width = c->rows / c->requests; row < c->rows; row++) {
        int64_t request = row / width, cell = request * c->num_candidates + c->first + row % width * c->count;
        int32_t *tokens = c->candidates.tokens + cell;
        best_tokens(c->scores + row * c->stride, tokens, c->candidates.chances + cell, c->size, c->count);
        for (int64_t rank = 0; rank < c->count; rank++) {
            if (c->ids && tokens[rank] >= 0) tokens[rank] = c->ids[request % c->maps * c->size + tokens[rank]];
            c->candidates.parents[cell + rank] = c->above[row];
        }
    }
}

typedef struct {
    Rows rows;
    int32_t *candidates;
    float *survivals;
} Frontier;

typedef struct {
    Frontier above, below;
    Candidates candidates;
    Sequences sequences;
    const int32_t *picks;  // [chosen], or null for the best
    int64_t requests, width, chosen, num_candidates, first, count, offset;
} Growing;

void next_frontier(const Growing *g) {
    const Rows *above = &g->above.rows, *below = &g->below.rows;
    const int64_t children = g->width * g->count;
    float survivals[children];
    char is_taken[children];
    below->starts[0] = 0;
    for (int64_t request = 0, row = 0; request < g->requests; below->starts[++request] = row) {
        int64_t cell = request * g->num_candidates + g->first, top = request * g->width;
        for (int64_t at = 0; at < children; at++)
            survivals[at] = g->above.survivals[top + at / g->count] * g->candidates.chances[cell + at];
        memset(is_taken, 0, children);
        for (int64_t index = 0; index < g->chosen; index++, row++) {
            int64_t pick = g->picks ? g->picks[index] : -1, offset = g->offset + index;
            for (int64_t at = 0; at < children && !g->picks; at++)
                if (!is_taken[at] && (pick < 0 || survivals[at] > survivals[pick])) pick = at;
            int64_t parent = top + pick / g->count, slot = above->slots[parent], prefix = above->prefixes[parent];
            int32_t token = MAX(g->candidates.tokens[cell + pick], 0);
            g->sequences.tokens[slot * g->sequences.width + prefix + offset] = token;
            set_row(below, row, &g->sequences, slot, prefix, offset, above->depths[parent] + 1, parent);
            set_path(below, row, above->paths + parent * MAX_PATH, offset);
            g->below.candidates[row] = g->first + pick, g->below.survivals[row] = survivals[pick], is_taken[pick] = 1;
        }
    }
}

typedef struct {
    Sequences sequences;
    const int32_t *slots, *firsts;  // null `firsts` are the slots' lengths
    Rows rows;
    int64_t requests, width;
} Chains;

// As in reference/rows.py.
void chain_rows(const Chains *c) {
    c->rows.starts[0] = 0;
    for (int64_t request = 0, row = 0; request < c->requests; c->rows.starts[++request] = row)
        for (int64_t depth = 0, slot = c->slots[request]; depth < c->width; depth++, row++) {
            int32_t first = c->firsts ? c->firsts[request] : c->sequences.lengths[slot];
            set_row(&c->rows, row, &c->sequences, slot, first, depth, depth, depth ? row - 1 : -1);
            for (int step = 0; step < MAX_PATH; step++) c->rows.paths[row * MAX_PATH + step] = step;
        }
}

typedef struct {
    const float *logits;  // [rows, size]
    int32_t *draws;
    int64_t rows, size;
} Greedy;

static void draw_rows(int64_t first, int64_t stop, void *job) {
    const Greedy *g = job;
    float best;
    for (int64_t row = first; row < stop; row++)
        highest_scores(g->logits + row * g->size, g->draws + row, &best, g->size, 1);
}

void draw_greedily(Greedy *g) { in_parallel(draw_rows, g, g->rows, g->size); }
