#include "stage/staging.h"

#include <stdlib.h>

#define SCRATCH_BYTES (4 * MIB)

struct staging {
    struct pool_client client;
    _Atomic(struct device_state *) devices;
    _Atomic(pinpool_pool *) scratch;
};

static void destroy_copy_stream(struct copy_stream *copy_stream, bool context_has_ended)
{
    gpu_event marks[] = {copy_stream->begun, copy_stream->ended};
    for (size_t i = 0; i < ARRAY_LENGTH(marks) + MAX_SLICES && !context_has_ended; i++) {
        gpu_event event = i < MAX_SLICES ? copy_stream->copied[i] : marks[i - MAX_SLICES];
        if (event)
            pp_gpu_destroy_event(event);
    }
    if (copy_stream->stream && !context_has_ended)
        pp_gpu_destroy_stream(copy_stream->stream);
    free(copy_stream);
}

static void destroy_device_state(struct device_state *state)
{
    pp_thread_pool_destroy(&state->threads);
    bool has_ended = pp_gpu_context_has_ended(state->context, state->context_id);
    struct gpu_scope scope;
    bool entered = pp_gpu_enter(&scope, NULL) == PINPOOL_OK;
    for (struct copy_stream *next = state->copy_streams; next;) {
        struct copy_stream *copy_stream = next;
        next = copy_stream->next;
        destroy_copy_stream(copy_stream, has_ended);
    }
    if (entered)
        pp_gpu_leave(&scope);
    free(state);
}

static void destroy_staging(struct pool_client *client)
{
    struct staging *staging = CONTAINER_OF(client, struct staging, client);
    for (struct device_state *next = staging->devices; next;) {
        struct device_state *state = next;
        next = state->next;
        destroy_device_state(state);
    }
    if (staging->scratch)
        (void)pp_pool_destroy(staging->scratch);
    free(staging);
}

/* NULL if memory ran out. */
static struct staging *staging_of(pinpool_pool *pool)
{
    struct pool_client *client = pool->staging;
    if (!client) {
        struct staging *made = calloc(1, sizeof *made);
        if (!made)
            return NULL;
        made->client.destroy = destroy_staging;
        if (atomic_compare_exchange_strong(&pool->staging, &client, &made->client))
            return made;
        destroy_staging(&made->client);
    }
    return CONTAINER_OF(client, struct staging, client);
}

pinpool_pool *pp_staging_scratch(pinpool_pool *pool)
{
    struct staging *staging = staging_of(pool);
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

pinpool_status pp_staging_device(pinpool_pool *pool, gpu_context context, uint64_t context_id,
                                 struct device_state **state)
{
    struct staging *staging = staging_of(pool);
    while (staging) {
        struct device_state *first = staging->devices;
        for (*state = first; *state; *state = (*state)->next) {
            if ((*state)->context_id == context_id)
                return PINPOOL_OK;
        }
        struct device_state *made = malloc(sizeof *made);
        if (!made)
            break;
        *made = (struct device_state){.next = first, .context = context, .context_id = context_id};
        pp_thread_pool_init(&made->threads);
        if (!atomic_compare_exchange_strong(&staging->devices, &first, made))
            destroy_device_state(made);
    }
    return FAIL_NO_METADATA();
}

pinpool_status pp_await_sleeping(struct polling polling, gpu_event event)
{
    bool complete;
    pinpool_status status;
    polling.is_interruptible = false; /* the check could begin another copy inside this one */
    do
        status = pp_gpu_is_complete(event, &complete);
    while (status == PINPOOL_OK && !complete &&
           (status = pp_polling_pause(&polling)) == PINPOOL_OK);
    return status;
}

static pinpool_status add_copy_stream(struct device_state *state, struct copy_stream **result)
{
    struct copy_stream *copy_stream = calloc(1, sizeof *copy_stream);
    if (!copy_stream)
        return FAIL_NO_METADATA();
    copy_stream->taken = true;
    pinpool_status status = pp_gpu_create_stream(&copy_stream->stream);
    if (status == PINPOOL_OK)
        status = pp_gpu_create_event(NULL, &copy_stream->begun);
    if (status == PINPOOL_OK)
        status = pp_gpu_create_event(NULL, &copy_stream->ended);
    if (status != PINPOOL_OK) {
        destroy_copy_stream(copy_stream, false);
        return status;
    }
    copy_stream->next = state->copy_streams;
    while (!atomic_compare_exchange_weak(&state->copy_streams, &copy_stream->next, copy_stream)) {
    }
    *result = copy_stream;
    return PINPOOL_OK;
}

/* The first pass looks for the stream's own copy stream, and the second for any idle one. */
static pinpool_status find_copy_stream(struct device_state *state, struct polling polling,
                                       uint64_t stream_id, struct copy_stream **found)
{
    for (int pass = 0; pass < 2; pass++) {
        for (struct copy_stream *copy_stream = state->copy_streams; copy_stream;
             copy_stream = copy_stream->next) {
            if (atomic_exchange(&copy_stream->taken, true))
                continue;
            bool usable = copy_stream->served == stream_id;
            pinpool_status status = PINPOOL_OK;
            if (usable)
                status = pp_await_sleeping(polling, copy_stream->ended);
            else if (pass == 1)
                status = pp_gpu_is_complete(copy_stream->ended, &usable);
            if (usable && status == PINPOOL_OK) {
                *found = copy_stream;
                return PINPOOL_OK;
            }
            copy_stream->taken = false;
            if (status != PINPOOL_OK)
                return status;
        }
    }
    return add_copy_stream(state, found);
}

pinpool_status pp_staging_take_stream(struct device_state *state, struct polling polling,
                                      uint64_t stream_id, struct copy_stream **copy_stream)
{
    pinpool_status status = find_copy_stream(state, polling, stream_id, copy_stream);
    if (status == PINPOOL_OK)
        (*copy_stream)->served = stream_id;
    return status;
}
