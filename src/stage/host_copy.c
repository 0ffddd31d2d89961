#include "stage/host_copy.h"

#include "base/clock.h"

#include <pinpool/stage.h>
#include <string.h>

/* A smaller copy says little about memory's speed, and its target may well stay in a cache. */
#define MIN_STREAMED MIB

#ifdef __x86_64__
#include <immintrin.h>

/* to is on a cache line. Gives the bytes copied, which are whole lines. */
__attribute__((target("avx2"))) static size_t stream_lines(char *to, const char *from, size_t size)
{
    size_t done = 0;
    for (; done + CACHE_LINE <= size; done += CACHE_LINE) {
        __m256i low = _mm256_loadu_si256((const void *)(from + done));
        __m256i high = _mm256_loadu_si256((const void *)(from + done + sizeof low));
        _mm256_stream_si256((void *)(to + done), low);
        _mm256_stream_si256((void *)(to + done + sizeof low), high);
    }
    _mm_sfence(); /* no other fence orders these stores before the GPU's read */
    return done;
}
#endif

void pp_host_copy_by(enum copy_method method, char *to, const char *from, size_t size)
{
    size_t done = 0;
#ifdef __x86_64__
    if (method == COPY_BY_STREAMING && __builtin_cpu_supports("avx2")) {
        done = min_size(padding_to(to, CACHE_LINE), size);
        memcpy(to, from, done);
        done += stream_lines(to + done, from + done, size - done);
    }
#else
    (void)method;
#endif
    memcpy(to + done, from + done, size - done);
}

static double cost_of(const struct copier *copier, enum copy_method method)
{
    return (double)LOAD_RELAXED(&copier->nanoseconds[method]) /
           (double)(LOAD_RELAXED(&copier->bytes[method]) + 1);
}

enum copy_method pp_copier_choice(const struct copier *copier)
{
    return cost_of(copier, COPY_BY_STREAMING) < cost_of(copier, COPY_PLAINLY) ? COPY_BY_STREAMING
                                                                              : COPY_PLAINLY;
}

static void copy_by_faster(struct copier *copier, char *to, const char *from, size_t size)
{
    if (LOAD_RELAXED(&copier->trials) >= COPY_TRIALS) {
        pp_host_copy_by(pp_copier_choice(copier), to, from, size);
        return;
    }
    /* In runs, so that a slice mostly finds itself as the same method left it. */
    enum copy_method method =
        (enum copy_method)(copier->trials++ / (COPY_TRIALS / 8) % COPY_METHODS);
    int64_t started = pp_clock_now();
    pp_host_copy_by(method, to, from, size);
    copier->nanoseconds[method] += (uint64_t)(pp_clock_now() - started);
    copier->bytes[method] += size;
}

void pp_host_copy(struct copier *copier, char *to, const char *from, size_t size)
{
    if (size < MIN_STREAMED)
        memcpy(to, from, size);
    else
        copy_by_faster(copier, to, from, size);
}

/* The caller says that the whole is large, so only a part that is too short to time is exempt. */
void pinpool_host_copy(void *to, const void *from, size_t size)
{
    static struct copier copier;
    if (size >= PAGE_BYTES)
        copy_by_faster(&copier, to, from, size);
    else if (size > 0)
        memcpy(to, from, size);
}
