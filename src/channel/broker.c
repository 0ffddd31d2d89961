#include "channel/broker.h"

#include "base/background.h"
#include "base/clock.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* How long producers are left waiting for the consumer to have a descriptor for them. */
#define ACCEPT_PATIENCE SECOND

struct connection {
    struct list link;
    struct own_socket socket;
    int64_t pid;
    bool is_trusted;
    struct list held;     /* its leases */
    struct lease *wanted; /* while its request is under way */
    struct request request;
    uint64_t cancellations; /* the parent pool's, when the request began */
};

/* Every function here but the last two needs the channel's lock. */

/* A failure takes this thread's last error along. False if the producer is no longer there. */
static bool answer(struct connection *connection, pinpool_status status, struct wire_reply reply,
                   int file)
{
    reply.version = WIRE_VERSION;
    reply.status = status;
    if (status != PINPOOL_OK)
        (void)snprintf(reply.message, sizeof reply.message, "%s", pinpool_last_error());
    return pp_wire_send(connection->socket.file, &reply, sizeof reply, file);
}

static void refuse(struct connection *connection, pinpool_status status)
{
    (void)answer(connection, status, (struct wire_reply){0}, -1);
}

static pinpool_status explain(const pinpool_channel *channel, pinpool_status status, size_t size)
{
    size_t whole = channel->memory.fixed_size;
    if (status == PINPOOL_ERR_TIMEOUT)
        return FAIL(status,
                    "timed out waiting for %s in a full channel of %s; claim and free its blocks "
                    "sooner, or make it larger",
                    BYTES(size), BYTES(whole));
    if (status == PINPOOL_ERR_BUDGET)
        return FAIL(status, "%s (%zu bytes) cannot fit in a channel of %s%s", BYTES(size), size,
                    BYTES(whole), size <= whole ? " beside its held blocks" : "");
    return status;
}

static void grant(pinpool_channel *channel, struct connection *connection, struct lease *lease)
{
    uint64_t offset = pp_shared_file_offset(&channel->memory, lease->block);
    pp_leases_add(&channel->leases, lease, offset, &connection->held);
    (void)answer(connection, PINPOOL_OK, (struct wire_reply){.value = offset}, -1);
}

static void end_request(pinpool_channel *channel, struct connection *connection,
                        pinpool_status status)
{
    struct lease *lease = connection->wanted;
    connection->wanted = NULL;
    channel->waiting--;
    status = pp_request_end(&connection->request, status);
    lease->block = connection->request.block ? block_base(connection->request.block) : NULL;
    if (status == PINPOOL_OK) {
        grant(channel, connection, lease);
        return;
    }
    refuse(connection, explain(channel, status, lease->size));
    (void)pinpool_free(lease->block);
    free(lease);
}

/*
 * On plain memory CUDA may begin only with the consumer's first record. At exit every request is
 * refused, because an exit handler may be waiting for these producers.
 */
static pinpool_status enter_background(pinpool_channel *channel)
{
    if (channel->blocks->backing.source.kind == SOURCE_PAGEABLE &&
        pp_tracker_usage(&channel->blocks->tracker).events > 0)
        pp_background_prepare();
    if (!channel->stopping && pp_background_enter())
        return PINPOOL_OK;
    return FAIL(PINPOOL_ERR_IO, "the channel is gone: its process is exiting, or destroying it");
}

static void step_request(pinpool_channel *channel, struct connection *connection,
                         pinpool_status (*step)(struct request *request, int64_t now))
{
    pinpool_status status;
    if (connection->cancellations != channel->parent->budget.queue.cancellations) {
        status = pp_request_explain(&connection->request, PINPOOL_ERR_CANCELLED);
    } else if ((status = enter_background(channel)) == PINPOOL_OK) {
        status = step(&connection->request, pp_clock_now());
        pp_background_leave();
    }
    if (status != NO_ROOM_YET)
        end_request(channel, connection, status);
}

static void disconnect(pinpool_channel *channel, struct connection *connection)
{
    if (connection->wanted)
        end_request(channel, connection, PINPOOL_ERR_CANCELLED);
    pp_leases_drop_held(&channel->leases, &connection->held);
    list_remove(&connection->link);
    channel->connection_count--;
    pp_socket_close(&connection->socket);
    free(connection);
}

/* Hands over the memory, to this user alone. */
static bool admit(pinpool_channel *channel, struct connection *connection, struct ucred peer)
{
    connection->is_trusted = pp_wire_trusts(peer);
    connection->pid = peer.pid;
    if (!connection->is_trusted) {
        refuse(connection, FAIL(PINPOOL_ERR_INVALID, "the channel is another user's"));
        return false;
    }
    struct wire_reply reply = {.value = channel->memory.fixed_size};
    return answer(connection, PINPOOL_OK, reply, channel->memory.file);
}

static bool greet(pinpool_channel *channel, struct connection *connection)
{
    struct pollfd *watched = malloc((FIXED_WATCHES + channel->connection_count) * sizeof *watched);
    if (!watched) {
        refuse(connection, FAIL_NO_METADATA());
        return false;
    }
    free(channel->watched);
    channel->watched = watched;
    return answer(connection, PINPOOL_OK, (struct wire_reply){0}, -1);
}

/* False if a producer is left waiting for want of memory or descriptors. */
static bool accept_one(pinpool_channel *channel)
{
    struct connection *connection = calloc(1, sizeof *connection);
    if (!connection || !pp_socket_accept(&connection->socket, channel->listener.file)) {
        bool nobody_came = connection && errno == EAGAIN;
        free(connection);
        return nobody_came;
    }
    list_init(&connection->held);
    list_push_back(&channel->connections, &connection->link);
    channel->connection_count++;
    if (!greet(channel, connection))
        disconnect(channel, connection);
    return true;
}

static void serve_at_once(pinpool_channel *channel, struct connection *connection,
                          struct lease *lease, bool may_pin)
{
    pinpool_status status = enter_background(channel);
    if (status == PINPOOL_OK) {
        status = pp_elastic_alloc(&channel->elastic, lease->size, may_pin, &lease->block);
        pp_background_leave();
    }
    if (status == PINPOOL_OK) {
        grant(channel, connection, lease);
    } else {
        refuse(connection, status);
        free(lease);
    }
}

static void begin_request(pinpool_channel *channel, struct connection *connection,
                          const struct wire_request *asked)
{
    if (!channel_is_elastic(channel) && asked->verb == VERB_ALLOC_UNPINNED) {
        refuse(connection,
               FAIL(PINPOOL_ERR_UNSUPPORTED, "only an elastic channel has unpinned blocks"));
        return;
    }
    if (!channel_is_elastic(channel) && asked->value > channel->memory.fixed_size) {
        refuse(connection, explain(channel, PINPOOL_ERR_BUDGET, asked->value));
        return;
    }
    struct lease *lease = malloc(sizeof *lease);
    if (!lease) {
        refuse(connection, FAIL_NO_METADATA());
        return;
    }
    *lease = (struct lease){.size = asked->value, .pid = connection->pid};
    if (channel_is_elastic(channel)) {
        serve_at_once(channel, connection, lease, asked->verb == VERB_ALLOC);
        return;
    }
    connection->wanted = lease;
    connection->cancellations = channel->parent->budget.queue.cancellations;
    connection->request = (struct request){
        &channel->blocks->budget, REQUEST_BLOCK, shape_of(lease->size, 0),
        .timeout_ms = asked->timeout_ms < 0 ? PINPOOL_WAIT_FOREVER : asked->timeout_ms};
    channel->waiting++;
    step_request(channel, connection, pp_request_begin);
}

static bool has_unanswered_block(const pinpool_channel *channel)
{
    LIST_FOR_EACH (node, &channel->connections) {
        const struct connection *connection = CONTAINER_OF(node, struct connection, link);
        if (connection->wanted && connection->request.block)
            return true;
    }
    return false;
}

/* One request's step may serve others, which are then due. True if any request has ended. */
static bool step_requests(pinpool_channel *channel)
{
    size_t before = channel->waiting;
    for (size_t waiting = 0; waiting != channel->waiting || has_unanswered_block(channel);) {
        waiting = channel->waiting;
        LIST_FOR_EACH (node, &channel->connections) {
            struct connection *connection = CONTAINER_OF(node, struct connection, link);
            if (connection->wanted && (channel->stopping || connection->request.standing.is_first ||
                                       pp_queue_is_due(&connection->request, pp_clock_now())))
                step_request(channel, connection, pp_request_step);
        }
    }
    return channel->waiting < before;
}

/* A token that cannot be delivered is no token: nobody would know to discard its block. */
static void give_up_block(pinpool_channel *channel, struct connection *connection,
                          const struct wire_request *request)
{
    struct lease *lease = pp_leases_find(&channel->leases, request->value, &connection->held);
    if (!lease) {
        refuse(connection, FAIL(PINPOOL_ERR_UNKNOWN_POINTER,
                                "that is not the start of a block that this producer holds"));
        return;
    }
    struct wire_reply reply = {0};
    if (request->verb == VERB_PUBLISH)
        reply.token = pp_leases_publish(&channel->leases, lease);
    if (!answer(connection, PINPOOL_OK, reply, -1) || request->verb == VERB_FREE)
        pp_leases_drop(&channel->leases, lease);
}

/* Only a hang-up ends a connection: until then its process may still be writing to its blocks. */
static void hear(pinpool_channel *channel, struct connection *connection, short events)
{
    struct wire_request request = {0};
    if (events & (POLLHUP | POLLERR | POLLNVAL)) {
        disconnect(channel, connection);
        return;
    }
    struct wire_extras extras;
    bool is_whole = pp_wire_receive(connection->socket.file, &request, sizeof request, &extras);
    if (extras.file >= 0)
        close(extras.file);
    bool allocates = request.verb == VERB_ALLOC || request.verb == VERB_ALLOC_UNPINNED;
    if (!connection->is_trusted) {
        /* The message's sender comes first: older gVisor names the wrong process as the peer. */
        if (extras.sender.pid <= 0)
            (void)pp_wire_peer(connection->socket.file, &extras.sender);
        if (!admit(channel, connection, extras.sender))
            disconnect(channel, connection);
    } else if (is_whole && request.verb == VERB_WITHDRAW) {
        if (connection->wanted)
            end_request(channel, connection, FAIL(PINPOOL_ERR_CANCELLED, "it was withdrawn"));
    } else if (!is_whole || connection->wanted || request.verb < VERB_ALLOC ||
               request.verb > VERB_FREE || (allocates && request.value == 0)) {
        refuse(connection, FAIL(PINPOOL_ERR_INVALID, "the channel did not understand the request; "
                                                     "only one thread may use a producer"));
    } else if (allocates) {
        begin_request(channel, connection, &request);
    } else {
        give_up_block(channel, connection, &request);
    }
}

/* Drops the lock while it sleeps. Nothing announces a completed copy, so a waiter means polling. */
static void sleep_until_needed(pinpool_channel *channel, struct backoff *backoff, bool listens)
{
    struct pollfd *watched = channel->watched;
    watched[0] = (struct pollfd){channel->wakeup, POLLIN, 0};
    watched[1] = (struct pollfd){listens ? channel->listener.file : -1, POLLIN, 0};
    nfds_t count = FIXED_WATCHES;
    LIST_FOR_EACH (node, &channel->connections)
        watched[count++] =
            (struct pollfd){CONTAINER_OF(node, struct connection, link)->socket.file, POLLIN, 0};
    bool polls = channel->waiting > 0 || !listens;
    lock_release(&channel->lock);
    int64_t pause = polls ? pp_backoff_next(backoff) - pp_clock_now() : 0;
    struct timespec timeout = pp_clock_timespec(pause > 0 ? pause : 0);
    (void)ppoll(watched, count, polls ? &timeout : NULL, NULL);
    lock_acquire(&channel->lock);
}

/*
 * Gives the time since which a producer has been left waiting, or 0. Closing the listener tells
 * those producers, and needs no descriptor.
 */
static int64_t serve_listener(pinpool_channel *channel, int64_t stuck_since)
{
    bool is_open = channel->listener.file >= 0 || pp_broker_listen(channel);
    if (is_open && accept_one(channel))
        return 0;
    int64_t now = pp_clock_now();
    if (stuck_since && now - stuck_since < ACCEPT_PATIENCE)
        return stuck_since;
    if (stuck_since)
        pp_socket_close(&channel->listener);
    return now;
}

bool pp_broker_listen(pinpool_channel *channel)
{
    struct sockaddr_un address;
    socklen_t length = 0;
    (void)pp_wire_address(channel->address, &address, &length);
    if (pp_socket_open(&channel->listener, SOCK_NONBLOCK) &&
        bind(channel->listener.file, (const void *)&address, length) == 0 &&
        listen(channel->listener.file, SOMAXCONN) == 0)
        return true;
    int error = errno;
    pp_socket_close(&channel->listener);
    errno = error;
    return false;
}

void *pp_broker_run(void *argument)
{
    pinpool_channel *channel = argument;
    struct backoff backoff = {0};
    lock_acquire(&channel->lock);
    for (int64_t stuck_since = 0; !channel->stopping;) {
        sleep_until_needed(channel, &backoff, !stuck_since);
        const struct pollfd *watch = &channel->watched[FIXED_WATCHES];
        for (struct list *node = channel->connections.next; node != &channel->connections;
             watch++) {
            struct connection *connection = CONTAINER_OF(node, struct connection, link);
            node = node->next;
            if (watch->revents)
                hear(channel, connection, watch->revents);
        }
        if (stuck_since || channel->watched[1].revents)
            stuck_since = serve_listener(channel, stuck_since);
        if (step_requests(channel))
            backoff = (struct backoff){0};
    }
    while (!list_is_empty(&channel->connections))
        disconnect(channel, CONTAINER_OF(channel->connections.next, struct connection, link));
    lock_release(&channel->lock);
    return NULL;
}
