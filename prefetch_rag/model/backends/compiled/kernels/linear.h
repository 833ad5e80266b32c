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

// One of `rows`, into the numbers that the matrix multiplies.
static void pack(const Matrix *matrix, const float *values, float *packed, long row, int rows) {
    if (matrix->format >= INT8)
        pack_bytes(matrix->inputs, values, (InputGroup *)packed + row, rows);
#ifdef __AMX_BF16__
    else if (matrix->format == BF16)
        pack_bf16(matrix->inputs, values, packed, row);
#endif
    else
        pack_shorts(matrix, values, packed, row);
}

static void pack_rows(Thread *thread, const Matrix *matrix, const Norm *norm, const float *values,
                      int rows, float *packed) {
    float normal[matrix->inputs];
    int has_norm = norm && norm->weight;
    SHARE(row, rows) {
        const float *from = values + row * matrix->inputs;
        if (has_norm) normalise(norm, from, matrix->inputs, normal);
        pack(matrix, has_norm ? normal : from, packed, row, rows);
    }
    barrier(thread);
}

// Sets this thread's share of `out[rows, outputs]` to the product, or adds it. No barrier follows.
static void multiply(Thread *thread, const Matrix *matrix, const float *packed, int rows,
                     float *out, int adds) {
    if (matrix->format == INT4)
        multiply_panels(INT4, thread, matrix, (const InputGroup *)packed, rows, out, adds);
    else if (matrix->format == INT8)
        multiply_panels(INT8, thread, matrix, (const InputGroup *)packed, rows, out, adds);
#ifdef __AMX_BF16__
    else if (matrix->format == BF16)
        multiply_bf16(thread, matrix, packed, rows, out, adds);
#endif
    else
        multiply_wide(thread, matrix, packed, rows, out, adds);
}
