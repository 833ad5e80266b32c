// Matrix products on weights as they lie in the checkpoint, so that no second copy is needed.
// A row's sums are taken in one fixed order: its result does not depend on the other rows.
#pragma once
#include "vectors.h"

typedef struct {
    const char *weights;  // [outputs, inputs], bf16, or int8 where there are scales
    const float *scales, *bias;
    int outputs, inputs;
} Matrix;

// A tile's sums fill the registers.
#define TILE_OUTPUTS (LANES == 16 ? 4 : 3)
#define TILE_ROWS (LANES == 16 ? 6 : 4)
#define STEP_INPUTS (2 * LANES)
// Over this many inputs, a tile's rows stay in the first cache and integer sums cannot overflow.
#define SPAN_INPUTS 1024
#define FEW_ROWS 12

#ifdef __AVX512BF16__
#define HAS_BF16 1
#else
#define HAS_BF16 0
#endif

// Rows are packed in tiles: for each step, the inputs of each row; and at the end their scales.
INLINE long tile_floats(const Matrix *matrix) { return TILE_ROWS * (matrix->inputs + 16L); }
INLINE int step_floats(int is_int8) { return is_int8 || HAS_BF16 ? LANES : STEP_INPUTS; }
INLINE int step_bytes(int is_int8) { return is_int8 ? STEP_INPUTS : 2 * STEP_INPUTS; }

// Write a row in the form that the matrix is multiplied with: int16, bf16, or fp32 with the even
// inputs of each step before the odd ones.
static void pack(const Matrix *matrix, const float *values, float *packed, long row) {
    int inputs = matrix->inputs, is_int8 = matrix->scales != NULL;
    float *tile = packed + row / TILE_ROWS * tile_floats(matrix), peak = 0;
    if (is_int8) {
        vec peaks = splat(1e-30f);
        for (int at = 0; at < inputs; at += LANES)
            peaks = larger(peaks, larger(load(values + at), -load(values + at)));
        EACH(lane, LANES) peak = MAX(peak, peaks[lane]);
        tile[TILE_ROWS * inputs + row % TILE_ROWS] = peak / 32767;
    }
    float *to = tile + row % TILE_ROWS * step_floats(is_int8);
    for (int at = 0; at < inputs; at += STEP_INPUTS, to += TILE_ROWS * step_floats(is_int8))
        EACH(half, 2) {
            vec part = load(values + at + half * LANES);
            if (is_int8)
                store_low_halves(to + half * LANES / 2, (uvec)rounded(part * (32767 / peak)));
            else if (HAS_BF16)
                store_bf16((bf16 *)to + half * LANES, part);
            else
                EACH(lane, LANES) to[half * LANES + lane] = values[at + 2 * lane + half];
        }
}

// Reads the next block of weights into the cache, evenly over the work on this one.
typedef struct {
    const char *at;
    long pace;
} Lookahead;

INLINE int fetches_a_step(int is_int8) { return (TILE_OUTPUTS * step_bytes(is_int8) + 63) / 64; }

// Spelled out, because compilers reorder these until the sums no longer fit the registers.
#define ADD_PRODUCT(instruction, sum, a, b) \
    __asm__ volatile(instruction " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))

INLINE void add_step(const int is_int8, const int rows, vec sums[][4], const char **weights,
                     long at, const float *inputs) {
    vec held[TILE_OUTPUTS];
    if (is_int8) {
        EACH(o, TILE_OUTPUTS) held[o] = (vec)SIMD(cvtepi8_epi16)(load_half(weights[o] + at));
        EACH(r, rows)
            EACH(o, TILE_OUTPUTS) {
                vec products;
                __asm__ volatile("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0"
                                 : "+v"(sums[r][o]), "=&v"(products)
                                 : "v"(held[o]), "m"(*(const vec *)(inputs + r * LANES)));
            }
    } else if (HAS_BF16) {
        EACH(o, TILE_OUTPUTS) held[o] = load(weights[o] + at);
        EACH(r, rows)
            EACH(o, TILE_OUTPUTS)
                ADD_PRODUCT("vdpbf16ps", sums[r][o], held[o], load(inputs + r * LANES));
    } else
        EACH(is_odd, 2) {
            __asm__ volatile("" ::: "memory");  // load the weights again: no register can keep them
            EACH(o, TILE_OUTPUTS) {
                uvec pairs = (uvec)load(weights[o] + at);
                held[o] = (vec)(is_odd ? pairs & 0xffff0000 : pairs << 16);
            }
            EACH(r, rows)
                EACH(o, TILE_OUTPUTS)
                    ADD_PRODUCT("vfmadd231ps", sums[r][o], held[o],
                                load(inputs + (2 * r + is_odd) * LANES));
        }
}

// Add to `out` what a span of steps gives, for a tile of rows and a block of outputs.
INLINE void add_tiles(const int is_int8, const int rows, const Matrix *matrix, int first, int stop,
                      long start, long end, const float *tile, float *out, Lookahead *ahead) {
    const long bytes = step_bytes(is_int8), floats = TILE_ROWS * step_floats(is_int8);
    const long pace = ahead->pace, row_bytes = matrix->inputs / STEP_INPUTS * bytes;
    const float *row_scales = tile + TILE_ROWS * matrix->inputs;
    const char *fetch = ahead->at;
    for (; first < stop; first += TILE_OUTPUTS) {
        const char *weights[TILE_OUTPUTS];
        EACH(o, TILE_OUTPUTS) weights[o] = matrix->weights + MIN(first + o, stop - 1) * row_bytes;
        vec sums[TILE_ROWS][4];
        EACH(r, rows)
            EACH(o, 4) sums[r][o] = splat(0);
        const float *inputs = tile + start * floats;
        for (long at = start * bytes; at < end * bytes; at += bytes, inputs += floats) {
            EACH(line, fetches_a_step(is_int8)) __builtin_prefetch(fetch += pace, 0, 2);
            add_step(is_int8, rows, sums, weights, at, inputs);
        }
        EACH(r, rows) {
            if (is_int8)
                EACH(o, 4) sums[r][o] = as_floats((ivec)sums[r][o]);
            four total = totals(sums[r][0], sums[r][1], sums[r][2], sums[r][3]);
            float *to = out + (long)r * matrix->outputs + first;
            EACH(o, TILE_OUTPUTS)
                if (first + o < stop)
                    to[o] = fmaf(total[o], is_int8 ? matrix->scales[first + o] * row_scales[r] : 1,
                                 to[o]);
        }
    }
    ahead->at = fetch;
}

static void add_block(const Matrix *matrix, int first, int stop, const float *packed, int rows,
                      float *out, Lookahead ahead) {
    int spans = (matrix->inputs + SPAN_INPUTS - 1) / SPAN_INPUTS,
        steps = matrix->inputs / STEP_INPUTS;
    for (int span = 0; span < spans; span++) {
        int start = steps * span / spans, end = steps * (span + 1) / spans;
        for (long row = 0; row < rows; row += TILE_ROWS) {
            const float *from = packed + row / TILE_ROWS * tile_floats(matrix);
            float *to = out + row * matrix->outputs;
#define WITH_ROWS(count)                                                            \
    if (count <= TILE_ROWS && count == MIN(rows - row, TILE_ROWS)) {                \
        if (matrix->scales)                                                         \
            add_tiles(1, count, matrix, first, stop, start, end, from, to, &ahead); \
        else                                                                        \
            add_tiles(0, count, matrix, first, stop, start, end, from, to, &ahead); \
    }
            WITH_ROWS(1);
            WITH_ROWS(2);
            WITH_ROWS(3);
            WITH_ROWS(4);
            WITH_ROWS(5);
            WITH_ROWS(6);
        }
    }
}

// Outputs `first` to `stop` of `out[rows, outputs]` are set to the product, or have it added.
static void multiply_part(const Matrix *matrix, int first, int stop, const float *packed, int rows,
                          float *out, int adds) {
    int is_int8 = matrix->scales != NULL, block = rows <= FEW_ROWS ? TILE_OUTPUTS : 48;
    int fetches = fetches_a_step(is_int8) * ((rows + TILE_ROWS - 1) / TILE_ROWS);
    long pace = (TILE_OUTPUTS * step_bytes(is_int8) + fetches - 1) / MAX(fetches, 1);
    for (; first < stop; first += block) {
        int next = MIN(first + block, stop);
        for (long row = 0; row < rows; row++)
            for (int o = first; o < next; o++) {
                float *to = out + row * matrix->outputs + o;
                *to = (adds ? *to : 0) + (matrix->bias ? matrix->bias[o] : 0);
            }
        long fetched = next < stop ? next : first;
        Lookahead ahead = {matrix->weights + fetched * matrix->inputs * (2 - is_int8),
                           next < stop ? pace : 0};
        add_block(matrix, first, next, packed, rows, out, ahead);
    }
}

// This thread's share of the product: one unbroken run of the weights. No barrier follows.
static void multiply(const Matrix *matrix, const float *packed, int rows, float *out, int adds) {
    long tiles = (matrix->outputs + TILE_OUTPUTS - 1) / TILE_OUTPUTS;
    int thread = omp_get_thread_num(), threads = omp_get_num_threads();
    int first = tiles * thread / threads * TILE_OUTPUTS,
        stop = tiles * (thread + 1) / threads * TILE_OUTPUTS;
    multiply_part(matrix, first, MIN(stop, matrix->outputs), packed, rows, out, adds);
}
