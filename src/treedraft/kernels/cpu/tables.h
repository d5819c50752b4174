// As in tables.py. A function that takes a struct gets its fields from `words` in library.py.
#pragma once
#include <stdlib.h>

#include "common.h"

typedef struct {
    int32_t *tokens, *pages, *lengths, *ends;
    int64_t width;
} Sequences;

typedef struct {
    int64_t *seeds;
    float *temperature, *top_p, *log_min_p, *presence, *frequency, *repetition;
    int32_t *top_k, *first_stop, *logprobs, *processed, *adjusted, *constrained, *marks;
    float *bias;
    int32_t *allowed;
    int64_t vocab_size;
} Sampling;

typedef struct { int32_t *tokens, *slots, *prefixes, *depths, *positions, *addresses, *parents, *starts, *paths; } Rows;

typedef struct {
    int32_t *tokens, *parents;
    float *chances;
} Candidates;

typedef struct {
    int32_t *tokens, *parents, *depths;
    float *survivals, *chances;
} Trees;

typedef struct { int32_t *nodes, *counts; } Accepted;

// Fills all of a row but its path. Its token is the one `offset` places past its prefix, where its keys go too.
static void set_row(const Rows *rows, int64_t row, const Sequences *s, int64_t slot, int32_t prefix, int32_t offset,
                    int32_t depth, int32_t parent) {
    int64_t place = slot * s->width + prefix + offset;
    rows->tokens[row] = s->tokens[place], rows->slots[row] = slot, rows->prefixes[row] = prefix;
    rows->depths[row] = depth, rows->positions[row] = prefix + depth, rows->parents[row] = parent;
    rows->addresses[row] = s->pages[place / PAGE_SIZE] * PAGE_SIZE + place % PAGE_SIZE;
}

// Gives a row its parent's path, or null for a root's, and then its own offset.
static void set_path(const Rows *rows, int64_t row, const int32_t *above, int32_t offset) {
    int32_t *path = rows->paths + row * MAX_PATH;
    for (int step = 0; step < MAX_PATH; step++) path[step] = above ? above[step] : 0;
    path[rows->depths[row]] = offset;
}
