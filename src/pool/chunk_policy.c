#include "pool/chunk_policy.h"

/* A buffer that has just outgrown its chunk will probably grow again. */
static bool is_growing(size_t request, size_t released)
{
    return released >= request - request / 5;
}

size_t pp_chunk_size_for(size_t request, size_t pinned, size_t released)
{
    if (request > MAX_SHARED_CHUNK)
        return round_up(is_growing(request, released) ? request + request / 4 : request,
                        GRANULE_BYTES);
    size_t size = GRANULE_BYTES;
    while (size < MAX_SHARED_CHUNK && (size < request || size <= pinned))
        size *= 2;
    return size;
}
