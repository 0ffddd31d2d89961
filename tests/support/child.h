/* Child processes, and what a process prints. */
#ifndef PINPOOL_TESTS_CHILD_H
#define PINPOOL_TESTS_CHILD_H

/* The child ends with _exit(0) if body returns. It must give status 0, and print nothing. */
void run_in_child(void (*body)(void *), void *argument);

void start_reading_stderr(void);
/* What has been printed there since the last call. */
const char *read_stderr(void);

#endif
