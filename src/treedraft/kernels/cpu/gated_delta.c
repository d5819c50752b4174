// Gated DeltaNet, as reference/gated_delta.py defines it. A task keeps LANES rows of one head's state, a *block*, in
// the first-level cache, and takes all of a request's tokens through it. Sizes are whole vectors.
#pragma once
#include "common.h"

#define LARGEST_HEAD 256

typedef struct {
    float *matrices, *tails, *inputs, *records;  // as in `States`; for prompts, the last two are scratch
    const int32_t *indices, *snapshots;
    const int32_t *starts, *paths, *slots, *depths, *positions;  // of one part of a pass; prompts have no paths
    const float *projected, *logits, *taps, *rates, *dt_bias, *norm;
    float *out;  // [rows, value_heads, size]
    int64_t num_requests, num_states, num_records, num_pages, stride, logits_stride;
    int64_t key_heads, value_heads, size, channels, record_size;
    double eps;
} Delta;

// One value head's view of a record.
typedef struct {
    const float *query, *key;
    float *value, decay, beta;
} Token;

INLINE Token token_at(const Delta *d, int64_t row, int64_t head) {
    float *record = d->records + row * d->record_size, *gates = record + d->channels + head;
    const float *query = record + head / (d->value_heads / d->key_heads) * d->size;
    float *value = record + (2 * d->key_heads + head) * d->size;
    return (Token){query, query + d->key_heads * d->size, value, gates[0], gates[d->value_heads]};
}

INLINE Floats swish(Floats x) {
    Floats small = decay(where(x < 0.0f, x, -x));
    return x * where(x < 0.0f, small, splat(1)) / (1.0f + small);
}

// Whether a prompt's row holds the token so many places after that of another row.
INLINE int follows(const Delta *d, int64_t row, int64_t steps) {
    return row - steps >= d->starts[0] && row < d->starts[d->num_requests] &&
           d->slots[row - steps] == d->slots[row] && d->positions[row - steps] == d->positions[row] - steps;
}

INLINE float *tail_of(const Delta *d, int64_t state, int64_t position) {
    return d->tails + (state * CONV_TAPS + position % CONV_TAPS) * d->channels;
}

// The snapshot that needs this row, if it is one of the last `count` that the snapshot reads.
INLINE int64_t snapshot_of(const Delta *d, int64_t row, int64_t count) {
    int64_t position = d->positions[row], ahead = SNAPSHOT_AT - position % PAGE_SIZE;
    return ahead >= 0 && ahead < count ? d->snapshots[d->slots[row] * d->num_pages + position / PAGE_SIZE] : 0;
}

static void keep_tail(const Delta *d, int64_t row, const float *x) {
    int64_t snapshot = snapshot_of(d, row, CONV_TAPS), bytes = d->channels * sizeof *x;
    memcpy(tail_of(d, d->indices[d->slots[row]], d->positions[row]), x, bytes);
    if (snapshot) memcpy(tail_of(d, snapshot, d->positions[row]), x, bytes);
}

static void make_records(int64_t first, int64_t stop, void *job) {
    const Delta *d = job;
    for (int64_t row = d->starts[0] + first; row < d->starts[0] + stop; row++) {
        int64_t position = d->positions[row], depth = d->depths[row], count = MIN(position + 1, CONV_TAPS);
        const int32_t *path = d->paths ? d->paths + row * MAX_PATH + depth : 0;
        const float *window[CONV_TAPS];
        for (int64_t back = 0; back < count; back++)
            if (path ? back <= depth : follows(d, row, back))
                window[back] = d->projected + (row - (path ? path[0] - path[-back] : back)) * d->stride;
            else window[back] = tail_of(d, d->indices[d->slots[row]], position - back);

        float *record = d->records + row * d->record_size;
        for (int64_t head = 0; head * d->size < d->channels; head++) {
            int64_t start = head * d->size, end = start + d->size;
            Floats squares = {0};
            for (int64_t at = start; at < end; at += LANES) {
                Floats x = {0};
                for (int64_t back = 0; back < count; back++)
                    x = madd(load(window[back] + at, LANES), load(d->taps + back * d->channels + at, LANES), x);
                x = swish(x), squares = madd(x, x, squares);
                store(record + at, x, LANES);
            }
            float scale = 1 / sqrtf((total(squares) + 1e-6f) * (head < d->key_heads ? d->size : 1));
            for (int64_t at = start; at < end && head < 2 * d->key_heads; at += LANES)
                store(record + at, load(record + at, LANES) * scale, LANES);
        }
        const float *logits = d->logits + row * d->logits_stride;
        for (int64_t head = 0; head < d->value_heads; head++) {
            float a = logits[d->value_heads + head] + d->dt_bias[head];
            float exponent = d->rates[head] * (MAX(a, 0) + log1pf(expf(-fabsf(a))));
            record[d->channels + head] = exponent < -50 ? 0 : expf(exponent);  // a denormal state would be slow
            record[d->channels + d->value_heads + head] = 1 / (1 + expf(-logits[head]));
        }
        if (depth && path) memcpy(d->inputs + row * d->channels, window[0], d->channels * sizeof(float));
    }
}

// The products of a block's rows with a vector.
INLINE Floats block_times(const float *block, const float *vector, int64_t size) {
    Floats sums[LANES] = {0};
    for (int64_t at = 0; at < size; at += LANES) {
        Floats x = held(load(vector + at, LANES));
        UNROLLED for (int lane = 0; lane < LANES; lane++)
            sums[lane] = madd(load(block + lane * size + at, LANES), x, sums[lane]);
    }
    return totals(sums);
}

// `first` is the block's first row in its head.
INLINE void replay(float *to, const float *from, Token t, int64_t first, int64_t size) {
    for (int lane = 0; lane < LANES; lane++) {
        Floats update = splat(t.value[first + lane]);
        for (int64_t at = 0; at < size; at += LANES) {
            Floats decayed = load(from + lane * size + at, LANES) * t.decay;
            store(to + lane * size + at, madd(load(t.key + at, LANES), update, decayed), LANES);
        }
    }
}

static void take_token(const Delta *d, float *to, const float *from, int64_t row, int64_t head, int64_t first) {
    Token t = token_at(d, row, head);
    store(t.value + first, t.beta * (load(t.value + first, LANES) - t.decay * block_times(from, t.key, d->size)), LANES);
    replay(to, from, t, first, d->size);
    store(d->out + (row * d->value_heads + head) * d->size + first, block_times(to, t.query, d->size), LANES);
}

INLINE float *block_of(const Delta *d, int64_t state, int64_t head, int64_t first) {
    return d->matrices + ((state * d->value_heads + head) * d->size + first) * d->size;
}

INLINE void keep_snapshot(const Delta *d, int64_t row, const float *block, int64_t head, int64_t first) {
    int64_t snapshot = snapshot_of(d, row, 1);
    if (snapshot) memcpy(block_of(d, snapshot, head, first), block, LANES * d->size * sizeof *block);
}

static void recur_heads(int64_t first_task, int64_t stop_task, void *job) {
    const Delta *d = job;
    float branch[LANES * LARGEST_HEAD] __attribute__((aligned(64)));
    for (int64_t task = first_task; task < stop_task; task++) {
        int64_t request = task / d->value_heads, head = task % d->value_heads;
        int64_t start = d->starts[request], stop = d->starts[request + 1];
        if (start == stop || (!d->paths && follows(d, start, 1))) continue;
        while (!d->paths && follows(d, stop, 1)) stop++;  // attention may have cut the prompt into pages
        for (int64_t first = 0; first < d->size; first += LANES) {
            float *block = block_of(d, d->indices[d->slots[start]], head, first);
            for (int64_t row = start; row < stop; row++) {
                const int32_t *path = d->paths + row * MAX_PATH;
                int64_t depth = d->paths ? d->depths[row] : 0;
                if (!depth) {
                    if (!d->positions[row]) memset(block, 0, LANES * d->size * sizeof *block);
                    take_token(d, block, block, row, head, first);
                    keep_snapshot(d, row, block, head, first);
                    continue;
                }
                if (start + path[depth - 1] != row - 1)
                    for (int64_t at = 1; at < depth; at++)
                        replay(branch, at > 1 ? branch : block, token_at(d, start + path[at], head), first, d->size);
                take_token(d, branch, depth > 1 ? branch : block, row, head, first);
            }
        }
        for (int64_t row = start; row < stop; row++) {
            float *y = d->out + (row * d->value_heads + head) * d->size;
            const float *z = d->projected + row * d->stride + d->channels + head * d->size;
            normalise(y, y, d->norm, d->size, d->eps);
            for (int64_t at = 0; at < d->size; at += LANES)
                store(y + at, load(y + at, LANES) * swish(load(z + at, LANES)), LANES);
        }
    }
}

void gated_delta(Delta *d) {
    int64_t first = d->starts[0], stop = d->starts[d->num_requests];
    in_parallel(make_records, d, stop - first, CONV_TAPS * d->channels);
    for (int64_t row = first; row < stop; row++)
        if (d->paths ? !d->depths[row] : !follows(d, row + CONV_TAPS, CONV_TAPS) || snapshot_of(d, row, CONV_TAPS))
            keep_tail(d, row, d->projected + row * d->stride);
    in_parallel_unevenly(recur_heads, d, d->num_requests * d->value_heads, d->size * d->size);
}

typedef struct {
    const Delta *layers;
    const int32_t *nodes, *counts;  // as in `Accepted`
} Commit;

static void commit_layers(int64_t first_task, int64_t stop_task, void *job) {
    const Commit *c = job;
    for (int64_t task = first_task; task < stop_task; task++) {
        Delta layer = *c->layers, *d = &layer;
        int64_t request = task % d->num_requests, index = task / d->num_requests;
        int64_t start = d->starts[request], count = c->counts[request];
        const int32_t *nodes = c->nodes + request * MAX_PATH;
        if (count < 2) continue;
        d->matrices = block_of(d, index * d->num_states, 0, 0), d->tails = tail_of(d, index * d->num_states, 0);
        d->inputs += index * d->num_records * d->channels, d->records += index * d->num_records * d->record_size;
        for (int64_t at = 1; at < count; at++)
            keep_tail(d, start + nodes[at], d->inputs + (start + nodes[at]) * d->channels);
        for (int64_t head = 0; head < d->value_heads; head++)
            for (int64_t first = 0; first < d->size; first += LANES) {
                float *block = block_of(d, d->indices[d->slots[start]], head, first);
                for (int64_t at = 1; at < count; at++) {
                    replay(block, block, token_at(d, start + nodes[at], head), first, d->size);
                    keep_snapshot(d, start + nodes[at], block, head, first);
                }
            }
    }
}

void commit_states(const Delta *layers, const int32_t *nodes, const int32_t *counts, int64_t num_layers) {
    int64_t size = layers->value_heads * layers->size * layers->size;
    in_parallel_unevenly(commit_layers, &(Commit){layers, nodes, counts}, num_layers * layers->num_requests, size);
}
