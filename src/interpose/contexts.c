#include "interpose/contexts.h"

#include "interpose/counts.h"

#include <pinpool/lazy.h>
#include <pinpool/stage.h>
#include <pthread.h>
#include <search.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

/* Calls in any further context are passed on. */
enum { MAX_CONTEXTS = 64 };

struct note {
    void *base;
    unsigned flags;
};

static struct context_entry {
    _Atomic uint64_t key; /* the context's id plus 1, or 0. It is set last. */
    CUcontext context;
    bool is_primary; /* only such a handle may be asked about after its end */
    pinpool_pool *pool;
    void *notes;  /* a tree */
    void *anchor; /* while CUDA has one small allocation, another costs it microseconds */
} entries[MAX_CONTEXTS];

/* Guards changes to the entries. A forked child never takes it, since it has no context or block.
 */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static uint64_t key_of(CUcontext context)
{
    unsigned long long id;
    return real.CtxGetId(context, &id) == CUDA_SUCCESS ? id + 1 : 0;
}

static struct context_entry *find_entry(uint64_t key)
{
    for (struct context_entry *entry = entries; entry < entries + MAX_CONTEXTS; entry++) {
        if (entry->key == key)
            return entry;
    }
    return NULL;
}

static void free_noted(void *note)
{
    (void)pinpool_lazy_free(((struct note *)note)->base, NULL, 0);
    free(note);
}

/* Needs the lock. After a reset, a block's address may be another allocation's. */
static void drop(struct context_entry *entry, bool has_ended)
{
    tdestroy(entry->notes, has_ended ? free : free_noted);
    (void)pinpool_destroy(entry->pool);
    entry->key = 0;
}

static void drop_ended(void)
{
    for (struct context_entry *entry = entries; entry < entries + MAX_CONTEXTS; entry++) {
        unsigned long long id = 0;
        CUresult result = entry->key && entry->is_primary ? real.CtxGetId(entry->context, &id)
                                                          : CUDA_ERROR_NOT_FOUND;
        if (result == CUDA_ERROR_CONTEXT_IS_DESTROYED || result == CUDA_ERROR_INVALID_CONTEXT ||
            (result == CUDA_SUCCESS && id + 1 != entry->key))
            drop(entry, true);
    }
}

void drop_ended_pools(void)
{
    pthread_mutex_lock(&lock);
    drop_ended();
    pthread_mutex_unlock(&lock);
}

/* Needs the lock. An entry with no pool saves trying again. */
static struct context_entry *add_entry(uint64_t key)
{
    drop_ended();
    struct context_entry *entry = find_entry(0);
    CUdevice device;
    if (!entry || real.CtxGetCurrent(&entry->context) != CUDA_SUCCESS ||
        real.CtxGetDevice(&device) != CUDA_SUCCESS)
        return NULL;
    entry->is_primary = entry->context == live_primary_context(device);
    entry->notes = NULL;
    entry->anchor = NULL;
    char *why = pinpool_interposer_counts.why_no_pool;
    if (pinpool_create_stand_in(&entry->pool) != PINPOOL_OK)
        (void)snprintf(why, sizeof pinpool_interposer_counts.why_no_pool, "%s",
                       pinpool_last_error());
    entry->key = key;
    return entry;
}

pinpool_pool *current_pool(void)
{
    uint64_t key = key_of(NULL);
    struct context_entry *entry = key ? find_entry(key) : NULL;
    if (key && !entry) {
        pthread_mutex_lock(&lock);
        entry = find_entry(key);
        entry = entry ? entry : add_entry(key);
        pthread_mutex_unlock(&lock);
    }
    return entry ? entry->pool : NULL;
}

/* The handle may be no context's, so it is only compared. */
CUresult hook_CtxDestroy_v2(CUcontext context)
{
    CUcontext current;
    if (real.CtxGetCurrent(&current) == CUDA_SUCCESS) {
        pthread_mutex_lock(&lock);
        for (struct context_entry *entry = entries; entry < entries + MAX_CONTEXTS; entry++) {
            if (entry->key && entry->context == context && !entry->is_primary)
                drop(entry, false);
        }
        pthread_mutex_unlock(&lock);
    }
    return real.CtxDestroy_v2(context);
}

#define ENDING_HOOK(name)                                                                          \
    CUresult hook_##name(CUdevice device)                                                          \
    {                                                                                              \
        CUresult result = real.name(device);                                                       \
        if (result == CUDA_SUCCESS)                                                                \
            drop_ended_pools();                                                                    \
        return result;                                                                             \
    }

ENDING_HOOK(DevicePrimaryCtxRelease)
ENDING_HOOK(DevicePrimaryCtxRelease_v2)
ENDING_HOOK(DevicePrimaryCtxReset)
ENDING_HOOK(DevicePrimaryCtxReset_v2)

static int compare_notes(const void *a, const void *b)
{
    uintptr_t first = (uintptr_t)((const struct note *)a)->base;
    uintptr_t second = (uintptr_t)((const struct note *)b)->base;
    return (first > second) - (first < second);
}

/* Needs the lock. */
static struct context_entry *entry_of(const pinpool_block *block)
{
    for (struct context_entry *entry = entries; entry < entries + MAX_CONTEXTS; entry++) {
        if (entry->key && entry->pool == block->pool)
            return entry;
    }
    return NULL;
}

bool note_block(const pinpool_block *block, unsigned flags)
{
    struct note *note = malloc(sizeof *note);
    if (!note)
        return false;
    *note = (struct note){block->base, flags};
    pthread_mutex_lock(&lock);
    struct context_entry *entry = entry_of(block);
    bool is_noted = entry && tsearch(note, &entry->notes, compare_notes);
    if (is_noted && !entry->anchor)
        (void)real.MemHostAlloc(&entry->anchor, SMALL_BYTES, 0);
    pthread_mutex_unlock(&lock);
    if (!is_noted)
        free(note);
    return is_noted;
}

CUcontext find_note(const pinpool_block *block, bool forgets, unsigned *flags)
{
    pthread_mutex_lock(&lock);
    struct context_entry *entry = entry_of(block);
    void **notes = entry ? &entry->notes : NULL;
    struct note **found = tfind(&(struct note){.base = block->base}, notes, compare_notes);
    struct note *note = found ? *found : NULL;
    CUcontext context = entry && note ? entry->context : NULL;
    *flags = note ? note->flags : 0;
    if (note && forgets) {
        (void)tdelete(note, notes, compare_notes);
        free(note);
    }
    pthread_mutex_unlock(&lock);
    return context;
}
