/* A process that has closed its standard files would print into whatever takes their numbers. */
#ifndef PINPOOL_BASE_DESCRIPTOR_H
#define PINPOOL_BASE_DESCRIPTOR_H

#include <fcntl.h>
#include <unistd.h>

/* Takes the result of a call that opens a descriptor, and gives -1 with errno as that call does. */
static inline int above_standard_files(int file)
{
    if (file < 0 || file > STDERR_FILENO)
        return file;
    int moved = fcntl(file, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    close(file);
    return moved;
}

#endif
