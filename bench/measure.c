/* Clocks, threads, streams, figures and verdicts. */
#include "bench.h"

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

int targets_missed;

void die(const char *what, const char *why)
{
    (void)fprintf(stderr, "bench: %s: %s\n", what, why);
    exit(2);
}

void check_cuda(cudaError_t error, const char *call)
{
    if (error != cudaSuccess)
        die(call, cudaGetErrorString(error));
}

void check_pool(pinpool_status status, const char *call)
{
    if (status != PINPOOL_OK)
        die(call, pinpool_last_error());
}

double seconds_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

static int compare(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

double quantile(double *values, size_t count, double share)
{
    qsort(values, count, sizeof *values, compare);
    return values[(size_t)((double)count * share)];
}

struct worker {
    pthread_t thread;
    pthread_barrier_t *start;
    void (*work)(void *shared, int thread);
    void *shared;
    int index;
    double started;
    double finished;
};

static void *run_worker(void *argument)
{
    struct worker *worker = argument;
    CUDA(cudaSetDevice(0));
    pthread_barrier_wait(worker->start);
    worker->started = seconds_now();
    worker->work(worker->shared, worker->index);
    worker->finished = seconds_now();
    return NULL;
}

double run_threads(int threads, void (*work)(void *shared, int thread), void *shared)
{
    struct worker workers[MAX_THREADS];
    pthread_barrier_t start;
    pthread_barrier_init(&start, NULL, (unsigned)threads);
    for (int i = 0; i < threads; i++) {
        workers[i] = (struct worker){.start = &start, .work = work, .shared = shared, .index = i};
        if (pthread_create(&workers[i].thread, NULL, run_worker, &workers[i]) != 0)
            die("pthread_create", "failed");
    }
    double first = 0;
    double last = 0;
    for (int i = 0; i < threads; i++) {
        pthread_join(workers[i].thread, NULL);
        first = i == 0 || workers[i].started < first ? workers[i].started : first;
        last = workers[i].finished > last ? workers[i].finished : last;
    }
    pthread_barrier_destroy(&start);
    return last - first;
}

cudaStream_t stream_number(size_t index)
{
    static cudaStream_t streams[1024];
    if (!streams[index])
        CUDA(cudaStreamCreateWithFlags(&streams[index], cudaStreamNonBlocking));
    return streams[index];
}

void print_figure(const char *work, const char *unit, const struct entry *entries)
{
    printf("figure: %s [%s]", work, unit);
    for (char separator = ':'; entries->contender; entries++) {
        if (entries->value > 0) {
            printf("%c %s %.5g", separator, entries->contender, entries->value);
            separator = ';';
        }
    }
    printf("\n");
}

static void judge(const char *what, double value, double must, double goal, double sign)
{
    bool met = sign * value >= sign * must;
    targets_missed += !met;
    printf("    %s: %.4g (must %g, goal %g): %s\n", what, value, must, goal,
           !met                          ? "MISSED"
           : sign * value >= sign * goal ? "goal met"
                                         : "must met");
}

void judge_at_least(const char *what, double value, double must, double goal)
{
    judge(what, value, must, goal, 1);
}

void judge_at_most(const char *what, double value, double must, double goal)
{
    judge(what, value, must, goal, -1);
}
