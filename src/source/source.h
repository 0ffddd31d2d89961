/* Where a pool's bytes come from. */
#ifndef PINPOOL_SOURCE_SOURCE_H
#define PINPOOL_SOURCE_SOURCE_H

#include "base/tick.h"
#include "base/util.h"
#include "gpu/gpu.h"
#include "source/excluded.h"
#include "source/placement.h"
#include "source/shared_file.h"

enum source_kind {
    SOURCE_HOSTALLOC,
    SOURCE_REGISTER,
    SOURCE_VMM,
    SOURCE_AUTO,
    SOURCE_PAGEABLE,
    SOURCE_SHARED,
    SOURCE_SHARED_OR_HOSTALLOC,
};

/* The bytes that were asked for, inside what the system gave. */
struct mapping {
    char *base; /* on a page */
    size_t size;
    char *device_base; /* NULL if kernels cannot address it */
    void *raw;
    size_t raw_size;
    struct excluded *excluded; /* NULL unless children do not get it */
    bool is_registered;
};

struct source;

struct source_ops {
    bool unpin_waits_for_gpu;
    bool ends_with_context;
    bool is_shared_with_children; /* always, so fork=exclude is refused */
    bool maps_granules;           /* through vmm.h, in place of pin and unpin */
    /* UNSUPPORTED, with the reason, if the driver lacks the source. NULL if none does. */
    pinpool_status (*check)(struct source *source);
    /*
     * The caller runs one pin at a time. NO_MEMORY means that a smaller size might succeed. Once in
     * a source's life, the mapping may lack the alignment or be short by a page.
     */
    pinpool_status (*pin)(struct source *source, size_t size, size_t alignment,
                          struct mapping *mapping);
    pinpool_status (*unpin)(struct source *source, const struct mapping *mapping);
};

struct source {
    enum source_kind kind; /* never SOURCE_AUTO */
    const struct source_ops *ops;
    int wanted_device;
    struct gpu_device device; /* chosen by the first pin; vmm needs no context */
    atomic_bool has_device;
    atomic_bool lost;                     /* its context has ended, and the memory with it */
    _Atomic int64_t trusted_tick;         /* in which the context was last seen alive */
    _Atomic(const char *) why_not_shared; /* for shared_or_hostalloc, once it has given up */
    bool has_asked_driver;                /* before the first pin */
    bool seen_misaligned;
    bool excludes_children;
    struct placement placement;
    struct shared_file *shared_file; /* all of its memory, for register and pageable; or NULL */
};

struct source_options {
    enum source_kind kind;
    int device;
    int numa_node;
    struct shared_file *shared_file;
    bool excludes_children; /* no matter for a shared file, which costs a fork nothing */
};

#define ALWAYS_TRUSTED ((int64_t)-1)

/*
 * Nothing announces a cudaDeviceReset, and asking the driver would make a hit half as dear again.
 * But a reset takes many ticks of the clock, so an answer holds for the rest of its tick.
 */
static inline bool source_is_trusted(const struct source *source)
{
    int64_t trusted = LOAD_RELAXED(&source->trusted_tick);
    return trusted == ALWAYS_TRUSTED || trusted == current_tick();
}

extern const struct source_ops pp_hostalloc_ops;
extern const struct source_ops pp_register_ops;
extern const struct source_ops pp_shared_ops;
extern const struct source_ops pp_shared_or_hostalloc_ops;
extern const struct source_ops pp_vmm_ops;
extern const struct source_ops pp_pageable_ops;

/* NULL past the last kind. */
const char *pp_source_name(enum source_kind kind);
/* The name of the one that it pins with now. */
const char *pp_source_in_use(const struct source *source);
/* Why shared_or_hostalloc uses that one. NULL on any other. */
const char *pp_source_reason(const struct source *source);
/* The part of opening that needs no CUDA. It checks the options, and leaves nothing to close. */
pinpool_status pp_source_prepare(struct source *source, struct source_options options,
                                 const struct numa_facts *numa);
/* Touches CUDA only to check a device that is named, or a source that a driver may lack. */
pinpool_status pp_source_open(struct source *source, struct source_options options,
                              const struct numa_facts *numa);
void pp_source_close(struct source *source);
/* For a source's pin: opens the device if that is still to do, and checks its context. */
pinpool_status pp_source_use_device(struct source *source);
/* NULL if it can. */
const char *pp_why_driver_cannot_share(void);
pinpool_status pp_source_pin(struct source *source, size_t size, size_t alignment,
                             struct mapping *mapping);
/* Whether a forked child sees what the parent writes later. */
bool pp_source_is_shared_with_children(const struct source *source);
/* Asks the driver. If so, sets the message. */
bool pp_source_is_lost(struct source *source);

#endif
