/*
 * Makes the C library refuse: memory, mappings, thread keys and threads. The linker's --wrap sends
 * the library's calls here. Only what is asked for between arm and disarm can fail, or is counted.
 */
#ifndef PINPOOL_TESTS_FAULTS_HOST_FAULTS_H
#define PINPOOL_TESTS_FAULTS_HOST_FAULTS_H

#include <stddef.h>

/* Fails the nth request from now; 0 is none. */
void host_faults_arm(unsigned nth);
/* Gives what is left of the count. */
unsigned host_faults_disarm(void);
/* The function that failed since the last arm, or NULL. */
const char *host_faults_failed_call(void);
/* The allocations and mappings that have not been given back. */
size_t host_faults_outstanding(void);

#endif
