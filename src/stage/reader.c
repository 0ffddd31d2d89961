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

pinpool_status pp_reader_open(struct reader *reader, int file, bool wants_direct)
{
    int flags = fcntl(file, F_GETFL);
    if (flags < 0 || (flags & O_ACCMODE) == O_WRONLY || (flags & O_PATH))
        return FAIL(PINPOOL_ERR_INVALID, "descriptor %d is not open for reading", file);
    bool is_direct = flags & O_DIRECT;
    int opened = is_direct || wants_direct ? open_again(file, is_direct ? 0 : O_DIRECT) : -1;
    *reader = (struct reader){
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
 * Reads into place from *done toward end, where place stands for the file at position. A direct
 * read takes whole pages. Gives an errno, or -1 at the file's end, or 0 if it may be called again.
 */
static int read_more(struct reader *reader, char *place, uint64_t position, size_t *done,
                     size_t end)
{
    bool direct = reader->direct >= 0 && !reader->direct_was_refused;
    size_t from = direct ? round_down(*done, PAGE_BYTES) : *done;
    ssize_t count =
        pread(direct ? reader->direct : reader->buffered, place + from,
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

static bool follows_in_file(const struct piece *piece, const struct piece *before)
{
    return piece->file_offset == before->file_offset + before->size;
}

/*
 * Neighbours in the file stay together, and share one read. A direct read takes whole pages, so
 * for that any other piece begins a page of its own, at the place that it has in the file's.
 */
static size_t next_offset(const struct reader *reader, const struct pieces *pieces,
                          const struct piece *piece)
{
    if (pieces->count > 0 && follows_in_file(piece, &pieces->items[pieces->count - 1]))
        return pieces->size;
    if (reader->direct < 0 && pieces->count > 0)
        return pp_pieces_next_offset(pieces, piece);
    return round_up(pieces->size, PAGE_BYTES) + piece->file_offset % PAGE_BYTES;
}

static pinpool_status fill_from_file(struct transfer *transfer, char *place, struct part *part)
{
    const struct piece *end = transfer->pieces.items + transfer->pieces.count;
    FOR_EACH_PIECE_IN (piece, &transfer->pieces, *part) {
        uint64_t position = piece->file_offset - piece->offset + part->offset; /* may wrap */
        size_t done = part_of(piece, *part).offset - part->offset;
        while (piece + 1 < end && piece[1].offset < part->offset + part->size &&
               follows_in_file(piece + 1, piece))
            piece++;
        size_t until = min_size(piece->offset + piece->size - part->offset, part->size);
        int error = 0;
        while (done < until && error == 0)
            error = read_more(transfer->file, place, position, &done, until);
        if (error == 0)
            continue;
        part->size = done;
        unsigned long long offset = position + done;
        if (error < 0)
            return FAIL(PINPOOL_ERR_IO, "the file has no byte at offset %llu", offset);
        return FAIL(PINPOOL_ERR_IO, "cannot read the file at offset %llu: %s", offset,
                    ERROR_TEXT(error));
    }
    return PINPOOL_OK;
}

pinpool_status pp_reader_run(struct reader *reader, struct transfer *transfer,
                             const pinpool_read *reads, size_t count, gpu_stream stream)
{
    struct pieces *pieces = &transfer->pieces;
    struct gpu_scope scope;
    pinpool_status status = pp_gpu_enter_for(&scope, stream);
    if (status != PINPOOL_OK)
        return status;
    for (size_t i = 0; i < count && status == PINPOOL_OK; i++) {
        struct piece piece = {(uintptr_t)reads[i].to, .file_offset = reads[i].offset,
                              .size = reads[i].size, .index = i};
        if (piece.size > 0 && (status = pp_pieces_check_device(pieces, &piece)) == PINPOOL_OK)
            pp_pieces_add(pieces, piece, next_offset(reader, pieces, &piece));
        if (status != PINPOOL_OK)
            transfer->failed_piece = i;
    }
    transfer->fill = fill_from_file;
    transfer->file = reader;
    if (status == PINPOOL_OK)
        status = pp_transfer_await_earlier_work(transfer, stream);
    if (status == PINPOOL_OK)
        status = pp_transfer_run(transfer, stream);
    pp_gpu_leave(&scope);
    return status;
}
