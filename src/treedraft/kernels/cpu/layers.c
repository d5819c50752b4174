// `LlamaLayer`s as calls of the other kernels, and so with their bits. From Python, those calls would take a third of a
// small model's pass.
#include "attention.c"
#include "linear.c"
#include "norm.c"
#include "rope.c"

// As `_Layer` in layers.py.
typedef struct {
    Weight qkv, output, gate_up, down;
    const float *input_norm, *mlp_norm, *query_gains, *key_gains;  // the last two may be null
} Layer;

// Takes the residual stream y [rows, size] through `count` layers of one shape, each with a pass and a cache of its
// own. The stream that enters a layer is copied to its place in `kept`, unless that is null. In the last, all but the
// first `onward` rows only store their keys. Returns whether memory ran out.
int run_layers(const Layer *l, const Pass **passes, float **kept, float *cache, const float *turns,
               const int32_t *addresses, float *y, int64_t count, int64_t rows, int64_t onward, int64_t num_addresses,
               double eps) {
    int64_t size = l->qkv.inputs, narrow = MAX(size, l->output.inputs), wide = MAX(l->qkv.outputs, l->down.inputs);
    float *x = malloc(sizeof(float) * (1 + rows * (narrow + wide)));  // the normalised stream, or queries
    if (!x) return 1;
    float *inner = x + rows * narrow;  // heads, attended values, or the MLP's activations
    const Activation swiglu = {.slope = 1};
    for (; count; count--, l++, kept++) {
        const Pass *p = *passes++;
        if (*kept) memcpy(*kept, y, sizeof(float) * rows * size);
        rms_norm(y, l->input_norm, 0, 0, x, rows, size, eps);
        if (multiply(&l->qkv, x, 0, inner, rows, 0)) break;
        rotate_and_store(inner, turns, l->query_gains, l->key_gains, addresses, cache, x, rows, p->kv_heads * p->group,
                         p->kv_heads, p->key_size, num_addresses, eps, 0);
        if (count == 1) rows = onward;
        attend(p, x, cache, 0, inner, rows, num_addresses, CELLS_FLOAT32);
        if (multiply(&l->output, inner, y, y, rows, 0)) break;
        rms_norm(y, l->mlp_norm, 0, 0, x, rows, size, eps);
        if (multiply(&l->gate_up, x, 0, inner, rows, &swiglu) || multiply(&l->down, inner, y, y, rows, 0)) break;
        cache += p->kv_heads * num_addresses * p->width;
    }
    free(x);
    return count > 0;
}
