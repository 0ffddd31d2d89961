/* Declaring tests. Each runs in a process of its own, and each file is one Check suite. */
#ifndef PINPOOL_TESTS_HARNESS_H
#define PINPOOL_TESTS_HARNESS_H

#include "support/expect.h"

#include <check.h>
#include <string.h>

/* Of each test. A long suite changes it in a constructor. */
extern double timeout_seconds;

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define SANITIZED true
#else
#define SANITIZED false
#endif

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

/* Runs cleanup(argument) after the test, the latest first. For the test's main thread. */
void defer(void (*cleanup)(void *), void *argument);

#endif
