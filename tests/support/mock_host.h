/* A pool that takes a mocked tree for the host's /proc and /sys. For the suites on the insides. */
#ifndef PINPOOL_TESTS_MOCK_HOST_H
#define PINPOOL_TESTS_MOCK_HOST_H

#include <pinpool.h>

/* files is as new_mock_tree takes it. The pool is destroyed after the test. */
pinpool_status create_on_host(const char *options, const char *const *files, pinpool_pool **pool);
pinpool_pool *new_pool_on_host(const char *options, const char *const *files);

#endif
