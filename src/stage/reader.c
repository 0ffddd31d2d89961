#include "stage/reader.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

/*
 * Changing the flags instead would change them under the program's other threads. A file with a
 * record lock is left alone, because closing any descriptor of it drops the process's locks.
 */
static int open_again(int file, int flags)
{
    struct stat facts;
    if (fstat(file, &facts) != 0 || !(S_ISREG(facts.st_mode) || S_ISBLK(facts.st_mode)))
        return -1;
    struct flock lock = {.l_type = F_WRLCK};
    if (fcntl(file, F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK)
        return -1;
    char path[48];
    (void)snprintf(path, sizeof path, "/proc/self/fd/%d", file);
    return open(path, O_RDONLY | O_CLOEXEC | flags);
}

pinpool_status pp_reader_open(struct reader *reader, int file, uint64_t offset, bool wants_direct)
{
    int flags = fcntl(file, F_GETFL);
    if (flags < 0 || (flags & O_ACCMODE) == O_WRONLY || (flags & O_PATH))
        return FAIL(PINPOOL_ERR_INVALID,
                    "pinpool_upload_file: descriptor %d is not open for reading", file);
    bool is_direct = flags & O_DIRECT;
    int opened = is_direct || wants_direct ? open_again(file, is_direct ? 0 : O_DIRECT) : -1;
    *reader = (struct reader){
        .offset = offset,
        .direct = is_direct ? file : opened,
        .buffered = is_direct ? opened : file,
        .opened = opened,
    };
    return PINPOOL_OK;
}

void pp_reader_close(struct reader *reader)
{
    if (reader->opened >= 0)
        close(reader->opened);
}

/*
 * Reads into slice from *done toward end, where slice stands for the file at position. A direct
 * read takes whole pages. Gives an errno, or -1 at the file's end, or 0 if it may be called again.
 */
static int read_more(struct reader *reader, char *slice, uint64_t position, size_t *done,
                     size_t end)
{
    bool direct = reader->direct >= 0 && !reader->direct_was_refused;
    size_t from = direct ? round_down(*done, PAGE_BYTES) : *done;
    ssize_t count =
        pread(direct ? reader->direct : reader->buffered, slice + from,
              (direct ? round_up(end, PAGE_BYTES) : end) - from, (off_t)(position + from));
    if (count < 0 && errno == EINVAL && direct && reader->buffered >= 0) {
        reader->direct_was_refused = true;
        return 0;
    }
    if (count < 0)
        return errno == EINTR ? 0 : errno;
    if (from + (size_t)count <= *done)
        return -1;
    *done = min_size(from + (size_t)count, end);
    return 0;
}

pinpool_status pp_reader_fill(struct transfer *transfer, char *slice, struct part *part,
                              size_t *start)
{
    struct reader *reader = transfer->source;
    uint64_t position = reader->offset + part->offset;
    *start = position % PAGE_BYTES;
    size_t done = *start;
    int error = 0;
    while (done < *start + part->size && error == 0)
        error = read_more(reader, slice, position - *start, &done, *start + part->size);
    part->size = done - *start;
    if (error == 0)
        return PINPOOL_OK;
    unsigned long long place = position + part->size;
    if (error < 0)
        return FAIL(PINPOOL_ERR_IO, "the file has no byte at offset %llu", place);
    return FAIL(PINPOOL_ERR_IO, "cannot read the file at offset %llu: %s", place,
                ERROR_TEXT(error));
}
