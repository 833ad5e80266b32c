// One row's attention scores, worked out again after its step.
#include "threads.h"

typedef struct {
    const float *queries;  // [heads, group, width]
    const bf16 *keys;      // [heads, count, width], `head_stride` between heads
    float *out;            // [heads, group, count]
    long head_stride;
    int heads, group, count, width, threads, is_fp16;
} Scoring;

static void score_share(Thread *thread, const void *shared) {
    const Scoring *job = shared;
    SHARE(task, (long)job->heads * job->count) {
        long head = task / job->count, key = task % job->count;
        const bf16 *own = job->keys + head * job->head_stride + key * job->width;
        for (long query = head * job->group; query < (head + 1) * job->group; query++) {
            vec sums = splat(0);
            for (int at = 0; at < job->width; at += LANES)
                sums = multiply_add(load_kv(job->is_fp16, own + at),
                                    load(job->queries + query * job->width + at), sums);
            job->out[query * job->count + key] = total(sums);
        }
    }
}

void score_keys(const Scoring *job) { in_parallel(score_share, job, job->threads); }
