// Decoder layers and the output layer. Sums are fp32; `binding.py` mirrors the structs.
#include "attention.h"
#include "shortlist.h"

enum { SILU, GELU_TANH };

// A norm or a gate that a model lacks has no weights.
typedef struct {
    Matrix query, key, value, output, gate, up, down;
    Norm attention_norm, mlp_norm, query_norm, key_norm, after_attention, after_mlp;
    float scaling, branch_scale;  // of the attention scores, and of what joins the hidden states
    int number, width, window, activation;
    int table;        // of the rotary tables; -1 for none
    int is_fp16;      // the KV is; else it is bf16
    int is_parallel;  // the MLP reads the layer's input, and not the attention's result
} Layer;

typedef struct {
    const Layer *layers;
    const int64_t *positions, *capacities;
    bf16 *const *caches;     // each row's: [layers, key or value, heads, capacity, width]
    const float *cos, *sin;  // [tables, count, pairs]
    float *hidden;           // [count, inputs], updated in place
    float *packed, *first, *second, *third;  // scratch, each for `count` of the widest rows
    bf16 *copies;                            // if given, a cache with a place for each row
    float *queries, *states;                 // of the last `watched` rows, after each layer
    int start, stop, depth, count, watched, pairs, threads;  // it runs layers `start` to `stop`
    int rough;  // so many of the first rows, none of them watched, may be computed in 8 bits
} Rows;

static void position_heads(const Layer *layer, const Rows *rows, long row, float *heads, int size,
                           const Norm *norm) {
    long table = ((long)layer->table * rows->count + row) * rows->pairs;
    for (float *head = heads + row * size; head < heads + (row + 1) * size; head += layer->width) {
        if (norm->weight) normalise(norm, head, layer->width, head);
        if (layer->table >= 0) rotate(head, rows->pairs, rows->cos + table, rows->sin + table);
    }
}

INLINE bf16 *layer_of(const Layer *layer, bf16 *cache, long capacity) {
    return cache + 2 * capacity * layer->number * layer->key.outputs;
}

static void write_kv(const Layer *layer, const Rows *rows, long row, bf16 *cache, long capacity,
                     long position) {
    int width = layer->width, size = layer->key.outputs;
    bf16 *kv = layer_of(layer, cache, capacity);
    for (int plane = 0; plane < 2 * size / width; plane++) {
        long part = plane * width / size, head = plane * width % size;
        const float *from = rows->second + (part * rows->count + row) * size + head;
        for (int at = 0; at < width; at += LANES)
            store_kv(layer->is_fp16, kv + (plane * capacity + position) * width + at,
                     load(from + at));
    }
}

// Of rows that share a cache. No barrier follows.
static void attend_rows(Thread *thread, const Layer *layer, const Rows *rows, int start, int stop) {
    const bf16 *kv = layer_of(layer, rows->caches[start], rows->capacities[start]);
    int width = layer->width, heads = layer->key.outputs / width;
    int group = layer->query.outputs / layer->key.outputs, queries = (stop - start) * group;
    int tiles = (queries + TILE_QUERIES - 1) / TILE_QUERIES;
    long plane = rows->capacities[start] * width;
    TAKE(task, heads * tiles) {
        // The latest rows see the most keys, so they go first.
        int head = task / tiles, first = (tiles - 1 - task % tiles) * TILE_QUERIES;
        Tile tile = {.keys = kv + head * plane,
                     .values = kv + (heads + head) * plane,
                     .width = width,
                     .window = layer->window,
                     .is_fp16 = layer->is_fp16,
                     .scaling = layer->scaling,
                     .count = MIN(TILE_QUERIES, queries - first)};
        for (int query = 0; query < tile.count; query++) {
            long row = start + (first + query) / group,
                 own = head * group + (first + query) % group;
            tile.queries[query] = rows->first + row * layer->query.outputs + own * width;
            tile.positions[query] = rows->positions[row];
        }
        attend(&tile);
    }
}

// Leaves the attention of the rows from `wanted` on in `rows->first`.
static void self_attend(Thread *thread, const Layer *layer, const Rows *rows, int wanted) {
    long count = rows->count, size = layer->query.outputs;
    Inputs inputs = {rows->packed, count, rows->rough};
    pack_rows(thread, &layer->query, &layer->attention_norm, rows->hidden, inputs);
    multiply(thread, &layer->query, inputs, rows->first, 0);
    multiply(thread, &layer->key, inputs, rows->second, 0);
    multiply(thread, &layer->value, inputs, rows->second + count * layer->key.outputs, 0);
    barrier(thread);
    // Where a cache's positions go back, another text begins, and overwrites the one before it.
    // Rough rows are the exception: they were taken out from among the others.
    for (int start = 0, stop = 1; start < count; start = stop++) {
        while (stop < count &&
               (rows->caches[stop] != rows->caches[stop - 1] || stop == rows->rough ||
                rows->positions[stop] > rows->positions[stop - 1]))
            stop++;
        SHARE(offset, stop - start) {
            long row = start + offset, place = row - (count - rows->watched);
            position_heads(layer, rows, row, rows->first, size, &layer->query_norm);
            position_heads(layer, rows, row, rows->second, layer->key.outputs, &layer->key_norm);
            write_kv(layer, rows, row, rows->caches[row], rows->capacities[row],
                     rows->positions[row]);
            if (rows->copies) write_kv(layer, rows, row, rows->copies, count, row);
            if (place >= 0)
                memcpy(rows->queries + (layer->number * rows->watched + place) * size,
                       rows->first + row * size, size * sizeof(float));
        }
        barrier(thread);
        for (int first = MAX(start, wanted), next = first + 1; first < stop; first = next++) {
            while (next < stop && next != rows->rough && rows->caches[next] == rows->caches[first])
                next++;
            attend_rows(thread, layer, rows, first, next);
        }
        barrier(thread);
    }
}

// Both are the input times a sigmoid.
INLINE vec activate(int activation, vec x) {
    vec inner =
        activation == SILU ? x : x * multiply_add(x * x, splat(0.07135482f), splat(1.5957691f));
    return x / (1 + exponential(-inner));
}

// Adds `rows->third` to the hidden states, through a norm if there is one.
static void add_branch(Thread *thread, const Layer *layer, const Norm *norm, const Rows *rows,
                       float *hidden, int count) {
    int size = layer->query.inputs;
    SHARE(row, count) {
        float *branch = rows->third + row * size, *to = hidden + row * size;
        if (norm->weight) normalise(norm, branch, size, branch);
        for (int at = 0; at < size; at += LANES)
            store(to + at, load(to + at) + load(branch + at) * layer->branch_scale);
    }
    barrier(thread);
}

// Adds the product of the packed rows to the hidden states.
static void project(Thread *thread, const Layer *layer, const Matrix *matrix, const Norm *norm,
                    const Rows *rows, float *hidden, Inputs inputs) {
    int is_direct = !norm->weight && layer->branch_scale == 1;
    multiply(thread, matrix, inputs, is_direct ? hidden : rows->third, is_direct);
    barrier(thread);
    if (!is_direct) add_branch(thread, layer, norm, rows, hidden, inputs.count);
}

static void feed_forward(Thread *thread, const Layer *layer, const Rows *rows, float *hidden,
                         Inputs inputs) {
    int size = layer->up.outputs, is_gated = layer->gate.outputs > 0;
    pack_rows(thread, &layer->up, &layer->mlp_norm, hidden, inputs);
    multiply(thread, is_gated ? &layer->gate : &layer->up, inputs, rows->first, 0);
    if (is_gated) multiply(thread, &layer->up, inputs, rows->second, 0);
    barrier(thread);
    SHARE(row, inputs.count) {
        float *values = rows->first + row * size, *ups = rows->second + row * size;
        for (int at = 0; at < size; at += LANES)
            store(values + at, activate(layer->activation, load(values + at)) *
                                   (is_gated ? load(ups + at) : splat(1)));
        pack(&layer->down, values, inputs, row);
    }
    barrier(thread);
    project(thread, layer, &layer->down, &layer->after_mlp, rows, hidden, inputs);
}

static void run_layer(Thread *thread, const Layer *layer, const Rows *rows) {
    // Of the last layer, rows that are not scored need only their KV.
    int count = layer->number + 1 == rows->depth ? rows->watched : rows->count;
    long wanted = rows->count - count, size = layer->query.inputs;
    float *hidden = rows->hidden + wanted * size;
    self_attend(thread, layer, rows, wanted);
    if (!count) return;
    Inputs inputs = {rows->packed, count, wanted ? 0 : rows->rough};
    pack_rows(thread, &layer->output, NULL, rows->first + wanted * layer->query.outputs, inputs);
    if (layer->is_parallel) {
        multiply(thread, &layer->output, inputs, rows->third, 0);
        barrier(thread);
    } else {
        project(thread, layer, &layer->output, &layer->after_attention, rows, hidden, inputs);
    }
    feed_forward(thread, layer, rows, hidden, inputs);
    if (layer->is_parallel) add_branch(thread, layer, &layer->after_attention, rows, hidden, count);
    SHARE(row, rows->watched)
        memcpy(rows->states + (layer->number * rows->watched + row) * size,
               hidden + (count - rows->watched + row) * size, size * sizeof(float));
}

static void layers_share(Thread *thread, const void *job) {
    const Rows *rows = job;
    for (int number = rows->start; number < rows->stop; number++)
        run_layer(thread, &rows->layers[number], rows);
}

void run_layers(const Rows *rows) { in_parallel(layers_share, rows, rows->threads); }

typedef struct {
    Matrix matrix;
    Norm norm;
    const float *values;
    float *packed, *out;
    int count, threads, rough;
    const Matrix *coarse;  // if given, it scores all outputs but the best few
} Product;

static void product_share(Thread *thread, const void *shared) {
    const Product *job = shared;
    Inputs inputs = {job->packed, job->count, job->rough};
    const Matrix *matrix = job->coarse ? job->coarse : &job->matrix;
    pack_rows(thread, matrix, &job->norm, job->values, inputs);
    multiply(thread, matrix, inputs, job->out, 0);
    if (!job->coarse) return;
    barrier(thread);
    _Alignas(64) float packed[16 * (matrix->inputs / 2 + 16)];
    SHARE(row, job->count)
        rescore(&job->matrix, &job->norm, job->values + row * matrix->inputs, packed,
                job->out + row * matrix->outputs);
}

void run_linear(const Product *job) { in_parallel(product_share, job, job->threads); }
