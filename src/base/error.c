#include "base/error.h"

#include "base/util.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

enum { MESSAGE_BYTES = 512 };

/* The text is on the heap because the library's TLS is static, and a dlopen has little of that. */
static _Thread_local struct {
    const char *unknown_pointer_call; /* set while the message is still to be formatted */
    const void *unknown_pointer;
    char *message;
    bool failed;
} last FAST_TLS;

static pthread_key_t thread_exit_key;
static bool have_key;

static void at_thread_exit(void *unused)
{
    (void)unused;
    pp_error_release();
}

static void create_key(void)
{
    have_key = pthread_key_create(&thread_exit_key, at_thread_exit) == 0;
}

void pp_error_setup(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, create_key);
}

void pp_error_release(void)
{
    free(last.message);
    last.message = NULL;
    last.unknown_pointer_call = NULL;
    last.failed = false;
}

void pp_error_set(const char *format, ...)
{
    last.unknown_pointer_call = NULL;
    last.failed = true;
    pp_error_setup();
    if (!last.message && have_key && pthread_setspecific(thread_exit_key, &last) == 0)
        last.message = malloc(MESSAGE_BYTES);
    if (!last.message)
        return;
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(last.message, MESSAGE_BYTES, format, arguments);
    va_end(arguments);
}

pinpool_status pp_error_unknown_pointer(const char *call, const void *pointer)
{
    last.unknown_pointer_call = call;
    last.unknown_pointer = pointer;
    return PINPOOL_ERR_UNKNOWN_POINTER;
}

const char *pinpool_last_error(void)
{
    if (last.unknown_pointer_call)
        pp_error_set("%s: %p is in no live block: it is freed already, or it did not come from "
                     "pinpool_alloc",
                     last.unknown_pointer_call, last.unknown_pointer);
    if (last.message)
        return last.message;
    return last.failed ? "out of host memory, even for this message" : "";
}

void pinpool_set_last_error(const char *message)
{
    char copy[MESSAGE_BYTES]; /* message may be a part of the last one */
    (void)snprintf(copy, sizeof copy, "%s", message ? message : "");
    pp_error_set("%s", copy);
}

const char *pinpool_status_string(pinpool_status status)
{
    static const char *const strings[] = {
        [PINPOOL_OK] = "success",
        [PINPOOL_ERR_INVALID] = "invalid argument",
        [PINPOOL_ERR_UNKNOWN_POINTER] = "unknown pointer",
        [PINPOOL_ERR_BUDGET] = "over the pinned memory budget",
        [PINPOOL_ERR_TIMEOUT] = "timed out",
        [PINPOOL_ERR_CANCELLED] = "cancelled",
        [PINPOOL_ERR_NO_MEMORY] = "out of host memory",
        [PINPOOL_ERR_NO_DEVICE] = "no CUDA device",
        [PINPOOL_ERR_CUDA] = "CUDA error",
        [PINPOOL_ERR_BUSY] = "busy",
        [PINPOOL_ERR_FORKED] = "pool inherited through fork",
        [PINPOOL_ERR_UNSUPPORTED] = "unsupported",
        [PINPOOL_ERR_IO] = "input or output error",
    };
    return (size_t)status < ARRAY_LENGTH(strings) ? strings[status] : "unknown status";
}

struct bytes_text pp_bytes_text(uint64_t bytes)
{
    static const char *const units[] = {"bytes", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    unsigned unit = bytes ? floor_log2(bytes) / 10 : 0;
    uint64_t whole = bytes >> (10 * unit);
    uint64_t rest = bytes - (whole << (10 * unit));
    struct bytes_text result;
    /* Integers only: %f would follow the program's locale. */
    if (rest == 0)
        (void)snprintf(result.text, sizeof result.text, "%" PRIu64 " %s", whole, units[unit]);
    else
        (void)snprintf(result.text, sizeof result.text, "%" PRIu64 ".%" PRIu64 " %s", whole,
                       (rest * 10) >> (10 * unit), units[unit]);
    return result;
}
