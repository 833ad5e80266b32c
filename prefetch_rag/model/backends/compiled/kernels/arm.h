// The operations of `vectors.h` on NEON, with or without dot products. `x86.h` describes them.
#pragma once
#include <arm_neon.h>

INLINE void spin(void) { __asm__ volatile("yield"); }
INLINE vec splat(float value) { return vdupq_n_f32(value); }
INLINE ivec splat_bits(int32_t value) { return vdupq_n_s32(value); }
INLINE vec multiply_add(vec a, vec b, vec sum) { return vfmaq_f32(sum, a, b); }
INLINE vec larger(vec a, vec b) { return vmaxq_f32(a, b); }
INLINE vec smaller(vec a, vec b) { return vminq_f32(a, b); }
INLINE vec root(vec values) { return vsqrtq_f32(values); }
INLINE ivec rounded(vec values) { return vcvtnq_s32_f32(values); }
INLINE float largest(vec values) { return vmaxvq_f32(values); }
INLINE vec load_bf16(const bf16 *from) { return (vec)vshll_n_u16(vld1_u16(from), 16); }
INLINE vec load_fp16(const void *from) { return vcvt_f32_f16((float16x4_t)vld1_u16(from)); }
INLINE void store_fp16(void *to, vec values) { vst1_u16(to, (uint16x4_t)vcvt_f16_f32(values)); }

INLINE vec load_bytes(const uint8_t *from) {
    return as_floats((ivec){from[0], from[1], from[2], from[3]});
}

INLINE void store_bytes(int8_t *to, ivec values) {
    EACH(lane, LANES) to[lane] = values[lane];
}

INLINE ivec as_shorts(vec low, vec high) {
    return (ivec)vuzp1q_s16((int16x8_t)rounded(low), (int16x8_t)rounded(high));
}

INLINE ivec bf16_as_shorts(const void *from, vec factor) {
    return as_shorts(load_bf16(from) * factor, load_bf16((const bf16 *)from + LANES) * factor);
}

INLINE ivec fp16_as_shorts(const void *from, vec factor) {
    float16x8_t halves = (float16x8_t)load(from);
    return as_shorts(vcvt_f32_f16(vget_low_f16(halves)) * factor,
                     vcvt_high_f32_f16(halves) * factor);
}

#define ADD_SHORT_PRODUCTS(sum, a, b)                                                            \
    sum = vmlal_high_s16(vmlal_s16(sum, vget_low_s16((int16x8_t)a), vget_low_s16((int16x8_t)b)), \
                         (int16x8_t)a, (int16x8_t)b)

INLINE four whole_totals(const ivec *of) {
    return as_floats(vpaddq_s32(vpaddq_s32(of[0], of[1]), vpaddq_s32(of[2], of[3])));
}

INLINE ivec look_up(ivec table, ivec indices) {
    return (ivec)vqtbl1q_s8((int8x16_t)table, (uint8x16_t)indices);
}

INLINE void transpose(vec *rows) {
    float32x4x4_t columns = vld4q_f32((const float *)rows);
    EACH(at, 4) rows[at] = columns.val[at];
}

#define BYTE_OFFSET 0
#define WEIGHT_OFFSET 0
#define SUMS_IN_SHORTS 0

INLINE ivec add_byte_products(ivec sum, ivec weights, ivec inputs) {
    int8x16_t left = (int8x16_t)weights, right = (int8x16_t)inputs;
#ifdef __ARM_FEATURE_DOTPROD
    return vdotq_s32(sum, left, right);
#else
    int16x8_t low = vmull_s8(vget_low_s8(left), vget_low_s8(right));
    return vpadalq_s16(sum, vpaddq_s16(low, vmull_high_s8(left, right)));
#endif
}
