// How quantised weights lie in memory, and how they are unpacked into bytes for `quantised.h`.
//
// A panel is 32 outputs. Its inputs come in blocks, each of one group of 32 or of eight such
// groups. A block holds each of its 16-bit scales for all outputs, and then each of its 32-bit
// words for all outputs, so a vector's lanes are outputs. The words of a GGUF type are those of the
// file's blocks.
#pragma once
#include "matrix.h"

#define PANEL 32
#define GROUP 32
#define QUADS (GROUP / 4)
#define SCALE_BYTES (PANEL * (int)sizeof(bf16))

// INT4's codes stand for these, which are closer together near zero, where most weights lie.
static const int8_t LEVELS[16] = {-63, -50, -40, -31, -24, -17, -11, -5,
                                  0,   6,   12,  18,  26,  34,  44,  56};

INLINE int block_groups(const int format) { return format >= Q4_K ? 8 : 1; }

INLINE long block_bytes(const int format) {
    const int of_one_output[] = {[BF16] = 64, [FP16] = 64, [INT8] = 34,  [INT4] = 18, [Q8_0] = 34,
                                 [Q4_0] = 18, [Q5_0] = 22, [Q4_K] = 144, [Q6_K] = 210};
    return PANEL * of_one_output[format];
}

// One group's weights for a vector of outputs. Each lane of a quad holds four signed bytes.
typedef struct {
    ivec quads[QUADS];
    vec scale;
    vec more;  // Q4_K subtracts this from each weight, and Q6_K scales the later quads by it
} Codes;

INLINE uvec word_at(const char *words, int word) { return (uvec)load(words + 4 * PANEL * word); }

INLINE uvec bits_of(uvec word, int from, const int count) {
    return word >> from & 0x01010101u * ((1 << count) - 1);
}

INLINE vec signed_byte(uvec word, int byte) {
    return as_floats((ivec)(word << (24 - 8 * byte)) >> 24);
}

// Q4_K packs a scale and a minimum of six bits for each of eight groups into three words.
INLINE vec six_bits(const char *words, int group, const int is_minimum) {
    uvec own = word_at(words, is_minimum) >> 8 * (group % 4);
    uvec low = word_at(words, 2) >> (8 * (group % 4) + 4 * is_minimum);
    return as_floats((ivec)(group < 4 ? own & 63 : (low & 15) | (own >> 2 & 48)));
}

// Unpacks a `group` of the block for the outputs from `first` on, and adds `offset` to each code.
INLINE void unpack(const int format, const char *block, int group, int first, const int offset,
                   Codes *codes) {
    const bf16 *scales = (const bf16 *)block + first;
    const char *words = block + SCALE_BYTES * (format == Q4_K ? 2 : 1) + 4 * first;
    vec scale = format < Q8_0 ? load_bf16(scales) : load_fp16(scales);
    if (format == Q4_K) {
        codes->more = load_fp16(scales + PANEL) * six_bits(words, group, 1);
        scale *= six_bits(words, group, 0);
    } else if (format == Q6_K) {
        uvec pair = word_at(words, 48 + group / 2);
        codes->more = scale * signed_byte(pair, group % 2 * 2 + 1);
        scale *= signed_byte(pair, group % 2 * 2);
    }
    codes->scale = scale;
    bvec levels;
    EACH(part, LANES / 4) memcpy((char *)&levels + 16 * part, LEVELS, 16);
    EACH(quad, QUADS) {
        uvec bytes;
        int zero = 0;
        if (format == INT8 || format == Q8_0) {
            bytes = word_at(words, quad);
        } else if (format == INT4 || format == Q4_0) {
            bytes = bits_of(word_at(words, quad % 4), quad / 4 * 4, 4), zero = 8;
        } else if (format == Q5_0) {
            uvec fifths = (word_at(words, 0) >> 4 * quad & 15) * 0x02040810 & 0x10101010;
            bytes = bits_of(word_at(words, 1 + quad % 4), quad / 4 * 4, 4) | fifths, zero = 16;
        } else if (format == Q4_K) {
            bytes = bits_of(word_at(words, 3 + group / 2 * 8 + quad), group % 2 * 4, 4);
        } else {
            uvec low = word_at(words, group / 4 * 16 + group % 2 * 8 + quad);
            uvec high = word_at(words, 32 + group / 4 * 8 + quad);
            bytes = bits_of(low, group % 4 / 2 * 4, 4) | bits_of(high, group % 4 * 2, 2) << 4;
            zero = 32;
        }
        codes->quads[quad] = format == INT4 ? look_up((ivec)(levels + (uint8_t)offset), (ivec)bytes)
                                            : (ivec)((bvec)bytes + (uint8_t)(offset - zero));
    }
}

// Where products are summed in 16 bits, no norm of the weights that share such a sum may pass this.
#define MAX_WEIGHT_NORM 176

// Scales a group of signed bytes down to that norm, and raises them as `round_group` does.
INLINE void shrink(Codes *codes) {
#if SUMS_IN_SHORTS
    ivec first = {0}, second = {0};
    EACH(quad, QUADS) {
        uvec squares = (uvec)squared_pairs(codes->quads[quad]);
        first += (ivec)(squares & 0xffff), second += (ivec)(squares >> 16);
    }
    vec norm = root(larger(as_floats(first), as_floats(second)));
    // The norm may be a little low, and the limit is lowered to match.
    ivec factor = rounded(smaller((MAX_WEIGHT_NORM - 1) * 32768.f / norm, splat(32767)));
    codes->scale *= 32768 / as_floats(factor);
    factor |= factor << 16;
    EACH(quad, QUADS)
        codes->quads[quad] = (ivec)((bvec)scaled_bytes(codes->quads[quad], factor) + BYTE_OFFSET);
#endif
}

// Rounds one group of 16-bit weights to bytes, as `unpack` would give them. Each lane's weights
// begin `start` values into one of the `outputs`.
INLINE void round_group(const int format, const bf16 *const *outputs, long start, Codes *codes) {
    vec weights[GROUP], squares[8] = {0};
    const int at_once = format == BF16 ? 2 * LANES : LANES;
    EACH(part, GROUP / at_once) {
        vec columns[LANES];
        EACH(lane, LANES) {
            const bf16 *from = outputs[lane] + start + part * at_once;
            columns[lane] = format == BF16 ? load(from) : load_fp16(from);
        }
        transpose(columns);
        EACH(column, LANES)
            EACH(half, at_once / LANES) {
                int at = part * at_once + column * at_once / LANES + half;
                uvec bits = (uvec)columns[column];
                weights[at] = (vec)(format == FP16 ? bits : half ? bits & 0xffff0000 : bits << 16);
                vec *sum = &squares[at % 8];
                *sum = SUMS_IN_SHORTS ? multiply_add(weights[at], weights[at], *sum)
                                      : larger(*sum, magnitude(weights[at]));
            }
    }
    vec peak = splat(1e-30f), shares[2] = {0};
    EACH(at, 8) peak = larger(peak, squares[at]), shares[at / 2 % 2] += squares[at];
    // The norm of four weights is a good enough bound on the largest, and costs nothing more.
    vec scale =
        SUMS_IN_SHORTS
            ? root(larger(peak * (1.f / INT8_MAX / INT8_MAX),
                          larger(shares[0], shares[1]) * (1.f / MAX_WEIGHT_NORM / MAX_WEIGHT_NORM)))
            : peak * (1.f / INT8_MAX);
    codes->scale = scale;
    // Adding `lift` leaves the rounded weight, raised by 128, in a float's lowest byte.
    vec inverse = 1 / scale, lift = splat((1 << 23) + 128);
    EACH(quad, QUADS) {
        uvec bytes = (uvec)splat_bits(0x4b000000) ^ 0x01010101u * (128 - BYTE_OFFSET);
        EACH(at, 4) bytes ^= (uvec)multiply_add(weights[4 * quad + at], inverse, lift) << 8 * at;
        codes->quads[quad] = (ivec)bytes;
    }
}
