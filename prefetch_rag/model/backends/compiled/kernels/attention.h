// Attention in one pass over 16-bit keys and values, with a running softmax.
// Each lane holds one query: a row of one of the heads that share a KV head.
#pragma once
#include "vectors.h"
#ifdef __AMX_BF16__
#include "amx_attention.h"
#endif

#define MAX_WIDTH 256
#define WIDTH_UNIT 16
#define BLOCK_KEYS 32
#define TILE_VECTORS 3
#define FEW_VECTORS 4
#define TILE_QUERIES (TILE_VECTORS * LANES)

typedef struct {
    const bf16 *keys, *values;  // [positions, width]
    int width, window, is_fp16;
    float scaling;
    int count;
    float *queries[TILE_QUERIES];  // each is overwritten with its result
    int positions[TILE_QUERIES];   // ascending
} Tile;

// out[o] = out[o] * kept + the sum over t of scalars[o, t] * terms[t].
// Meanwhile, as many values as there are scalars are read into the cache from `fetch`.
INLINE void mix(const int vectors, vec *out, int outs, const vec *kept, const float *scalars,
                long out_stride, long term_stride, const vec *terms, int count, const bf16 *fetch) {
    const int at_once = vectors == 1 || REGISTERS == 32 ? 8 : 4;
    for (int first = 0; first < outs; first += at_once, out += at_once * vectors) {
        vec sums[8][TILE_VECTORS];
        EACH(o, at_once)
            EACH(v, vectors) sums[o][v] = kept ? out[o * vectors + v] * kept[v] : splat(0);
        const float *scalar = scalars + first * out_stride;
        for (int t = 0; t < count; t++, scalar += term_stride) {
            __builtin_prefetch(fetch += at_once, 0, 2);
            EACH(o, at_once)
                EACH(v, vectors)
                    sums[o][v] = multiply_add(splat(scalar[o * out_stride]), terms[t * vectors + v],
                                              sums[o][v]);
        }
        EACH(o, at_once)
            EACH(v, vectors) out[o * vectors + v] = sums[o][v];
    }
}

// As `mix` of the values, to the bit, but with a lane for each channel: few queries would leave
// most of theirs empty. `out` is [queries, width].
INLINE void mix_few(float *out, int queries, int width, vec kept, const vec *weights,
                    const float *values, const bf16 *fetch) {
    for (int query = 0; query < queries; query++)
        for (int at = 0; at < width; at += FEW_VECTORS * LANES) {
            vec sums[FEW_VECTORS];
            float *own = out + query * width + at;
            EACH(v, FEW_VECTORS) sums[v] = load(own + v * LANES) * kept[query];
            for (int key = 0; key < BLOCK_KEYS; key++) {
                __builtin_prefetch(fetch + key * width + at + 32 * (query % 2), 0, 2);
                if (queries == 1) __builtin_prefetch(fetch + key * width + at + 32, 0, 2);
                EACH(v, FEW_VECTORS)
                    sums[v] = multiply_add(load(values + key * width + at + v * LANES),
                                           splat(weights[key][query]), sums[v]);
            }
            EACH(v, FEW_VECTORS) store(own + v * LANES, sums[v]);
        }
}

// What lies behind the last key was never written, and may hold anything.
INLINE void widen_block(const Tile *tile, const bf16 *from, int keys, float *block) {
    int width = tile->width;
    EACH(is_fp16, 2)
        if (is_fp16 == tile->is_fp16)
            for (int at = 0; at < keys * width; at += WIDTH_UNIT)
                EACH(part, WIDTH_UNIT / LANES)
                    store(block + at + part * LANES, load_kv(is_fp16, from + at + part * LANES));
    memset(block + keys * width, 0, (BLOCK_KEYS - keys) * width * sizeof(float));
}

#ifdef __AMX_BF16__
INLINE int suits_amx(const Tile *tile) { return tile->width % AMX_TERMS == 0 && !tile->is_fp16; }
#endif

// `weights[BLOCK_KEYS, vectors]`, of which `count` keys exist. `block` is scratch.
INLINE void score_block(const int vectors, const Tile *tile, const bf16 *keys, int count,
                        const vec *queries, vec *weights, float *block) {
    int width = tile->width;
#ifdef __AMX_BF16__
    if (suits_amx(tile)) {
        keys = whole_block(keys, count, width, (bf16 *)block);
        amx_scores(vectors, keys, width, queries, weights);
        return;
    }
#endif
    widen_block(tile, keys, count, block);
    mix(vectors, weights, BLOCK_KEYS, NULL, block, width, 1, queries, width,
        keys + BLOCK_KEYS * width);
}

INLINE void mix_block(const int vectors, const Tile *tile, const bf16 *values, int count,
                      vec *weights, const vec *kept, vec *sums, float *block) {
    int width = tile->width;
#ifdef __AMX_BF16__
    if (suits_amx(tile)) {
        vec scratch[MAX_WIDTH * (1 + TILE_VECTORS)];
        values = whole_block(values, count, width, (bf16 *)block);
        amx_mix(vectors, values, width, weights, kept, sums, scratch);
        return;
    }
#endif
    widen_block(tile, values, count, block);
    mix(vectors, sums, width, kept, block, 1, width, weights, BLOCK_KEYS,
        values + BLOCK_KEYS * width);
}

INLINE void attend_with(const int vectors, const Tile *tile) {
    int width = tile->width, window = tile->window ? tile->window : INT32_MAX;
    vec queries[MAX_WIDTH * TILE_VECTORS], sums[MAX_WIDTH * TILE_VECTORS];
    vec weights[BLOCK_KEYS * TILE_VECTORS], peak[TILE_VECTORS], total[TILE_VECTORS],
        kept[TILE_VECTORS];
    ivec positions[TILE_VECTORS];
    float block[BLOCK_KEYS * MAX_WIDTH] __attribute__((aligned(64)));
    for (int lane = 0; lane < vectors * LANES; lane++) {
        int query = MIN(lane, tile->count - 1);
        positions[lane / LANES][lane % LANES] = tile->positions[query];
        for (int at = 0; at < width; at++)
            queries[at * vectors + lane / LANES][lane % LANES] =
                tile->queries[query][at] * tile->scaling;
    }
    memset(sums, 0, width * vectors * sizeof(vec));
    EACH(v, vectors) peak[v] = splat(-1e30f), total[v] = splat(0);

    int is_few = vectors == 1 && tile->count <= LANES / 2 && width % (FEW_VECTORS * LANES) == 0;
#ifdef __AMX_BF16__
    if (suits_amx(tile)) pair_terms(vectors, queries, width, queries), is_few = 0;
#endif
    int lowest = tile->positions[0], highest = tile->positions[tile->count - 1];
    // Blocks begin at fixed positions, so that a query's result does not depend on the others.
    for (int first = MAX(0, lowest - window + 1) / BLOCK_KEYS * BLOCK_KEYS; first <= highest;
         first += BLOCK_KEYS) {
        int keys = MIN(BLOCK_KEYS, highest + 1 - first);
        long offset = (long)first * width;
        score_block(vectors, tile, tile->keys + offset, keys, queries, weights, block);
        if (first + BLOCK_KEYS - 1 > lowest || highest - first >= window)
            for (int key = 0; key < BLOCK_KEYS; key++)
                EACH(v, vectors) {
                    ivec distance = positions[v] - (first + key),
                         seen = (distance >= 0) & (distance < window);
                    vec *score = &weights[key * vectors + v];
                    *score = choose(seen, *score, splat(-2e30f));
                }
        EACH(v, vectors) {
            vec top = peak[v], added = splat(0);
            for (int key = 0; key < BLOCK_KEYS; key++)
                top = larger(top, weights[key * vectors + v]);
            for (int key = 0; key < BLOCK_KEYS; key++)
                added += weights[key * vectors + v] = exponential(weights[key * vectors + v] - top);
            kept[v] = exponential(peak[v] - top);
            total[v] = multiply_add(total[v], kept[v], added);
            peak[v] = top;
        }
        const bf16 *values = tile->values + offset;
        if (is_few) {
            widen_block(tile, values, keys, block);
            mix_few((float *)sums, tile->count, width, kept[0], weights, block,
                    values + BLOCK_KEYS * width);
        } else {
            mix_block(vectors, tile, values, keys, weights, kept, sums, block);
        }
    }
    if (is_few) {
        for (int query = 0; query < tile->count; query++)
            for (int at = 0; at < width; at += LANES)
                store(tile->queries[query] + at,
                      load((float *)sums + query * width + at) / total[0][query]);
        return;
    }
    for (int at = 0; at < width; at++)
        EACH(v, vectors) sums[at * vectors + v] /= total[v];
    for (int query = 0; query < tile->count; query++)
        for (int at = 0; at < width; at++)
            tile->queries[query][at] = sums[at * vectors + query / LANES][query % LANES];
}

static void attend(const Tile *tile) {
#ifdef __AMX_BF16__
    amx_begin();
#endif
    if (tile->count <= LANES)
        attend_with(1, tile);
    else if (tile->count <= 2 * LANES)
        attend_with(2, tile);
    else
        attend_with(3, tile);
#ifdef __AMX_BF16__
    amx_end();
#endif
}
