// The widest vectors of this CPU, and the few operations that differ between widths.
#pragma once
#include <immintrin.h>
#include <math.h>
#include <omp.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX512BW__) && defined(__AVX512DQ__)
#define LANES 16
#define SIMD(operation) _mm512_##operation
typedef __m512i whole_bits;
typedef __m256i half_bits;
#elif defined(__AVX2__) && defined(__FMA__)
#define LANES 8
#define SIMD(operation) _mm256_##operation
typedef __m256i whole_bits;
typedef __m128i half_bits;
#else
#error "this CPU has no AVX2"
#endif

// With constant arguments, these unroll the small loops so that their arrays become registers.
#define INLINE static inline __attribute__((always_inline))
#define EACH(index, count) _Pragma("GCC unroll 16") for (int index = 0; index < (count); index++)
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define VECTOR(type, count) type __attribute__((vector_size(sizeof(type) * (count))))

typedef uint16_t bf16;
typedef VECTOR(float, LANES) vec;
typedef VECTOR(int32_t, LANES) ivec;
typedef VECTOR(uint32_t, LANES) uvec;
typedef VECTOR(float, 4) four;

INLINE vec splat(float value) { return SIMD(set1_ps)(value); }
INLINE vec load(const void *from) { return SIMD(loadu_ps)((const float *)from); }
INLINE void store(void *to, vec values) { SIMD(storeu_ps)((float *)to, values); }
INLINE vec multiply_add(vec a, vec b, vec sum) { return SIMD(fmadd_ps)(a, b, sum); }
INLINE vec larger(vec a, vec b) { return SIMD(max_ps)(a, b); }
INLINE vec as_floats(ivec values) { return __builtin_convertvector(values, vec); }
INLINE ivec rounded(vec values) { return (ivec)SIMD(cvtps_epi32)(values); }

INLINE half_bits load_half(const void *from) {
    half_bits bits;
    memcpy(&bits, from, sizeof bits);
    return bits;
}

INLINE vec load_bf16(const bf16 *from) {
    return (vec)((uvec)SIMD(cvtepu16_epi32)(load_half(from)) << 16);
}

INLINE vec load_bytes(const uint8_t *from) {
#if LANES == 16
    return as_floats((ivec)SIMD(cvtepu8_epi32)(_mm_loadu_si128((const void *)from)));
#else
    return as_floats((ivec)SIMD(cvtepu8_epi32)(_mm_loadl_epi64((const void *)from)));
#endif
}

INLINE void store_low_halves(void *to, uvec bits) {
    VECTOR(uint16_t, LANES) halves = __builtin_convertvector(bits, VECTOR(uint16_t, LANES));
    memcpy(to, &halves, sizeof halves);
}

// Rounds to the nearest, and ties to even, as torch does.
INLINE void store_bf16(bf16 *to, vec values) {
    uvec bits = (uvec)values;
    store_low_halves(to, (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

INLINE __m256 folded(vec values) {
#if LANES == 16
    return _mm512_castps512_ps256(values) + _mm512_extractf32x8_ps(values, 1);
#else
    return values;
#endif
}

// The sum of each one's lanes.
INLINE four totals(vec a, vec b, vec c, vec d) {
    __m256 sums =
        _mm256_hadd_ps(_mm256_hadd_ps(folded(a), folded(b)), _mm256_hadd_ps(folded(c), folded(d)));
    return _mm256_castps256_ps128(sums) + _mm256_extractf128_ps(sums, 1);
}

// Exactly 0 below -87, so that a masked key adds nothing.
INLINE vec exponential(vec x) {
    vec bounded = SIMD(min_ps)(larger(x, splat(-87)), splat(87));
    ivec twos = rounded(bounded * 1.44269504f);
    vec rest = multiply_add(as_floats(twos), splat(-0.69314718f), bounded);
    const float taylor[] = {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
    vec series = splat(1.f / 720);
    EACH(term, 6) series = multiply_add(series, rest, splat(taylor[term]));
    return (vec)(((uvec)series + ((uvec)twos << 23)) & (uvec)(x > -87));
}

// The rotary turn: channel i pairs with channel i + width / 2.
INLINE void rotate(float *head, int width, const float *cos, const float *sin) {
    for (int at = 0; at < width / 2; at += LANES) {
        vec first = load(head + at), second = load(head + width / 2 + at);
        store(head + at, first * load(cos + at) - second * load(sin + at));
        store(head + width / 2 + at, second * load(cos + at) + first * load(sin + at));
    }
}
