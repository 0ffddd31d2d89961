/*
 * Copies and fills. CUDA promises nothing of when an asynchronous copy touches pageable memory, so
 * here it does that late, in stream order, as it does with pinned memory.
 */
#include "internal.h"

#include <link.h>
#include <stdlib.h>
#include <string.h>

static bool fits_kind(enum cudaMemcpyKind kind, enum cudaMemoryType to, enum cudaMemoryType from)
{
    bool to_device = kind == cudaMemcpyHostToDevice || kind == cudaMemcpyDeviceToDevice;
    bool from_device = kind == cudaMemcpyDeviceToHost || kind == cudaMemcpyDeviceToDevice;
    return !(to_device && to == cudaMemoryTypeUnregistered) &&
           !(from_device && from == cudaMemoryTypeUnregistered);
}

static bool is_chosen_to_flip(void)
{
    static size_t copies;
    static size_t chosen;
    if (copies++ == 0)
        chosen = sim_setting("PINPOOL_SIM_FLIP", 0);
    return copies == chosen;
}

/* Gives 1 if the address is in one of PyTorch's libraries. */
static int has_pytorchs_code(struct dl_phdr_info *library, size_t size, void *address)
{
    (void)size;
    bool is_pytorchs =
        strstr(library->dlpi_name, "/libtorch") || strstr(library->dlpi_name, "/libc10");
    for (size_t i = 0; is_pytorchs && i < library->dlpi_phnum; i++) {
        const ElfW(Phdr) *segment = &library->dlpi_phdr[i];
        if ((uintptr_t)address - library->dlpi_addr - segment->p_vaddr < segment->p_memsz)
            return 1;
    }
    return 0;
}

/*
 * caller is the code that made the call, or NULL. PyTorch's own copies count on what drivers do:
 * they have finished with pageable memory when the call returns. No program on it would work
 * otherwise, so for PyTorch that holds here too.
 */
static int copy(struct op op, enum cudaMemcpyKind kind, cudaStream_t stream, bool waits,
                void *caller)
{
    struct queue *queue;
    int error = sim_resolve(stream, &queue);
    if (error || op.size == 0)
        return error;
    enum cudaMemoryType to;
    enum cudaMemoryType from;
    if (sim_classify(op.to, op.size, queue->context, &to) ||
        sim_classify(op.from, op.size, queue->context, &from) || !fits_kind(kind, to, from))
        return cudaErrorInvalidValue;
    op.value = to == cudaMemoryTypeDevice && is_chosen_to_flip();
    bool is_prompt = (to == cudaMemoryTypeUnregistered || from == cudaMemoryTypeUnregistered) &&
                     !queue->capture && caller && dl_iterate_phdr(has_pytorchs_code, caller);
    waits |= is_prompt && to == cudaMemoryTypeUnregistered;
    void *staged = is_prompt && !waits ? memcpy(sim_calloc(op.size), op.from, op.size) : NULL;
    if (staged)
        op.from = op.staged = staged;
    error = sim_submit(queue, op);
    if (error)
        free(staged);
    return !error && waits ? sim_synchronize(queue) : error;
}

static int fill(void *to, int value, size_t size, cudaStream_t stream)
{
    struct queue *queue;
    enum cudaMemoryType type;
    int error = sim_resolve(stream, &queue);
    if (error)
        return error;
    if (sim_classify(to, size, queue->context, &type) || type == cudaMemoryTypeUnregistered)
        return cudaErrorInvalidValue;
    return sim_submit(queue, (struct op){.kind = OP_FILL, .to = to, .value = value, .size = size});
}

static struct op copy_of(void *to, const void *from, size_t size)
{
    return (struct op){.kind = OP_COPY, .to = to, .from = from, .size = size};
}

/* Of the runtime's call that is going through the driver on this thread. */
static _Thread_local void *outer_caller;

int sim_copy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind, cudaStream_t stream)
{
    return copy(copy_of(to, from, size), kind, stream, false, outer_caller);
}

int sim_copy_and_wait(void *to, const void *from, size_t size, enum cudaMemcpyKind kind,
                      cudaStream_t stream)
{
    return copy(copy_of(to, from, size), kind, stream, true, NULL);
}

static const char *drivers_name(enum cudaMemcpyKind kind, bool is_async)
{
    if (kind == cudaMemcpyHostToDevice)
        return is_async ? "cuMemcpyHtoDAsync" : "cuMemcpyHtoD";
    if (kind == cudaMemcpyDeviceToHost)
        return is_async ? "cuMemcpyDtoHAsync" : "cuMemcpyDtoH";
    return is_async ? "cuMemcpyAsync" : "cuMemcpy";
}

int sim_copy_reading_now(void *to, const void *from, size_t size, cudaStream_t stream)
{
    void *staged = memcpy(sim_calloc(size), from, size);
    struct op op = copy_of(to, staged, size);
    op.staged = staged;
    int error = copy(op, cudaMemcpyDefault, stream, false, NULL);
    if (error)
        free(staged);
    return error;
}

static cudaError_t copy_async(void *to, const void *from, size_t size, enum cudaMemcpyKind kind,
                              cudaStream_t stream)
{
    bool is_own = stream == cudaStreamPerThread;
    THROUGH_DRIVER(drivers_name(kind, true), is_own, (void *, const void *, size_t, CUstream), to,
                   from, size, is_own ? NULL : stream);
    return sim_leave_runtime(sim_enter("cudaMemcpyAsync", true)
                                 ? sim_copy(to, from, size, kind, stream)
                                 : sim_refusal());
}

cudaError_t cudaMemcpyAsync(void *dst, const void *src, size_t count, enum cudaMemcpyKind kind,
                            cudaStream_t stream)
{
    outer_caller = __builtin_return_address(0);
    cudaError_t error = copy_async(dst, src, count, kind, stream);
    outer_caller = NULL;
    return error;
}

cudaError_t cudaMemcpyPeerAsync(void *dst, int dstDevice, const void *src, int srcDevice,
                                size_t count, cudaStream_t stream)
{
    (void)dstDevice, (void)srcDevice;
    return RUNTIME_CALL(sim_copy(dst, src, count, cudaMemcpyDeviceToDevice, stream));
}

cudaError_t cudaMemcpy(void *dst, const void *src, size_t count, enum cudaMemcpyKind kind)
{
    THROUGH_DRIVER(drivers_name(kind, false), false, (void *, const void *, size_t), dst, src,
                   count);
    return RUNTIME_CALL(sim_copy_and_wait(dst, src, count, kind, cudaStreamLegacy));
}

EXPORT cudaError_t cudaMemcpy_ptds(void *to, const void *from, size_t size,
                                   enum cudaMemcpyKind kind);
cudaError_t cudaMemcpy_ptds(void *to, const void *from, size_t size, enum cudaMemcpyKind kind)
{
    THROUGH_DRIVER(drivers_name(kind, false), true, (void *, const void *, size_t), to, from, size);
    return RUNTIME_CALL(sim_copy_and_wait(to, from, size, kind, cudaStreamPerThread));
}

cudaError_t cudaMemsetAsync(void *devPtr, int value, size_t count, cudaStream_t stream)
{
    return RUNTIME_CALL(fill(devPtr, value, count, stream));
}

cudaError_t cudaMemset(void *devPtr, int value, size_t count)
{
    return RUNTIME_CALL(fill(devPtr, value, count, cudaStreamLegacy));
}
