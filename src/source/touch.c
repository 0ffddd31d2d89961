#include "source/touch.h"

#include "base/thread.h"
#include "base/util.h"

/* 32 threads were no faster than 16, and MADV_POPULATE_WRITE was five times slower than stores. */
enum { MAX_THREADS = 16 };
#define BYTES_PER_THREAD (4 * MIB)

struct job {
    volatile char *base;
    size_t size;
    _Atomic size_t taken;
};

static void *touch_granules(void *argument)
{
    struct job *job = argument;
    for (size_t start; (start = atomic_fetch_add(&job->taken, GRANULE_BYTES)) < job->size;) {
        for (size_t at = start; at < min_size(start + GRANULE_BYTES, job->size); at += PAGE_BYTES)
            job->base[at] = 0;
    }
    return NULL;
}

void pp_touch(char *base, size_t size)
{
    struct job job = {.base = base, .size = size};
    size_t threads = min_size(size / BYTES_PER_THREAD, min_size(pp_usable_cpus(), MAX_THREADS));
    pthread_t helpers[MAX_THREADS];
    size_t started = 0;
    while (started + 1 < threads &&
           pp_thread_start(&helpers[started], "pinpool-touch", touch_granules, &job))
        started++;
    touch_granules(&job);
    while (started > 0)
        pthread_join(helpers[--started], NULL);
}
