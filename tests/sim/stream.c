/* Stream handles. A destroyed stream's handle goes to the next new one, as on a real GPU. */
#include "internal.h"

enum { MAX_STREAMS = 1 << 16 };

struct CUstream_st {
    struct queue *queue; /* NULL once destroyed */
    CUcontext context;
    uint64_t context_id;
    CUcontext green; /* or NULL */
    int priority;    /* it changes no order */
    struct CUstream_st *next_free;
};

static struct CUstream_st handles[MAX_STREAMS];
static size_t handles_used;
static struct CUstream_st *free_handles;
static _Thread_local struct CUstream_st per_thread[MAX_DEVICES]; /* one for each context */
static pthread_key_t thread_exit_key;

static bool is_alive(const struct CUstream_st *stream)
{
    return stream->queue && stream->context && stream->context->id == stream->context_id;
}

static CUcontext if_green(CUcontext context)
{
    return context->is_green ? context : NULL;
}

static void open_stream(struct CUstream_st *stream, CUcontext owner, bool blocking)
{
    CUcontext context = sim_regular(owner);
    *stream = (struct CUstream_st){
        sim_queue_open(context, blocking), context, context->id, if_green(owner), 0, NULL};
}

static void close_per_thread_streams(void *unused)
{
    (void)unused;
    pthread_mutex_lock(&sim_mutex);
    for (size_t i = 0; i < MAX_DEVICES; i++) {
        if (is_alive(&per_thread[i]))
            sim_queue_close(per_thread[i].queue);
        per_thread[i].queue = NULL;
    }
    pthread_mutex_unlock(&sim_mutex);
}

static void create_thread_exit_key(void)
{
    pthread_key_create(&thread_exit_key, close_per_thread_streams);
}

static struct queue *per_thread_queue(CUcontext context)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    struct CUstream_st *stream = per_thread;
    while (stream->context && stream->context != context) {
        if (++stream == per_thread + MAX_DEVICES)
            sim_crash("a thread has used its own stream in too many contexts");
    }
    if (!is_alive(stream)) {
        open_stream(stream, context, true);
        pthread_once(&once, create_thread_exit_key);
        pthread_setspecific(thread_exit_key, stream);
    }
    return stream->queue;
}

static bool is_default(cudaStream_t stream)
{
    return !stream || stream == cudaStreamLegacy || stream == cudaStreamPerThread;
}

int sim_resolve(cudaStream_t stream, struct queue **queue)
{
    if (!is_default(stream)) {
        if (!is_alive(stream))
            sim_crash("a destroyed stream was used");
        *queue = stream->queue;
        return stream->context->sticky_error;
    }
    CUcontext context = sim_current();
    if (!context || !context->id)
        return cudaErrorDeviceUninitialized;
    if (stream == cudaStreamPerThread && sim_current_handle()->is_green)
        return cudaErrorInvalidResourceHandle;
    *queue =
        stream == cudaStreamPerThread ? per_thread_queue(context) : sim_current_handle()->legacy;
    return context->sticky_error;
}

static int resolve_outside_capture(cudaStream_t stream, struct queue **queue)
{
    int error = sim_resolve(stream, queue);
    return error ? error : sim_check_not_capturing(*queue);
}

int sim_stream_id(cudaStream_t stream, unsigned long long *id)
{
    struct queue *queue;
    int error = resolve_outside_capture(stream, &queue);
    return error ? error : ASSIGN(id, queue->id);
}

int sim_stream_context(cudaStream_t stream, CUcontext *context, CUcontext *green)
{
    struct queue *queue;
    int error = resolve_outside_capture(stream, &queue);
    if (error)
        return error;
    CUcontext streams_green = is_default(stream) ? if_green(sim_current_handle()) : stream->green;
    if (green)
        *green = streams_green;
    return streams_green && !green ? sim_unsupported() : ASSIGN(context, queue->context);
}

static int create(cudaStream_t *stream, CUcontext owner, unsigned flags)
{
    if (!stream || flags > cudaStreamNonBlocking)
        return cudaErrorInvalidValue;
    if (!owner)
        return cudaErrorDeviceUninitialized;
    if (!free_handles && handles_used == MAX_STREAMS)
        return cudaErrorMemoryAllocation;
    *stream = free_handles ? free_handles : &handles[handles_used++];
    free_handles = (*stream)->next_free;
    open_stream(*stream, owner, flags != cudaStreamNonBlocking);
    return 0;
}

int sim_stream_create(cudaStream_t *stream, unsigned flags)
{
    return create(stream, sim_current_handle(), flags);
}

int sim_green_stream_create(cudaStream_t *stream, CUcontext green, unsigned flags)
{
    return flags == cudaStreamNonBlocking ? create(stream, green, flags) : cudaErrorInvalidValue;
}

size_t sim_stream_count(void)
{
    size_t count = 0;
    for (size_t i = 0; i < handles_used; i++)
        count += is_alive(&handles[i]);
    return count;
}

int sim_stream_destroy(cudaStream_t stream)
{
    struct queue *queue;
    int error = is_default(stream) ? cudaErrorInvalidResourceHandle
                                   : resolve_outside_capture(stream, &queue);
    if (error)
        return error;
    sim_queue_close(queue);
    *stream = (struct CUstream_st){.next_free = free_handles};
    free_handles = stream;
    return 0;
}

int sim_stream_synchronize(cudaStream_t stream)
{
    struct queue *queue;
    int error = sim_resolve(stream, &queue);
    if (!error)
        error = sim_check_unsafe_call();
    return error ? error : sim_synchronize(queue);
}

int sim_stream_query(cudaStream_t stream)
{
    struct queue *queue;
    int error = resolve_outside_capture(stream, &queue);
    if (!error)
        error = sim_check_unsafe_call();
    return !error && queue->first ? cudaErrorNotReady : error;
}

static int launch_host_function(cudaStream_t stream, cudaHostFn_t function, void *argument)
{
    struct queue *queue;
    int error = sim_resolve(stream, &queue);
    struct op op = {.kind = OP_HOST_FUNCTION, .function = function, .to = argument};
    return error ? error : sim_submit(queue, op);
}

cudaError_t cudaStreamCreate(cudaStream_t *pStream)
{
    return RUNTIME_CALL(sim_stream_create(pStream, cudaStreamDefault));
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *pStream, unsigned flags)
{
    return RUNTIME_CALL(sim_stream_create(pStream, flags));
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *pStream, unsigned flags, int priority)
{
    cudaError_t error = RUNTIME_CALL(sim_stream_create(pStream, flags));
    if (!error)
        (*pStream)->priority = priority;
    return error;
}

cudaError_t cudaStreamGetPriority(cudaStream_t hStream, int *priority)
{
    return RUNTIME_CALL(ASSIGN(priority, is_default(hStream) ? 0 : hStream->priority));
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *leastPriority, int *greatestPriority)
{
    return RUNTIME_CALL(ASSIGN(leastPriority, 0) | ASSIGN(greatestPriority, -5));
}

cudaError_t cudaStreamDestroy(cudaStream_t stream)
{
    return RUNTIME_CALL(sim_stream_destroy(stream));
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream)
{
    THROUGH_DRIVER("cuStreamSynchronize", false, (CUstream), stream);
    return RUNTIME_CALL(sim_stream_synchronize(stream));
}

cudaError_t cudaStreamQuery(cudaStream_t stream)
{
    return RUNTIME_CALL(sim_stream_query(stream));
}

cudaError_t cudaStreamGetId(cudaStream_t hStream, unsigned long long *streamId)
{
    return RUNTIME_CALL(sim_stream_id(hStream, streamId));
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t fn, void *userData)
{
    return RUNTIME_CALL(launch_host_function(stream, fn, userData));
}
