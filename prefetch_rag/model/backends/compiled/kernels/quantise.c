// From fp32 weights to the panels of `panels.h`. Each lane holds one output.
#include "panels.h"

// A group's largest weight is tried at this many places around each end of the levels.
#define TRIALS 7
#define TRIAL_STEP 0.045f

typedef struct {
    const float *weights;  // [outputs, inputs]
    char *panels;
    int outputs, inputs, format, threads;
} Quantising;

INLINE vec in_bf16(vec values) { return (vec)(bf16_bits(values) << 16); }

INLINE vec inverse(vec scale) { return choose(magnitude(scale) > 1e-36f, 1 / scale, splat(0)); }

INLINE ivec nearest_code(vec scaled, vec *level) {
    ivec code = {0};
    *level = splat(LEVELS[0]);
    EACH(at, 15) {
        ivec is_above = scaled > (LEVELS[at] + LEVELS[at + 1]) / 2.f;
        code -= is_above;
        *level = choose(is_above, splat(LEVELS[at + 1]), *level);
    }
    return code;
}

// The scale with the least squared error. It may be negative.
static vec best_scale(const vec *weights, vec extreme) {
    vec best = splat(0), best_gain = splat(0);
    for (int trial = 0; trial < 2 * TRIALS; trial++) {
        float end = LEVELS[trial % 2 * 15] * (1 + TRIAL_STEP * (trial / 2 - TRIALS / 2));
        vec factor = end * inverse(extreme), products = splat(0), squares = splat(1e-9f), level;
        for (int at = 0; at < GROUP; at++) {
            nearest_code(weights[at] * factor, &level);
            products = multiply_add(weights[at], level, products);
            squares = multiply_add(level, level, squares);
        }
        vec scale = products / squares, gain = scale * products;
        best = choose(gain > best_gain, scale, best);
        best_gain = larger(gain, best_gain);
    }
    return best;
}

static void quantise_group(int format, const vec *weights, bf16 *scales, uint8_t *codes) {
    vec extreme = splat(0), level;
    for (int at = 0; at < GROUP; at++)
        extreme = choose(magnitude(weights[at]) > magnitude(extreme), weights[at], extreme);
    // At 8 bits the scale is widened by more than bf16's rounding, so that no code passes 127.
    vec scale =
        in_bf16(format == INT4 ? best_scale(weights, extreme) : magnitude(extreme) / 126.8f);
    store_bf16(scales, scale);
    uvec quads[QUADS] = {0};
    for (int at = 0; at < GROUP; at++) {
        vec scaled = weights[at] * inverse(scale);
        ivec code = format == INT4 ? nearest_code(scaled, &level) : rounded(scaled);
        quads[at / 4] |= ((uvec)code & 0xff) << 8 * (at % 4);
    }
    for (int quad = 0; quad < (format == INT4 ? QUADS / 2 : QUADS); quad++)
        store(codes + 4 * PANEL * quad,
              (vec)(format == INT4 ? quads[quad] | quads[quad + QUADS / 2] << 4 : quads[quad]));
}

static void quantise_share(Thread *thread, const void *shared) {
    const Quantising *job = shared;
    long groups = job->inputs / GROUP;
    SHARE(task, (job->outputs + PANEL - 1) / PANEL * groups) {
        char *group = job->panels + task * block_bytes(job->format);
        for (int first = 0; first < PANEL; first += LANES) {
            vec weights[GROUP];
            for (int lane = 0; lane < LANES; lane++) {
                long output = MIN(task / groups * PANEL + first + lane, job->outputs - 1);
                for (int at = 0; at < GROUP; at++)
                    weights[at][lane] =
                        job->weights[output * job->inputs + task % groups * GROUP + at];
            }
            quantise_group(job->format, weights, (bf16 *)group + first,
                           (uint8_t *)group + SCALE_BYTES + 4 * first);
        }
    }
}

void quantise(const Quantising *job) { in_parallel(quantise_share, job, job->threads); }
