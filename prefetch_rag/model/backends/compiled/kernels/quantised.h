// Matrix products of bytes, with weights and inputs both scaled by groups of inputs.
// Sums within a group are exact, and groups are added in order: a row's result does not depend on
// the other rows.
//
// Without VNNI, x86 multiplies pairs of bytes into 16-bit lanes, and widening those costs as much
// again. So products stay in 16 bits for as long as their sum is sure to fit. That comes for free
// with weights of six bits or fewer. Wider weights and their inputs must be rounded a little more
// coarsely, which is done only for rough rows. The weights are rounded a span at a time from where
// they lie, so no second copy is needed.
#pragma once
#include "byte_inputs.h"

#define HELD_VECTORS 2
#define PASSES (PANEL / LANES / HELD_VECTORS)
#define FEW_BYTE_ROWS 24
// This many groups of a panel are unpacked at once. Wide vectors need them in the first cache.
#define SPAN_GROUPS (LANES == 16 ? 16 : 32)
#define LOOKAHEAD_BYTES 8192

// These are the ways to sum a group's products.
enum {
    WHOLE,     // all at once
    LOWERED,   // the same, with weights that need no offset and are lowered by `Codes.more`
    HALVES,    // in two halves, of which the second is scaled by `Codes.more`
    WIDENED,   // each quad in 32 bits
    UNRAISED,  // the same, with weights that have no room for an offset
};

// Reads the weights that come next into the cache, evenly over the work on these.
typedef struct {
    const char *at;
    long pace;
    int lines;
} Prefetch;

INLINE void prefetch(Prefetch *ahead) {
    for (int line = 0; line < ahead->lines; line++)
        __builtin_prefetch(ahead->at += ahead->pace, 0, 2);
}

// Adds one group's part to `out[rows, PANEL]`, for the outputs that `codes` holds.
INLINE void add_rows(const int rows, const int vectors, const int way, const Codes *codes,
                     const InputGroup *inputs, float *out) {
    const int parts = way == HALVES ? 2 : 1, is_wide = way >= WIDENED;
    EACH(part, parts) {
        ivec sums[BYTE_ROWS][HELD_VECTORS];
        EACH(r, rows) {
            ivec start = splat_bits(way == UNRAISED  ? 0
                                    : way == WIDENED ? inputs[r].widened
                                    : way == HALVES  ? inputs[r].halves[part]
                                                     : inputs[r].whole);
            EACH(v, vectors) sums[r][v] = start;
        }
        EACH(step, QUADS / parts) {
            int quad = part * QUADS / parts + step;
            ivec held[HELD_VECTORS];
            EACH(v, vectors) held[v] = codes[v].quads[quad];
            EACH(r, rows) {
                ivec own = splat_bits(inputs[r].quads[quad]);
                EACH(v, vectors)
                    if (is_wide)
                        sums[r][v] = add_wide_products(way == WIDENED, sums[r][v], held[v], own);
                    else if (way == LOWERED && !step)
                        sums[r][v] = byte_products(held[v], own);
                    else
                        sums[r][v] = add_byte_products(sums[r][v], held[v], own);
            }
        }
        EACH(r, rows)
            EACH(v, vectors) {
                float *to = out + r * PANEL + v * LANES;
                vec scale = (part ? codes[v].more : codes[v].scale) * inputs[r].scale;
                vec sum = as_floats(is_wide ? sums[r][v] : widened(sums[r][v]));
                sum = multiply_add(sum, scale, load(to));
                if (way == LOWERED)
                    sum = multiply_add(codes[v].more, splat(inputs[r].lowering), sum);
                store(to, sum);
            }
    }
}

// A span of a panel's groups, unpacked.
typedef struct {
    Codes codes[SPAN_GROUPS][PANEL / LANES];
    int groups;
    long tile_groups;  // the inputs of one tile of rows are this many `InputGroup`s
    Prefetch ahead;
} Span;

INLINE void add_span_with(const int rows, const int way, Span *span, const InputGroup *inputs,
                          float *out) {
    // The inputs of many rows outgrow the second cache, so the next tile's are fetched too.
    const char *next = (const char *)(inputs + span->tile_groups);
    const int pace = BYTE_ROWS * sizeof *inputs / PASSES;
    Prefetch ahead = span->ahead;
    for (unsigned long turn = 0, turns = span->groups * PASSES; turn < turns; turn++) {
        prefetch(&ahead);
        if (rows == BYTE_ROWS)
            EACH(line, (pace + 63) / 64) __builtin_prefetch(next + turn * pace + 64 * line, 0, 2);
        add_rows(rows, HELD_VECTORS, way, (Codes *)span->codes + turn * HELD_VECTORS,
                 inputs + turn / PASSES * BYTE_ROWS, out + turn % PASSES * HELD_VECTORS * LANES);
    }
    span->ahead = ahead;
}

// Adds the span's part to `out[rows, PANEL]`, for one tile of rows.
__attribute__((noinline)) static void add_span(int way, Span *span, const InputGroup *inputs,
                                               int rows, float *out) {
    EACH(each, SUMS_IN_SHORTS ? UNRAISED + 1 : HALVES + 1)
        if (way == each && rows == BYTE_ROWS)
            add_span_with(BYTE_ROWS, each, span, inputs, out);
        else if (way == each)
            for (int row = 0; row < rows; row++)
                add_span_with(1, each, span, inputs + row, out + row * PANEL);
}

INLINE int way_of(int format, int is_rough) {
    if (format == Q4_K) return LOWERED;
    if (format == Q6_K) return HALVES;
    if (!SUMS_IN_SHORTS) return WHOLE;
    if (format == INT8 || format == Q8_0) return is_rough ? WHOLE : UNRAISED;
    return format == INT4 ? WIDENED : WHOLE;
}

INLINE void unpack_group(const int format, int is_rough, const char *block, int group, int first,
                         Codes *codes) {
    int is_too_wide = SUMS_IN_SHORTS && has_whole_bytes(format);
    int offset = is_too_wide || format == Q4_K ? 0 : weight_offset(format, is_rough);
    unpack(format, block, group, first, offset, codes);
    if (is_too_wide && is_rough) shrink(codes);
}

INLINE long panel_bytes(const Matrix *matrix) {
    return matrix->inputs / GROUP / block_groups(matrix->format) * block_bytes(matrix->format);
}

INLINE void unpack_span_with(const int format, const Matrix *matrix, int is_rough, long panel,
                             long start, Span *span) {
    const char *weights = matrix->weights + panel * panel_bytes(matrix);
    const unsigned size = block_groups(format);  // every span begins with a block
    Prefetch ahead = span->ahead;
    for (int v = 0; v < PANEL / LANES; v++) {
        const bf16 *outputs[LANES];
        for (int lane = 0; format < INT8 && lane < LANES; lane++) {
            long output = MIN(panel * PANEL + v * LANES + lane, matrix->outputs - 1);
            outputs[lane] = (const bf16 *)matrix->weights + output * matrix->inputs;
        }
        for (int at = 0; at < span->groups; at++) {
            if (v % HELD_VECTORS == 0) prefetch(&ahead);
            if (format < INT8)
                round_group(format, outputs, (start + at) * GROUP, &span->codes[at][v]);
            else
                unpack_group(format, is_rough, weights + (start + at) / size * block_bytes(format),
                             at % size, v * LANES, &span->codes[at][v]);
        }
    }
    span->ahead = ahead;
}

__attribute__((noinline)) static void unpack_span(const Matrix *matrix, int is_rough, long panel,
                                                  long start, Span *span) {
    EACH(format, FORMATS)
        if (matrix->format == format)
            unpack_span_with(format, matrix, is_rough, panel, start, span);
}

// Adds one group's part to `out[rows, PANEL]`. The weights stay in the registers while the rows
// pass, which suits a few rows better than a span does.
INLINE void add_group(const int format, const char *block, const int group, long groups,
                      const InputGroup *inputs, unsigned rows, float *out) {
    const int vectors = REGISTERS / 16, way = way_of(format, 0), passes = PANEL / LANES / vectors;
    const int pace = block_bytes(format) / block_groups(format) / passes;
    const char *fetch = block + group * passes * pace + LOOKAHEAD_BYTES;
    for (int first = 0; first < PANEL; first += vectors * LANES, fetch += pace) {
        Codes codes[HELD_VECTORS];
        EACH(line, (pace + 63) / 64) __builtin_prefetch(fetch + 64 * line, 0, 2);
        EACH(v, vectors) unpack_group(format, 0, block, group, first + v * LANES, codes + v);
        const InputGroup *own = inputs;
        float *to = out + first;
        for (unsigned row = 2; row <= rows; row += 2, to += 2 * PANEL) {
            add_rows(2, vectors, way, codes, own, to);
            own += row % BYTE_ROWS ? 2 : (groups - 1) * BYTE_ROWS + 2;
        }
        if (rows % 2) add_rows(1, vectors, way, codes, own, to);
    }
}

// A block's groups are unrolled, so that the shifts which unpack them are constants.
INLINE void add_panel_with(const int format, const char *block, long groups,
                           const InputGroup *inputs, int rows, float *out) {
    for (long at = 0; at < groups; at += block_groups(format), block += block_bytes(format))
        EACH(group, block_groups(format))
            add_group(format, block, group, groups, inputs + (at + group) * BYTE_ROWS, rows, out);
}

__attribute__((noinline)) static void add_panel(const Matrix *matrix, long panel,
                                                const InputGroup *inputs, int rows, float *out) {
    const char *weights = matrix->weights + panel * panel_bytes(matrix);
    EACH(later, FORMATS - INT8)
        if (matrix->format == INT8 + later)
            add_panel_with(INT8 + later, weights, matrix->inputs / GROUP, inputs, rows, out);
}

// Copies a tile's sums, of which the last panel may have fewer than `PANEL` in a row.
INLINE void copy_sums(float *to, long to_stride, const float *from, long from_stride, int rows,
                      int outputs) {
    for (; rows--; to += to_stride, from += from_stride)
        if (outputs == PANEL)
            EACH(v, PANEL / LANES) store(to + v * LANES, load(from + v * LANES));
        else
            memcpy(to, from, outputs * sizeof(float));
}

// Sets `sums` to what the products are added to: the bias, and the rows of `before` if it is given.
static void begin_sums(float *sums, const Matrix *matrix, const float *bias, const float *before,
                       int rows, int outputs) {
    static const float zeros[PANEL];
    copy_sums(sums, PANEL, before ? before : zeros, before ? matrix->outputs : 0, rows, outputs);
    for (int row = 0; bias && row < rows; row++)
        for (int at = 0; at < outputs; at++) sums[row * PANEL + at] += bias[at];
}

static inline void multiply_bytes(Thread *thread, const Matrix *matrix, int is_rough,
                                  const InputGroup *packed, int rows, float *out, int adds) {
    int way = way_of(matrix->format, is_rough), groups = matrix->inputs / GROUP;
    long bytes = panel_bytes(matrix), tiles = (rows + BYTE_ROWS - 1) / BYTE_ROWS;
    long turns = groups * PASSES * (1 + tiles), lines = (bytes + 64 * turns - 1) / (64 * turns);
    _Alignas(64) float sums[FEW_BYTE_ROWS * PANEL] = {0};
    Span span;
    span.tile_groups = groups * BYTE_ROWS;
    SHARE(panel, (matrix->outputs + PANEL - 1) / PANEL) {
        int first = panel * PANEL, outputs = MIN(PANEL, matrix->outputs - first);
        const float *bias = matrix->bias ? matrix->bias + first : NULL;
        if (!is_rough && rows <= FEW_BYTE_ROWS) {
            begin_sums(sums, matrix, bias, adds ? out + first : NULL, rows, outputs);
            add_panel(matrix, panel, packed, rows, sums);
            copy_sums(out + first, matrix->outputs, sums, PANEL, rows, outputs);
            continue;
        }
        const char *next = matrix->weights + (panel + 1) * bytes;
        span.ahead = (Prefetch){next, (bytes + lines * turns - 1) / (lines * turns), lines};
        for (int start = 0; start < groups; start += SPAN_GROUPS) {
            span.groups = MIN(SPAN_GROUPS, groups - start);
            unpack_span(matrix, is_rough, panel, start, &span);
            for (long row = 0; row < rows; row += BYTE_ROWS) {
                int count = MIN(BYTE_ROWS, rows - row);
                float *to = out + row * matrix->outputs + first;
                if (row + 2 * BYTE_ROWS <= rows)
                    EACH(at, 2 * BYTE_ROWS)
                        __builtin_prefetch(to + (BYTE_ROWS + at / 2L) * matrix->outputs +
                                           at % 2 * 16);
                begin_sums(sums, matrix, start ? NULL : bias, start || adds ? to : NULL, count,
                           outputs);
                add_span(way, &span, packed + row * groups + start * BYTE_ROWS, count, sums);
                copy_sums(to, matrix->outputs, sums, PANEL, count, outputs);
            }
        }
    }
}
