/*
 * The report of "pinpool run --report". It is a library of its own, preloaded into each process, so
 * that it can also speak of one that has bypassed the interposer.
 */
#include "interpose/counts.h"
#include "interpose/settings.h"

#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* Of the elapsed time. Less than this is not worth a user's attention. */
#define NOTABLE_SHARE 0.02

static double started;
static bool is_taken;
static struct stat first_stderr;

static double seconds_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

static void begin(void)
{
    started = seconds_now();
    is_taken = false;
}

__attribute__((constructor)) static void start(void)
{
    begin();
    (void)fstat(STDERR_FILENO, &first_stderr);
    (void)pthread_atfork(NULL, NULL, begin);
}

static double seconds_of(const struct count *count)
{
    return (double)count->nanoseconds / 1e9;
}

static void print_count(FILE *text, const char *what, const struct count *count, bool has_rate)
{
    if (count->calls == 0)
        return;
    bool is_large = count->bytes >= 1 << 20;
    (void)fprintf(text, "%s: %llu %s, %.1f %s, in %.3f s", what, (unsigned long long)count->calls,
                  count->calls == 1 ? "call" : "calls",
                  (double)count->bytes / (is_large ? 1 << 20 : 1 << 10), is_large ? "MiB" : "KiB",
                  seconds_of(count));
    if (has_rate)
        (void)fprintf(text, " (%.1f GB/s)", (double)count->bytes / 1e9 / seconds_of(count));
    (void)fputs("\n", text);
}

static void print_counts(FILE *text, const struct counts *counts, double elapsed)
{
    static const char *const outcomes[] = {
        "Staged to the GPU",
        "Staged to the host",
        "Left to CUDA, as too small",
        "Left to CUDA, as already pinned, managed, within GPUs or out of range",
        "Left to CUDA, as part of a graph's capture",
        "Left to CUDA, as an asynchronous upload below 4 MiB on a busy stream",
        "Left to CUDA, since the pool had no room or was broken",
        "Left to CUDA, since there was no pool for the stream's context",
    };
    for (size_t i = 0; i < sizeof outcomes / sizeof *outcomes; i++)
        print_count(text, outcomes[i], &counts->copies[i], i <= PINPOOL_COPIED_TO_HOST);
    if (*counts->why_no_pool)
        (void)fprintf(text, "A pool could not be made: %s\n", counts->why_no_pool);
    print_count(text, "Pinned by CUDA", &counts->pins, true);
    print_count(text, "Pinned memory served from the pool", &counts->pooled, false);
    double waited = seconds_of(&counts->waits);
    (void)fprintf(text, "Waited for the GPU: %.3f s, %.0f%% of the elapsed time\n", waited,
                  100 * waited / elapsed);
    double staged = seconds_of(&counts->copies[PINPOOL_COPIED_TO_DEVICE]) +
                    seconds_of(&counts->copies[PINPOOL_COPIED_TO_HOST]);
    if (seconds_of(&counts->pins) > NOTABLE_SHARE * elapsed && !is_set(ALLOCATIONS_VARIABLE))
        (void)fputs("If that pinning is cudaHostAlloc's, pinpool run --allocations shortens it\n",
                    text);
    /* CUDA's own copies would have taken some four times as long. */
    if (4 * staged < NOTABLE_SHARE * elapsed &&
        counts->copies[PINPOOL_DECLINED_NO_ROOM].calls +
                counts->copies[PINPOOL_DECLINED_OTHER].calls ==
            0)
        (void)fputs("There is nothing to gain from staging: hardly any time goes to large copies "
                    "of ordinary memory\n",
                    text);
}

struct libraries {
    const char *driver; /* one that is not the interposer */
    bool is_simulated;
    const char *names[8];
    size_t count;
};

static int note_library(struct dl_phdr_info *library, size_t size, void *context)
{
    (void)size;
    struct libraries *found = context;
    if (strstr(library->dlpi_name, "/libcuda.so") && found->count < 8)
        found->names[found->count++] = library->dlpi_name;
    return 0;
}

/* NULL if the interposer is not loaded. */
static const struct counts *find_counts(struct libraries *found)
{
    const struct counts *counts = NULL;
    dl_iterate_phdr(note_library, found);
    for (size_t i = 0; i < found->count; i++) {
        void *library = dlopen(found->names[i], RTLD_LAZY | RTLD_NOLOAD);
        const struct counts *its = library ? dlsym(library, COUNTS_SYMBOL) : NULL;
        counts = its ? its : counts;
        found->is_simulated |= library && dlsym(library, "pinpool_sim");
        found->driver = its ? found->driver : found->names[i];
    }
    return counts;
}

static bool has_any_call(const struct counts *counts)
{
    uint64_t calls = counts->waits.calls + counts->pins.calls + counts->pooled.calls;
    for (size_t i = 0; i <= PINPOOL_DECLINED_OTHER; i++)
        calls += counts->copies[i].calls;
    return calls > 0;
}

/* Gives false if this process has nothing to say. */
static bool print_lines(FILE *text)
{
    struct libraries found = {0};
    const struct counts *counts = find_counts(&found);
    double elapsed = seconds_now() - started;
    const char *command = getenv(REPORT_VARIABLE);
    if (found.is_simulated)
        (void)fputs("This is the SIMULATED driver: the times say nothing about a GPU\n", text);
    (void)fprintf(text, "Elapsed: %.3f s\n", elapsed);
    if (counts && has_any_call(counts))
        print_counts(text, counts, elapsed);
    else if (found.driver)
        (void)fprintf(text,
                      "The interposer was bypassed, so no copy was staged: the driver was loaded "
                      "as %s. An RPATH, a preloaded library, a changed LD_LIBRARY_PATH or "
                      "--no-copies does that\n",
                      found.driver);
    else if (command && strtol(command, NULL, 10) == getpid())
        (void)fprintf(text, "This process copied nothing to or from a GPU%s\n",
                      counts ? "" : ", and loaded no NVIDIA driver");
    else
        return false;
    return true;
}

/* The lines, once, or NULL. Python's launcher takes them, and adds its loaders'. */
__attribute__((visibility("default"))) const char *pinpool_take_report(void);
const char *pinpool_take_report(void)
{
    static char lines[8192];
    FILE *text = is_taken ? NULL : fmemopen(lines, sizeof lines, "w");
    is_taken = true;
    bool has_lines = text && print_lines(text);
    if (text)
        (void)fclose(text);
    return has_lines ? lines : NULL;
}

/* A program that has closed it may have a file of its own under that number. */
static bool has_first_stderr(void)
{
    struct stat now;
    return fstat(STDERR_FILENO, &now) == 0 && now.st_dev == first_stderr.st_dev &&
           now.st_ino == first_stderr.st_ino;
}

/* One write keeps the ranks' lines apart. */
__attribute__((destructor)) static void print_report(void)
{
    static char whole[2 * 8192];
    const char *line = has_first_stderr() ? pinpool_take_report() : NULL;
    FILE *text = line ? fmemopen(whole, sizeof whole, "w") : NULL;
    if (!text)
        return;
    if (getenv("RANK"))
        (void)fprintf(text, "pinpool's report of rank %.20s:\n", getenv("RANK"));
    else
        (void)fprintf(text, "pinpool's report of process %ld:\n", (long)getpid());
    for (const char *end; (end = strchr(line, '\n')); line = end + 1)
        (void)fprintf(text, "  %.*s\n", (int)(end - line), line);
    (void)fclose(text);
    (void)!write(STDERR_FILENO, whole, strlen(whole));
}
