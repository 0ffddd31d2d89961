#include "trace/file.h"

#include "base/descriptor.h"
#include "base/error.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

bool pp_trace_path_is_valid(const char *path)
{
    for (; (path = strchr(path, '%')); path += 2) {
        if (!path[1] || !strchr("pPhH%", path[1]))
            return false;
    }
    return true;
}

static struct buffer expand(const char *path)
{
    char host[HOST_NAME_MAX + 1] = "";
    (void)gethostname(host, HOST_NAME_MAX);
    struct buffer name = {0};
    for (; *path; path++) {
        if (*path != '%' || *++path == '%')
            pp_buffer_print(&name, "%c", *path);
        else if (*path == 'p' || *path == 'P')
            pp_buffer_print(&name, "%d", getpid());
        else
            pp_buffer_print(&name, "%s", host);
    }
    return name;
}

static pinpool_status refuse(const char *name, const char *reason)
{
    return FAIL(PINPOOL_ERR_IO, "trace: cannot write \"%.300s\": %s", name, reason);
}

/* A file system that has no locks is used without. */
static pinpool_status take_over(int descriptor, const char *name)
{
    struct stat facts;
    if (fstat(descriptor, &facts) != 0 || !S_ISREG(facts.st_mode))
        return refuse(name, "it is not a regular file");
    if (flock(descriptor, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
        return refuse(name, "another pool is writing it; give each pool a path of its own, with "
                            "%p for the process's id and %h for the host's name");
    return ftruncate(descriptor, 0) == 0 ? PINPOOL_OK : refuse(name, ERROR_TEXT(errno));
}

static pinpool_status open_named(const char *name, int *descriptor)
{
    /* Without O_NONBLOCK, a pipe would hold this call until it had a reader. */
    *descriptor = above_standard_files(
        open(name, O_WRONLY | O_CREAT | O_CLOEXEC | O_NOCTTY | O_NONBLOCK, 0666));
    if (*descriptor < 0)
        return refuse(name, ERROR_TEXT(errno));
    pinpool_status status = take_over(*descriptor, name);
    if (status != PINPOOL_OK)
        close(*descriptor);
    return status;
}

pinpool_status pp_trace_file_open(struct trace_file *file, const char *path, size_t limit)
{
    struct rlimit allowed; /* a write beyond ulimit -f raises a signal */
    if (getrlimit(RLIMIT_FSIZE, &allowed) == 0)
        limit = min_size(limit, allowed.rlim_cur);
    *file = (struct trace_file){.limit = limit};
    struct buffer name = expand(path);
    pinpool_status status;
    if (name.failed || !name.text)
        status = FAIL_NO_METADATA();
    else
        status = open_named(name.text, &file->descriptor);
    free(name.text);
    return status;
}

void pp_trace_file_close(struct trace_file *file)
{
    (void)flock(file->descriptor, LOCK_UN); /* or a forked child would keep the lock */
    close(file->descriptor);
}

static bool cut_to_size(const struct trace_file *file)
{
    return ftruncate(file->descriptor, (off_t)file->size) == 0;
}

bool pp_trace_file_append(struct trace_file *file, const struct buffer *lines)
{
    if (lines->failed || file->size + lines->length > file->limit)
        return false;
    for (size_t done = 0; done < lines->length;) {
        ssize_t written = pwrite(file->descriptor, lines->text + done, lines->length - done,
                                 (off_t)(file->size + done));
        if (written > 0) {
            done += (size_t)written;
        } else if (written == 0 || errno != EINTR) {
            (void)cut_to_size(file);
            return false;
        }
    }
    file->size += lines->length;
    if (file->size - file->ends[1] >= LAST_LINE_BYTES) {
        file->ends[0] = file->ends[1];
        file->ends[1] = file->size;
    }
    return true;
}

void pp_trace_file_end(struct trace_file *file, const struct buffer *line)
{
    if (file->size == 0 || line->failed || pp_trace_file_append(file, line) || file->ends[0] == 0)
        return;
    file->size = file->ends[0];
    if (pp_trace_file_append(file, line))
        (void)cut_to_size(file);
}
