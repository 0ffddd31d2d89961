/* What tests and fuzzers state their expectations with. */
#ifndef PINPOOL_TESTS_EXPECT_H
#define PINPOOL_TESTS_EXPECT_H

#include "base/util.h"
#include "sim/sim.h"

#include <cuda_runtime_api.h>
#include <pinpool.h>

/* NULL on a real GPU. */
extern const struct pinpool_sim *sim;
/* Goes before every failure's message: a seed, for instance. */
extern char failure_context[128];
/* Told of a failure, unless it is NULL: then the message goes to stderr, and the process aborts. */
extern void (*report_failure)(const char *file, int line, const char *message);

/* Check's own assertions write to a file even when they pass, which is too slow for long loops. */
#define REQUIRE(condition) require(condition, __FILE__, __LINE__, #condition)
#define EXPECT(status, call) expect_status(status, call, __FILE__, __LINE__, #call)
#define OK(call) EXPECT(PINPOOL_OK, call)
#define CUDA(call) expect_cuda_success(call, __FILE__, __LINE__, #call)
#define EXPECT_MESSAGE(part) expect_message(part, __FILE__, __LINE__)

_Noreturn void fail_at(const char *file, int line, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
void expect_status(pinpool_status expected, pinpool_status actual, const char *file, int line,
                   const char *call);
void expect_cuda_success(cudaError_t error, const char *file, int line, const char *call);
void expect_message(const char *part, const char *file, int line);

static inline void require(bool holds, const char *file, int line, const char *condition)
{
    if (!holds)
        fail_at(file, line, "%s is false", condition);
}

/* A seeded generator, so that a failure repeats. */
size_t random_below(uint64_t *seed, size_t limit);
/* A number from the environment. */
size_t setting(const char *variable, size_t otherwise);

#endif
