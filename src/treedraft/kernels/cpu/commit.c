// The twins of reference/commit.py.
#pragma once
#include "tables.h"

typedef struct {
    const int32_t *tokens, *parents, *starts, *draws;
    Accepted accepted;
    int64_t requests;
} Accepting;

void accept_paths(const Accepting *a) {
    for (int64_t request = 0; request < a->requests; request++) {
        int32_t *nodes = memset(a->accepted.nodes + request * MAX_PATH, 0, MAX_PATH * sizeof *nodes);
        int32_t start = a->starts[request], stop = a->starts[request + 1], count = stop > start;
        for (int32_t row = start + 1, last = start; row < stop && count < MAX_PATH; row++)
            if (a->parents[row] == last && a->tokens[row] == a->draws[last]) nodes[count++] = (last = row) - start;
        a->accepted.counts[request] = count;
    }
}

typedef struct {
    const int32_t *draws;
    Accepted accepted;
    Rows rows;
    Sequences sequences;
    const int32_t *adjusted, *logprobs;                        // of `Sampling`
    int32_t *marks, *report, *addresses, *wanted, *last_rows;  // likewise, and then `Committed`
    int64_t requests, num_rows, vocab_size, one_output;
} Committing;

void commit_paths(const Committing *c) {
    const Rows *r = &c->rows;
    const Sequences *s = &c->sequences;
    for (int64_t row = 0; row < c->num_rows; row++) c->addresses[row] = 0, c->wanted[row] = -1;
    for (int64_t request = 0, size = 2 + 3 * MAX_PATH; request < c->requests; request++) {
        int32_t *report = memset(c->report + request * size, 0, size * sizeof *report), *lists = report + 2;
        int64_t start = r->starts[request], stop = r->starts[request + 1], count = c->accepted.counts[request];
        c->last_rows[request] = 0;
        if (start == stop) continue;
        int64_t slot = r->slots[start], prefix = r->prefixes[start];
        for (int64_t step = 0; step < count; step++) {
            int32_t row = start + c->accepted.nodes[request * MAX_PATH + step], token = MAX(c->draws[row], 0);
            s->tokens[slot * s->width + prefix + 1 + step] = token;
            if (c->adjusted[slot]) c->marks[slot * c->vocab_size + token] += c->one_output;
            c->addresses[row] = r->addresses[start + step], c->wanted[row] = c->logprobs[slot];
            lists[step] = c->draws[row], lists[MAX_PATH + step] = c->last_rows[request] = row;
        }
        s->lengths[slot] = MIN(prefix + count, s->ends[slot] - 1);
        report[0] = count, report[1] = stop - start;
        for (int64_t row = start; row < stop; row++) lists[2 * MAX_PATH + r->depths[row]]++;
    }
}

typedef struct {
    Accepted accepted;
    const int32_t *starts, *addresses;
    char *cache;  // [heads of all layers, num_addresses, cell_bytes]
    int64_t requests, heads, num_addresses, cell_bytes;
} Compacting;

// A path's nodes lie at or after their new places, so in this order none is overwritten before it has moved.
void compact_kv(const Compacting *c) {
    for (int64_t request = 0; request < c->requests; request++)
        for (int64_t step = 1; step < c->accepted.counts[request]; step++) {
            const int32_t *addresses = c->addresses + c->starts[request];
            int64_t from = addresses[c->accepted.nodes[request * MAX_PATH + step]], to = addresses[step];
            for (int64_t head = 0, size = c->cell_bytes; head < c->heads && from != to; head++) {
                char *cells = c->cache + head * c->num_addresses * size;
                memcpy(cells + to * size, cells + from * size, size);
            }
        }
}
