// Attention's two products on the matrix unit. Each lane holds one query, as in `attention.h`.
#pragma once
#include "amx.h"

// [terms, vectors] in fp32 to [terms / 2, vectors] in pairs of bf16. `to` may be `from`.
INLINE void pair_terms(const int vectors, const vec *from, int terms, vec *to) {
    for (int pair = 0; pair < terms / 2; pair++)
        EACH(v, vectors) {
            vec both = as_bf16(from[2 * pair * vectors + v], from[(2 * pair + 1) * vectors + v]);
            to[pair * vectors + v] = pair_up(both, both, 0, LANES);
        }
}

// Registers 0 to 2 gain 16 rows of 32 terms times `right[16 pairs, vectors]`.
INLINE void add_products(const int vectors, const void *left, long stride, const vec *right) {
    AMX_LOAD(3, left, stride);
    AMX_LOAD(4, right, vectors * 64);
    AMX_ADD_PRODUCT(0, 3, 4);
    if (vectors < 2) return;
    AMX_LOAD(5, right + 1, vectors * 64);
    AMX_ADD_PRODUCT(1, 3, 5);
    if (vectors < 3) return;
    AMX_LOAD(6, right + 2, vectors * 64);
    AMX_ADD_PRODUCT(2, 3, 6);
}

// Empties those registers into `to[16, vectors]`.
INLINE void take_products(const int vectors, vec *to) {
    AMX_STORE(0, to, vectors * 64);
    if (vectors > 1) AMX_STORE(1, to + 1, vectors * 64);
    if (vectors > 2) AMX_STORE(2, to + 2, vectors * 64);
    AMX_ZERO(0); AMX_ZERO(1); AMX_ZERO(2);
}

// What lies behind the last of `count` was never written, and may hold anything.
INLINE const bf16 *whole_block(const bf16 *from, int count, int width, bf16 *spare) {
    if (count == AMX_TERMS) {
        for (int at = 0; at < AMX_TERMS * width; at += 32)
            __builtin_prefetch(from + AMX_TERMS * width + at, 0, 2);
        return from;
    }
    memset(spare + count * width, 0, (AMX_TERMS - count) * width * sizeof(bf16));
    return memcpy(spare, from, count * width * sizeof(bf16));
}

// `scores[32 keys, vectors]`, of queries in pairs.
INLINE void amx_scores(const int vectors, const bf16 *keys, int width, const vec *queries,
                       vec *scores) {
    EACH(half, 2) {
        for (int at = 0; at < width; at += AMX_TERMS)
            add_products(vectors, keys + half * AMX_ROWS * width + at, width * sizeof(bf16),
                         queries + at / 2 * vectors);
        take_products(vectors, scores + half * AMX_ROWS * vectors);
    }
}

// sums[width, vectors] = sums * kept + the 32 values by their weights, which are overwritten.
INLINE void amx_mix(const int vectors, const bf16 *values, int width, vec *weights, const vec *kept,
                    vec *sums, vec *scratch) {
    pair_terms(vectors, weights, AMX_TERMS, weights);
    for (int at = 0; at < width; at += AMX_ROWS) {
        vec rows[AMX_ROWS];
        EACH(pair, AMX_ROWS) {
            const bf16 *own = values + 2 * pair * width + at / AMX_TERMS * AMX_TERMS;
            rows[pair] = pair_up(load(own), load(own + width), at % AMX_TERMS, at % AMX_TERMS + 32);
        }
        transpose(rows);
        EACH(channel, AMX_ROWS) scratch[at + channel] = rows[channel];
    }
    vec *added = scratch + width;
    for (int at = 0; at < width; at += AMX_ROWS) {
        add_products(vectors, scratch + at, 64, weights);
        take_products(vectors, added + at * vectors);
    }
    for (int at = 0; at < width; at++)
        EACH(v, vectors)
            sums[at * vectors + v] =
                multiply_add(sums[at * vectors + v], kept[v], added[at * vectors + v]);
}
