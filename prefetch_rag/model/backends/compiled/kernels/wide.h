// Matrix products in 16-bit integers, which a CPU multiplies twice as fast as fp32. The weights are
// converted a block at a time from where they lie in the checkpoint, so no second copy is needed.
// Integer sums are exact: a row's result does not depend on the other rows.
#pragma once
#include "matrix.h"

// No sum of products exceeds the product of the two norms. `weights.py` keeps an output's norm
// under 32,500 and this keeps a row's under twice that, so every sum fits 32 bits.
#define MAX_ROW_NORM 65000
// A tile's sums fill the registers.
#define TILE_OUTPUTS (REGISTERS / 8)
#define TILE_ROWS 6
#define STEP_INPUTS (2 * LANES)
// Over this many inputs, a tile's rows stay in the first cache.
#define SPAN_INPUTS 1024
#define FEW_ROWS 12
#define BLOCK 48

// Rows are packed in tiles: for each step, the inputs of each row; and at the end their scales.
INLINE long tile_floats(const Matrix *matrix) { return TILE_ROWS * (matrix->inputs / 2 + 16L); }

static void pack_shorts(const Matrix *matrix, const float *values, float *packed, long row) {
    int inputs = matrix->inputs;
    vec peaks = splat(1e-30f), squares = splat(0);
    for (int at = 0; at < inputs; at += LANES) {
        vec part = load(values + at);
        peaks = larger(peaks, larger(part, -part));
        squares = multiply_add(part, part, squares);
    }
    float scale = sqrtf(total(squares)) / MAX_ROW_NORM;
    scale = MAX(largest(peaks) / INT16_MAX, scale);  // in this order, a NaN stays
    float *tile = packed + row / TILE_ROWS * tile_floats(matrix);
    tile[TILE_ROWS * inputs / 2 + row % TILE_ROWS] = scale;
    float *to = tile + row % TILE_ROWS * LANES, inverse = 1 / scale;
    for (int at = 0; at < inputs; at += STEP_INPUTS, to += TILE_ROWS * LANES)
        EACH(half, 2)
            store_low_halves(to + half * LANES / 2,
                             (uvec)rounded(load(values + at + half * LANES) * inverse));
}

// Reads the next block of weights into the cache, evenly over the work on this one.
typedef struct {
    const char *at;
    long pace;
} Lookahead;

#define FETCHES_A_STEP (TILE_OUTPUTS * 2 * STEP_INPUTS / 64)

INLINE const char *look_ahead(const char *at, long pace) {
    EACH(line, FETCHES_A_STEP) __builtin_prefetch(at += pace, 0, 2);
    return at;
}

// A span of steps of a block of outputs, as integers: for each tile and step, each output's.
INLINE void convert(const int format, const Matrix *matrix, int first, int stop, long start,
                    long end, ivec *to, Lookahead *ahead) {
    const long bytes = 2 * STEP_INPUTS, row_bytes = 2L * matrix->inputs;
    const char *fetch = ahead->at;
    for (const long pace = ahead->pace; first < stop; first += TILE_OUTPUTS) {
        const char *weights[TILE_OUTPUTS];
        vec inverses[TILE_OUTPUTS];
        EACH(o, TILE_OUTPUTS) {
            weights[o] = matrix->weights + MIN(first + o, stop - 1) * row_bytes;
            inverses[o] = splat(1 / matrix->scales[MIN(first + o, stop - 1)]);
        }
        for (long at = start * bytes; at < end * bytes; at += bytes) {
            fetch = look_ahead(fetch, pace);
            EACH(o, TILE_OUTPUTS)
                *to++ = format == FP16 ? fp16_as_shorts(weights[o] + at, inverses[o])
                                       : bf16_as_shorts(weights[o] + at, inverses[o]);
        }
    }
    ahead->at = fetch;
}

// Add to `out` what a span of steps gives, for a tile of rows and a block of outputs.
INLINE void add_tiles(const int rows, const Matrix *matrix, int first, int stop, long start,
                      long end, const ivec *weights, const float *tile, float *out,
                      Lookahead *ahead) {
    const float *row_scales = tile + TILE_ROWS * matrix->inputs / 2;
    const char *fetch = ahead->at;
    for (const long pace = ahead->pace; first < stop; first += TILE_OUTPUTS) {
        ivec sums[TILE_ROWS * TILE_OUTPUTS] = {0};
        const float *inputs = tile + start * TILE_ROWS * LANES;
        for (long step = start; step < end; step++, inputs += TILE_ROWS * LANES) {
            fetch = look_ahead(fetch, pace);
            ivec held[TILE_OUTPUTS];
            EACH(o, TILE_OUTPUTS) held[o] = *weights++;
            EACH(r, rows) {
                ivec row = (ivec)load(inputs + r * LANES);
                EACH(o, TILE_OUTPUTS) ADD_SHORT_PRODUCTS(sums[r * TILE_OUTPUTS + o], held[o], row);
            }
        }
        four totals[TILE_ROWS * TILE_OUTPUTS / 4];
        EACH(at, (rows * TILE_OUTPUTS + 3) / 4) totals[at] = whole_totals(sums + 4 * at);
        if (TILE_OUTPUTS == 4 && first + 4 <= stop) {
            four scales, before;
            memcpy(&scales, matrix->scales + first, sizeof scales);
            EACH(r, rows) {
                float *to = out + (long)r * matrix->outputs + first;
                memcpy(&before, to, sizeof before);
                before += totals[r] * scales * row_scales[r];
                memcpy(to, &before, sizeof before);
            }
            continue;
        }
        EACH(o, TILE_OUTPUTS)
            if (first + o < stop)
                EACH(r, rows) {
                    float *to = out + (long)r * matrix->outputs + first + o;
                    int at = r * TILE_OUTPUTS + o;
                    *to += totals[at / 4][at % 4] * matrix->scales[first + o] * row_scales[r];
                }
    }
    ahead->at = fetch;
}

static void add_block(const Matrix *matrix, int first, int stop, const float *packed, int rows,
                      float *out, Lookahead ahead) {
    int spans = (matrix->inputs + SPAN_INPUTS - 1) / SPAN_INPUTS,
        steps = matrix->inputs / STEP_INPUTS;
    ivec weights[BLOCK * SPAN_INPUTS / STEP_INPUTS];
    for (int span = 0; span < spans; span++) {
        int start = steps * span / spans, end = steps * (span + 1) / spans;
        if (matrix->format == FP16)
            convert(FP16, matrix, first, stop, start, end, weights, &ahead);
        else
            convert(BF16, matrix, first, stop, start, end, weights, &ahead);
        for (long row = 0; row < rows; row += TILE_ROWS) {
            const float *tile = packed + row / TILE_ROWS * tile_floats(matrix);
            float *to = out + row * matrix->outputs;
            EACH(less, TILE_ROWS)
                if (less + 1 == MIN(rows - row, TILE_ROWS))
                    add_tiles(less + 1, matrix, first, stop, start, end, weights, tile, to, &ahead);
        }
    }
}

// This thread's share is one unbroken run of the weights.
static void multiply_wide(Thread *thread, const Matrix *matrix, const float *packed, int rows,
                          float *out, int adds) {
    long tiles = (matrix->outputs + TILE_OUTPUTS - 1) / TILE_OUTPUTS;
    int first = share_start(thread, thread->number, tiles) * TILE_OUTPUTS,
        stop = MIN(share_start(thread, thread->number + 1, tiles) * TILE_OUTPUTS, matrix->outputs);
    int block = rows <= FEW_ROWS ? TILE_OUTPUTS : BLOCK, bytes = 2;
    int fetches = FETCHES_A_STEP * (1 + (rows + TILE_ROWS - 1) / TILE_ROWS);
    long pace = (TILE_OUTPUTS * STEP_INPUTS * bytes + fetches - 1) / fetches;
    for (; rows && first < stop; first += block) {
        int next = MIN(first + block, stop);
        for (long row = 0; row < rows; row++) {
            float *to = out + row * matrix->outputs;
            if (!adds) memset(to + first, 0, (next - first) * sizeof(float));
            for (int o = first; matrix->bias && o < next; o++) to[o] += matrix->bias[o];
        }
        long fetched = next < stop ? next : first;
        Lookahead ahead = {matrix->weights + fetched * matrix->inputs * bytes,
                           next < stop ? pace : 0};
        add_block(matrix, first, next, packed, rows, out, ahead);
    }
}
