/*
 * Everything the library asks of the GPU, with no CUDA type in the way.
 *
 * Streams, events and contexts go through the driver's calls, which the runtime looks up for us.
 * On a thread with no context, the runtime's versions create one on device 0; they also overwrite
 * cudaGetLastError, and make a record cost 70% more. No call here breaks a stream capture, and each
 * leaves the thread's context and capture mode as it found them.
 */
#ifndef PINPOOL_GPU_GPU_H
#define PINPOOL_GPU_GPU_H

#include <pinpool.h>

#include <stdbool.h>

typedef struct CUstream_st *gpu_stream;
typedef struct CUevent_st *gpu_event;
typedef struct CUctx_st *gpu_context;
typedef struct CUuserObject_st *gpu_token;

#define GPU_ANY_DEVICE (-1)

/*
 * Call this before anything else here. NO_DEVICE means that the host has no driver or no GPU, and
 * FORKED that a parent process used CUDA. After either, this process can have no work in flight.
 */
pinpool_status pp_gpu_load(void);
void pp_gpu_enter_child(void);
/* The code of the driver's last call that failed on this thread, or 0. It is 0 afterwards. */
int pp_gpu_take_failure(void);

/* A device's primary context, kept alive. */
struct gpu_device {
    int ordinal;
    gpu_context context;
    uint64_t context_id;
};

pinpool_status pp_gpu_check_device(int ordinal);
/* This thread's device, else the first that has a context, else the current one. */
pinpool_status pp_gpu_choose_device(int *ordinal);
/* The host's node that is nearest to it, or -1. */
int pp_gpu_numa_node(int ordinal);
pinpool_status pp_gpu_open_device(int ordinal, struct gpu_device *device);
void pp_gpu_close_device(struct gpu_device *device);
/*
 * If so, its work is over, and its events and pinned memory are gone. Never waits for a lock. For a
 * context that cuCtxDestroy has ended, CUDA promises no answer: see docs/guarantees.md.
 */
bool pp_gpu_context_has_ended(gpu_context context, uint64_t id);

/* Gives NO_MEMORY, with its message. */
pinpool_status pp_gpu_refused_pin(size_t size);
/* Pins portably. NO_MEMORY means that a smaller size might succeed. */
pinpool_status pp_gpu_pin(const struct gpu_device *device, size_t size, void **host,
                          void **device_pointer);
/* May wait for all work on the device. */
pinpool_status pp_gpu_unpin(const struct gpu_device *device, void *host);
/* The same two, for memory that the caller has. */
pinpool_status pp_gpu_check_registering(const char *source);
/* Whether every GPU can use registered memory at its host address. Under WSL it cannot. */
bool pp_gpu_uses_registered_addresses(void);
pinpool_status pp_gpu_register(const struct gpu_device *device, void *host, size_t size,
                               void **device_pointer);
/* For the program's own memory. INVALID if the driver refuses that range. */
pinpool_status pp_gpu_register_foreign(const struct gpu_device *device, void *host, size_t size,
                                       bool is_read_only, void **device_pointer);
pinpool_status pp_gpu_unregister(const struct gpu_device *device, void *host);

/*
 * Waits for earlier work in each device's primary context, and in the thread's own. It breaks no
 * capture. This and the next load the driver themselves, and give a cudaError_t's number.
 */
int pp_gpu_wait_for_all(void);
/* Frees what the program itself got from cudaMallocHost. */
int pp_gpu_free_foreign(void *host);
/* Frees the few pinned bytes that pp_gpu_wait_for_all keeps. No other call runs beside it. */
void pp_gpu_drop_anchors(void);
/* As pp_gpu_wait_for_all, but if that fails it synchronizes, whatever becomes of a capture. */
void pp_gpu_quiesce(void);

/* Address space, and pinned granules in it. The host and every GPU may use them. */
pinpool_status pp_gpu_check_mapping(void);
pinpool_status pp_gpu_reserve_range(size_t size, void **base);
void pp_gpu_free_range(void *base, size_t size);
/* After NO_MEMORY or UNSUPPORTED, another node might do. */
pinpool_status pp_gpu_map_granule(void *granule, int node);
/* Neither waits for the GPU. The second leaves the last error as it is. */
pinpool_status pp_gpu_unmap(void *base, size_t size);
void pp_gpu_undo_mapping(void *base, size_t size);

/*
 * The default streams belong to the thread's context. For a thread that has none, this pushes the
 * first device's that has one. NO_DEVICE: none has, so no work can be in flight. Close with
 * pp_gpu_end_guard after OK.
 */
pinpool_status pp_gpu_guard_context(gpu_stream stream, struct gpu_device *guard);
/*
 * The same, but a legacy stream is that of the given device's primary context. NO_DEVICE: the
 * device has no context. *has_another: the thread's own is another context on that device.
 */
pinpool_status pp_gpu_guard_context_of(gpu_stream stream, int ordinal, struct gpu_device *guard,
                                       bool *has_another);
void pp_gpu_end_guard(struct gpu_device *guard);
/* Pushes a context of the GPU that holds memory. NO_DEVICE, with no message: no GPU is in use. */
pinpool_status pp_gpu_push_context_of(const void *memory);
pinpool_status pp_gpu_pop_context(void);

struct gpu_stream_state {
    bool capturing;
    uint64_t id; /* unique for the program's life; unknown while capturing */
};

/* Stream 0 as the calling thread's own; other streams unchanged. */
gpu_stream pp_gpu_per_thread_stream(gpu_stream stream);
pinpool_status pp_gpu_is_capturing(gpu_stream stream, bool *capturing);
bool pp_gpu_is_legacy_stream(gpu_stream stream);
/* Whether it belongs to the thread's context. It must not be capturing. */
bool pp_gpu_is_own_stream(gpu_stream stream);
/* Also true of the legacy stream while a stream that it is ordered with is capturing. */
bool pp_gpu_is_in_capture(gpu_stream stream);
/*
 * Whether it has work left, or is in a capture. False may come with an event, for the caller to
 * destroy: the stream is then busy unless it reaches that soon.
 */
bool pp_gpu_is_busy(gpu_stream stream, gpu_event *unless_reached);
pinpool_status pp_gpu_inspect_stream(gpu_stream stream, struct gpu_stream_state *state);
/* The stream must not be capturing. *id is unique for the program's life. */
pinpool_status pp_gpu_stream_context(gpu_stream stream, gpu_context *context, uint64_t *id);

enum gpu_event_state { GPU_EVENT_COMPLETE, GPU_EVENT_IN_FLIGHT, GPU_EVENT_UNKNOWN };

/* context may be NULL, for the thread's own. */
pinpool_status pp_gpu_create_event(gpu_context context, gpu_event *event);
void pp_gpu_destroy_event(gpu_event event);
pinpool_status pp_gpu_record_event(gpu_event event, gpu_stream stream);

/* A run of queries on one thread, which share one change of capture mode. Starts as {0}. */
struct gpu_queries {
    uint64_t count;
    bool relaxed;
    int outer_mode;
};

enum gpu_event_state pp_gpu_query_event(struct gpu_queries *queries, gpu_event event);
void pp_gpu_end_queries(struct gpu_queries *queries);

/*
 * A token calls on_release once its maker and every graph that shares it have let go: on any
 * thread, and perhaps inside a CUDA call. It is shared with the graph that a stream is capturing.
 */
pinpool_status pp_gpu_create_token(void (*on_release)(void *), void *argument, gpu_token *token);
pinpool_status pp_gpu_share_token(gpu_token token, gpu_stream stream);
void pp_gpu_release_token(gpu_token token);

#endif
