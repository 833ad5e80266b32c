// Matrix products of 8-bit or 4-bit weights and 8-bit inputs, both scaled by groups of inputs.
// Sums within a group are exact, and groups are added in order: a row's result does not depend on
// the other rows.
#pragma once
#include "matrix.h"

// A panel of outputs holds, for each group: a bf16 scale for each output, then for each quad of
// inputs each output's four codes. At 4 bits, the later quads lie in the earlier ones' high bits.
#define PANEL 32
#define GROUP 32
#define QUADS (GROUP / 4)
#define SCALE_BYTES (PANEL * (int)sizeof(bf16))
#define GROUP_BYTES(format) (SCALE_BYTES + PANEL * GROUP / ((format) == INT4 ? 2 : 1))

// What the 4-bit codes stand for: closer together near zero, where most weights lie.
static const int8_t LEVELS[16] = {-63, -50, -40, -31, -24, -17, -11, -5,
                                  0,   6,   12,  18,  26,  34,  44,  56};

// A group's weights stay in the registers while the rows pass.
#define HELD_VECTORS (REGISTERS / 16)
#define ROWS_AT_ONCE 64
#define LOOKAHEAD_BYTES 8192

typedef struct {
    int32_t quads[QUADS];
    float scale;
    int32_t correction;  // takes WEIGHT_OFFSET out of the sum again
} InputGroup;

// `packed` is [groups, rows].
static inline void pack_bytes(int inputs, const float *values, InputGroup *packed, int rows) {
    for (const float *end = values + inputs; values < end; values += GROUP, packed += rows) {
        vec peaks = splat(1e-30f), sums = splat(0);
        EACH(part, GROUP / LANES)
            peaks =
                larger(peaks, larger(load(values + part * LANES), -load(values + part * LANES)));
        float scale = largest(peaks) / INT8_MAX;
        EACH(part, GROUP / LANES) {
            vec scaled = load(values + part * LANES) * (1 / scale);
            store_bytes((int8_t *)packed->quads + part * LANES, rounded(scaled));
            sums += multiply_add(scaled, splat(0), as_floats(rounded(scaled)));
        }
        float sum = total(sums);
        packed->scale = sum == sum ? scale : NAN;
        packed->correction = sum == sum ? -WEIGHT_OFFSET * (int)sum : 0;
    }
}

INLINE void add_rows(const int rows, const int are_raised, ivec weights[QUADS][HELD_VECTORS],
                     const vec *scales, const InputGroup *inputs, float *out) {
    ivec sums[2][HELD_VECTORS];
    EACH(r, rows)
        EACH(v, HELD_VECTORS) sums[r][v] = splat_bits(are_raised ? inputs[r].correction : 0);
    EACH(quad, QUADS)
        EACH(r, rows) {
            ivec own = splat_bits(inputs[r].quads[quad]);
            EACH(v, HELD_VECTORS)
                sums[r][v] = add_byte_products(are_raised, sums[r][v], weights[quad][v], own);
        }
    EACH(r, rows)
        EACH(v, HELD_VECTORS) {
            float *to = out + r * PANEL + v * LANES;
            store(to, multiply_add(as_floats(sums[r][v]), scales[v] * inputs[r].scale, load(to)));
        }
}

// Adds one group's part to `out[rows, PANEL]`.
INLINE void add_group(const int format, const char *group, ivec levels, const InputGroup *inputs,
                      int rows, float *out) {
    const int are_raised = format == INT4 || RAISES_INT8, lines = GROUP_BYTES(format) / 64;
    const int stored_quads = format == INT4 ? QUADS / 2 : QUADS;
    const char *fetch = group + LOOKAHEAD_BYTES;
    // Evenly over the rows: a burst would stall until the first lines have come.
    const int passes = PANEL / (HELD_VECTORS * LANES), turns = passes * (rows / 2 + 1);
    const int at_once = (lines + turns - 1) / turns;
    for (int first = 0; first < PANEL; first += HELD_VECTORS * LANES) {
        ivec weights[QUADS][HELD_VECTORS];
        vec scales[HELD_VECTORS];
        EACH(v, HELD_VECTORS) {
            scales[v] = load_bf16((const bf16 *)group + first + v * LANES);
            EACH(quad, stored_quads) {
                uvec codes =
                    (uvec)load(group + SCALE_BYTES + 4 * (quad * PANEL + first + v * LANES));
                if (format == INT4) {
                    weights[quad][v] = look_up(levels, (ivec)(codes & 0x0f0f0f0f));
                    weights[quad + QUADS / 2][v] = look_up(levels, (ivec)(codes >> 4 & 0x0f0f0f0f));
                } else {
                    weights[quad][v] = (ivec)(are_raised ? codes ^ 0x80808080 : codes);
                }
            }
        }
        for (int row = 0;; row += 2) {
            const char *end = MIN(fetch + 64 * at_once, group + LOOKAHEAD_BYTES + 64 * lines);
            for (; fetch < end; fetch += 64) __builtin_prefetch(fetch, 0, 2);
            if (row + 2 > rows) break;
            add_rows(2, are_raised, weights, scales, inputs + row, out + row * PANEL + first);
        }
        if (rows % 2)
            add_rows(1, are_raised, weights, scales, inputs + rows - 1,
                     out + (rows - 1) * PANEL + first);
    }
}

INLINE void multiply_panels(const int format, Thread *thread, const Matrix *matrix,
                            const InputGroup *packed, int rows, float *out, int adds) {
    int groups = matrix->inputs / GROUP;
    uint8_t levels[sizeof(ivec)];
    for (unsigned at = 0; at < sizeof levels; at++) levels[at] = LEVELS[at % 16] + WEIGHT_OFFSET;
    _Alignas(64) float sums[ROWS_AT_ONCE * PANEL];
    SHARE(panel, (matrix->outputs + PANEL - 1) / PANEL)
        for (long start = 0; start < rows; start += ROWS_AT_ONCE) {
            int count = MIN(ROWS_AT_ONCE, rows - start), first = panel * PANEL;
            int outputs = MIN(PANEL, matrix->outputs - first);
            memset(sums, 0, count * PANEL * sizeof(float));
            for (long group = 0; group < groups; group++)
                add_group(format, matrix->weights + (panel * groups + group) * GROUP_BYTES(format),
                          (ivec)load(levels), packed + group * rows + start, count, sums);
            for (long row = 0; row < count; row++) {
                float *to = out + (start + row) * matrix->outputs + first;
                const float *from = sums + row * PANEL;
                int whole = outputs / LANES * LANES;
                for (int o = 0; o < whole; o += LANES)
                    store(to + o, load(from + o) + (adds ? load(to + o) : splat(0)));
                for (int o = whole; o < outputs; o++) to[o] = from[o] + (adds ? to[o] : 0);
                for (int o = 0; matrix->bias && o < outputs; o++) to[o] += matrix->bias[first + o];
            }
        }
}
