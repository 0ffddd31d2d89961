/* Declaring tests. Each runs in a process of its own, and each file is one Check suite. */
#ifndef PINPOOL_TESTS_HARNESS_H
#define PINPOOL_TESTS_HARNESS_H

#include "base/util.h"
#include "sim/sim.h"

#include <check.h>
#include <pinpool.h>
#include <string.h>

/* NULL on a real GPU. */
extern const struct pinpool_sim *sim;

void add_test(const TTest *test, int runs, bool needs_simulator);

#define DECLARE_TEST(name, runs, needs_simulator)                                                  \
    static const TTest *name;                                                                      \
    __attribute__((constructor)) static void add_##name(void)                                      \
    {                                                                                              \
        add_test(name, (int)(runs), needs_simulator);                                              \
    }                                                                                              \
    START_TEST(name)

#define TEST(name) DECLARE_TEST(name, 1, false)
/* Runs once for each element of cases, whose index is _i. */
#define TEST_EACH(name, cases) DECLARE_TEST(name, ARRAY_LENGTH(cases), false)
/* These need injected faults or several devices, and are reported as skipped on a real GPU. */
#define SIM_TEST(name) DECLARE_TEST(name, 1, true)
#define SIM_TEST_EACH(name, cases) DECLARE_TEST(name, ARRAY_LENGTH(cases), true)

/* Check's own assertions write to a file even when they pass, which is too slow for long loops. */
#define REQUIRE(condition) require(condition, __FILE__, __LINE__, #condition)
#define EXPECT(status, call) expect_status(status, call, __FILE__, __LINE__, #call)
#define OK(call) EXPECT(PINPOOL_OK, call)
#define EXPECT_MESSAGE(part) expect_message(part, __FILE__, __LINE__)

_Noreturn void fail_at(const char *file, int line, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
void expect_status(pinpool_status expected, pinpool_status actual, const char *file, int line,
                   const char *call);
void expect_message(const char *part, const char *file, int line);

static inline void require(bool holds, const char *file, int line, const char *condition)
{
    if (!holds)
        fail_at(file, line, "%s is false", condition);
}

/* Runs cleanup(argument) after the test, the latest first. For the test's main thread. */
void defer(void (*cleanup)(void *), void *argument);
/* A seeded generator, so that a failure repeats. */
size_t random_below(uint64_t *seed, size_t limit);

#endif
