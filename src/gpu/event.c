/* Streams and their events. */
#include "gpu/driver.h"

gpu_stream pp_gpu_per_thread_stream(gpu_stream stream)
{
    return stream ? stream : CU_STREAM_PER_THREAD;
}

pinpool_status pp_gpu_is_capturing(gpu_stream stream, bool *capturing)
{
    CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
    pinpool_status status = CHECKED(StreamIsCapturing, stream, &capture);
    *capturing = capture != CU_STREAM_CAPTURE_STATUS_NONE;
    return status;
}

bool pp_gpu_is_legacy_stream(gpu_stream stream)
{
    return !stream || stream == CU_STREAM_LEGACY;
}

bool pp_gpu_is_own_stream(gpu_stream stream)
{
    CUcontext own = NULL;
    CUcontext its = NULL;
    return DRIVER(CtxGetCurrent, &own) == CUDA_SUCCESS && own &&
           pp_driver_stream_context(stream, &its) == PINPOOL_OK && its == own;
}

bool pp_gpu_is_in_capture(gpu_stream stream)
{
    CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
    return DRIVER(StreamIsCapturing, stream, &capture) == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT ||
           capture != CU_STREAM_CAPTURE_STATUS_NONE;
}

/*
 * Querying a stream would ruin a capture that another thread has just begun on it. A record does
 * not, and the event is given out only if no capture is open after that. The legacy stream never
 * captures, and another context's stream refuses the event.
 */
bool pp_gpu_is_busy(gpu_stream stream, gpu_event *unless_reached)
{
    struct driver_scope scope;
    *unless_reached = NULL;
    if (pp_gpu_is_in_capture(stream) || pp_driver_enter(&scope, NULL) != PINPOOL_OK)
        return true;
    gpu_event event = NULL;
    bool is_recorded = !pp_gpu_is_legacy_stream(stream) &&
                       DRIVER(EventCreate, &event, CU_EVENT_DISABLE_TIMING) == CUDA_SUCCESS &&
                       DRIVER(EventRecord, event, stream) == CUDA_SUCCESS;
    bool is_busy = is_recorded ? pp_gpu_is_in_capture(stream)
                               : DRIVER(StreamQuery, stream) == CUDA_ERROR_NOT_READY;
    if (is_recorded && !is_busy)
        *unless_reached = event;
    else if (event)
        pp_gpu_destroy_event(event);
    pp_driver_leave(&scope);
    return is_busy;
}

/* The capture check comes first: asking a capturing stream for its id ruins the capture. */
pinpool_status pp_gpu_inspect_stream(gpu_stream stream, struct gpu_stream_state *state)
{
    unsigned long long id = 0;
    pinpool_status status = pp_gpu_is_capturing(stream, &state->capturing);
    if (status == PINPOOL_OK && !state->capturing)
        status = CHECKED(StreamGetId, stream, &id);
    state->id = id;
    return status;
}

/*
 * The primary context outlives its green ones, and unlike them may be current on several threads.
 * If the driver will not say, the thread's context is a safe guess: CUDA refuses to record an event
 * on another context's stream.
 */
pinpool_status pp_driver_stream_context(gpu_stream stream, gpu_context *context)
{
    void *green;
    pp_lock_check_before_cuda_call();
    CUresult result = pp_driver_stream_contexts ? pp_driver_stream_contexts(stream, context, &green)
                                                : pp_driver.StreamGetCtx(stream, context);
    if (result == CUDA_ERROR_NOT_SUPPORTED && DRIVER(CtxGetCurrent, context) == CUDA_SUCCESS &&
        *context)
        return PINPOOL_OK;
    return driver_status(result, "cuStreamGetCtx");
}

pinpool_status pp_gpu_stream_context(gpu_stream stream, gpu_context *context, uint64_t *id)
{
    unsigned long long context_id = 0;
    pinpool_status status = pp_driver_stream_context(stream, context);
    if (status == PINPOOL_OK)
        status = CHECKED(CtxGetId, *context, &context_id);
    *id = context_id;
    return status;
}

pinpool_status pp_gpu_create_event(gpu_context context, gpu_event *event)
{
    struct driver_scope scope;
    pinpool_status status = pp_driver_enter(&scope, context);
    if (status != PINPOOL_OK)
        return status;
    status = CHECKED(EventCreate, event, CU_EVENT_DISABLE_TIMING);
    pp_driver_leave(&scope);
    return status;
}

/* This and the record are harmless to other streams' captures in any mode. */
void pp_gpu_destroy_event(gpu_event event)
{
    (void)UNDO(EventDestroy, event);
}

pinpool_status pp_gpu_record_event(gpu_event event, gpu_stream stream)
{
    return CHECKED(EventRecord, event, stream);
}

enum gpu_event_state pp_gpu_query_event(struct gpu_queries *queries, gpu_event event)
{
    if (!queries->relaxed) {
        struct driver_scope scope;
        if (pp_driver_enter(&scope, NULL) != PINPOOL_OK)
            return GPU_EVENT_UNKNOWN;
        queries->relaxed = true;
        queries->outer_mode = (int)scope.outer_mode;
    }
    queries->count++;
    CUresult result = DRIVER(EventQuery, event);
    if (result == CUDA_SUCCESS)
        return GPU_EVENT_COMPLETE;
    return result == CUDA_ERROR_NOT_READY ? GPU_EVENT_IN_FLIGHT : GPU_EVENT_UNKNOWN;
}

void pp_gpu_end_queries(struct gpu_queries *queries)
{
    if (queries->relaxed)
        pp_driver_leave(&(struct driver_scope){(CUstreamCaptureMode)queries->outer_mode, NULL});
    queries->relaxed = false;
}
