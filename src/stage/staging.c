#include "stage/staging.h"

#include <stdlib.h>

#define SCRATCH_BYTES (4 * MIB)

static void destroy_event_set(struct event_set *events)
{
    bool has_ended = pp_gpu_context_has_ended(events->context, events->context_id);
    for (size_t i = 0; i <= MAX_STEPS_IN_FLIGHT && !has_ended; i++) {
        gpu_event event = i < MAX_STEPS_IN_FLIGHT ? events->steps[i] : events->ended;
        if (event)
            pp_gpu_destroy_event(event);
    }
    free(events);
}

static void destroy_staging(struct pool_client *client)
{
    struct staging *staging = CONTAINER_OF(client, struct staging, client);
    pp_thread_pool_destroy(&staging->threads);
    for (struct event_set *next = staging->event_sets; next;) {
        struct event_set *events = next;
        next = events->next;
        destroy_event_set(events);
    }
    if (staging->scratch)
        (void)pp_pool_destroy(staging->scratch);
    free(staging);
}

struct staging *pp_staging_of(pinpool_pool *pool)
{
    struct pool_client *client = pool->staging;
    if (!client) {
        struct staging *made = aligned_alloc(CACHE_LINE, sizeof *made);
        if (!made)
            return NULL;
        *made = (struct staging){.client.destroy = destroy_staging};
        if (atomic_compare_exchange_strong(&pool->staging, &client, &made->client))
            return made;
        destroy_staging(&made->client);
    }
    return CONTAINER_OF(client, struct staging, client);
}

pinpool_pool *pp_staging_scratch(pinpool_pool *pool)
{
    struct staging *staging = pp_staging_of(pool);
    pinpool_pool *known = staging ? staging->scratch : NULL;
    if (known || !staging)
        return known;
    struct settings settings = pp_settings_default(&pool->host);
    settings.source = SOURCE_PAGEABLE;
    settings.max_pinned = SCRATCH_BYTES;
    settings.may_overdraw = false;
    settings.arenas = 1;
    pinpool_pool *made;
    if (pp_pool_create(&settings, &pool->host, &made) != PINPOOL_OK)
        return NULL;
    if (atomic_compare_exchange_strong(&staging->scratch, &known, made))
        return made;
    (void)pp_pool_destroy(made);
    return known;
}

static pinpool_status add_event_set(struct staging *staging, gpu_context context,
                                    uint64_t context_id, struct event_set **result)
{
    struct event_set *events = malloc(sizeof *events);
    if (!events)
        return FAIL_NO_METADATA();
    *events = (struct event_set){staging->event_sets, context, context_id, .taken = true};
    pinpool_status status = pp_gpu_create_event(context, &events->ended);
    for (size_t i = 0; i < MAX_STEPS_IN_FLIGHT && status == PINPOOL_OK; i++)
        status = pp_gpu_create_event(context, &events->steps[i]);
    if (status != PINPOOL_OK) {
        destroy_event_set(events);
        return status;
    }
    while (!atomic_compare_exchange_weak(&staging->event_sets, &events->next, events)) {
    }
    *result = events;
    return PINPOOL_OK;
}

/* Clears is_pending if the last transfer has ended. With polling, it waits for that. */
static pinpool_status review(struct event_set *events, struct polling *polling)
{
    bool has_ended = !events->is_pending;
    pinpool_status status = has_ended ? PINPOOL_OK : pp_gpu_is_complete(events->ended, &has_ended);
    while (polling && !has_ended && status == PINPOOL_OK &&
           (status = pp_polling_pause(polling)) == PINPOOL_OK)
        status = pp_gpu_is_complete(events->ended, &has_ended);
    events->is_pending = !has_ended;
    return status;
}

/* The first pass looks for the stream's own events, and the second for any idle ones. */
static pinpool_status find_event_set(struct staging *staging, struct polling *polling,
                                     uint64_t context_id, uint64_t stream_id,
                                     struct event_set **found)
{
    for (int pass = 0; pass < 2; pass++) {
        for (struct event_set *events = staging->event_sets; events; events = events->next) {
            if (events->context_id != context_id || atomic_exchange(&events->taken, true))
                continue;
            bool is_own = events->stream_id == stream_id;
            pinpool_status status =
                is_own || pass == 1 ? review(events, is_own ? polling : NULL) : PINPOOL_OK;
            if ((is_own || pass == 1) && !events->is_pending) {
                *found = events;
                return PINPOOL_OK;
            }
            events->taken = false;
            if (status != PINPOOL_OK)
                return status;
        }
    }
    return PINPOOL_OK;
}

pinpool_status pp_staging_take_events(struct staging *staging, struct polling polling,
                                      gpu_stream stream, struct event_set **events)
{
    gpu_context context;
    uint64_t context_id;
    struct gpu_stream_state state;
    *events = NULL;
    pinpool_status status = pp_gpu_inspect_stream(stream, &state);
    if (status == PINPOOL_OK)
        status = pp_gpu_stream_context(stream, &context, &context_id);
    if (status == PINPOOL_OK)
        status = find_event_set(staging, &polling, context_id, state.id, events);
    if (status == PINPOOL_OK && !*events)
        status = add_event_set(staging, context, context_id, events);
    if (status == PINPOOL_OK)
        (*events)->stream_id = state.id;
    return status;
}
