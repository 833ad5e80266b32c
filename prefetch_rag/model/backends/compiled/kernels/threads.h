// Running a job on several threads. They are torch's where it lends them, because a second pool
// would compete with that one's spinning threads. So the kernels link no OpenMP runtime.
#pragma once
#include <stdatomic.h>

#include "vectors.h"

typedef struct Thread Thread;
typedef void Work(Thread *thread, const void *job);

typedef struct {
    Work *work;
    const void *job;
    _Alignas(64) atomic_int arrived;
    _Alignas(64) atomic_int round;
    _Alignas(64) atomic_long tickets;
    atomic_int started, count;
} Team;

struct Thread {
    Team *team;
    int number, count;
    long ticket, tasks_before;
};

__attribute__((visibility("hidden"))) void in_parallel(Work *work, const void *job, int threads);
__attribute__((visibility("hidden"))) void barrier(Thread *thread);

// Where the share of thread `number` begins.
INLINE long share_start(const Thread *thread, int number, long count) {
    return count * number / thread->count;
}

// Each thread takes one unbroken run of the indices.
#define SHARE(index, total)                                           \
    for (long index = share_start(thread, thread->number, total),     \
              stop_ = share_start(thread, thread->number + 1, total); \
         index < stop_; index++)

// Each thread takes the next task when it is free.
#define TAKE(task, total)                                                  \
    for (long before_ = (thread->tasks_before += (total)) - (total), task; \
         (task = thread->ticket - before_) < (total);                      \
         thread->ticket = thread->count + atomic_fetch_add(&thread->team->tickets, 1))
