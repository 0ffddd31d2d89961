/* The way in and out of every call: errors, injected faults, and the test's controls. */
#include "internal.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct trap {
    char call[64]; /* empty for any */
    unsigned countdown;
};

pthread_mutex_t sim_mutex = PTHREAD_MUTEX_INITIALIZER;
pthread_cond_t sim_progress = PTHREAD_COND_INITIALIZER;
unsigned sim_unpins_waiting;
_Thread_local bool sim_in_host_function;

static struct trap failure;
static int failure_error;
static const char *failed_call;
static bool unloaded;
static struct trap hang;
static bool hanging;
static bool forked_after_use;
static _Thread_local int refusal;
static _Thread_local cudaError_t last_error;
static _Thread_local uint64_t calls;
static _Thread_local char absent_call[512];

void sim_crash(const char *reason)
{
    (void)fprintf(stderr, "simulated CUDA: %s\n", reason);
    abort();
}

void *sim_calloc(size_t size)
{
    void *memory = calloc(1, size);
    if (!memory)
        sim_crash("out of memory");
    return memory;
}

size_t sim_setting(const char *name, size_t otherwise)
{
    const char *text = getenv(name);
    return text ? strtoull(text, NULL, 10) : otherwise;
}

static void set_trap(struct trap *trap, const char *call, unsigned nth)
{
    call = call ? call : "";
    (void)snprintf(trap->call, sizeof trap->call, "%.*s", (int)strcspn(call, ":"), call);
    trap->countdown = nth;
}

static bool springs(struct trap *trap, const char *call)
{
    return trap->countdown && (!*trap->call || strcmp(trap->call, call) == 0) &&
           --trap->countdown == 0;
}

static void note_fork(void)
{
    forked_after_use = true;
}

#define LOCKED(statement)                                                                          \
    do {                                                                                           \
        pthread_mutex_lock(&sim_mutex);                                                            \
        statement;                                                                                 \
        pthread_mutex_unlock(&sim_mutex);                                                          \
    } while (0)

/* Exit handlers that were registered before the first call run after this, and find CUDA gone. */
static void unload(void)
{
    if (!forked_after_use)
        LOCKED(unloaded = true);
}

static void start(void)
{
    (void)atexit(unload);
    pthread_atfork(NULL, NULL, note_fork);
    const char *text = getenv("PINPOOL_SIM_FAIL");
    if (!text)
        return;
    const char *colon = strchr(text, ':');
    set_trap(&failure, colon ? text : NULL, (unsigned)strtoul(colon ? colon + 1 : text, NULL, 10));
    failure_error = cudaErrorUnknown;
}

bool sim_enter(const char *call, bool binds_context)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (sim_in_host_function)
        sim_crash("a host function made a CUDA call");
    calls++;
    refusal = cudaErrorInitializationError;
    if (forked_after_use)
        return false;
    pthread_once(&once, start);
    pthread_mutex_lock(&sim_mutex);
    bool hangs = springs(&hang, call);
    if (hangs) {
        hanging = true;
        pthread_cond_broadcast(&sim_progress);
    }
    bool takes_locks = strcmp(call, "cuCtxGetId") != 0;
    while ((hangs && hanging) || (sim_unpins_waiting && takes_locks))
        pthread_cond_wait(&sim_progress, &sim_mutex);
    refusal = sim_device_count() == 0 ? cudaErrorNoDevice : 0;
    if (unloaded)
        refusal = cudaErrorCudartUnloading;
    if (springs(&failure, call)) {
        refusal = failure_error;
        failed_call = call;
    }
    if (!refusal && binds_context)
        sim_bind_context();
    return !refusal;
}

int sim_refusal(void)
{
    return refusal;
}

CUresult sim_leave_driver(int error)
{
    if (!forked_after_use)
        pthread_mutex_unlock(&sim_mutex);
    return (CUresult)error;
}

cudaError_t sim_keep_error(int error)
{
    if (error && error != cudaErrorNotReady)
        last_error = (cudaError_t)error;
    return (cudaError_t)error;
}

cudaError_t sim_leave_runtime(int error)
{
    return sim_keep_error((int)sim_leave_driver(error));
}

/* It prints too, because a library such as cuBLAS passes on only an error of its own. */
int sim_refuse_driver(const char *call)
{
    char text[sizeof absent_call];
    (void)snprintf(text, sizeof text, "the simulator lacks %s", call);
    if (strcmp(text, absent_call) != 0)
        (void)fprintf(stderr, "simulated CUDA: %s\n", text);
    memcpy(absent_call, text, sizeof text);
    return cudaErrorNotSupported;
}

int sim_refuse_runtime(const char *call)
{
    last_error = cudaErrorNotSupported;
    return sim_refuse_driver(call);
}

int sim_unsupported(void)
{
    *absent_call = '\0';
    return cudaErrorNotSupported;
}

const char *sim_absent_call(void)
{
    return *absent_call ? absent_call : NULL;
}

cudaError_t cudaPeekAtLastError(void)
{
    return last_error;
}

cudaError_t cudaGetLastError(void)
{
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

static unsigned control_fail(const char *call, unsigned nth, int error)
{
    pthread_mutex_lock(&sim_mutex);
    unsigned left = failure.countdown;
    set_trap(&failure, call, nth);
    failure_error = error;
    failed_call = NULL;
    pthread_mutex_unlock(&sim_mutex);
    return left;
}

static void control_await_destructors(void)
{
    LOCKED(sim_await_later());
}

static const char *control_failed_call(void)
{
    const char *call;
    LOCKED(call = failed_call);
    return call;
}

static void control_break_context(int device)
{
    LOCKED(sim_device(device)->sticky_error = cudaErrorLaunchFailure);
}

static void control_hang(const char *call)
{
    LOCKED(set_trap(&hang, call, 1));
}

static void control_await_hang(void)
{
    LOCKED(while (!hanging) pthread_cond_wait(&sim_progress, &sim_mutex));
}

static void control_resume(void)
{
    LOCKED(hanging = false; pthread_cond_broadcast(&sim_progress));
}

static void control_limit_pins(size_t total, size_t per_call)
{
    LOCKED(sim_pin_rules.total_limit = total; sim_pin_rules.call_limit = per_call);
}

static void control_misalign_pins(void)
{
    LOCKED(sim_pin_rules.misaligned = true);
}

static uint64_t control_calls(void)
{
    return calls;
}

static size_t control_pinned_bytes(void)
{
    size_t bytes;
    LOCKED(bytes = sim_pinned_bytes);
    return bytes;
}

static size_t control_events(void)
{
    size_t events;
    LOCKED(events = sim_event_count);
    return events;
}

static size_t control_streams(void)
{
    size_t streams;
    LOCKED(streams = sim_stream_count());
    return streams;
}

static size_t control_reservations(void)
{
    size_t reservations;
    LOCKED(reservations = sim_reservations);
    return reservations;
}

static int control_node_at(const void *address)
{
    int node;
    LOCKED(node = sim_node_at(address));
    return node;
}

static unsigned control_unpins_waiting(void)
{
    unsigned unpins;
    LOCKED(unpins = sim_unpins_waiting);
    return unpins;
}

static int control_has_context(int device)
{
    bool has;
    LOCKED(has = sim_device(device) && sim_device(device)->id);
    return has;
}

EXPORT const struct pinpool_sim pinpool_sim = {
    .fail_call = control_fail,
    .failed_call = control_failed_call,
    .break_context = control_break_context,
    .hang = control_hang,
    .await_hang = control_await_hang,
    .resume = control_resume,
    .await_destructors = control_await_destructors,
    .limit_pins = control_limit_pins,
    .misalign_pins = control_misalign_pins,
    .calls_on_this_thread = control_calls,
    .pinned_bytes = control_pinned_bytes,
    .events = control_events,
    .streams = control_streams,
    .reservations = control_reservations,
    .node_at = control_node_at,
    .unpins_waiting = control_unpins_waiting,
    .has_context = control_has_context,
};
