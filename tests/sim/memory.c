/*
 * Pinned and device memory. Both are ordinary mappings, so a use after their release faults. A
 * forked child shares what cudaHostAlloc gave.
 */
#include "internal.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define MIB ((size_t)1 << 20)

struct region {
    struct region *next;
    char *base;
    size_t size;
    void *raw; /* NULL if it is the program's own memory, registered */
    enum cudaMemoryType type;
    CUcontext context;
    unsigned flags;
};

struct pin_rules sim_pin_rules = {SIZE_MAX, SIZE_MAX, false};
size_t sim_pinned_bytes;
static struct region *regions;

static struct region *region_at(const void *address)
{
    struct region *region = regions;
    while (region && (uintptr_t)address - (uintptr_t)region->base >= region->size)
        region = region->next;
    return region;
}

int sim_classify(const void *address, size_t size, CUcontext user, enum cudaMemoryType *type)
{
    *type = cudaMemoryTypeHost;
    if (sim_reservation_at(address).base)
        return sim_may_access(address, size, user->ordinal) ? 0 : cudaErrorInvalidValue;
    const struct region *region = region_at(address);
    *type = region ? region->type : cudaMemoryTypeUnregistered;
    if (!address ||
        (region && size > region->size - (size_t)((const char *)address - region->base)))
        return cudaErrorInvalidValue;
    return 0;
}

static size_t *usage_of(enum cudaMemoryType type, CUcontext context)
{
    return type == cudaMemoryTypeHost ? &sim_pinned_bytes : &context->memory_used;
}

static size_t raw_size_of(size_t size)
{
    return size + 3 * MIB;
}

static void add_region(char *base, size_t size, void *raw, enum cudaMemoryType type)
{
    struct region *region = sim_calloc(sizeof *region);
    *region = (struct region){regions, base, size, raw, type, sim_current(), 0};
    regions = region;
    *usage_of(type, sim_current()) += size;
}

static int check_call(void)
{
    return sim_current()->sticky_error ? sim_current()->sticky_error : sim_check_unsafe_call();
}

/* As on a real GPU, pins of 1 MiB or more are aligned to 2 MiB, and smaller ones only to 512. */
static int allocate(void **pointer, size_t size, enum cudaMemoryType type)
{
    bool host = type == cudaMemoryTypeHost;
    size_t limit = host ? sim_pin_rules.total_limit : sim_device_memory();
    size_t *usage = usage_of(type, sim_current());
    int error = pointer ? check_call() : cudaErrorInvalidValue;
    if (error || size == 0)
        return error ? error : ASSIGN(pointer, NULL);
    if (size > SIZE_MAX / 2 || *usage + size > limit || (host && size > sim_pin_rules.call_limit))
        return cudaErrorMemoryAllocation;
    char *raw = mmap(NULL, raw_size_of(size), PROT_READ | PROT_WRITE,
                     (host ? MAP_SHARED : MAP_PRIVATE) | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (raw == MAP_FAILED)
        return cudaErrorMemoryAllocation;
    char *base = raw + (-(uintptr_t)raw & (2 * MIB - 1));
    if (host && (size < MIB || sim_pin_rules.misaligned))
        base += 512;
    if (!host && size >= MIB) /* only so that tests run faster */
        madvise(raw, raw_size_of(size), MADV_HUGEPAGE);
    add_region(base, size, raw, type);
    return ASSIGN(pointer, base);
}

static bool is_in_private_file(const void *address)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    char line[4352];
    bool is_so = false;
    while (maps && fgets(line, sizeof line, maps)) {
        char *rest;
        uintptr_t start = strtoull(line, &rest, 16);
        if (start <= (uintptr_t)address && (uintptr_t)address < strtoull(rest + 1, &rest, 16))
            is_so = rest[4] == 'p' && strchr(rest, '/');
    }
    if (maps)
        (void)fclose(maps);
    return is_so;
}

int sim_host_register(void *base, size_t size, unsigned flags)
{
    int error = sim_lacks("register") ? sim_unsupported() : check_call();
    if ((flags & cudaHostRegisterReadOnly) && is_in_private_file(base))
        return cudaErrorTimeout; /* driver 580 never returns */
    if (error || !base || size == 0)
        return error ? error : cudaErrorInvalidValue;
    for (const struct region *region = regions; region; region = region->next) {
        if (region->base < (char *)base + size && (char *)base < region->base + region->size)
            return region->raw ? cudaErrorInvalidValue : cudaErrorHostMemoryAlreadyRegistered;
    }
    if (sim_pinned_bytes + size > sim_pin_rules.total_limit || size > sim_pin_rules.call_limit)
        return cudaErrorMemoryAllocation;
    add_region(base, size, NULL, cudaMemoryTypeHost);
    return 0;
}

static void discard(struct region *region)
{
    struct region **link = &regions;
    while (*link != region)
        link = &(*link)->next;
    *link = region->next;
    *usage_of(region->type, region->context) -= region->size;
    if (region->raw)
        munmap(region->raw, raw_size_of(region->size));
    free(region);
}

static int release(void *pointer, enum cudaMemoryType type, bool registered)
{
    int error = check_call();
    if (error || !pointer)
        return error;
    struct region *region = region_at(pointer);
    if (!region || region->base != pointer || region->type != type ||
        registered == (region->raw != NULL))
        return cudaErrorInvalidValue;
    sim_unpins_waiting += type == cudaMemoryTypeHost;
    if (!registered || sim_setting("PINPOOL_SIM_UNREGISTER_WAITS", 0))
        sim_await_device(region->context);
    sim_unpins_waiting -= type == cudaMemoryTypeHost;
    pthread_cond_broadcast(&sim_progress);
    discard(region);
    return 0;
}

int sim_host_allocate(void **host, size_t size, unsigned flags)
{
    int error = allocate(host, size, cudaMemoryTypeHost);
    if (!error && size > 0)
        regions->flags = flags;
    return error;
}

int sim_host_release(void *host, bool is_registered)
{
    return release(host, cudaMemoryTypeHost, is_registered);
}

int sim_host_flags(unsigned *flags, void *host)
{
    const struct region *region = region_at(host);
    return region && region->type == cudaMemoryTypeHost
               ? ASSIGN(flags, region->flags | cudaHostAllocMapped)
               : cudaErrorInvalidValue;
}

enum cudaMemoryType sim_type_at(const void *address)
{
    if (sim_node_at(address) >= 0)
        return cudaMemoryTypeHost;
    return region_at(address) ? region_at(address)->type : cudaMemoryTypeUnregistered;
}

bool sim_is_registered(const void *address)
{
    const struct region *region = region_at(address);
    return region && !region->raw;
}

struct sim_range sim_range_at(const void *address)
{
    const struct region *region = region_at(address);
    return region ? (struct sim_range){region->base, region->size} : sim_reservation_at(address);
}

void sim_free_all(CUcontext context)
{
    for (struct region *next = regions; next;) {
        struct region *region = next;
        next = region->next;
        if (region->context == context)
            discard(region);
    }
}

int sim_device_pointer(void **device_pointer, void *host)
{
    const struct region *region = region_at(host);
    if (sim_node_at(host) < 0 && (!region || region->type != cudaMemoryTypeHost))
        return cudaErrorInvalidValue;
    /* As the driver does, this answers for a granule with the granule's start. */
    return ASSIGN(device_pointer, (char *)host - (region ? 0 : (uintptr_t)host % (2 * MIB)));
}

static int describe(struct cudaPointerAttributes *attributes, const void *pointer)
{
    const struct region *region = region_at(pointer);
    *attributes = (struct cudaPointerAttributes){.device = cudaInvalidDeviceId};
    if (!region && sim_node_at(pointer) < 0)
        return 0;
    void *address;
    memcpy(&address, &pointer, sizeof address);
    attributes->type = region ? region->type : cudaMemoryTypeHost;
    attributes->device = region ? region->context->ordinal : 0;
    attributes->devicePointer = address;
    attributes->hostPointer = attributes->type == cudaMemoryTypeHost ? address : NULL;
    return 0;
}

static int report_memory(size_t *available, size_t *total)
{
    *total = sim_device_memory();
    *available = *total - sim_current()->memory_used;
    return 0;
}

cudaError_t cudaHostAlloc(void **pHost, size_t size, unsigned flags)
{
    THROUGH_DRIVER("cuMemHostAlloc", false, (void **, size_t, unsigned), pHost, size, flags);
    return RUNTIME_CALL(sim_host_allocate(pHost, size, flags));
}

cudaError_t cudaMallocHost(void **ptr, size_t size)
{
    THROUGH_DRIVER("cuMemHostAlloc", false, (void **, size_t, unsigned), ptr, size, 0);
    return RUNTIME_CALL(sim_host_allocate(ptr, size, 0));
}

cudaError_t cudaFreeHost(void *ptr)
{
    THROUGH_DRIVER("cuMemFreeHost", false, (void *), ptr);
    return RUNTIME_CALL(sim_host_release(ptr, false));
}

cudaError_t cudaHostRegister(void *ptr, size_t size, unsigned flags)
{
    THROUGH_DRIVER("cuMemHostRegister", false, (void *, size_t, unsigned), ptr, size, flags);
    return RUNTIME_CALL(sim_host_register(ptr, size, flags));
}

cudaError_t cudaHostUnregister(void *ptr)
{
    THROUGH_DRIVER("cuMemHostUnregister", false, (void *), ptr);
    return RUNTIME_CALL(sim_host_release(ptr, true));
}

cudaError_t cudaHostGetFlags(unsigned *pFlags, void *pHost)
{
    THROUGH_DRIVER("cuMemHostGetFlags", false, (unsigned *, void *), pFlags, pHost);
    return RUNTIME_CALL(sim_host_flags(pFlags, pHost));
}

cudaError_t cudaMalloc(void **devPtr, size_t size)
{
    return RUNTIME_CALL(allocate(devPtr, size, cudaMemoryTypeDevice));
}

cudaError_t cudaFree(void *devPtr)
{
    return RUNTIME_CALL(release(devPtr, cudaMemoryTypeDevice, false));
}

cudaError_t cudaHostGetDevicePointer(void **pDevice, void *pHost, unsigned flags)
{
    THROUGH_DRIVER("cuMemHostGetDevicePointer", false, (void **, void *, unsigned), pDevice, pHost,
                   flags);
    return RUNTIME_CALL(sim_device_pointer(pDevice, pHost));
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *ptr)
{
    return RUNTIME_CALL(describe(attributes, ptr));
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total)
{
    return RUNTIME_CALL(report_memory(free, total));
}
