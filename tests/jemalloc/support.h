/* An allocator over a pool, destroyed after the test, which must leave the pool nothing live. */
#ifndef PINPOOL_TESTS_JEMALLOC_SUPPORT_H
#define PINPOOL_TESTS_JEMALLOC_SUPPORT_H

#include "support/fixtures.h"

#include <jemalloc/jemalloc.h>
#include <pinpool-jemalloc.h>

extern pinpool_pool *pool;
extern pinpool_jemalloc *allocator;

void set_up(const char *options, unsigned arenas);
bool is_pinned(const void *address);
void *must_get(size_t size);

#endif
