/* An allocator under test. Every call ends the program if it fails. */
#ifndef PINPOOL_BENCH_ALLOCATOR_H
#define PINPOOL_BENCH_ALLOCATOR_H

#include <cuda_runtime_api.h>
#include <stddef.h>

struct buffer {
    void *data;
    void *context;
};

struct footprint {
    size_t peak_pinned;
    size_t total_pinned;
    size_t metadata;
};

/* A member is NULL where the allocator has nothing like it. */
struct allocator {
    const char *name;
    void (*reset)(void); /* to nothing pinned and nothing counted */
    struct buffer (*alloc)(size_t size);
    void (*free)(struct buffer buffer);
    void (*free_async)(struct buffer buffer, cudaStream_t stream);
    struct footprint (*footprint)(void);
};

#endif
