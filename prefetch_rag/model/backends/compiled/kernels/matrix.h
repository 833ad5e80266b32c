// A linear layer's weights.
#pragma once
#include "threads.h"

enum { BF16, FP16, INT8, INT4 };

typedef struct {
    const char *weights;  // [outputs, inputs] in 16 bits; else in the panels of `quantised.h`
    const float *scales;  // in 16 bits, an output's weights are whole multiples of its scale
    const float *bias;
    int outputs, inputs, format;
} Matrix;
