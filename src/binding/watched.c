#include "binding/watched.h"

#include "base/error.h"
#include "base/util.h"
#include "gpu/gpu.h"

#include <stdlib.h>
#include <string.h>

struct group {
    struct group *next;
    size_t count;
    pinpool_device_stream streams[];
};

/* It only grows, so it is read with no lock. */
static _Atomic(struct group *) groups;

pinpool_status pp_watched_add(const pinpool_device_stream *streams, size_t count)
{
    struct group *group = malloc(sizeof *group + count * sizeof *streams);
    if (!group)
        return FAIL_NO_METADATA();
    group->count = count;
    memcpy(group->streams, streams, count * sizeof *streams);
    group->next = groups;
    while (!atomic_compare_exchange_weak(&groups, &group->next, group)) {
    }
    return PINPOOL_OK;
}

bool pp_watched_exist(void)
{
    return groups != NULL;
}

static bool is_busy(pinpool_device_stream named)
{
    struct gpu_device guard;
    bool has_another;
    int device = named.device >= 0 && named.device <= INT16_MAX ? (int)named.device : 0;
    /* In its device's context if that has one, since asking for the stream's ruins a capture. */
    if (pp_gpu_guard_context_of(NULL, device, &guard, &has_another) != PINPOOL_OK &&
        (pp_gpu_is_legacy_stream(named.stream) ||
         pp_gpu_guard_context(named.stream, &guard) != PINPOOL_OK))
        return false;
    bool busy = pp_gpu_is_busy(named.stream);
    pp_gpu_end_guard(&guard);
    return busy;
}

bool pp_watched_are_busy(void)
{
    if (pp_gpu_load() != PINPOOL_OK)
        return false;
    for (const struct group *group = groups; group; group = group->next) {
        for (size_t i = 0; i < group->count; i++) {
            if (is_busy(group->streams[i]))
                return true;
        }
    }
    return false;
}

void pp_watched_release(void)
{
    for (struct group *group = atomic_exchange(&groups, NULL), *next; group; group = next) {
        next = group->next;
        free(group);
    }
}
