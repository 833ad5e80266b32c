// The operations of `vectors.h` on AVX2 and AVX-512, with or without VNNI.
#pragma once
#include <immintrin.h>

#if LANES == 16
#define SIMD(operation) _mm512_##operation
typedef __m512i whole_bits;
typedef __m256i half_bits;
#else
#define SIMD(operation) _mm256_##operation
typedef __m256i whole_bits;
typedef __m128i half_bits;
#endif

INLINE void spin(void) { _mm_pause(); }
INLINE vec splat(float value) { return SIMD(set1_ps)(value); }
INLINE ivec splat_bits(int32_t value) { return (ivec)SIMD(set1_epi32)(value); }
INLINE vec multiply_add(vec a, vec b, vec sum) { return SIMD(fmadd_ps)(a, b, sum); }
INLINE vec larger(vec a, vec b) { return SIMD(max_ps)(a, b); }
INLINE vec smaller(vec a, vec b) { return SIMD(min_ps)(a, b); }
INLINE vec root(vec values) { return SIMD(sqrt_ps)(values); }
INLINE ivec rounded(vec values) { return (ivec)SIMD(cvtps_epi32)(values); }

INLINE float largest(vec values) {
    four peaks = ((const four *)&values)[0];
    EACH(part, LANES / 4 - 1) peaks = _mm_max_ps(peaks, ((const four *)&values)[part + 1]);
    peaks = _mm_max_ps(peaks, _mm_movehl_ps(peaks, peaks));
    return MAX(peaks[0], peaks[1]);
}

INLINE half_bits load_half(const void *from) {
    half_bits bits;
    memcpy(&bits, from, sizeof bits);
    return bits;
}

INLINE vec load_bf16(const bf16 *from) {
    return (vec)((uvec)SIMD(cvtepu16_epi32)(load_half(from)) << 16);
}

INLINE vec load_fp16(const void *from) { return SIMD(cvtph_ps)(load_half(from)); }

INLINE void store_fp16(void *to, vec values) {
    half_bits bits = SIMD(cvtps_ph)(values, _MM_FROUND_TO_NEAREST_INT);
    memcpy(to, &bits, sizeof bits);
}

INLINE vec load_bytes(const uint8_t *from) {
#if LANES == 16
    return as_floats((ivec)SIMD(cvtepu8_epi32)(_mm_loadu_si128((const void *)from)));
#else
    return as_floats((ivec)SIMD(cvtepu8_epi32)(_mm_loadl_epi64((const void *)from)));
#endif
}

INLINE void store_bytes(int8_t *to, ivec values) {
#if LANES == 16
    _mm_storeu_si128((void *)to, _mm512_cvtepi32_epi8((__m512i)values));
#else
    __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)values),
                                     _mm256_extracti128_si256((__m256i)values, 1));
    _mm_storel_epi64((void *)to, _mm_packs_epi16(shorts, shorts));
#endif
}

// 2 * LANES of them, times a factor, as 16-bit integers in the same order.
INLINE ivec bf16_as_shorts(const void *from, vec factor) {
    whole_bits bits = (whole_bits)load(from), zero = {0};
    vec low = (vec)SIMD(unpacklo_epi16)(zero, bits), high = (vec)SIMD(unpackhi_epi16)(zero, bits);
    return (ivec)SIMD(packs_epi32)((whole_bits)rounded(low * factor),
                                   (whole_bits)rounded(high * factor));
}

INLINE ivec fp16_as_shorts(const void *from, vec factor) {
    vec low = load_fp16(from), high = load_fp16((const uint16_t *)from + LANES);
    whole_bits mixed =
        SIMD(packs_epi32)((whole_bits)rounded(low * factor), (whole_bits)rounded(high * factor));
#if LANES == 16
    return (ivec)_mm512_permutexvar_epi64((__m512i){0, 2, 4, 6, 1, 3, 5, 7}, mixed);
#else
    return (ivec)_mm256_permute4x64_epi64(mixed, 0xd8);
#endif
}

// Each lane of `sum` gains two products of 16-bit integers. Spelled out, because compilers reorder
// these until the sums no longer fit the registers.
#ifdef __AVX512VNNI__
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

INLINE ivec interleaved_sum(ivec a, ivec b) {
    return (ivec)SIMD(unpacklo_epi32)((whole_bits)a, (whole_bits)b) +
           (ivec)SIMD(unpackhi_epi32)((whole_bits)a, (whole_bits)b);
}

// The sum of the lanes of each of four vectors.
INLINE four whole_totals(const ivec *of) {
    whole_bits sums =
        (whole_bits)interleaved_sum(interleaved_sum(of[0], of[2]), interleaved_sum(of[1], of[3]));
#if LANES == 16
    __m256i half =
        _mm256_add_epi32(_mm512_castsi512_si256(sums), _mm512_extracti64x4_epi64(sums, 1));
#else
    __m256i half = sums;
#endif
    return _mm_cvtepi32_ps(
        _mm_add_epi32(_mm256_castsi256_si128(half), _mm256_extracti128_si256(half, 1)));
}

// Each byte of `indices`, under 16, picks one of a table that is repeated over the vector.
INLINE ivec look_up(ivec table, ivec indices) {
    return (ivec)SIMD(shuffle_epi8)((whole_bits)table, (whole_bits)indices);
}

// Transposes LANES vectors.
#if LANES == 16
INLINE void transpose(vec *rows) {
    vec mixed[16];
    EACH(at, 8) {
        mixed[2 * at] = _mm512_unpacklo_ps(rows[2 * at], rows[2 * at + 1]);
        mixed[2 * at + 1] = _mm512_unpackhi_ps(rows[2 * at], rows[2 * at + 1]);
    }
    EACH(at, 8) {
        int from = at / 2 * 4 + at % 2;
        rows[2 * at] = _mm512_shuffle_ps(mixed[from], mixed[from + 2], 0x44);
        rows[2 * at + 1] = _mm512_shuffle_ps(mixed[from], mixed[from + 2], 0xee);
    }
    EACH(at, 8) {
        int from = at / 4 * 8 + at % 4;
        mixed[from] = _mm512_shuffle_f32x4(rows[from], rows[from + 4], 0x88);
        mixed[from + 4] = _mm512_shuffle_f32x4(rows[from], rows[from + 4], 0xdd);
    }
    EACH(at, 8) {
        rows[at] = _mm512_shuffle_f32x4(mixed[at], mixed[at + 8], 0x88);
        rows[at + 8] = _mm512_shuffle_f32x4(mixed[at], mixed[at + 8], 0xdd);
    }
}
#else
INLINE void transpose(vec *rows) {
    vec mixed[8], quads[8];
    EACH(at, 4) {
        mixed[2 * at] = _mm256_unpacklo_ps(rows[2 * at], rows[2 * at + 1]);
        mixed[2 * at + 1] = _mm256_unpackhi_ps(rows[2 * at], rows[2 * at + 1]);
    }
    EACH(at, 4) {
        int from = at / 2 * 4 + at % 2;
        quads[2 * at] = _mm256_shuffle_ps(mixed[from], mixed[from + 2], 0x44);
        quads[2 * at + 1] = _mm256_shuffle_ps(mixed[from], mixed[from + 2], 0xee);
    }
    EACH(at, 4) {
        rows[at] = _mm256_permute2f128_ps(quads[at], quads[at + 4], 0x20);
        rows[at + 4] = _mm256_permute2f128_ps(quads[at], quads[at + 4], 0x31);
    }
}
#endif

// x86 multiplies unsigned bytes by signed ones, so weights are raised by an offset. Without VNNI
// two products must fit 16 bits, so any inputs leave room to raise only weights of 7 bits.
#define BYTE_OFFSET 128
#ifdef __AVX512VNNI__
#define WEIGHT_OFFSET 128
#define SUMS_IN_SHORTS 0

// Each lane of `sum` gains four products of bytes.
INLINE ivec add_byte_products(ivec sum, ivec weights, ivec inputs) {
    __asm__ volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(inputs));
    return sum;
}
#else
#define WEIGHT_OFFSET 64
#define SUMS_IN_SHORTS 1

INLINE ivec byte_products(ivec weights, ivec inputs) {
    ivec products;
    __asm__ volatile("vpmaddubsw %2, %1, %0" : "=v"(products) : "v"(weights), "v"(inputs));
    return products;
}

// Each half of each lane of `sum` gains two products of bytes. It may wrap around on the way.
INLINE ivec add_byte_products(ivec sum, ivec weights, ivec inputs) {
    ivec products;
    __asm__ volatile("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0"
                     : "+v"(sum), "=&v"(products)
                     : "v"(weights), "v"(inputs));
    return sum;
}

// Each half of each lane gets the sum of the squares of its two signed bytes.
INLINE ivec squared_pairs(ivec bytes) {
    whole_bits sizes = SIMD(abs_epi8)((whole_bits)bytes);
    // Only one factor may be 128, so such a square comes out a little low.
    return (ivec)SIMD(maddubs_epi16)(sizes, SIMD(min_epu8)(sizes, SIMD(set1_epi8)(INT8_MAX)));
}

// Multiplies signed bytes by 16-bit fractions of 32768, and rounds to the nearest.
INLINE ivec scaled_bytes(ivec bytes, ivec factors) {
    whole_bits low = SIMD(srai_epi16)(SIMD(slli_epi16)((whole_bits)bytes, 8), 8);
    whole_bits high = SIMD(srai_epi16)((whole_bits)bytes, 8);
    low = SIMD(mulhrs_epi16)(low, (whole_bits)factors);
    high = SIMD(mulhrs_epi16)(high, (whole_bits)factors);
    return ((ivec)low & 0x00ff00ff) | (ivec)SIMD(slli_epi16)(high, 8);
}

// Adds up the two halves of each lane.
INLINE ivec widened(ivec sums) {
    return (ivec)SIMD(madd_epi16)((whole_bits)sums, (whole_bits)splat_bits(0x10001));
}

// Each lane of `sum` gains four products of bytes.
INLINE ivec add_wide_products(const int are_raised, ivec sum, ivec weights, ivec inputs) {
    whole_bits left = (whole_bits)weights, right = (whole_bits)inputs;
    if (!are_raised) {
#if LANES == 16
        right = _mm512_mask_sub_epi8(right, _mm512_movepi8_mask(left), (__m512i){0}, right);
#else
        right = _mm256_sign_epi8(right, left);
#endif
        left = SIMD(abs_epi8)(left);
    }
    ivec pairs = (ivec)SIMD(maddubs_epi16)(left, right), ones = splat_bits(0x10001);
    ADD_SHORT_PRODUCTS(sum, pairs, ones);
    return sum;
}
#endif
