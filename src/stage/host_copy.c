#include "stage/host_copy.h"

#include "base/clock.h"

#include <pinpool/stage.h>
#include <string.h>

/* A smaller whole says little about memory's speed, and its target may well stay in a cache. */
#define MIN_STREAMED MIB

#ifdef __x86_64__
#include <immintrin.h>

#define AVX2 __attribute__((target("avx2")))
/* The processor's own prefetch stops at a page's end, and follows several pages at once. */
#define GROUP_BYTES (4 * PAGE_BYTES)

static ALWAYS_INLINE AVX2 void stream_line(char *to, const char *from)
{
    __m256i low = _mm256_loadu_si256((const void *)from);
    __m256i high = _mm256_loadu_si256((const void *)(from + sizeof low));
    _mm256_stream_si256((void *)to, low);
    _mm256_stream_si256((void *)(to + sizeof low), high);
}

static ALWAYS_INLINE AVX2 void stream_group(char *to, const char *from, const char *next)
{
    for (size_t in_page = 0; in_page < PAGE_BYTES; in_page += (size_t)2 * CACHE_LINE) {
        for (size_t at = in_page; at < GROUP_BYTES; at += PAGE_BYTES) {
            _mm_prefetch(next + at, _MM_HINT_T1);
            _mm_prefetch(next + at + CACHE_LINE, _MM_HINT_T1);
            stream_line(to + at, from + at);
            stream_line(to + at + CACHE_LINE, from + at + CACHE_LINE);
        }
    }
}

/* to is on a cache line. Gives the bytes copied, which are whole lines. */
static AVX2 size_t stream_lines(enum copy_method method, char *to, const char *from, size_t size)
{
    size_t done = 0;
    for (; method == COPY_BY_PAGE_GROUPS && done + GROUP_BYTES <= size; done += GROUP_BYTES)
        stream_group(to + done, from + done,
                     from + min_size(done + GROUP_BYTES, size - GROUP_BYTES));
    for (; done + CACHE_LINE <= size; done += CACHE_LINE)
        stream_line(to + done, from + done);
    _mm_sfence(); /* no other fence orders these stores before the GPU's read */
    return done;
}
#endif

void pp_host_copy_by(enum copy_method method, char *to, const char *from, size_t size)
{
    size_t done = 0;
#ifdef __x86_64__
    if (method != COPY_PLAINLY && __builtin_cpu_supports("avx2")) {
        done = min_size(padding_to(to, CACHE_LINE), size);
        memcpy(to, from, done);
        done += stream_lines(method, to + done, from + done, size - done);
    }
#else
    (void)method;
#endif
    memcpy(to + done, from + done, size - done);
}

enum copy_method pp_copier_choice(const struct copier *copier)
{
    enum copy_method best = COPY_PLAINLY;
    for (enum copy_method method = best + 1; method < COPY_METHODS; method++)
        if (LOAD_RELAXED(&copier->speeds[method]) > LOAD_RELAXED(&copier->speeds[best]))
            best = method;
    return best;
}

/* The first round may fill fresh memory, whose page faults hide the difference. */
static bool is_trial(unsigned round)
{
    return round == 0 || round % 64 == 2;
}

static void copy_by_fastest(struct copier *copier, char *to, const char *from, size_t size)
{
    unsigned count = copier->copies++;
    if (!is_trial(count / COPIES_PER_ROUND)) {
        pp_host_copy_by(pp_copier_choice(copier), to, from, size);
        return;
    }
    for (size_t i = 0; i < COPY_METHODS && count % COPIES_PER_ROUND == 0; i++)
        copier->speeds[i] = 0;
    /* In runs, so that a slice mostly finds itself as the same method left it. */
    enum copy_method method = (enum copy_method)(count / COPIES_PER_RUN % COPY_METHODS);
    int64_t started = pp_clock_now();
    pp_host_copy_by(method, to, from, size);
    copier->speeds[method] += size * MICROSECOND / (uint64_t)(pp_clock_now() - started + 1);
}

void pp_host_copy(struct copier *copier, char *to, const char *from, size_t size, size_t whole)
{
    if (whole >= MIN_STREAMED && size >= PAGE_BYTES) /* a smaller one is too short to time */
        copy_by_fastest(copier, to, from, size);
    else if (size > 0)
        memcpy(to, from, size);
}

/* The caller says that the whole is large. */
void pinpool_host_copy(void *to, const void *from, size_t size)
{
    static struct copier copier;
    pp_host_copy(&copier, to, from, size, SIZE_MAX);
}
