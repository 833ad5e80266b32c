// The widest vectors of this CPU. `x86.h` and `arm.h` hold the few operations that differ.
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__aarch64__)
#define LANES 4
#define REGISTERS 32
#elif defined(__AVX512BW__) && defined(__AVX512DQ__)
#define LANES 16
#define REGISTERS 32
#elif defined(__AVX2__) && defined(__FMA__)
#define LANES 8
#define REGISTERS 16
#else
#error "the kernels need AVX2 or NEON"
#endif

// With constant arguments, these unroll the small loops so that their arrays become registers.
#define INLINE static inline __attribute__((always_inline))
#ifdef __clang__
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 16")
#endif
#define EACH(index, count) UNROLLED for (int index = 0; index < (count); index++)
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define VECTOR(type, count) type __attribute__((vector_size(sizeof(type) * (count))))

typedef uint16_t bf16;
typedef VECTOR(float, LANES) vec;
typedef VECTOR(int32_t, LANES) ivec;
typedef VECTOR(uint32_t, LANES) uvec;
typedef VECTOR(uint8_t, 4 * LANES) bvec;
typedef VECTOR(uint64_t, LANES / 2) lvec;
typedef VECTOR(float, 4) four;

INLINE vec load(const void *from) {
    vec values;
    memcpy(&values, from, sizeof values);
    return values;
}

INLINE void store(void *to, vec values) { memcpy(to, &values, sizeof values); }
INLINE vec as_floats(ivec values) { return __builtin_convertvector(values, vec); }

#ifdef __aarch64__
#include "arm.h"
#else
#include "x86.h"
#endif

#if !SUMS_IN_SHORTS
#define widened(sums) (sums)
#define byte_products(weights, inputs) add_byte_products(splat_bits(0), weights, inputs)
#define add_wide_products(are_raised, ...) add_byte_products(__VA_ARGS__)
#endif

INLINE vec magnitude(vec values) { return (vec)((ivec)values & INT32_MAX); }

INLINE vec choose(ivec mask, vec chosen, vec other) {
    return (vec)(((ivec)chosen & mask) | ((ivec)other & ~mask));
}

INLINE void store_low_halves(void *to, uvec bits) {
    VECTOR(uint16_t, LANES) halves = __builtin_convertvector(bits, VECTOR(uint16_t, LANES));
    memcpy(to, &halves, sizeof halves);
}

// Rounds to the nearest, and ties to even, as torch does.
INLINE uvec bf16_bits(vec values) {
    uvec bits = (uvec)values;
    return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

INLINE void store_bf16(bf16 *to, vec values) { store_low_halves(to, bf16_bits(values)); }

// KV has the 16 bits of either kind.
INLINE vec load_kv(int is_fp16, const bf16 *from) {
    return is_fp16 ? load_fp16(from) : load_bf16(from);
}

INLINE void store_kv(int is_fp16, bf16 *to, vec values) {
    is_fp16 ? store_fp16(to, values) : store_bf16(to, values);
}

INLINE four folded(vec values) {
    four sums = {0};
    EACH(part, LANES / 4) sums += ((const four *)&values)[part];
    return sums;
}

INLINE float total(vec values) {
    four sums = folded(values);
    return sums[0] + sums[1] + (sums[2] + sums[3]);
}

// Exactly 0 below -87, so that a masked key adds nothing.
INLINE vec exponential(vec x) {
    vec bounded = smaller(larger(x, splat(-87)), splat(87));
    ivec twos = rounded(bounded * 1.44269504f);
    vec rest = multiply_add(as_floats(twos), splat(-0.69314718f), bounded);
    const float taylor[] = {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
    vec series = splat(1.f / 720);
    EACH(term, 6) series = multiply_add(series, rest, splat(taylor[term]));
    return (vec)(((uvec)series + ((uvec)twos << 23)) & (uvec)(x > -87));
}

// RoPE: channel i pairs with channel i + pairs, and those behind them stay.
INLINE void rotate(float *head, int pairs, const float *cos, const float *sin) {
    int at = 0;
    for (; at + LANES <= pairs; at += LANES) {
        vec first = load(head + at), second = load(head + pairs + at);
        store(head + at, first * load(cos + at) - second * load(sin + at));
        store(head + pairs + at, second * load(cos + at) + first * load(sin + at));
    }
    for (; at < pairs; at++) {
        float first = head[at], second = head[pairs + at];
        head[at] = first * cos[at] - second * sin[at];
        head[pairs + at] = second * cos[at] + first * sin[at];
    }
}
