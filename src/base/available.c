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

/* A holder that takes less than this in so long is not pinning. It may have been stopped. */
#define LEAST_PROGRESS (16 * MIB)
#define PATIENCE (3 * SECOND)
#define LONGEST_WAIT (120 * SECOND)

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

static bool has_waited_enough(struct turn *turn, const char *root, int64_t now)
{
    size_t available = pp_available_memory(root).bytes;
    if (!turn->wanted_since || less(turn->available_then, available) >= LEAST_PROGRESS)
        turn->last_progress = now;
    if (turn->last_progress == now || available > turn->available_then)
        turn->available_then = available;
    turn->wanted_since = turn->wanted_since ? turn->wanted_since : now;
    return now - turn->last_progress >= PATIENCE || now - turn->wanted_since >= LONGEST_WAIT;
}

bool pp_turn_try(struct turn *turn, const char *root, int64_t now)
{
    char path[PATH_MAX];
    (void)snprintf(path, sizeof path, "%s/proc/meminfo", root);
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0)
        return true;
    if (flock(file, LOCK_EX | LOCK_NB) == 0) {
        *turn = (struct turn){.is_held = true, .file = file};
        return true;
    }
    bool is_taken = errno == EWOULDBLOCK; /* or there are no such locks here */
    close(file);
    return !is_taken || has_waited_enough(turn, root, now);
}

/* A child that was forked meanwhile has the descriptor too, so closing would not unlock. */
void pp_turn_end(struct turn *turn)
{
    if (!turn->is_held)
        return;
    (void)flock(turn->file, LOCK_UN);
    close(turn->file);
    turn->is_held = false;
}
