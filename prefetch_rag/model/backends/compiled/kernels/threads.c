#include "threads.h"

#include <pthread.h>
#include <sched.h>

// Past this, the thread that is awaited has probably lost its core.
#define SPINS 4000
// The attention and the linears keep their blocks on the stack.
#define STACK_BYTES (2 << 20)

typedef void Parallel(void (*run)(void *), void *team, unsigned threads, unsigned flags);
static Parallel *lent_parallel;
static int (*lent_number)(void), (*lent_count)(void);

// OpenMP's `GOMP_parallel`, `omp_get_thread_num` and `omp_get_num_threads`.
void borrow_threads(Parallel *parallel, int (*number)(void), int (*count)(void)) {
    lent_parallel = parallel, lent_number = number, lent_count = count;
}

static void wait_while(atomic_int *value, int unchanged) {
    for (long spins = 0; atomic_load(value) == unchanged; spins++)
        spins < SPINS ? spin() : (void)sched_yield();
}

void barrier(Thread *thread) {
    Team *team = thread->team;
    int round = atomic_load(&team->round);
    if (atomic_fetch_add(&team->arrived, 1) + 1 < thread->count)
        wait_while(&team->round, round);
    else
        atomic_store(&team->arrived, 0), atomic_fetch_add(&team->round, 1);
}

static void run(Team *team, int number, int count) {
    team->work(&(Thread){team, number, count, number, 0}, team->job);
}

static void run_lent(void *team) { run(team, lent_number(), lent_count()); }

static void *run_own(void *shared) {
    Team *team = shared;
    wait_while(&team->count, 0);
    run(team, atomic_fetch_add(&team->started, 1), atomic_load(&team->count));
    return NULL;
}

void in_parallel(Work *work, const void *job, int threads) {
    Team team = {.work = work, .job = job};
    if (lent_parallel) {
        lent_parallel(run_lent, &team, threads, 0);
        return;
    }
    pthread_t others[threads];
    pthread_attr_t settings;
    pthread_attr_init(&settings);
    pthread_attr_setstacksize(&settings, STACK_BYTES);
    int count = 1;
    while (count < threads && !pthread_create(&others[count], &settings, run_own, &team)) count++;
    atomic_store(&team.count, count);
    run_own(&team);
    while (--count) pthread_join(others[count], NULL);
    pthread_attr_destroy(&settings);
}
