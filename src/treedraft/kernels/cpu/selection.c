// From candidates to rows: the twins of selection.py, merging.py and budget.py in reference/.
#pragma once
#include "tables.h"

typedef struct {
    Candidates from;
    Trees to;
    int64_t requests, count, width, max_depth, max_nodes, vocab_size;
} Ranking;

INLINE float clamped(float chance) { return chance > 0 ? MIN(chance, 1) : 0; }

// For each of `requests`, from `count` candidates to a tree of `width` nodes.
void rank_candidates(const Ranking *r) {
    const int64_t count = r->count;
    float survivals[1 + count];  // of the root, and then of each candidate; -1 once it has its node
    int32_t depths[1 + count], nodes[1 + count];
    for (int64_t request = 0; request < r->requests; request++) {
        const int32_t *tokens = r->from.tokens + request * count, *parents = r->from.parents + request * count;
        const float *chances = r->from.chances + request * count;
        survivals[0] = 1, depths[0] = 0;
        for (int64_t at = 0; at < count; at++) {
            int64_t above = (int64_t)parents[at] + 1;
            int is_sound = tokens[at] >= 0 && tokens[at] < r->vocab_size && above >= 0 && above <= at;
            is_sound = is_sound && survivals[above] >= 0 && depths[above] < r->max_depth;
            survivals[1 + at] = is_sound ? survivals[above] * clamped(chances[at]) : -1;
            depths[1 + at] = is_sound ? depths[above] + 1 : 0;
        }
        for (int64_t node = 0, cell = request * r->width; node < r->width; node++, cell++) {
            int64_t best = 0;  // the root goes first, and after it stands for none
            for (int64_t at = 1; at <= count && node < r->max_nodes; at++)
                if (survivals[at] > survivals[best] || (survivals[at] == survivals[best] && depths[at] < depths[best]))
                    best = at;
            r->to.tokens[cell] = best ? tokens[best - 1] : -1;
            r->to.parents[cell] = best ? nodes[parents[best - 1] + 1] : -1;
            r->to.depths[cell] = depths[best], r->to.survivals[cell] = survivals[best];
            r->to.chances[cell] = best ? clamped(chances[best - 1]) : 0;
            survivals[best] = -1, nodes[best] = best ? node : 0;
        }
    }
}

typedef struct {
    Trees trees;
    const int32_t *active, *bins;
    const float *curves;  // or null
    int32_t *cells;
    int64_t requests, sources, stride, width;
} Merging;

static float calibrated(const float *curve, float chance, int depth) {
    chance = MIN(MAX(chance, (float)SUREST), (float)(1 - SUREST));
    float odds = logf(chance / (1 - chance)), sum = curve[CURVE_SLOPES - 1 + MIN(MAX(depth, 1), CURVE_DEPTHS)];
    sum += curve[0] * MIN(odds, 0) + curve[1] * MIN(MAX(odds, 0), KNEE) + curve[2] * MAX(odds - KNEE, 0);
    return 1 / (1 + expf(-sum));
}

void merge_trees(const Merging *m) {
    const int64_t width = m->width, size = m->sources * width, apart = m->requests * size;
    memset(m->cells, -1, apart * sizeof *m->cells);
    memset(m->cells + apart, 0, 5 * apart * sizeof *m->cells);
    for (int64_t request = 0; request < m->requests; request++) {
        int32_t *tokens = m->cells + request * size, *parents = tokens + apart;
        int32_t *depths = tokens + 4 * apart, *sources = tokens + 5 * apart, places[width];
        float *chances = (float *)(tokens + 2 * apart), *raw = (float *)(tokens + 3 * apart);
        for (int64_t source = 0; source < m->sources; source++) {
            if (!(m->active[request] >> source & 1)) continue;
            places[0] = -1;  // of each node among the merged ones
            for (int64_t node = 0, cell = (source * m->stride + request) * width; node < width; node++, cell++) {
                int32_t token = m->trees.tokens[cell], own = source * width + node, at = 0;
                if (token < 0) continue;
                int32_t parent = places[m->trees.parents[cell]];
                while (at < own && (tokens[at] != token || parents[at] != parent)) at++;
                places[node] = at, tokens[at] = token, parents[at] = parent, depths[at] = m->trees.depths[cell];
                sources[at] |= 1 << source;
                chances[at] = MAX(chances[at], m->trees.chances[cell]);  // for now, this source's highest
            }
            for (int64_t at = 0; at < size; at++) raw[at] += chances[at] * (1 - raw[at]), chances[at] = 0;
        }
        for (int64_t at = 0; at < size; at++) {
            if (tokens[at] < 0) continue;
            int64_t curve = ((m->bins[request] << m->sources) + sources[at]) * (CURVE_SLOPES + CURVE_DEPTHS);
            chances[at] = m->curves ? calibrated(m->curves + curve, raw[at], depths[at]) : raw[at];
        }
    }
}

typedef struct {
    Trees trees;
    const int32_t *max_nodes;
    int32_t *starts;
    int64_t requests, width, budget, min_len, max_len;
} Budget;

typedef struct {
    float survival;
    int32_t depth, request;
} Entrant;

static int by_survival(const void *first, const void *second) {
    const Entrant *a = first, *b = second;
    if (a->survival != b->survival) return a->survival > b->survival ? -1 : 1;
    return a->depth != b->depth ? a->depth - b->depth : a->request - b->request;
}

// Returns whether memory ran out.
int split_budget(const Budget *b, double min_survival) {
    Entrant *entrants = malloc(sizeof(Entrant) * (1 + b->requests * b->width));
    if (!entrants) return 1;
    int64_t count = 0;
    for (int64_t request = 0; request < b->requests && b->budget > 0; request++)
        for (int64_t node = 1; node < MIN(b->width, b->max_nodes[request]) && node <= b->max_len; node++) {
            Entrant each = {b->trees.survivals[request * b->width + node], b->trees.depths[request * b->width + node]};
            if (each.survival >= 0 && each.survival >= (float)min_survival)
                each.request = request, entrants[count++] = each;
        }
    if (count > b->budget) qsort(entrants, count, sizeof(Entrant), by_survival);
    int32_t *wins = b->starts + 1;  // until each has been read
    memset(b->starts, 0, (1 + b->requests) * sizeof *wins);
    for (int64_t at = 0; at < MIN(count, b->budget); at++) wins[entrants[at].request]++;
    free(entrants);
    for (int64_t request = 0; request < b->requests; request++) {
        int64_t fitting = 0, wanted = MIN(MAX(b->min_len + wins[request], 1), b->max_len);
        for (int64_t node = 0; node < MIN(b->width, b->max_nodes[request]); node++)
            fitting += b->trees.survivals[request * b->width + node] >= 0;
        b->starts[request + 1] = b->starts[request] + MIN(wanted, fitting);
    }
    return 0;
}

typedef struct {
    Trees trees;
    const int32_t *slots;
    Sequences sequences;
    Rows rows;
    int64_t requests, width, num_rows;
} Flattening;

void flatten_trees(const Flattening *f) {
    const Rows *r = &f->rows;
    const Sequences *s = &f->sequences;
    for (int64_t request = 0; request < f->requests; request++) {
        int64_t start = r->starts[request], slot = f->slots[request], prefix = s->lengths[slot];
        for (int64_t node = 0, cell = request * f->width; start + node < r->starts[request + 1]; node++, cell++) {
            int32_t parent = f->trees.parents[cell] < 0 ? -1 : start + f->trees.parents[cell];
            if (node) s->tokens[slot * s->width + prefix + node] = f->trees.tokens[cell];
            set_row(r, start + node, s, slot, prefix, node, f->trees.depths[cell], parent);
            set_path(r, start + node, parent < 0 ? 0 : r->paths + parent * MAX_PATH, node);
        }
    }
    for (int64_t row = r->starts[f->requests]; row < f->num_rows; row++) {
        r->tokens[row] = r->slots[row] = r->prefixes[row] = r->depths[row] = 0;
        r->positions[row] = r->addresses[row] = r->parents[row] = 0;
        set_path(r, row, 0, 0);
    }
}
