/* Copies and fills. Only those from and to pinned or device memory are truly asynchronous. */
#include "internal.h"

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

static int copy(struct op op, enum cudaMemcpyKind kind, cudaStream_t stream, bool waits)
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
    waits |= to == cudaMemoryTypeUnregistered && !queue->capture;
    if (from == cudaMemoryTypeUnregistered && !waits && !queue->capture) {
        op.staged = memcpy(sim_calloc(op.size), op.from, op.size);
        op.from = op.staged;
    }
    error = sim_submit(queue, op);
    if (error)
        free(op.staged);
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

int sim_copy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind, cudaStream_t stream)
{
    return copy(copy_of(to, from, size), kind, stream, false);
}

cudaError_t cudaMemcpyAsync(void *dst, const void *src, size_t count, enum cudaMemcpyKind kind,
                            cudaStream_t stream)
{
    return RUNTIME_CALL(sim_copy(dst, src, count, kind, stream));
}

cudaError_t cudaMemcpy(void *dst, const void *src, size_t count, enum cudaMemcpyKind kind)
{
    return RUNTIME_CALL(copy(copy_of(dst, src, count), kind, cudaStreamLegacy, true));
}

cudaError_t cudaMemsetAsync(void *devPtr, int value, size_t count, cudaStream_t stream)
{
    return RUNTIME_CALL(fill(devPtr, value, count, stream));
}

cudaError_t cudaMemset(void *devPtr, int value, size_t count)
{
    return RUNTIME_CALL(fill(devPtr, value, count, cudaStreamLegacy));
}
