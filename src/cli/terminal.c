/* Standard error: complaints and the progress bar. */
#include "cli.h"

#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static bool bar_is_drawn;

void progress_show(uint64_t done, uint64_t total)
{
    static const char full[] = "########################################";
    const int width = sizeof full - 1;
    if (!isatty(STDERR_FILENO))
        return;
    bar_is_drawn = true;
    if (total == 0 || done > total) {
        (void)fprintf(stderr, "\r\033[K%" PRIu64 " MiB", done / MIB);
        return;
    }
    int percent = (int)(100.0 * (double)done / (double)total);
    (void)fprintf(stderr, "\r[%-*.*s] %3d%%", width, percent * width / 100, full, percent);
}

void progress_clear(void)
{
    if (bar_is_drawn)
        (void)fputs("\r\033[K", stderr);
    bar_is_drawn = false;
}

enum outcome complain(enum outcome outcome, const char *format, ...)
{
    progress_clear();
    va_list arguments;
    va_start(arguments, format);
    (void)fputs("pinpool: ", stderr);
    (void)vfprintf(stderr, format, arguments);
    (void)fputc('\n', stderr);
    va_end(arguments);
    return outcome;
}

enum outcome cannot(const char *verb, const char *name)
{
    return complain(FAILED_IO, "cannot %s %s: %s", verb, name, strerror(errno));
}

enum outcome check_cuda(cudaError_t error, const char *doing)
{
    if (error == cudaSuccess)
        return SUCCEEDED;
    return complain(FAILED_GPU, "cannot %s: %s", doing, cudaGetErrorString(error));
}

enum outcome check_pool(pinpool_status status)
{
    if (status == PINPOOL_OK)
        return SUCCEEDED;
    bool usage = status == PINPOOL_ERR_INVALID || status == PINPOOL_ERR_UNSUPPORTED;
    return complain(usage ? FAILED_USAGE : FAILED_GPU, "%s", pinpool_last_error());
}
