// A linear layer in any format, and the norm before it.
#pragma once
#include "quantised.h"
#include "wide.h"
#ifdef __AMX_BF16__
#include "amx_linear.h"
#endif

typedef struct {
    const float *weight, *bias;  // with a bias it is a LayerNorm, and without one an RMSNorm
    float epsilon;
} Norm;

static void normalise(const Norm *norm, const float *values, int count, float *out) {
    vec sums = splat(0), squares = splat(0);
    for (int at = 0; norm->bias && at < count; at += LANES) sums += load(values + at);
    float mean = total(sums) / count;
    for (int at = 0; at < count; at += LANES)
        squares = multiply_add(load(values + at) - mean, load(values + at) - mean, squares);
    float scale = 1 / sqrtf(total(squares) / count + norm->epsilon);
    for (int at = 0; at < count; at += LANES)
        store(out + at, multiply_add((load(values + at) - mean) * scale, load(norm->weight + at),
                                     norm->bias ? load(norm->bias + at) : splat(0)));
}

// Rows in the numbers that a matrix multiplies. The first are rough: they may be computed in 8
// bits.
typedef struct {
    float *packed;
    int count, rough;
} Inputs;

// The other rows lie behind the rough ones' tiles. `binding.py` leaves room for both.
INLINE float *fine_part(const Matrix *matrix, Inputs inputs) {
    long tiles = (inputs.rough + BYTE_ROWS - 1) / BYTE_ROWS;
    return inputs.packed + tiles * BYTE_ROWS * matrix->inputs / 2;
}

static void pack(const Matrix *matrix, const float *values, Inputs inputs, long row) {
    float *packed = fine_part(matrix, inputs);
    if (row < inputs.rough)
        pack_bytes(matrix, 1, values, (InputGroup *)inputs.packed, row);
    else if (matrix->format >= INT8)
        pack_bytes(matrix, 0, values, (InputGroup *)packed, row - inputs.rough);
#ifdef __AMX_BF16__
    else if (matrix->format == BF16)
        pack_bf16(matrix->inputs, values, packed, row - inputs.rough);
#endif
    else
        pack_shorts(matrix, values, packed, row - inputs.rough);
}

static void pack_rows(Thread *thread, const Matrix *matrix, const Norm *norm, const float *values,
                      Inputs inputs) {
    float normal[matrix->inputs];
    int has_norm = norm && norm->weight;
    SHARE(row, inputs.count) {
        const float *from = values + row * matrix->inputs;
        if (has_norm) normalise(norm, from, matrix->inputs, normal);
        pack(matrix, has_norm ? normal : from, inputs, row);
    }
    barrier(thread);
}

// Sets this thread's share of `out[rows, outputs]` to the product, or adds it. No barrier follows.
static void multiply(Thread *thread, const Matrix *matrix, Inputs inputs, float *out, int adds) {
    const float *packed = fine_part(matrix, inputs);
    int rows = inputs.count - inputs.rough;
    if (inputs.rough)
        multiply_bytes(thread, matrix, 1, (InputGroup *)inputs.packed, inputs.rough, out, adds);
    if (!rows) return;
    out += (long)inputs.rough * matrix->outputs;
    if (matrix->format >= INT8)
        multiply_bytes(thread, matrix, 0, (const InputGroup *)packed, rows, out, adds);
#ifdef __AMX_BF16__
    else if (matrix->format == BF16)
        multiply_bf16(thread, matrix, packed, rows, out, adds);
#endif
    else
        multiply_wide(thread, matrix, packed, rows, out, adds);
}
