/* Ranges that NVIDIA's profilers show. A build without NVTX's header has none. */
#ifndef PINPOOL_GPU_PROFILER_H
#define PINPOOL_GPU_PROFILER_H

#include <stdbool.h>

#define PINNING_RANGE "pinpool: pin"

/* They nest, on each thread. The end takes what the beginning gave. */
bool pp_profiler_begin(const char *name);
void pp_profiler_end(bool has_begun);

#endif
