/* Each thread's last failure. */
#ifndef PINPOOL_BASE_ERROR_H
#define PINPOOL_BASE_ERROR_H

#include <pinpool.h>
#include <string.h>

/* Takes the thread key that messages need, before pools can use the keys up. */
void pp_error_setup(void);
/* Frees this thread's message, as its exit would. */
void pp_error_release(void);
void pp_error_set(const char *format, ...) __attribute__((format(printf, 1, 2), cold));
/* Sets the message and evaluates to status. */
#define FAIL(status, ...) (pp_error_set(__VA_ARGS__), (status))
#define FAIL_NO_METADATA()                                                                         \
    FAIL(PINPOOL_ERR_NO_MEMORY, "out of host memory for the pool's own bookkeeping")

/* Formats nothing until the message is read, because frameworks look up every pointer. */
pinpool_status pp_error_unknown_pointer(const char *call, const void *pointer);

/* As strerror, on any thread. Lives until the end of the enclosing block. */
#define ERROR_TEXT(number) strerror_r(number, (char[128]){0}, 128)

struct bytes_text {
    char text[24];
};

/* A size for a message: BYTES(3 << 19) is "1.5 MiB". Lives until the end of the expression. */
#define BYTES(count) (pp_bytes_text(count).text)
struct bytes_text pp_bytes_text(uint64_t bytes);

#endif
