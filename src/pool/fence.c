/* Fences: the pool's timelines, for the allocators above it. */
#include "pool/pool.h"

static pinpool_status record_fence(pinpool_pool *pool, gpu_stream stream, pinpool_fence *fence)
{
    static const char call[] = "pinpool_fence_record";
    if (!fence)
        return FAIL(PINPOOL_ERR_INVALID, "%s: the place for the fence is NULL", call);
    pinpool_status status = pool_check(pool, call);
    if (status == PINPOOL_OK)
        status = pp_tracker_record_fence(&pool->tracker, stream, fence);
    if (status != PINPOOL_OK) /* so that a caller who ignores the status is not told "reached" */
        *fence = (pinpool_fence){UINT64_MAX, UINT64_MAX};
    return status;
}

pinpool_status pinpool_fence_record(pinpool_pool *pool, struct CUstream_st *stream,
                                    pinpool_fence *fence)
{
    return record_fence(pool, stream, fence);
}

pinpool_status pinpool_fence_record_per_thread(pinpool_pool *pool, struct CUstream_st *stream,
                                               pinpool_fence *fence)
{
    return record_fence(pool, pp_gpu_per_thread_stream(stream), fence);
}

pinpool_status pinpool_fence_query(pinpool_pool *pool, pinpool_fence fence)
{
    pinpool_status status = pool_check_owner(pool, __func__);
    if (status != PINPOOL_OK)
        return status;
    if (fence.position > pool->tracker.last_fence)
        return FAIL(PINPOOL_ERR_INVALID, "%s: this pool recorded no such fence", __func__);
    switch (pp_tracker_query_fence(&pool->tracker, fence)) {
    case FENCE_REACHED:
        return PINPOOL_OK;
    case FENCE_AHEAD:
        return FAIL(PINPOOL_ERR_TIMEOUT, "the stream has not reached the fence yet");
    case FENCE_IN_GRAPH:
        return FAIL(PINPOOL_ERR_BUSY, "the fence was recorded under capture, and its graph lives");
    default:
        return FAIL(PINPOOL_ERR_CUDA, "a query failed, so the fence's state cannot be learnt");
    }
}
