/* Runs the tests that were linked in, and reports them in TAP. */
#include "support/harness.h"

#include <dlfcn.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { MAX_TESTS = 512, MAX_CLEANUPS = 4096 };

/* It is for hangs alone, so it leaves room for a machine that is many times too busy. */
double timeout_seconds = 900;
const char *tested_source = "hostalloc";

static struct entry {
    const TTest *test;
    int runs;
    unsigned needs;
    char suite[64];
} entries[MAX_TESTS];
static size_t entry_count;

static struct cleanup {
    void (*run)(void *);
    void *argument;
} cleanups[MAX_CLEANUPS];
static size_t cleanup_count;

/* tests/contract/reuse.c is the suite "reuse". */
void add_test(const TTest *test, int runs, unsigned needs)
{
    if (entry_count == MAX_TESTS)
        abort();
    struct entry *entry = &entries[entry_count++];
    *entry = (struct entry){.test = test, .runs = runs, .needs = needs};
    const char *name = strrchr(test->file, '/') + 1;
    (void)snprintf(entry->suite, sizeof entry->suite, "%.*s", (int)strcspn(name, "."), name);
}

static void tell_check(const char *file, int line, const char *message)
{
    _ck_assert_failed(file, line, message, NULL);
}

void defer(void (*cleanup)(void *), void *argument)
{
    REQUIRE(cleanup_count < MAX_CLEANUPS);
    cleanups[cleanup_count++] = (struct cleanup){cleanup, argument};
}

/* So every test is also a test that nothing is left behind. */
static void clean_up(void)
{
    while (cleanup_count > 0) {
        struct cleanup *cleanup = &cleanups[--cleanup_count];
        cleanup->run(cleanup->argument);
    }
    OK(pinpool_shutdown());
    if (sim) {
        ck_assert_uint_eq(sim->pinned_bytes(), 0);
        ck_assert_uint_eq(sim->events(), 0);
        ck_assert_uint_eq(sim->reservations(), 0);
        ck_assert_uint_eq(sim->streams(), 0);
    }
}

static bool is_chosen(const char *variable, const char *name)
{
    const char *chosen = getenv(variable);
    return !chosen || strcmp(chosen, name) == 0;
}

static const char *unmet_need(const struct entry *entry)
{
#ifndef PINPOOL_LIBNUMA
    if (entry->needs & LIBNUMA)
        return "a build with libnuma";
#endif
    if ((entry->needs & NO_SANITIZER) && SANITIZED)
        return "a build without sanitizers";
    if ((entry->needs & ROOT) && geteuid() != 0)
        return "root";
    cpu_set_t cpus;
    if ((entry->needs & TWO_CPUS) &&
        (sched_getaffinity(0, sizeof cpus, &cpus) || CPU_COUNT(&cpus) < 2))
        return "two processors";
    if ((entry->needs & SIMULATOR) && !sim)
        return "the simulator";
    return (entry->needs & CHUNKS) && source_is("vmm") ? "a source that pins chunks" : NULL;
}

/* Gives the number of failures. */
static int run_entry(const struct entry *entry, int *number)
{
    Suite *suite = suite_create(entry->suite);
    TCase *test_case = tcase_create(entry->test->name);
    tcase_set_timeout(test_case, timeout_seconds);
    tcase_add_checked_fixture(test_case, NULL, clean_up);
    tcase_add_loop_test(test_case, entry->test, 0, entry->runs);
    suite_add_tcase(suite, test_case);
    static SRunner *runner; /* static, so that the child's copy does not count as a leak */
    runner = srunner_create(suite);
    srunner_run_all(runner, CK_SILENT);
    TestResult **results = srunner_results(runner);
    for (int i = 0; i < srunner_ntests_run(runner); i++) {
        bool passed = tr_rtype(results[i]) == CK_PASS;
        printf("%s %d - %s: %s", passed ? "ok" : "not ok", ++*number, entry->suite,
               entry->test->name);
        printf(entry->runs > 1 ? " [%d]\n" : "\n", i);
        if (!passed)
            printf("# %s:%d: %s\n", tr_lfile(results[i]), tr_lno(results[i]), tr_msg(results[i]));
    }
    int failures = srunner_ntests_failed(runner);
    free(results);
    srunner_free(runner);
    return failures;
}

int main(void)
{
    sim = dlsym(RTLD_DEFAULT, "pinpool_sim");
    report_failure = tell_check;
    (void)setvbuf(stdout, NULL, _IOLBF, 0);
    unsetenv("PINPOOL_CONF");
    const char *source = getenv("PINPOOL_TEST_SOURCE");
    tested_source = source ? source : tested_source;
    printf("# on the %s runtime, and %s\n", sim ? "simulated" : "real CUDA", tested_source);
    int number = 0;
    int failures = 0;
    for (const struct entry *entry = entries; entry < entries + entry_count; entry++) {
        if (!is_chosen("CK_RUN_SUITE", entry->suite) ||
            !is_chosen("CK_RUN_CASE", entry->test->name))
            continue;
        if (unmet_need(entry))
            printf("ok %d - %s: %s # SKIP needs %s\n", ++number, entry->suite, entry->test->name,
                   unmet_need(entry));
        else
            failures += run_entry(entry, &number);
    }
    printf("1..%d\n", number);
    return failures > 0 || number == 0;
}
