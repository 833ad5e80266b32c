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

// 2 * LANES of them, times a factor, as 16-bit integers in the same order.
INLINE ivec bf16_as_shorts(const void *from, vec factor) {
    whole_bits bits = (whole_bits)load(from), zero = {0};
    vec low = (vec)SIMD(unpacklo_epi16)(zero, bits), high = (vec)SIMD(unpackhi_epi16)(zero, bits);
    return (ivec)SIMD(packs_epi32)((whole_bits)rounded(low * factor),
                                   (whole_bits)rounded(high * factor));
}

// Each lane of `sum` gains two products of 16-bit integers. Spelled out, because compilers reorder
// these until the sums no longer fit the registers.
#if LANES == 16 && defined(__AVX512VNNI__)
#define ADD_SHORT_PRODUCTS(sum, a, b) \
    __asm__ volatile("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#else
#define ADD_SHORT_PRODUCTS(sum, a, b)                             \
    do {                                                          \
        ivec products;                                            \
        __asm__ volatile("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" \
                         : "+v"(sum), "=&v"(products)             \
                         : "v"(a), "v"(b));                       \
    } while (0)
#endif

INLINE float total(vec values) {
    four sums = {0};
    EACH(part, LANES / 4) sums += ((const four *)&values)[part];
    return sums[0] + sums[1] + (sums[2] + sums[3]);
}

INLINE __m256i folded(ivec values) {
#if LANES == 16
    return _mm256_add_epi32(_mm512_castsi512_si256((__m512i)values),
                            _mm512_extracti64x4_epi64((__m512i)values, 1));
#else
    return (__m256i)values;
#endif
}

// The sum of the lanes of each of four vectors.
INLINE four whole_totals(const ivec *of) {
    __m256i sums = _mm256_hadd_epi32(_mm256_hadd_epi32(folded(of[0]), folded(of[1])),
                                     _mm256_hadd_epi32(folded(of[2]), folded(of[3])));
    return _mm_cvtepi32_ps(
        _mm_add_epi32(_mm256_castsi256_si128(sums), _mm256_extracti128_si256(sums, 1)));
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
