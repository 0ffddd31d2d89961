/* A stream's work, and the thread that does it. The thread starts with the first operation. */
#include "internal.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

struct queue *sim_queues;
static struct queue own = {.work = PTHREAD_COND_INITIALIZER}; /* the runtime's, with no context */

static void reach(struct marker *marker)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    marker->milliseconds = (double)now.tv_sec * 1e3 + (double)now.tv_nsec / 1e6;
    marker->reached = true;
}

void sim_await(const struct marker *marker)
{
    while (!marker->reached)
        pthread_cond_wait(&sim_progress, &sim_mutex);
}

void sim_drop(struct marker *marker)
{
    if (marker && --marker->references == 0)
        free(marker);
}

/* Runs with the mutex released. */
static void perform(const struct op *op)
{
    if (op->kind == OP_HOST_FUNCTION) {
        sim_in_host_function = true;
        op->function(op->to);
        sim_in_host_function = false;
    } else if (op->kind == OP_FILL) {
        memset(op->to, op->value, op->size);
    } else {
        memmove(op->to, op->from, op->size);
        if (op->value)
            ((unsigned char *)op->to)[op->size - 1] ^= (unsigned char)op->value;
    }
}

void sim_run_now(const struct op *op)
{
    pthread_mutex_unlock(&sim_mutex);
    perform(op);
    pthread_mutex_lock(&sim_mutex);
}

/* Work starts late, so that a program which does not wait for it is caught. */
static void run_first(struct queue *queue, bool was_idle)
{
    struct op *op = queue->first;
    if (op->kind == OP_MARK) {
        reach(op->marker);
        pthread_cond_broadcast(&sim_progress);
    } else if (op->kind == OP_AWAIT) {
        sim_await(op->marker);
    } else if (op->kind == OP_RELEASE) {
        sim_object_release(op->object, true);
    } else if (!queue->context || !queue->context->sticky_error) {
        pthread_mutex_unlock(&sim_mutex);
        if (was_idle)
            nanosleep(&(struct timespec){.tv_nsec = 20000}, NULL);
        perform(op);
        pthread_mutex_lock(&sim_mutex);
    }
    queue->first = op->next;
    sim_drop(op->marker);
    free(op->staged);
    free(op);
}

static void *serve(void *argument)
{
    struct queue *queue = argument;
    pthread_mutex_lock(&sim_mutex);
    for (bool was_idle = true; queue->first || !queue->closed;) {
        bool idle = !queue->first;
        if (idle)
            pthread_cond_wait(&queue->work, &sim_mutex);
        else
            run_first(queue, was_idle);
        was_idle = idle;
    }
    queue->finished = true;
    pthread_cond_broadcast(&sim_progress);
    pthread_mutex_unlock(&sim_mutex);
    return NULL;
}

static void start_thread(struct queue *queue)
{
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    if (pthread_create(&thread, NULL, serve, queue) != 0 || pthread_detach(thread) != 0)
        sim_crash("cannot start a stream's thread");
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    queue->has_thread = true;
}

void sim_append(struct op **first, struct op **last, struct op op)
{
    struct op *added = sim_calloc(sizeof *added);
    *added = op;
    added->next = NULL;
    *(*first ? &(*last)->next : first) = added;
    *last = added;
    if (op.object)
        sim_object_retain(op.object);
}

static void append(struct queue *queue, struct op op)
{
    sim_append(&queue->first, &queue->last, op);
    if (!queue->has_thread)
        start_thread(queue);
    pthread_cond_signal(&queue->work);
}

void sim_run_later(struct op op)
{
    append(&own, op);
}

/* Marks in a row share one operation, so a stopped stream can take any number of records. */
static struct marker *mark_end(struct queue *queue)
{
    if (queue->first && queue->last->kind == OP_MARK) {
        queue->last->marker->references++;
        return queue->last->marker;
    }
    struct marker *marker = sim_calloc(sizeof *marker);
    marker->references = queue->first ? 2 : 1;
    if (queue->first)
        append(queue, (struct op){.kind = OP_MARK, .marker = marker});
    else
        reach(marker);
    return marker;
}

void sim_await_later(void)
{
    struct marker *marker = mark_end(&own);
    sim_await(marker);
    sim_drop(marker);
}

static void order_after(struct queue *queue, struct queue *earlier)
{
    if (earlier->first)
        append(queue, (struct op){.kind = OP_AWAIT, .marker = mark_end(earlier)});
}

static int order_with_legacy(struct queue *queue)
{
    if (queue->blocking)
        order_after(queue, queue->context->legacy);
    if (queue != queue->context->legacy)
        return 0;
    int error = sim_check_no_capture(queue->context, true);
    for (struct queue *other = sim_queues; other && !error; other = other->next) {
        if (other->blocking && other->context == queue->context)
            order_after(queue, other);
    }
    return error;
}

int sim_submit(struct queue *queue, struct op op)
{
    if (queue->capture)
        return sim_capture(queue->capture, op);
    int error = order_with_legacy(queue);
    if (!error)
        append(queue, op);
    return error;
}

int sim_mark(struct queue *queue, struct marker **marker)
{
    int error = order_with_legacy(queue);
    *marker = error ? NULL : mark_end(queue);
    return error;
}

int sim_synchronize(struct queue *queue)
{
    struct marker *marker = NULL;
    int error = sim_check_not_capturing(queue);
    if (!error)
        error = sim_mark(queue, &marker);
    if (marker)
        sim_await(marker);
    sim_drop(marker);
    return error ? error : queue->context->sticky_error;
}

/* Queues come and go during the wait, so all are marked before it. */
void sim_await_device(CUcontext context)
{
    struct op *waits = NULL;
    for (struct queue *queue = sim_queues; queue; queue = queue->next) {
        if (queue->context == context && queue->first) {
            struct op *wait = sim_calloc(sizeof *wait);
            *wait = (struct op){.next = waits, .marker = mark_end(queue)};
            waits = wait;
        }
    }
    while (waits) {
        struct op *wait = waits;
        waits = wait->next;
        sim_await(wait->marker);
        sim_drop(wait->marker);
        free(wait);
    }
}

/* Frees the closed queues whose work is over. True if one of context's is left. */
static bool reap(CUcontext context)
{
    bool left = false;
    for (struct queue **link = &sim_queues; *link;) {
        struct queue *queue = *link;
        if (!queue->closed || (queue->has_thread && !queue->finished)) {
            left |= queue->closed && queue->context == context;
            link = &queue->next;
            continue;
        }
        *link = queue->next;
        pthread_cond_destroy(&queue->work);
        free(queue);
    }
    return left;
}

struct queue *sim_queue_open(CUcontext context, bool blocking)
{
    static uint64_t last_id;
    reap(NULL);
    struct queue *queue = sim_calloc(sizeof *queue);
    *queue = (struct queue){
        .next = sim_queues,
        .context = context,
        .id = ++last_id,
        .blocking = blocking,
    };
    pthread_cond_init(&queue->work, NULL);
    sim_queues = queue;
    return queue;
}

void sim_queue_close(struct queue *queue)
{
    queue->closed = true;
    pthread_cond_signal(&queue->work);
}

void sim_queues_close_all(CUcontext context)
{
    for (struct queue *queue = sim_queues; queue; queue = queue->next) {
        if (queue->context == context)
            sim_queue_close(queue);
    }
    while (reap(context))
        pthread_cond_wait(&sim_progress, &sim_mutex);
}
