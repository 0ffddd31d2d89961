/*
 * The processors that the library's own threads run on: the main thread's and the calling thread's.
 * If OpenMP is told to bind its threads, that leaves the main thread one processor, which says
 * nothing of what the process may use.
 */
#ifndef PINPOOL_BASE_CPUS_H
#define PINPOOL_BASE_CPUS_H

#include <sched.h>
#include <stdbool.h>

/* False on a host with more processors than the set can name. */
bool pp_process_cpus(cpu_set_t *cpus);
unsigned pp_usable_cpus(void);

#endif
