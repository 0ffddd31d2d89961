#include "binding/watched.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/util.h"
#include "gpu/gpu.h"

#include <stdlib.h>
#include <string.h>

/* For idle streams to reach an event, also on a GPU that other processes take turns on. */
enum { PATIENCE_MS = 40 };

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

static bool is_busy(pinpool_device_stream named, gpu_event *unless_reached)
{
    struct gpu_device guard;
    bool has_another;
    int device = named.device >= 0 && named.device <= INT16_MAX ? (int)named.device : 0;
    /* In its device's context if that has one, since asking for the stream's ruins a capture. */
    if (pp_gpu_guard_context_of(NULL, device, &guard, &has_another) != PINPOOL_OK &&
        (pp_gpu_is_legacy_stream(named.stream) ||
         pp_gpu_guard_context(named.stream, &guard) != PINPOOL_OK))
        return false;
    bool busy = pp_gpu_is_busy(named.stream, unless_reached);
    pp_gpu_end_guard(&guard);
    return busy;
}

static bool is_reached_by(gpu_event event, int64_t deadline)
{
    for (struct backoff backoff = {0};; pp_backoff_pause(&backoff, deadline)) {
        bool is_last_look = pp_clock_now() >= deadline;
        struct gpu_queries queries = {0};
        enum gpu_event_state state = pp_gpu_query_event(&queries, event);
        pp_gpu_end_queries(&queries);
        if (state != GPU_EVENT_IN_FLIGHT || is_last_look)
            return state == GPU_EVENT_COMPLETE;
    }
}

static bool any_is_busy(const struct group *group)
{
    gpu_event *events = calloc(group->count, sizeof(gpu_event));
    bool busy = !events;
    for (size_t i = 0; i < group->count && !busy; i++)
        busy = is_busy(group->streams[i], &events[i]);
    int64_t deadline = pp_clock_deadline(PATIENCE_MS);
    for (size_t i = 0; events && i < group->count; i++) {
        if (events[i]) {
            busy = busy || !is_reached_by(events[i], deadline);
            pp_gpu_destroy_event(events[i]);
        }
    }
    free((void *)events);
    return busy;
}

bool pp_watched_are_busy(void)
{
    if (pp_gpu_load() != PINPOOL_OK)
        return false;
    for (const struct group *group = groups; group; group = group->next) {
        if (any_is_busy(group))
            return true;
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
