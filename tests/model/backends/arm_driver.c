// Runs seeded layers in every format and prints the results, so that builds can be compared.
#include <stdio.h>
#include <stdlib.h>

#include "layer.c"
#include "place.c"
#include "quantise.c"
#include "scores.c"
#include "threads.c"

enum { SIZE = 96, INNER = 160, WIDTH = 32, HEADS = 2, COUNT = 41, PAIRS = 10, THREADS = 3 };

static uint32_t state = 1;
static float noise(void) { return (int32_t)(state = state * 1664525 + 1013904223) / 2147483648.f; }

static float *floats(int count, float middle, float spread) {
    float *values = malloc(count * sizeof(float));
    for (int at = 0; at < count; at++) values[at] = middle + spread * noise();
    return values;
}

static bf16 as_bf16(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits >> 16;
}

static Matrix matrix(int format, int outputs, int inputs) {
    float *values = floats(outputs * inputs, 0, 0.1f);
    uint16_t *weights = calloc(2, (outputs + PANEL) * inputs);
    if (format >= INT8) quantise(&(Quantising){values, (char *)weights, outputs, inputs, format, THREADS});
    for (int at = 0; format < INT8 && at < outputs * inputs; at++)
        weights[at] = format == BF16 ? as_bf16(values[at]) : (as_bf16(values[at]) & 0x83ff) | 0x2800;
    return (Matrix){(char *)weights, floats(outputs, 1.f / 16384, 0), floats(outputs, 0, 0.1f), outputs, inputs, format};
}

static void show(const float *values, int count) {
    for (int at = 0; at < count; at++) printf("%g ", values[at]);
    puts("");
}

static void run_format(int format) {
    Layer layer = {.scaling = 0.5f, .branch_scale = 0.7f, .width = WIDTH, .window = 35, .activation = format % 2, .is_fp16 = format == FP16};
    Matrix *matrices[] = {&layer.query, &layer.key, &layer.value, &layer.output, &layer.gate, &layer.up, &layer.down};
    int outputs[] = {4 * WIDTH, HEADS * WIDTH, HEADS * WIDTH, SIZE, INNER, INNER, SIZE};
    int inputs[] = {SIZE, SIZE, SIZE, 4 * WIDTH, SIZE, SIZE, INNER};
    for (int at = 0; at < 7; at++) *matrices[at] = matrix(format, outputs[at], inputs[at]);
    layer.attention_norm = layer.mlp_norm = layer.after_mlp = (Norm){floats(SIZE, 1, 0.3f), NULL, 1e-6f};
    bf16 *cache = calloc(2 * HEADS * COUNT * WIDTH, sizeof(bf16)), *caches[COUNT];
    int64_t positions[COUNT], capacities[COUNT];
    for (int row = 0; row < COUNT; row++) positions[row] = row, capacities[row] = COUNT, caches[row] = cache;
    Rows rows = {&layer, positions, capacities, caches, .stop = 1, .depth = 1, .count = COUNT,
                 .watched = COUNT, .pairs = PAIRS, .threads = THREADS};
    rows.cos = floats(COUNT * PAIRS, 0, 1), rows.sin = floats(COUNT * PAIRS, 0, 1);
    float **spaces[] = {&rows.hidden, &rows.packed, &rows.first, &rows.second, &rows.third, &rows.queries, &rows.states};
    for (int at = 0; at < 7; at++) *spaces[at] = floats(2 * COUNT * INNER, 0, 1);
    run_layers(&rows);
    show(rows.states, COUNT * SIZE);

    Product head = {matrix(format, 37, SIZE), layer.mlp_norm, rows.states, rows.packed, rows.first, 3, THREADS};
    run_linear(&head);
    show(head.out, 3 * 37);

    head.count = head.rough = COUNT;
    run_linear(&head);
    show(head.out, COUNT * 37);

    uint8_t codes[2 * HEADS * COUNT * WIDTH];
    for (unsigned at = 0; at < sizeof codes; at++) codes[at] = 127 + 127 * noise();
    bf16 ranges[2 * HEADS * WIDTH];
    for (int at = 0; at < 2 * HEADS * WIDTH; at++) ranges[at] = as_bf16(noise() / 100);
    place(&(Placing){codes, ranges, ranges, NULL, NULL, rows.cos, rows.sin, cache, 0, 1, HEADS, WIDTH, PAIRS, 0, COUNT, COUNT, COUNT, THREADS, .is_fp16 = layer.is_fp16});
    score_keys(&(Scoring){rows.queries, cache, rows.first, COUNT * WIDTH, HEADS, 2, COUNT, WIDTH, THREADS, layer.is_fp16});
    show(rows.first, HEADS * 2 * COUNT);
}

// Any bytes are valid blocks of a GGUF type, once their scales are numbers.
static void run_blocks(int format) {
    enum { INPUTS = 768, OUTPUTS = 37 };
    long blocks = 2 * INPUTS / GROUP / block_groups(format), halves = block_bytes(format) / 2;
    uint16_t *panels = malloc(2 * blocks * halves);
    for (long at = 0; at < blocks * halves; at++) {
        int is_scale = at % halves < PANEL * (format == Q4_K ? 2 : 1);
        panels[at] = is_scale ? 0x2000 + (int)(999 * noise()) : (int)(32767 * noise());
    }
    Product product = {{(char *)panels, NULL, NULL, OUTPUTS, INPUTS, format}, {0}, floats(COUNT * INPUTS, 0, 1),
                       floats(COUNT * INPUTS, 0, 0), floats(COUNT * OUTPUTS, 0, 0), .threads = THREADS};
    for (product.count = 7; product.count <= COUNT; product.count += COUNT - 7) {
        run_linear(&product);
        show(product.out, product.count * OUTPUTS);
    }
}

int main(void) {
    for (int format = BF16; format <= INT4; format++) run_format(format);
    for (int format = Q8_0; format < FORMATS; format++) run_blocks(format);
}
