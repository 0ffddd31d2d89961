/* Bytes that differ from place to place, so that a part in the wrong place shows. */
#ifndef PINPOOL_TESTS_STAGE_SUPPORT_H
#define PINPOOL_TESTS_STAGE_SUPPORT_H

#include "support/fixtures.h"

#include <pinpool/stage.h>
#include <stdlib.h>

static inline char *new_bytes(size_t size, uint64_t seed)
{
    uint32_t *words = malloc(size + sizeof *words);
    REQUIRE(words != NULL);
    defer(free, words);
    for (size_t i = 0; i <= size / sizeof *words; i++)
        words[i] = (uint32_t)random_below(&seed, UINT32_MAX);
    return (char *)words;
}

/* Reads on the stream, with no wait for anything else. */
static inline bool device_has(const void *device, const void *expected, size_t size,
                              cudaStream_t stream)
{
    void *copy = malloc(size + 1);
    REQUIRE(copy != NULL);
    CUDA(cudaMemcpyAsync(copy, device, size, cudaMemcpyDeviceToHost, stream));
    CUDA(cudaStreamSynchronize(stream));
    bool same = memcmp(copy, expected, size) == 0;
    free(copy);
    return same;
}

#endif
