#include "stream/graph_holds.h"

#include "base/error.h"
#include "base/lock.h"
#include "base/tick.h"

#include <stdlib.h>

struct hold {
    struct graph_holds *holds; /* NULL unless it is in their list */
    struct list link;
    struct hash_node by_fence;
    void *owner;
    int64_t tick;
};

/* Guards every struct graph_holds and every hold. */
static struct lock lock = LOCK_INITIALIZER(RANK_GRAPHS);

void pp_graph_holds_init(struct graph_holds *holds, struct hold_watcher watcher)
{
    *holds = (struct graph_holds){.watcher = watcher};
    list_init(&holds->all);
    pp_hash_init(&holds->by_fence);
}

void pp_graph_holds_destroy(struct graph_holds *holds)
{
    lock_acquire(&lock);
    LIST_FOR_EACH (node, &holds->all)
        CONTAINER_OF(node, struct hold, link)->holds = NULL;
    lock_release(&lock);
    pp_hash_clear(&holds->by_fence);
}

void pp_graph_holds_enter_child(void)
{
    pp_lock_init(&lock, RANK_GRAPHS);
}

static void begin_hold(struct graph_holds *holds, struct hold *hold)
{
    lock_acquire(&lock);
    hold->holds = holds;
    hold->tick = current_tick();
    list_push_back(&holds->all, &hold->link);
    if (hold->owner) {
        holds->owned++;
        holds->watcher.begin(holds->watcher.context, hold->owner);
    } else {
        pp_hash_insert(&holds->by_fence, &hold->by_fence);
    }
    lock_release(&lock);
}

static void end_hold(void *argument)
{
    struct hold *hold = argument;
    lock_acquire(&lock);
    struct graph_holds *holds = hold->holds;
    if (holds) {
        list_remove(&hold->link);
        if (hold->owner) {
            holds->watcher.end(holds->watcher.context, hold->owner);
            holds->owned--;
        } else {
            pp_hash_remove(&holds->by_fence, &hold->by_fence);
        }
    }
    lock_release(&lock);
    free(hold);
}

/* Our own share of the token keeps the hold from ending before it has begun. */
pinpool_status pp_graph_holds_add(struct graph_holds *holds, gpu_stream stream, void *owner,
                                  uint64_t fence)
{
    struct hold *hold = malloc(sizeof *hold);
    if (!hold)
        return FAIL_NO_METADATA();
    *hold = (struct hold){.owner = owner, .by_fence.key = fence};
    gpu_token token;
    pinpool_status status = pp_gpu_create_token(end_hold, hold, &token);
    if (status != PINPOOL_OK) {
        free(hold);
        return status;
    }
    status = pp_gpu_share_token(token, stream);
    if (status == PINPOOL_OK)
        begin_hold(holds, hold);
    pp_gpu_release_token(token);
    return status;
}

bool pp_graph_holds_has_fence(struct graph_holds *holds, uint64_t fence)
{
    lock_acquire(&lock);
    bool found = pp_hash_find(&holds->by_fence, fence);
    lock_release(&lock);
    return found;
}

int64_t pp_graph_holds_oldest_tick(struct graph_holds *holds)
{
    int64_t tick = 0;
    lock_acquire(&lock);
    for (struct list *node = holds->all.next; node != &holds->all && tick == 0; node = node->next) {
        const struct hold *hold = CONTAINER_OF(node, struct hold, link);
        tick = hold->owner ? hold->tick : 0;
    }
    lock_release(&lock);
    return tick;
}

size_t pp_graph_holds_owned(struct graph_holds *holds)
{
    lock_acquire(&lock);
    size_t owned = holds->owned;
    lock_release(&lock);
    return owned;
}
