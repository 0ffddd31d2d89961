#include "base/available.h"

#include "base/cgroup.h"
#include "base/clock.h"
#include "base/files.h"
#include "base/util.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

/* A holder that takes less than this in a second is not pinning. It may have been stopped. */
#define LEAST_PROGRESS (16 * MIB)
enum { MAX_IDLE_SECONDS = 3, MAX_SECONDS = 120 };

static void read_host(char *line, void *bytes)
{
    if (strcmp(strsep(&line, ":"), "MemAvailable") == 0 && line)
        *(size_t *)bytes = strtoull(line, NULL, 10) * KIB;
}

struct available pp_available_memory(const char *root)
{
    size_t host = (size_t)sysconf(_SC_AVPHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE);
    pp_read_lines(read_host, &host, "%s/proc/meminfo", root);
    size_t group = pp_cgroup_available_memory(root);
    return (struct available){min_size(host, group), group < host};
}

static bool locks_within_a_second(int file)
{
    int64_t deadline = pp_clock_deadline(1000);
    for (struct backoff backoff = {0}; flock(file, LOCK_EX | LOCK_NB) != 0;) {
        if (errno != EWOULDBLOCK) /* there are no such locks here */
            break;
        if (pp_clock_now() >= deadline)
            return false;
        pp_backoff_pause(&backoff, deadline);
    }
    return true;
}

int pp_available_begin_turn(const char *root)
{
    char path[PATH_MAX];
    (void)snprintf(path, sizeof path, "%s/proc/meminfo", root);
    int file = open(path, O_RDONLY | O_CLOEXEC);
    size_t before = 0;
    for (int seconds = 0, idle = 0; file >= 0 && idle < MAX_IDLE_SECONDS && seconds < MAX_SECONDS;
         seconds++) {
        if (locks_within_a_second(file))
            break;
        size_t now = pp_available_memory(root).bytes;
        idle = less(before, now) < LEAST_PROGRESS ? idle + 1 : 0;
        before = now;
    }
    return file;
}

/* A child that was forked meanwhile has the descriptor too, so closing would not unlock. */
void pp_available_end_turn(int turn)
{
    if (turn < 0)
        return;
    (void)flock(turn, LOCK_UN);
    close(turn);
}
