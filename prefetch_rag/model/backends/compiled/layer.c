// A Llama-style decoder layer and its head. Sums are fp32; `binding.py` mirrors the structs.
#include "attention.h"
#include "linear.h"

typedef struct {
    Matrix query, key, value, output, gate, up, down;
    const float *attention_norm, *mlp_norm, *query_norm, *key_norm;
    float epsilon, scaling;
    int number, width, window, is_rotary;
} Layer;

typedef struct {
    const int64_t *positions, *capacities;
    bf16 *const *caches;             // each row's: [layers, key or value, heads, capacity, width]
    const float *cos, *sin;          // [count, width]
    float *hidden;                   // [count, inputs], updated in place
    float *packed, *first, *second;  // scratch, each with room for `count` of the widest rows
    int count, watched, threads;
} Rows;

static void normalise(const float *values, const float *weight, float epsilon, int count,
                      float *out) {
    vec squares = splat(0);
    for (int at = 0; at < count; at += LANES)
        squares = multiply_add(load(values + at), load(values + at), squares);
    float scale = 1 / sqrtf(total(squares) / count + epsilon);
    for (int at = 0; at < count; at += LANES)
        store(out + at, load(values + at) * scale * load(weight + at));
}

static void pack_rows(const Matrix *matrix, const float *values, int count, const float *norm,
                      float epsilon, float *packed) {
    float normal[matrix->inputs];
#pragma omp for
    for (long row = 0; row < count; row++) {
        const float *from = values + row * matrix->inputs;
        if (norm) normalise(from, norm, epsilon, matrix->inputs, normal);
        pack(matrix, norm ? normal : from, packed, row);
    }
}

static void position_heads(const Layer *layer, const Rows *rows, long row, float *heads, int size,
                           const float *norm) {
    int width = layer->width;
    for (float *head = heads + row * size; head < heads + (row + 1) * size; head += width) {
        if (norm) normalise(head, norm, layer->epsilon, width, head);
        if (layer->is_rotary) rotate(head, width, rows->cos + row * width, rows->sin + row * width);
    }
}

// `kv` is [key or value, heads, capacity, width].
static void write_kv(const Layer *layer, const Rows *rows, long row, bf16 *kv, long capacity,
                     long position) {
    int width = layer->width, size = layer->key.outputs;
    for (int plane = 0; plane < 2 * size / width; plane++) {
        long part = plane * width / size, head = plane * width % size;
        const float *from = rows->second + (part * rows->count + row) * size + head;
        for (int at = 0; at < width; at += LANES)
            store_bf16(kv + (plane * capacity + position) * width + at, load(from + at));
    }
}

INLINE bf16 *kv_of(const Layer *layer, const Rows *rows, long row) {
    return rows->caches[row] + 2 * rows->capacities[row] * layer->number * layer->key.outputs;
}

// Of rows that share a cache. No barrier follows.
static void attend_rows(const Layer *layer, const Rows *rows, int start, int stop) {
    const bf16 *kv = kv_of(layer, rows, start);
    int width = layer->width, heads = layer->key.outputs / width;
    int group = layer->query.outputs / layer->key.outputs, queries = (stop - start) * group;
    int tiles = (queries + TILE_QUERIES - 1) / TILE_QUERIES;
    long plane = rows->capacities[start] * width;
#pragma omp for schedule(dynamic) nowait
    for (int task = 0; task < heads * tiles; task++) {
        // The latest rows see the most keys, so they go first.
        int head = task / tiles, first = (tiles - 1 - task % tiles) * TILE_QUERIES;
        Tile tile = {kv + head * plane, kv + (heads + head) * plane,        width, layer->window,
                     layer->scaling,    MIN(TILE_QUERIES, queries - first), {0},   {0}};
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
static void self_attend(const Layer *layer, const Rows *rows, bf16 *copies, float *watched,
                        int wanted) {
    int count = rows->count, size = layer->query.outputs;
    pack_rows(&layer->query, rows->hidden, count, layer->attention_norm, layer->epsilon,
              rows->packed);
    multiply(&layer->query, rows->packed, count, rows->first, 0);
    multiply(&layer->key, rows->packed, count, rows->second, 0);
    multiply(&layer->value, rows->packed, count, rows->second + (long)count * layer->key.outputs,
             0);
#pragma omp barrier
    // Where a cache's positions go back, another text begins, and overwrites the one before it.
    for (int start = 0, stop = 1; start < count; start = stop++) {
        while (stop < count && (rows->caches[stop] != rows->caches[stop - 1] ||
                                rows->positions[stop] > rows->positions[stop - 1]))
            stop++;
#pragma omp for
        for (long row = start; row < stop; row++) {
            position_heads(layer, rows, row, rows->first, size, layer->query_norm);
            position_heads(layer, rows, row, rows->second, layer->key.outputs, layer->key_norm);
            write_kv(layer, rows, row, kv_of(layer, rows, row), rows->capacities[row],
                     rows->positions[row]);
            if (copies) write_kv(layer, rows, row, copies, count, row);
            long place = row - (count - rows->watched);
            if (place >= 0)
                memcpy(watched + place * size, rows->first + row * size, size * sizeof(float));
        }
        for (int first = MAX(start, wanted), next = first + 1; first < stop; first = next++) {
            while (next < stop && rows->caches[next] == rows->caches[first]) next++;
            attend_rows(layer, rows, first, next);
        }
#pragma omp barrier
    }
}

static void feed_forward(const Layer *layer, const Rows *rows, float *hidden, int count) {
    int size = layer->gate.outputs;
    pack_rows(&layer->gate, hidden, count, layer->mlp_norm, layer->epsilon, rows->packed);
    multiply(&layer->gate, rows->packed, count, rows->first, 0);
    multiply(&layer->up, rows->packed, count, rows->second, 0);
#pragma omp barrier
#pragma omp for
    for (long row = 0; row < count; row++) {
        float *gates = rows->first + row * size, *ups = rows->second + row * size;
        for (int at = 0; at < size; at += LANES)
            store(gates + at,
                  load(gates + at) / (1 + exponential(-load(gates + at))) * load(ups + at));
        pack(&layer->down, gates, rows->packed, row);
    }
    multiply(&layer->down, rows->packed, count, hidden, 1);
}

// Rows before `wanted` only write their KV. `watched` gets the queries of the last rows.
void run_layer(const Layer *layer, const Rows *rows, bf16 *copies, float *watched, int wanted) {
    int count = rows->count - wanted;
    float *hidden = rows->hidden + (long)wanted * layer->query.inputs;
#pragma omp parallel num_threads(rows->threads)
    {
        self_attend(layer, rows, copies, watched, wanted);
        pack_rows(&layer->output, rows->first + (long)wanted * layer->query.outputs, count, NULL, 0,
                  rows->packed);
        multiply(&layer->output, rows->packed, count, hidden, 1);
#pragma omp barrier
        feed_forward(layer, rows, hidden, count);
    }
}

void run_linear(const Matrix *matrix, const float *values, int count, const float *norm,
                float epsilon, float *packed, float *out, int threads) {
#pragma omp parallel num_threads(threads)
    {
        pack_rows(matrix, values, count, norm, epsilon, packed);
        multiply(matrix, packed, count, out, 0);
    }
}

// One row's `queries[heads, group, width]` against `count` keys of each head.
void score_keys(const float *queries, const bf16 *keys, long head_stride, int heads, int group,
                int count, int width, float *out, int threads) {
#pragma omp parallel for num_threads(threads)
    for (long head = 0; head < heads; head++)
        for (long key = 0; key < count; key++) {
            const bf16 *own = keys + head * head_stride + key * width;
            for (long query = head * group; query < (head + 1) * group; query++) {
                vec sums = splat(0);
                for (int at = 0; at < width; at += LANES)
                    sums =
                        multiply_add(load_bf16(own + at), load(queries + query * width + at), sums);
                out[query * count + key] = total(sums);
            }
        }
}
