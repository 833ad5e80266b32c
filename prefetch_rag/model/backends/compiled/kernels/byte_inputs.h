// Rounding a row's inputs to bytes, with a scale for each group, for the products of `quantised.h`.
#pragma once
#include "panels.h"

#define BYTE_ROWS 6
// With what rounding adds, this norm times `MAX_WEIGHT_NORM` fits 16 bits.
#define MAX_INPUT_NORM 181

typedef struct {
    int32_t quads[QUADS];
    float scale, lowering;              // the second is the negated sum of the inputs
    int32_t whole, halves[2], widened;  // each takes the weights' offset out of such a sum again
} InputGroup;

INLINE int has_whole_bytes(int format) { return format <= INT8 || format == Q8_0; }

INLINE int weight_offset(int format, int is_rough) {
    return is_rough && has_whole_bytes(format) ? BYTE_OFFSET : WEIGHT_OFFSET;
}

// A 16-bit lane sums either the first two places of each quad, or the last two. This returns the
// sums of those at the indices 1 and 3.
INLINE four lane_sums(vec places) { return folded(places + (vec)((lvec)places << 32)); }

INLINE float larger_lane(vec places) {
    four sums = lane_sums(places);
    return MAX(sums[1], sums[3]);
}

// The smallest scale that keeps a rough row's sums within 16 bits.
INLINE float rough_scale(const float *values) {
    vec pairs = splat(1e-30f), squares = splat(0);
    EACH(part, GROUP / LANES) {
        vec own = magnitude(load(values + part * LANES));
        pairs = larger(pairs, own + (vec)((lvec)own << 32));
        squares = multiply_add(own, own, squares);
    }
    float for_sums = root(splat(larger_lane(squares)))[0] * (1.f / MAX_INPUT_NORM);
    return MAX(largest(pairs) * (1.f / INT8_MAX), for_sums);
}

INLINE float fine_scale(const float *values) {
    vec peaks = splat(1e-30f);
    EACH(part, GROUP / LANES) peaks = larger(peaks, magnitude(load(values + part * LANES)));
    return largest(peaks) / INT8_MAX;
}

INLINE int32_t correction(uint32_t offset, uint32_t first_lane, uint32_t second_lane) {
    return SUMS_IN_SHORTS ? (-offset * first_lane & 0xffff) | -offset * second_lane << 16
                          : -offset * (first_lane + second_lane);
}

INLINE void round_inputs(int offset, const float *values, InputGroup *packed) {
    vec sums[2] = {0}, inverse = splat(1 / packed->scale);
    EACH(part, GROUP / LANES) {
        vec scaled = load(values + part * LANES) * inverse;
        store_bytes((int8_t *)packed->quads + part * LANES, rounded(scaled));
        sums[part * LANES / (GROUP / 2)] +=
            multiply_add(scaled, splat(0), as_floats(rounded(scaled)));  // a NaN stays
    }
    four first = lane_sums(sums[0]), second = lane_sums(sums[1]), both = first + second;
    float sum = both[1] + both[3];
    if (sum != sum) packed->scale = NAN, sum = 0, first = second = (four){0};
    packed->lowering = -sum * packed->scale, packed->widened = -offset * (int)sum;
    int a = first[1], b = first[3], c = second[1], d = second[3];
    packed->whole = correction(offset, a + c, b + d);
    packed->halves[0] = correction(offset, a, b), packed->halves[1] = correction(offset, c, d);
}

// Rows are packed in tiles: for each group, the inputs of each row.
static inline void pack_bytes(const Matrix *matrix, int is_rough, const float *values,
                              InputGroup *packed, long row) {
    int groups = matrix->inputs / GROUP, offset = weight_offset(matrix->format, is_rough);
    packed += row / BYTE_ROWS * BYTE_ROWS * groups + row % BYTE_ROWS;
    // In one loop, each group would wait for its own root and division.
    for (int at = 0; at < groups; at++)
        packed[at * BYTE_ROWS].scale = offset > WEIGHT_OFFSET ? rough_scale(values + at * GROUP)
                                                              : fine_scale(values + at * GROUP);
    for (int at = 0; at < groups; at++)
        round_inputs(offset, values + at * GROUP, packed + at * BYTE_ROWS);
}
