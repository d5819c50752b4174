// The twins of reference/drafting.py.
#pragma once
#include "scores.h"

typedef struct {
    Rows rows;
    Sequences sequences;
    Sampling sampling;
    const float *logits;         // [num_rows, stride]
    const int32_t *ids, *above;  // [maps, size] or null; and [num_rows] each row's own candidate
    Candidates candidates;
    int64_t num_rows, stride, size, maps, requests, num_candidates, first, count;
} Children;

static void add_children_of(const void *job, const Position *p, Scratch scratch) {
    const Children *c = job;
    const int64_t width = c->num_rows / c->requests, request = p->row / width;
    const int64_t cell = request * c->num_candidates + c->first + p->row % width * c->count;
    const int32_t *ids = c->ids ? c->ids + request % c->maps * c->size : NULL;
    const float *scores = c->logits + p->row * c->stride;
    const int is_sampled = c->sampling.temperature[p->slot] > 0;
    if (is_sampled || c->sampling.adjusted[p->slot]) {
        adjust(p, scores, ids, c->size, scratch.scores, scratch.ids);
        scores = scratch.scores;
    }
    if (is_sampled) add_noise(p, scores, ids, c->size, scratch.scores);

    int32_t *tokens = c->candidates.tokens + cell;
    float *chances = c->candidates.chances + cell;
    highest_scores(scores, tokens, chances, c->size, c->count);
    const float peak = chances[0], mass = tokens[0] < 0 ? 1 : mass_of(scores, c->size, peak);
    for (int64_t rank = 0; rank < c->count; rank++) {
        chances[rank] = tokens[rank] < 0 ? 0 : expf(chances[rank] - peak) / mass;
        if (ids && tokens[rank] >= 0) tokens[rank] = ids[tokens[rank]];
        c->candidates.parents[cell + rank] = c->above[p->row];
    }
}

// Returns whether memory ran out.
int add_children(const Children *c) {
    Position tables = {&c->rows, &c->sequences, &c->sampling};
    return for_each_row((ByRow){add_children_of, c, tables}, c->num_rows, c->size);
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
