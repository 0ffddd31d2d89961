#include "backing/chunk_policy.h"

#define MAX_LEFTOVER (16 * MIB)

/* A buffer that has just outgrown its chunk will probably grow again. */
static bool has_outgrown(size_t request, size_t chunk)
{
    return chunk >= request - request / 5;
}

/*
 * While copies are always in flight nothing is unpinned, so every outgrown chunk stays. Doubling
 * keeps their sum below the newest; exact chunks pinned 121 times a buffer that grew to 256 MiB.
 */
static size_t own_chunk_size(size_t request, struct chunk_history history)
{
    if (has_outgrown(request, history.stranded))
        return 2 * history.stranded;
    return has_outgrown(request, history.released) ? request + request / 4 : request;
}

/*
 * Blocks that are kept never fill a chunk's end, so it gets none: it holds a whole number of these.
 * Other sizes may still leave ends. Once those add up, each block gets just its own pages, which
 * bounds the waste at 80 MiB and a 64th.
 */
static size_t kept_chunk_size(size_t request, struct chunk_history history)
{
    size_t pages = round_up(request, PAGE_BYTES);
    bool is_wasteful = history.leftover > MAX_LEFTOVER + history.pinned / 64;
    size_t count = is_wasteful ? (GRANULE_BYTES + pages - 1) / pages : MAX_SHARED_CHUNK / pages;
    return max_size(count, 1) * pages;
}

size_t pp_chunk_size_for(size_t request, struct chunk_history history)
{
    size_t own = own_chunk_size(request, history);
    if (history.is_at_peak && history.pinned >= MAX_SHARED_CHUNK && request > MIB && own == request)
        return kept_chunk_size(request, history);
    if (request > MAX_SHARED_CHUNK)
        return round_up(own, GRANULE_BYTES);
    size_t size = GRANULE_BYTES;
    while (size < MAX_SHARED_CHUNK && (size < request || size <= history.pinned))
        size *= 2;
    return size;
}
