// Stored int8 KV into the working cache in one pass: decoded, corrected for its place, and turned.
#include "threads.h"

// A plane is one layer's keys or values of one head. The pointers are at the first row to place.
typedef struct {
    const uint8_t *codes;    // [planes, stored, width]
    const bf16 *low, *step;  // [planes, width]
    const float *shifts;     // [planes, terms, width]
    const float *features;   // [count, terms]
    const float *cos, *sin;  // [layers, count, pairs], `table_stride` between layers
    bf16 *kv;                // [planes, capacity, width]
    long table_stride;
    int layers, heads, width, pairs, terms, stored, capacity, count, threads;
} Placing;

static void place_share(Thread *thread, const void *shared) {
    const Placing *job = shared;
    int width = job->width, terms = job->terms;
    SHARE(plane, 2L * job->layers * job->heads) {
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
            long table = plane / (2 * job->heads) * job->table_stride + row * job->pairs;
            if (plane / job->heads % 2 == 0)
                rotate(values, job->pairs, job->cos + table, job->sin + table);
            for (int at = 0; at < width; at += LANES)
                store_bf16(job->kv + (plane * job->capacity + row) * width + at, load(values + at));
        }
    }
}

void place(const Placing *job) { in_parallel(place_share, job, job->threads); }
