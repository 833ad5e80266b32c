// Stored int8 KV into the working cache in one pass: decoded, corrected for its place, and turned.
#include "vectors.h"

// A plane is one layer's keys or values of one head. The pointers are at the first row to place.
typedef struct {
    const uint8_t *codes;    // [planes, stored, width]
    const bf16 *low, *step;  // [planes, width]
    const float *shifts;     // [planes, terms, width]
    const float *features;   // [count, terms]
    const float *cos, *sin;  // [layers, count, width / 2], `table_stride` between layers
    bf16 *kv;                // [planes, capacity, width]
    long table_stride;
    int layers, heads, width, terms, stored, capacity, count, threads;
} Placing;

void place(const Placing *job) {
    int width = job->width, terms = job->terms;
#pragma omp parallel for num_threads(job->threads)
    for (long plane = 0; plane < 2L * job->layers * job->heads; plane++) {
        const float *shifts = job->shifts + plane * terms * width;
        float values[width];
        for (long row = 0; row < job->count; row++) {
            for (int at = 0; at < width; at += LANES) {
                vec codes = load_bytes(job->codes + (plane * job->stored + row) * width + at);
                vec sum = multiply_add(codes, load_bf16(job->step + plane * width + at),
                                       load_bf16(job->low + plane * width + at));
                for (int term = 0; term < terms; term++)
                    sum = multiply_add(splat(job->features[row * terms + term]),
                                       load(shifts + term * width + at), sum);
                store(values + at, sum);
            }
            long table = plane / (2 * job->heads) * job->table_stride + row * width / 2;
            if (plane / job->heads % 2 == 0)
                rotate(values, width, job->cos + table, job->sin + table);
            for (int at = 0; at < width; at += LANES)
                store_bf16(job->kv + (plane * job->capacity + row) * width + at, load(values + at));
        }
    }
}
