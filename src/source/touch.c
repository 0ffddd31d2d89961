#include "source/touch.h"

#include "base/cgroup.h"
#include "base/clock.h"
#include "base/cpus.h"
#include "base/thread.h"
#include "base/util.h"

#include <sys/mman.h>

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25 /* Linux 6.1 */
#endif

/* 32 threads were no faster than 16, and MADV_POPULATE_WRITE was five times slower than stores. */
enum { MAX_THREADS = 16 };
#define BYTES_PER_THREAD (4 * MIB)

/* About what cudaHostAlloc takes for a granule. */
#define HOSTALLOC_TIME MILLISECOND
enum { MAX_SMALL_GRANULES = 4096 };

/* So many are left as small pages, to make up for huge ones that were slow to come. */
static _Atomic int64_t small_granules;

struct job {
    char *base;
    size_t size;
    bool is_shared;
    size_t threads;
    _Atomic size_t taken;
};

/* On a fragmented host the kernel compacts memory first, or fails, which can take long too. */
static void make_huge(const struct job *job, char *granule)
{
    if (small_granules > 0) {
        small_granules--;
        return;
    }
    int64_t started = pp_clock_now();
    (void)madvise(granule, GRANULE_BYTES, MADV_COLLAPSE);
    int64_t lost = (pp_clock_now() - started) / HOSTALLOC_TIME - (int64_t)job->threads;
    if (lost > 0)
        small_granules += earlier(4 * lost, MAX_SMALL_GRANULES);
}

static void *touch_granules(void *argument)
{
    struct job *job = argument;
    for (size_t start; (start = atomic_fetch_add(&job->taken, GRANULE_BYTES)) < job->size;) {
        volatile char *granule = job->base + start;
        size_t size = min_size(GRANULE_BYTES, job->size - start);
        granule[0] = 0; /* the kernel collapses no granule that is empty */
        if (job->is_shared && size == GRANULE_BYTES)
            make_huge(job, job->base + start);
        for (size_t at = PAGE_BYTES; at < size; at += PAGE_BYTES)
            granule[at] = 0;
    }
    return NULL;
}

static void touch(char *base, size_t size, bool is_shared)
{
    struct job job = {.base = base, .size = size, .is_shared = is_shared};
    size_t threads = min_size(size / BYTES_PER_THREAD, MAX_THREADS);
    if (threads > 1)
        threads = min_size(threads, min_size(pp_usable_cpus(), pp_cgroup_cpu_limit("")));
    job.threads = max_size(threads, 1);
    pthread_t helpers[MAX_THREADS];
    size_t started = 0;
    while (started + 1 < threads &&
           pp_thread_start(&helpers[started], "pinpool-touch", touch_granules, &job))
        started++;
    touch_granules(&job);
    while (started > 0)
        pthread_join(helpers[--started], NULL);
}

void pp_touch(char *base, size_t size)
{
    touch(base, size, false);
}

void pp_touch_shared(char *base, size_t size)
{
    touch(base, size, true);
}
