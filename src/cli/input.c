#include "input.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum outcome input_open(struct input *input, const char *path)
{
    bool standard = strcmp(path, "-") == 0;
    *input = (struct input){.name = standard ? "standard input" : path, .memory_file = -1};
    input->descriptor = standard ? dup(STDIN_FILENO) : open(path, O_RDONLY | O_CLOEXEC);
    struct stat facts;
    if (input->descriptor < 0 || fstat(input->descriptor, &facts) != 0)
        return cannot("open", input->name);
    if (S_ISDIR(facts.st_mode)) {
        errno = EISDIR;
        return cannot("read", input->name);
    }
    /* Files under /proc claim to be empty, and may differ at every read. */
    off_t start = lseek(input->descriptor, 0, SEEK_CUR);
    input->rereadable = S_ISREG(facts.st_mode) && start >= 0 && facts.st_size > start;
    if (input->rereadable) {
        input->start = (uint64_t)start;
        input->expected_size = (uint64_t)(facts.st_size - start);
    }
    return SUCCEEDED;
}

enum outcome input_set_capacity(struct input *input, size_t capacity)
{
    input->memory_file = memfd_create("pinpool", MFD_CLOEXEC);
    if (input->memory_file < 0 || ftruncate(input->memory_file, (off_t)capacity) != 0)
        return errno == EFBIG ? complain(FAILED_IO, "cannot make a buffer for %s: raise ulimit -f",
                                         input->name)
                              : cannot("make a buffer for", input->name);
    void *window = mmap(NULL, capacity, PROT_READ | PROT_WRITE, MAP_SHARED, input->memory_file, 0);
    if (window == MAP_FAILED)
        return cannot("make a buffer for", input->name);
    input->window = window;
    input->capacity = capacity;
    return SUCCEEDED;
}

enum outcome input_next_window(struct input *input)
{
    bool ended = input->window_size > 0 && input->window_size < input->capacity;
    input->window_offset += input->window_size;
    input->window_size = 0;
    while (!ended && input->window_size < input->capacity) {
        ssize_t count = read(input->descriptor, input->window + input->window_size,
                             input->capacity - input->window_size);
        if (count < 0 && errno != EINTR)
            return cannot("read", input->name);
        ended = count == 0;
        input->window_size += count > 0 ? (size_t)count : 0;
    }
    return SUCCEEDED;
}

struct place input_place(const struct input *input, size_t offset)
{
    if (input->rereadable)
        return (struct place){input->descriptor, input->start + input->window_offset + offset};
    return (struct place){input->memory_file, offset};
}

enum outcome input_read(const struct input *input, size_t offset, void *to, size_t size)
{
    struct place place = input_place(input, offset);
    for (size_t done = 0; done < size;) {
        ssize_t count =
            pread(place.descriptor, (char *)to + done, size - done, (off_t)(place.position + done));
        if (count < 0 && errno != EINTR)
            return cannot("read", input->name);
        if (count == 0)
            return complain(FAILED_IO, "%s became shorter while it was being read", input->name);
        done += count > 0 ? (size_t)count : 0;
    }
    return SUCCEEDED;
}

void input_close(struct input *input)
{
    if (input->window)
        munmap(input->window, input->capacity);
    if (input->memory_file >= 0)
        close(input->memory_file);
    if (input->descriptor >= 0)
        close(input->descriptor);
}
