/*
 * The simulator's insides. One mutex guards everything; it is held for the length of a call, except
 * while the call waits, and by a stream's thread between its operations.
 *
 * Functions here give CUDA's error numbers, which the runtime and the driver share.
 */
#ifndef PINPOOL_TESTS_SIM_INTERNAL_H
#define PINPOOL_TESTS_SIM_INTERNAL_H

#include "sim.h"
#include "stubs.h"

#pragma GCC visibility push(default)
#include <cuda_runtime_api.h>
#pragma GCC visibility pop

#include <cuda.h>
#include <pthread.h>
#include <stdbool.h>

#define EXPORT __attribute__((visibility("default")))

/* A call that ignores its arguments, and that no header here declares. */
#define CONSTANT_CALL(name, result)                                                                \
    EXPORT int name(void);                                                                         \
    int name(void)                                                                                 \
    {                                                                                              \
        return result;                                                                             \
    }

enum { MAX_DEVICES = 16 };

/* calls.c: the way in and out of every call. */

extern pthread_mutex_t sim_mutex;
extern pthread_cond_t sim_progress; /* broadcast when a wait may be over */
extern unsigned sim_unpins_waiting; /* they stall every other call */
extern _Thread_local bool sim_in_host_function;

/* False if the call is to fail; sim_refusal then says how. Either way it must leave. */
bool sim_enter(const char *call, bool binds_context);
int sim_refusal(void);
cudaError_t sim_leave_runtime(int error);
CUresult sim_leave_driver(int error);
/* For cudaGetLastError. */
cudaError_t sim_keep_error(int error);
/* For what would crash or hang on a real GPU. */
_Noreturn void sim_crash(const char *reason);
void *sim_calloc(size_t size);
size_t sim_setting(const char *name, size_t otherwise);
/* What this thread last asked for that is not simulated, or NULL. */
const char *sim_absent_call(void);
/* Gives cudaErrorNotSupported, for what a real driver refuses too. */
int sim_unsupported(void);

/* Most runtime calls give a thread that has no context the one of its current device. */
#define RUNTIME_CALL(work) sim_leave_runtime(sim_enter(__func__, true) ? (work) : sim_refusal())
#define UNBOUND_CALL(work) sim_leave_runtime(sim_enter(__func__, false) ? (work) : sim_refusal())
#define DRIVER_CALL(name, work) sim_leave_driver(sim_enter(name, false) ? (work) : sim_refusal())
/*
 * NVIDIA's runtime gets the driver's calls from the cuGetProcAddress of the first libcuda.so.1 on
 * the loader's path. If that is an interposer, this returns from a runtime call by that route.
 */
#define THROUGH_DRIVER(name, is_per_thread, types, ...)                                            \
    do {                                                                                           \
        any_function found = sim_interposed(name, is_per_thread);                                  \
        int failure = found ? (int)RUNTIME_CALL(0) : 0;                                            \
        if (found)                                                                                 \
            return sim_keep_error(failure ? failure                                                \
                                          : (int)((CUresult(*) types)found)(__VA_ARGS__));         \
    } while (0)
#define ASSIGN(place, value) ((place) ? (*(place) = (value), 0) : (int)cudaErrorInvalidValue)

/* device.c */

int sim_device_count(void);
size_t sim_device_memory(void);
int sim_driver_version(void);
bool sim_lacks(const char *feature);
int sim_attribute(int *value, int attribute, int ordinal);

/* context.c. A green context has a legacy stream, and its other work is the primary context's. */

struct CUctx_st {
    CUcontext next;
    int ordinal;
    bool is_green;
    uint64_t id; /* 0 while there is no context */
    unsigned references;
    bool held_by_runtime;
    struct queue *legacy;
    size_t memory_used;
    int sticky_error;
};

CUcontext sim_device(int ordinal);        /* its primary context; NULL if there is no such device */
CUcontext sim_regular(CUcontext context); /* a green one's primary context; any other itself */
CUcontext sim_current_handle(void);       /* NULL if this thread has no context */
CUcontext sim_current(void);              /* the same, as a regular context */
int sim_set_current(CUcontext context);
int sim_context_create(CUcontext *context, int ordinal, bool is_green);
int sim_context_destroy(CUcontext context);
int sim_context_id(CUcontext context, unsigned long long *id);
void sim_bind_context(void);
int sim_retain(int ordinal, CUcontext *context);
int sim_release(int ordinal);
int sim_reset(int ordinal);
int sim_push(CUcontext context);
int sim_pop(CUcontext *context);
int sim_synchronize_device(void);

/* driver.c and lookup.c */

/* For lists of a call's name, its symbol's suffix, the version of CUDA that brought it, its code.
 */
#define SYMBOL(name, suffix, since, function)                                                      \
    EXPORT __attribute__((alias(#function))) __typeof__(function) exported_##function __asm__(     \
        name suffix);
#define ROW(name, suffix, since, function) {name, since, (any_function)(function)},

static inline void *pointer_of(CUdeviceptr address)
{
    return (void *)(uintptr_t)address; /* NOLINT(performance-no-int-to-ptr): the driver's type */
}

extern const struct entry_point sim_entry_points[];
/* *result, unless it is NULL, is a CUdriverProcAddressQueryResult. */
int sim_look_up(const char *name, int version, void **address, int *result);
/* NULL unless another library stands before this one as libcuda.so.1. */
any_function sim_interposed(const char *name, bool is_per_thread);

/* host_calls.c: the driver's copies and pinned memory. */

extern const struct entry_point sim_host_calls[];
/* The variant for per-thread default streams, or else the call itself. */
any_function sim_per_thread_twin(any_function call);

/* queue.c: a stream's work, and the thread that does it. */

struct marker {
    unsigned references;
    bool reached;
    double milliseconds;
};

enum op_kind { OP_COPY, OP_FILL, OP_HOST_FUNCTION, OP_MARK, OP_AWAIT, OP_RELEASE };

struct op {
    struct op *next;
    enum op_kind kind;
    void *to;
    const void *from;
    size_t size;
    int value;    /* to fill with; for a copy, bits to flip in its last byte */
    void *staged; /* freed after the copy */
    cudaHostFn_t function;
    struct marker *marker;
    CUuserObject object; /* a graph keeps its references as operations, and a launch copies them */
};

struct queue {
    struct queue *next;
    CUcontext context;
    uint64_t id;
    bool blocking; /* ordered with the legacy stream */
    struct op *first;
    struct op *last;
    struct CUgraph_st *capture;
    pthread_cond_t work;
    bool has_thread;
    bool closed;
    bool finished;
};

extern struct queue *sim_queues;

/* Adds a copy of op, with a reference to its object, to a queue's or a graph's list. */
void sim_append(struct op **first, struct op **last, struct op op);
struct queue *sim_queue_open(CUcontext context, bool blocking);
/* Its work goes on. */
void sim_queue_close(struct queue *queue);
void sim_queues_close_all(CUcontext context);
/* Adds op to the queue or to its capture. */
int sim_submit(struct queue *queue, struct op op);
/* Run a host function: on this thread with the mutex released, or on one of the runtime's own. */
void sim_run_now(const struct op *op);
void sim_run_later(struct op op);
void sim_await_later(void);
/* The queue is not capturing. The caller drops the marker. */
int sim_mark(struct queue *queue, struct marker **marker);
/* The caller holds a reference. */
void sim_await(const struct marker *marker);
void sim_drop(struct marker *marker);
int sim_synchronize(struct queue *queue);
void sim_await_device(CUcontext context);

/* stream.c */

int sim_resolve(cudaStream_t stream, struct queue **queue);
int sim_stream_id(cudaStream_t stream, unsigned long long *id);
/* With no place for the green context, a green context's stream is refused. */
int sim_stream_context(cudaStream_t stream, CUcontext *context, CUcontext *green);
int sim_stream_create(cudaStream_t *stream, unsigned flags);
int sim_green_stream_create(cudaStream_t *stream, CUcontext green, unsigned flags);
size_t sim_stream_count(void);
int sim_stream_destroy(cudaStream_t stream);
int sim_stream_query(cudaStream_t stream);
int sim_stream_synchronize(cudaStream_t stream);

/* copy.c */

int sim_copy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind,
             cudaStream_t stream);
int sim_copy_and_wait(void *to, const void *from, size_t size, enum cudaMemcpyKind kind,
                      cudaStream_t stream);
int sim_copy_reading_now(void *to, const void *from, size_t size, cudaStream_t stream);

/* event.c */

extern size_t sim_event_count;
int sim_event_create(cudaEvent_t *event, unsigned flags);
int sim_event_destroy(cudaEvent_t event);
int sim_event_record(cudaEvent_t event, cudaStream_t stream);
int sim_event_query(cudaEvent_t event);
int sim_event_synchronize(cudaEvent_t event);
int sim_event_order(cudaStream_t stream, cudaEvent_t event);
void sim_events_end_all(CUcontext context);

/* graph.c */

/* What an open capture forbids to threads that are not in relaxed mode. Ruins it if so. */
int sim_check_unsafe_call(void);
/* What no capturing stream allows. */
int sim_check_not_capturing(struct queue *queue);
/* What no mode allows while any stream of the context captures. */
int sim_check_no_capture(CUcontext context, bool blocking_only);
int sim_capture(struct CUgraph_st *graph, struct op op);
int sim_capture_status(cudaStream_t stream, enum cudaStreamCaptureStatus *status);
/* id and graph may be NULL. */
int sim_capture_info(cudaStream_t stream, enum cudaStreamCaptureStatus *status,
                     unsigned long long *id, CUgraph *graph);
int sim_graph_retain(CUgraph graph, CUuserObject object);
int sim_exchange_capture_mode(enum cudaStreamCaptureMode *mode);

/* user_object.c */

int sim_object_create(CUuserObject *object, void *argument, cudaHostFn_t destructor,
                      unsigned references);
void sim_object_retain(CUuserObject object);
void sim_object_release(CUuserObject object, bool later);

/* mapping.c */

extern size_t sim_reservations;

int sim_address_reserve(CUdeviceptr *address, size_t size);
int sim_address_free(CUdeviceptr address, size_t size);
int sim_allocation_create(CUmemGenericAllocationHandle *handle, size_t size,
                          const CUmemAllocationProp *properties);
int sim_allocation_release(CUmemGenericAllocationHandle handle);
int sim_map(CUdeviceptr address, size_t size, CUmemGenericAllocationHandle handle);
int sim_unmap(CUdeviceptr address, size_t size);
int sim_set_access(CUdeviceptr address, size_t size, const CUmemAccessDesc *access, size_t length);
struct sim_range {
    const char *base;
    size_t size;
};

/* {0} if there is none. */
struct sim_range sim_reservation_at(const void *address);
bool sim_may_access(const void *address, size_t size, int device);
int sim_node_at(const void *address);

/* memory.c */

struct pin_rules {
    size_t total_limit;
    size_t call_limit;
    bool misaligned;
};

extern struct pin_rules sim_pin_rules;
extern size_t sim_pinned_bytes;

/* The kind of memory that the whole range is in. Fails if it leaves its allocation, or is closed to
 * user. */
int sim_classify(const void *address, size_t size, CUcontext user, enum cudaMemoryType *type);
enum cudaMemoryType sim_type_at(const void *address);
bool sim_is_registered(const void *address);
/* The allocation, registration or reservation around an address; or else {0}. */
struct sim_range sim_range_at(const void *address);
void sim_free_all(CUcontext context);
int sim_host_allocate(void **host, size_t size, unsigned flags);
int sim_host_register(void *base, size_t size, unsigned flags);
int sim_host_release(void *host, bool is_registered);
int sim_host_flags(unsigned *flags, void *host);
int sim_device_pointer(void **device_pointer, void *host);

#endif
