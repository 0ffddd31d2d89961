#include "support/expect.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

const struct pinpool_sim *sim;
char failure_context[128];
void (*report_failure)(const char *file, int line, const char *message);

void fail_at(const char *file, int line, const char *format, ...)
{
    char message[1024];
    int length = snprintf(message, sizeof message, "%s", failure_context);
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(message + length, sizeof message - (size_t)length, format, arguments);
    va_end(arguments);
    if (report_failure)
        report_failure(file, line, message);
    (void)fprintf(stderr, "%s:%d: %s\n", file, line, message);
    abort();
}

void expect_status(pinpool_status expected, pinpool_status actual, const char *file, int line,
                   const char *call)
{
    if (actual != expected)
        fail_at(file, line, "%s gave \"%s\", not \"%s\"; last error: %s", call,
                pinpool_status_string(actual), pinpool_status_string(expected),
                pinpool_last_error());
}

void expect_message(const char *part, const char *file, int line)
{
    if (!strstr(pinpool_last_error(), part))
        fail_at(file, line, "\"%s\" is not in the message \"%s\"", part, pinpool_last_error());
}

void expect_cuda_success(cudaError_t error, const char *file, int line, const char *call)
{
    if (error != cudaSuccess)
        fail_at(file, line, "%s gave %s", call, cudaGetErrorName(error));
}

size_t random_below(uint64_t *seed, size_t limit)
{
    *seed = *seed * 6364136223846793005U + 1442695040888963407U;
    return (size_t)(*seed >> 24) % limit;
}

size_t setting(const char *variable, size_t otherwise)
{
    const char *text = getenv(variable);
    return text ? strtoull(text, NULL, 10) : otherwise;
}
