/* What /proc/self/maps says of the program's own memory. A driver's refusal names no cause. */
#ifndef PINPOOL_BASE_MAPPINGS_H
#define PINPOOL_BASE_MAPPINGS_H

#include <pinpool.h>
#include <stdbool.h>
#include <stdint.h>

/* How to pin a range. */
struct pin_plan {
    bool is_read_only;
    int protection;    /* if not 0: make it writable for the pin, and then restore this */
    bool copies_pages; /* of a file that is mapped privately */
};

/* INVALID, with the cause, if Linux cannot pin the range. With no /proc that is the driver's job.
 */
pinpool_status pp_mappings_plan_pin(const char *memory, size_t size, bool for_writing,
                                    struct pin_plan *plan);
/* UNSUPPORTED, with the remedy, if a fork could part the CPU's pages from the GPU's. */
pinpool_status pp_mappings_check_forks(const char *memory, size_t size);

struct mapped_range {
    uintptr_t start;
    uintptr_t end;
    bool is_anonymous; /* and private */
    bool is_readable;
};

/* The mapping around an address, or {0}. Before Linux 6.11 that may take a millisecond. */
struct mapped_range pp_mappings_find(uintptr_t address);
size_t pp_mappings_count(void);
/* Of whole pages. */
size_t pp_mappings_resident_bytes(char *pages, size_t size, size_t page_size);

#endif
