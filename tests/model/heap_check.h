/* Walks everything that a pool knows, and checks that its parts agree. No call may be running. */
#ifndef PINPOOL_TESTS_MODEL_HEAP_CHECK_H
#define PINPOOL_TESTS_MODEL_HEAP_CHECK_H

#include <pinpool.h>

void check_heap(pinpool_pool *pool);

#endif
