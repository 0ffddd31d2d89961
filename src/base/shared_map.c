#include "base/shared_map.h"

#include "base/error.h"
#include "base/host.h"
#include "base/util.h"

#include <sys/mman.h>

/* The place is only a hint, and another thread may map something there first. */
void *pp_shared_map(int file, size_t offset, size_t size, int flags)
{
    enum { MAX_TRIES = 100 };
    size_t room = size + GRANULE_BYTES;
    for (int tries = 0; tries < MAX_TRIES && room > size; tries++) {
        char *probe = mmap(NULL, room, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (probe == MAP_FAILED)
            break;
        munmap(probe, room);
        void *base = mmap(probe + padding_to(probe, GRANULE_BYTES), size, PROT_READ | PROT_WRITE,
                          MAP_SHARED | flags | (file < 0 ? MAP_ANONYMOUS : 0), file, (off_t)offset);
        if (base == MAP_FAILED || file >= 0 || padding_to(base, GRANULE_BYTES) == 0)
            return base;
        munmap(base, size);
    }
    return MAP_FAILED;
}

pinpool_status pp_refused_mapping(size_t size)
{
    return FAIL(PINPOOL_ERR_NO_MEMORY, "the kernel refused to map %s of host memory%s", BYTES(size),
                pp_address_space_limit() == SIZE_MAX ? "" : "; raise ulimit -v");
}
