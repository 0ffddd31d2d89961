/* The values that more than one command takes. */
#include "cli.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Asks the library, so that a size is written here exactly as it is in a pool's options. */
enum outcome parse_size(const char *flag, const char *text, size_t *size)
{
    char options[128];
    int length = snprintf(options, sizeof options, "source=pageable,max_pinned=%s", text);
    pinpool_pool *pool = NULL;
    pinpool_stats stats = {0};
    bool valid = (size_t)length < sizeof options && !strpbrk(text, ",;\r\n") &&
                 pinpool_create(options, &pool) == PINPOOL_OK &&
                 pinpool_get_stats(pool, &stats, sizeof stats) == PINPOOL_OK;
    (void)pinpool_destroy(pool);
    *size = stats.max_pinned_bytes;
    return valid ? SUCCEEDED
                 : complain(FAILED_USAGE, "%s takes a size above 0, such as 8M, not \"%s\"", flag,
                            text);
}

enum outcome parse_device(const char *text, int *device)
{
    char *end;
    long number = strtol(text, &end, 10);
    if (end == text || *end || number < 0 || number > INT_MAX)
        return complain(FAILED_USAGE, "--device takes a GPU's number, not \"%s\"", text);
    *device = (int)number;
    return SUCCEEDED;
}

enum outcome refuse_device(int device, int count)
{
    return complain(FAILED_GPU, "there is no GPU %d: %d visible, numbered from 0", device, count);
}
