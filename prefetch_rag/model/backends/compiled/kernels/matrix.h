// A linear layer's weights.
#pragma once
#include "threads.h"

// The formats from Q8_0 on hold the numbers of GGUF's types of the same names.
enum { BF16, FP16, INT8, INT4, Q8_0, Q4_0, Q5_0, Q4_K, Q6_K, FORMATS };

typedef struct {
    const char *weights;  // [outputs, inputs] in 16 bits; else in the panels of `panels.h`
    const float *scales;  // in 16 bits, an output's weights are whole multiples of its scale
    const float *bias;
    int outputs, inputs, format;
} Matrix;
