/* A forked child that closes its other descriptors, and compares a block when it is told to. */
#ifndef PINPOOL_TESTS_READER_H
#define PINPOOL_TESTS_READER_H

#include <stdbool.h>
#include <sys/types.h>

struct reader {
    pid_t pid;
    int socket;
};

/* Each of the block's bytes is 5. */
struct reader start_reader(const void *block, size_t size);
/* The child is gone afterwards. */
bool saw_its_bytes(struct reader reader);

#endif
