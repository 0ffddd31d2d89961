/* Ranges that NVIDIA's profilers show. Without NVTX's header, which is all of it, there are none.
 */
#ifndef PINPOOL_GPU_PROFILER_H
#define PINPOOL_GPU_PROFILER_H

#define PINNING_RANGE "pinpool: pin"

/* They nest, on each thread. */
void pp_profiler_begin(const char *name);
void pp_profiler_end(void);

#endif
