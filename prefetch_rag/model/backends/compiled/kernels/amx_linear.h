// Products of bf16 weights on the matrix unit. Rows are rounded to bf16 as stock transformers does,
// and weights are transposed a block at a time from where they lie in the checkpoint.
#pragma once
#include "amx.h"
#include "matrix.h"

#define AMX_BLOCK (2 * AMX_ROWS)
// Over this many steps, a block's weights stay in the second cache beside the rows.
#define AMX_SPAN 96

// Rows are packed in tiles: for each step, the inputs of each row.
static void pack_bf16(int inputs, const float *values, float *packed, long row) {
    float *to = packed + row / AMX_ROWS * AMX_ROWS * inputs / 2 + row % AMX_ROWS * LANES;
    for (int at = 0; at < inputs; at += AMX_TERMS, to += AMX_ROWS * LANES)
        store(to, as_bf16(load(values + at), load(values + at + LANES)));
}

// Reads the next block into the cache during the work on this one. Memory serves several streams
// faster than one.
#define STREAMS 4
typedef struct {
    const char *start;
    long stream_bytes;
    unsigned done, pace;  // in lines
} Fetch;

INLINE void fetch_lines(Fetch *fetch) {
    for (unsigned stop = fetch->done + fetch->pace; fetch->done < stop; fetch->done++)
        __builtin_prefetch(fetch->start + fetch->done % STREAMS * fetch->stream_bytes +
                               fetch->done / STREAMS * 64, 0, 2);
}

// For each step, a tile of the first half of the block's outputs, and one of the second.
INLINE void transpose_block(const Matrix *matrix, int first, int start, int end, vec *to,
                            Fetch *fetch) {
    for (int step = start; step < end; step++)
        for (int output = first; output < first + AMX_BLOCK; output += AMX_ROWS, to += AMX_ROWS) {
            vec rows[AMX_ROWS];
            EACH(o, AMX_ROWS) {
                long own = MIN(output + o, matrix->outputs - 1);
                rows[o] = load(matrix->weights + 2 * own * matrix->inputs + 64 * step);
            }
            fetch_lines(fetch);
            transpose(rows);
            EACH(o, AMX_ROWS) to[o] = rows[o];
        }
}

// Sets `sums[AMX_BLOCK, AMX_BLOCK]` for one or two tiles of rows, which lie `apart`.
INLINE void multiply_block(const int tiles, const vec *weights, const float *inputs, long apart,
                           int steps, vec *sums, Fetch *fetch) {
    AMX_ZERO(0); AMX_ZERO(1); AMX_ZERO(2); AMX_ZERO(3);
    for (int step = 0; step < steps; step++, weights += AMX_BLOCK, inputs += AMX_ROWS * LANES) {
        AMX_LOAD(4, inputs, 64);
        AMX_LOAD(6, weights, 64);
        AMX_ADD_PRODUCT(0, 4, 6);
        AMX_LOAD(7, weights + AMX_ROWS, 64);
        AMX_ADD_PRODUCT(1, 4, 7);
        if (tiles == 2) {
            AMX_LOAD(5, inputs + apart, 64);
            AMX_ADD_PRODUCT(2, 5, 6);
            AMX_ADD_PRODUCT(3, 5, 7);
        }
        fetch_lines(fetch);
    }
    AMX_STORE(0, sums, 128);
    AMX_STORE(1, sums + 1, 128);
    if (tiles == 2) {
        AMX_STORE(2, sums + AMX_BLOCK, 128);
        AMX_STORE(3, sums + AMX_BLOCK + 1, 128);
    }
}

INLINE void write_block(const Matrix *matrix, int first, const vec *sums, int rows, float *out,
                        int adds, const float *bias) {
    EACH(half, 2) {
        int from = first + half * LANES, left = MAX(0, MIN(matrix->outputs - from, LANES));
        __mmask16 mask = (1 << left) - 1;
        vec offset = bias ? (vec)_mm512_maskz_loadu_ps(mask, bias + from) : splat(0);
        for (long row = 0; row < rows; row++) {
            float *to = out + row * matrix->outputs + from;
            vec sum = sums[2 * row + half] + offset;
            if (adds) sum += _mm512_maskz_loadu_ps(mask, to);
            _mm512_mask_storeu_ps(to, mask, sum);
        }
    }
}

// This thread's share is one unbroken run of the weights, which it reads one block ahead.
static void multiply_bf16(Thread *thread, const Matrix *matrix, const float *packed, int rows,
                          float *out, int adds) {
    vec weights[AMX_SPAN * AMX_BLOCK], sums[2 * AMX_BLOCK];
    int steps = matrix->inputs / AMX_TERMS, spans = (steps + AMX_SPAN - 1) / AMX_SPAN;
    int passes = 2 + (rows + AMX_BLOCK - 1) / AMX_BLOCK, lines = (AMX_BLOCK + passes - 1) / passes;
    long apart = AMX_ROWS * matrix->inputs / 2, bytes = 2L * AMX_BLOCK * matrix->inputs;
    amx_begin();
    SHARE(block, (matrix->outputs + AMX_BLOCK - 1) / AMX_BLOCK) {
        int first = block * AMX_BLOCK;
        Fetch fetch = {matrix->weights + (block + 1) * bytes, bytes / STREAMS, 0, lines};
        for (int span = 0; span < spans; span++) {
            int start = steps * span / spans, end = steps * (span + 1) / spans;
            transpose_block(matrix, first, start, end, weights, &fetch);
            for (long row = 0; row < rows; row += AMX_BLOCK) {
                const float *inputs = packed + row / AMX_ROWS * apart + start * AMX_ROWS * LANES;
                if (rows - row > AMX_ROWS)
                    multiply_block(2, weights, inputs, apart, end - start, sums, &fetch);
                else
                    multiply_block(1, weights, inputs, apart, end - start, sums, &fetch);
                write_block(matrix, first, sums, MIN(rows - row, AMX_BLOCK),
                            out + row * matrix->outputs, adds || span, span ? NULL : matrix->bias);
            }
        }
    }
    amx_end();
}
