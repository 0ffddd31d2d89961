/* What a request that met the budget is told. */
#include "budget/request.h"

/* Under ulimit -v, source=vmm can run out of address space while the budget still has room. */
static bool lacks_address_space(const struct request *request)
{
    const struct backing *backing = request->budget->backing;
    size_t limit = pp_address_space_limit();
    return backing->source.ops->maps_granules && limit != SIZE_MAX &&
           request_is_for_block(request) &&
           (limit / 4 < backing->max_pinned ||
            request->shape.size <= less(backing->max_pinned, backing->pinned_bytes));
}

static const char *remedy_for(const struct request *request, pinpool_status verdict)
{
    if (request->kind == REQUEST_RESERVE)
        return "reserve before allocating, ";
    if (request->kind == REQUEST_CHANNEL)
        return "make the channel first, ";
    size_t reserved = request->budget->backing->reserved_bytes;
    if (reserved > 0 && request->shape.size > less(request->budget->backing->max_pinned, reserved))
        return request_is_for_block(request) ? "reserve less or in larger steps (reserve_chunk), "
                                             : "reserve less, ";
    if (request->kind == REQUEST_REGISTRATION)
        return "unregister other memory, ";
    if (verdict == PINPOOL_ERR_TIMEOUT)
        return "allow a longer timeout, ";
    if (request_waits_for_frees(request) || request->kind == REQUEST_SLICE)
        return "";
    return "wait for other threads' frees with a timeout (pinpool_alloc_ex), ";
}

static const char *kind_of(const struct request *request)
{
    return request->kind == REQUEST_RESERVE        ? "a reserve of "
           : request->kind == REQUEST_CHANNEL      ? "a channel of "
           : request->kind == REQUEST_REGISTRATION ? "a registration of "
                                                   : "";
}

static pinpool_status explain_shortage(const struct request *request, pinpool_status verdict)
{
    const struct budget *budget = request->budget;
    size_t margin = budget->overdraft.host->margin;
    uint64_t counts[COUNTERS];
    pp_caches_sum(budget->caches, counts);
    return FAIL(verdict,
                "%s %s%s: the %s has %s available, and must keep a margin of %s; this process has "
                "%s live, %s held and %s pinned, and its share is %s; free memory, or set "
                "max_pinned to pin up to that whatever is available",
                verdict == PINPOOL_ERR_TIMEOUT ? "timed out waiting for" : "no room for",
                kind_of(request), BYTES(request->shape.size),
                request->available.is_cgroups ? "cgroup" : "host", BYTES(request->available.bytes),
                BYTES(margin), BYTES(counts[COUNT_LIVE_BYTES]), BYTES(counts[COUNT_HELD_BYTES]),
                BYTES(budget->backing->pinned_bytes), BYTES(budget->backing->max_pinned));
}

pinpool_status pp_request_explain(const struct request *request, pinpool_status verdict)
{
    const struct budget *budget = request->budget;
    const char *what = kind_of(request);
    if (verdict == PINPOOL_OK || verdict == NO_ROOM_YET)
        return verdict;
    if (verdict == PINPOOL_ERR_NO_MEMORY)
        return FAIL_NO_METADATA();
    if (verdict == PINPOOL_ERR_CANCELLED)
        return FAIL(verdict, "the wait for %s%s was ended by pinpool_cancel_waits", what,
                    BYTES(request->shape.size));
    bool host_has_room =
        request->shape.size + budget->overdraft.host->margin <= request->available.bytes;
    if (request->next_overdraft && !(host_has_room && lacks_address_space(request)))
        return explain_shortage(request, verdict);
    uint64_t counts[COUNTERS];
    pp_caches_sum(budget->caches, counts);
    return FAIL(
        verdict,
        "%s %s%s under max_pinned=%s: %s live, %s pending, %s held, %s pinned, and the "
        "largest free run is %s; free blocks sooner, %s%s%sor %s",
        verdict == PINPOOL_ERR_TIMEOUT ? "timed out waiting for" : "no room for", what,
        BYTES(request->shape.size), BYTES(budget->backing->max_pinned),
        BYTES(counts[COUNT_LIVE_BYTES]), BYTES(counts[COUNT_PENDING_BYTES]),
        BYTES(counts[COUNT_HELD_BYTES]), BYTES(budget->backing->pinned_bytes),
        BYTES(pp_heap_usage(budget->backing->heap).largest_free),
        pp_graph_holds_owned(&budget->tracker->graphs) ? "destroy the graphs that hold some, " : "",
        budget->withheld.bytes ? "end the forked children that may still read some, " : "",
        remedy_for(request, verdict),
        lacks_address_space(request)
            ? "raise ulimit -v, of which source=vmm takes at most a quarter"
            : "raise max_pinned");
}
