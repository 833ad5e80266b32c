// Stored KV into the working cache in one pass: decoded, corrected for its place, and turned.
#include "threads.h"

// A plane is one layer's keys or values of one head. The pointers are at the first row to place.
typedef struct {
    const uint8_t *codes;  // [planes, stored, width]; with a basis, signed [planes, width, stored]
    const bf16 *low, *step;  // [planes, width], without a basis
    const float *shifts;     // [planes, terms, width]
    const float *features;   // [count, terms]
    const float *cos, *sin;  // [layers, count, pairs], `table_stride` between layers
    bf16 *kv;                // [planes, capacity, width]
    long table_stride;
    int layers, heads, width, pairs, terms, stored, capacity, count, threads;
    const bf16 *basis;           // [planes, width, width], a component in each row
    const float *steps, *means;  // [planes, width], of the components
    int is_fp16;
} Placing;

// The sums of a tile of rows and channels fill half of the registers.
#define PLACED_VECTORS 2
#define TILE (REGISTERS / 2 / PLACED_VECTORS)
#define BLOCK_ROWS 32

static void finish_row(const Placing *job, long plane, long row, float *values) {
    int width = job->width, terms = job->terms;
    const float *shifts = job->shifts + plane * terms * width;
    for (int at = 0; at < width; at += LANES) {
        vec sum = load(values + at);
        for (int term = 0; term < terms; term++)
            sum = multiply_add(splat(job->features[row * terms + term]),
                               load(shifts + term * width + at), sum);
        store(values + at, sum);
    }
    long table = plane / (2 * job->heads) * job->table_stride + row * job->pairs;
    if (plane / job->heads % 2 == 0) rotate(values, job->pairs, job->cos + table, job->sin + table);
    for (int at = 0; at < width; at += LANES)
        store_kv(job->is_fp16, job->kv + (plane * job->capacity + row) * width + at,
                 load(values + at));
}

static void place_ranged(const Placing *job, long plane) {
    int width = job->width;
    float values[width];
    for (long row = 0; row < job->count; row++) {
        const uint8_t *codes = job->codes + (plane * job->stored + row) * width;
        for (int at = 0; at < width; at += LANES)
            store(values + at,
                  multiply_add(load_bytes(codes + at), load_bf16(job->step + plane * width + at),
                               load_bf16(job->low + plane * width + at)));
        finish_row(job, plane, row, values);
    }
}

// Of up to BLOCK_ROWS signed codes. Raised by 128, they load as bytes do.
INLINE void load_codes(const uint8_t *from, int count, float *to) {
    uint8_t raised[BLOCK_ROWS] = {0};
    count == BLOCK_ROWS ? memcpy(raised, from, BLOCK_ROWS) : memcpy(raised, from, count);
    for (int at = 0; at < BLOCK_ROWS; at++) raised[at] ^= 0x80;
    EACH(v, BLOCK_ROWS / LANES) store(to + v * LANES, load_bytes(raised + v * LANES) - 128);
}

// Rows are padded to whole tiles of channels.
INLINE void add_components(int kept, int padded, const float *codes, const float *basis,
                           const float *mean, float *values) {
    for (int at = 0; at < padded; at += PLACED_VECTORS * LANES) {
        vec sums[TILE][PLACED_VECTORS];
        EACH(r, TILE)
            EACH(v, PLACED_VECTORS) sums[r][v] = load(mean + at + v * LANES);
        for (int c = 0; c < kept; c++)
            EACH(r, TILE)
                EACH(v, PLACED_VECTORS)
                    sums[r][v] =
                        multiply_add(splat(codes[c * BLOCK_ROWS + r]),
                                     load(basis + c * padded + at + v * LANES), sums[r][v]);
        EACH(r, TILE)
            EACH(v, PLACED_VECTORS) store(values + r * padded + at + v * LANES, sums[r][v]);
    }
}

static void place_transformed(const Placing *job, long plane) {
    int width = job->width, padded = width + width % (PLACED_VECTORS * LANES), kept = 0;
    int components[width];
    float basis[width * padded], mean[padded], codes[width * BLOCK_ROWS], values[TILE * padded];
    memset(mean, 0, sizeof mean);
    memset(basis, 0, padded > width ? sizeof basis : 0);
    for (long c = plane * width; c < (plane + 1) * width; c++) {
        for (int at = 0; at < width; at += LANES) {
            vec own = load_bf16(job->basis + c * width + at);
            store(mean + at, multiply_add(splat(job->means[c]), own, load(mean + at)));
            store(basis + kept * padded + at, own * job->steps[c]);
        }
        if (job->steps[c] != 0) components[kept++] = c;
    }
    for (int first = 0; first < job->count; first += BLOCK_ROWS) {
        int rows = MIN(BLOCK_ROWS, job->count - first);
        for (int c = 0; c < kept; c++)
            load_codes(job->codes + (long)components[c] * job->stored + first, rows,
                       codes + c * BLOCK_ROWS);
        for (int start = 0; start < rows; start += TILE) {
            add_components(kept, padded, codes + start, basis, mean, values);
            for (int r = 0; r < MIN(TILE, rows - start); r++)
                finish_row(job, plane, first + start + r, values + r * padded);
        }
    }
}

static void place_share(Thread *thread, const void *shared) {
    const Placing *job = shared;
    TAKE(plane, 2L * job->layers * job->heads)
        job->basis ? place_transformed(job, plane) : place_ranged(job, plane);
}

void place(const Placing *job) { in_parallel(place_share, job, job->threads); }
