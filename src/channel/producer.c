/* A producer's end of a channel. */
#include "base/cancel.h"
#include "base/descriptor.h"
#include "base/error.h"
#include "base/host.h"
#include "base/interrupt.h"
#include "base/shared_map.h"
#include "channel/own_socket.h"
#include "channel/wire.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { INTERRUPT_POLL_MS = 10 };

/* Beyond the file's end a mapping costs address space alone, so one window usually serves. */
#define FIRST_WINDOW ((size_t)16 << 30)

/* A mapping of the memory from its start, or of one block. An older one may still have blocks. */
struct window {
    struct window *older;
    char *base;
    size_t offset;
    size_t size;
    bool ends_with_its_block;
};

struct pinpool_producer {
    struct own_socket socket;
    int memory; /* an elastic channel's, for further windows; or -1 */
    struct window *window;
    bool is_asking; /* so an interrupt check cannot ask too */
    bool was_interrupted;
};

static pinpool_status gone(const char *call)
{
    return FAIL(PINPOOL_ERR_IO, "%s: the channel is gone: its process has ended, or destroyed it",
                call);
}

static pinpool_status status_of(struct wire_reply *reply, const char *call)
{
    reply->message[sizeof reply->message - 1] = '\0';
    if (reply->status == PINPOOL_OK)
        return PINPOOL_OK;
    return FAIL((pinpool_status)reply->status, "%s: %s", call, reply->message);
}

/* part has the offset, the size and the kind. */
static pinpool_status add_window(pinpool_producer *producer, int file, struct window part,
                                 int flags)
{
    struct window *window = malloc(sizeof *window);
    if (!window)
        return FAIL_NO_METADATA();
    *window = part;
    window->older = producer->window;
    window->base = pp_shared_map(file, part.offset, part.size, flags);
    if (window->base == MAP_FAILED) {
        free(window);
        return pp_refused_mapping(part.size);
    }
    (void)madvise(window->base, part.size, MADV_DONTDUMP);
    producer->window = window;
    return PINPOOL_OK;
}

/* Under ulimit -v only the blocks in hand are mapped, at the price of their page faults. */
static pinpool_status map_block(pinpool_producer *producer, size_t offset, size_t size)
{
    const struct window *newest = producer->window;
    size_t end = offset + size;
    if (newest && !newest->ends_with_its_block && end <= newest->size)
        return PINPOOL_OK;
    size_t whole = max_size(FIRST_WINDOW, round_up(2 * end, GRANULE_BYTES));
    if (pp_address_space_limit() == SIZE_MAX &&
        add_window(producer, producer->memory, (struct window){.size = whole}, 0) == PINPOOL_OK)
        return PINPOOL_OK;
    size_t start = round_down(offset, (size_t)sysconf(_SC_PAGESIZE));
    struct window part = {.offset = start, .size = end - start, .ends_with_its_block = true};
    return add_window(producer, producer->memory, part, 0);
}

/* Takes it off the list that link is in. */
static void remove_window(struct window **link)
{
    struct window *window = *link;
    *link = window->older;
    munmap(window->base, window->size);
    free(window);
}

/* Takes the file over. Populating a fixed channel now saves a fault for each page. */
static pinpool_status keep_memory(pinpool_producer *producer, int file,
                                  const struct wire_reply *greeting)
{
    file = above_standard_files(file);
    if (file < 0)
        return FAIL(PINPOOL_ERR_IO, "pinpool_producer_connect: no descriptor is left for the "
                                    "channel's memory; raise ulimit -n");
    if (greeting->value == 0) {
        producer->memory = file;
        return PINPOOL_OK;
    }
    pinpool_status status =
        add_window(producer, file, (struct window){.size = greeting->value}, MAP_POPULATE);
    close(file);
    return status;
}

static pinpool_status no_channel(const char *call)
{
    return FAIL(PINPOOL_ERR_IO,
                "%s: this user has no channel at that address: it is gone, or in another network "
                "namespace, or its process has no descriptor left (raise its ulimit -n)",
                call);
}

/* The caller closes extras->file, if there is one. */
static pinpool_status hear_greeting(int socket, struct wire_reply *greeting,
                                    struct wire_extras *extras, const char *call)
{
    struct ucred peer;
    if (!pp_wire_receive(socket, greeting, sizeof *greeting, extras) ||
        !pp_wire_trusts(pp_wire_peer(socket, &peer) ? peer : extras->sender))
        return no_channel(call);
    if (greeting->version != WIRE_VERSION)
        return FAIL(
            PINPOOL_ERR_UNSUPPORTED,
            "%s: the channel is of another version of pinpool; use the same one in both processes",
            call);
    return status_of(greeting, call);
}

static pinpool_status join(pinpool_producer *producer, const struct sockaddr_un *address,
                           socklen_t length)
{
    static const char call[] = "pinpool_producer_connect";
    if (!pp_socket_open(&producer->socket, 0))
        return FAIL(PINPOOL_ERR_IO, "%s: cannot open a socket: %s", call, ERROR_TEXT(errno));
    int socket = producer->socket.file;
    int result;
    while ((result = connect(socket, (const void *)address, length)) != 0 && errno == EINTR) {
    }
    struct ucred peer;
    if (result != 0 || (pp_wire_peer(socket, &peer) && !pp_wire_trusts(peer)))
        return no_channel(call);
    struct wire_reply greeting;
    struct wire_extras extras;
    pinpool_status status = hear_greeting(socket, &greeting, &extras, call);
    if (status == PINPOOL_OK && extras.file < 0) {
        (void)pp_wire_send(socket, &(struct wire_request){.verb = VERB_JOIN},
                           sizeof(struct wire_request), -1);
        status = hear_greeting(socket, &greeting, &extras, call);
    }
    if (status == PINPOOL_OK)
        return keep_memory(producer, extras.file, &greeting);
    if (extras.file >= 0)
        close(extras.file);
    return status;
}

pinpool_status pinpool_producer_connect(const char *address, pinpool_producer **producer)
{
    struct sockaddr_un socket_address;
    socklen_t length;
    if (producer)
        *producer = NULL;
    if (!producer || !pp_wire_address(address, &socket_address, &length))
        return FAIL(PINPOOL_ERR_INVALID,
                    "%s: pass the text of pinpool_channel_address, and a place for the producer",
                    __func__);
    DEFER_CANCELLATION();
    pinpool_producer *made = calloc(1, sizeof *made);
    if (!made)
        return FAIL_NO_METADATA();
    made->memory = -1;
    pinpool_status status = join(made, &socket_address, length);
    if (status == PINPOOL_OK)
        *producer = made;
    else
        (void)pinpool_producer_close(made);
    return status;
}

/* The mappings go first: once the socket closes, its blocks are somebody else's. */
pinpool_status pinpool_producer_close(pinpool_producer *producer)
{
    if (!producer)
        return PINPOOL_OK;
    DEFER_CANCELLATION();
    while (producer->window)
        remove_window(&producer->window);
    if (producer->memory >= 0)
        close(producer->memory);
    pp_socket_close(&producer->socket);
    free(producer);
    return PINPOOL_OK;
}

/* Waits for the reply to an allocation. If the thread's check ends that, withdraws the request. */
static bool is_interrupted(const pinpool_producer *producer)
{
    struct pollfd watch = {producer->socket.file, POLLIN, 0};
    while (pp_interrupt_is_set() && poll(&watch, 1, INTERRUPT_POLL_MS) <= 0) {
        if (pp_interrupt_poll() != PINPOOL_OK) {
            (void)pp_wire_send(watch.fd, &(struct wire_request){.verb = VERB_WITHDRAW},
                               sizeof(struct wire_request), -1);
            return true;
        }
    }
    return false;
}

static pinpool_status ask(pinpool_producer *producer, struct wire_request request,
                          struct wire_reply *reply, const char *call)
{
    int socket = producer->socket.file;
    if (socket < 0)
        return FAIL(PINPOOL_ERR_FORKED, "%s: this producer is the parent's; connect another", call);
    DEFER_CANCELLATION();
    if (producer->is_asking)
        return FAIL(PINPOOL_ERR_BUSY, "%s: this producer is waiting for a block already", call);
    if (!pp_wire_send(socket, &request, sizeof request, -1))
        return gone(call);
    producer->is_asking = true;
    producer->was_interrupted = request.verb == VERB_ALLOC && is_interrupted(producer);
    producer->is_asking = false;
    struct wire_extras extras;
    return pp_wire_receive(socket, reply, sizeof *reply, &extras) ? status_of(reply, call)
                                                                  : gone(call);
}

static pinpool_status take_block(pinpool_producer *producer, struct wire_request request,
                                 void **ptr, const char *call)
{
    struct wire_reply reply;
    pinpool_status status = ask(producer, request, &reply, call);
    bool has_block = status == PINPOOL_OK; /* after an interrupt too, if it was on its way */
    if (producer->was_interrupted)
        status = FAIL(PINPOOL_ERR_CANCELLED, "%s: the wait was interrupted", call);
    else if (has_block)
        status = map_block(producer, reply.value, request.value);
    producer->was_interrupted = false;
    if (status == PINPOOL_OK)
        *ptr = producer->window->base + (reply.value - producer->window->offset);
    else if (has_block)
        (void)ask(producer, (struct wire_request){VERB_FREE, reply.value, 0}, &reply, call);
    return status;
}

pinpool_status pinpool_producer_alloc(pinpool_producer *producer, size_t size, int64_t timeout_ms,
                                      void **ptr)
{
    if (ptr)
        *ptr = NULL;
    if (!producer || !ptr || size == 0 || timeout_ms < PINPOOL_WAIT_DEFAULT)
        return FAIL(PINPOOL_ERR_INVALID,
                    "%s: pass a producer, a size above 0, a timeout of 0 or more or "
                    "PINPOOL_WAIT_FOREVER, and a place for the pointer",
                    __func__);
    return take_block(producer, (struct wire_request){VERB_ALLOC, size, timeout_ms}, ptr, __func__);
}

pinpool_status pinpool_producer_alloc_unpinned(pinpool_producer *producer, size_t size, void **ptr)
{
    if (ptr)
        *ptr = NULL;
    if (!producer || !ptr || size == 0)
        return FAIL(PINPOOL_ERR_INVALID,
                    "%s: pass a producer, a size above 0, and a place for the pointer", __func__);
    return take_block(producer, (struct wire_request){VERB_ALLOC_UNPINNED, size, 0}, ptr, __func__);
}

/* The channel knows which blocks are this producer's, and refuses any other offset. */
static pinpool_status give_up_block(pinpool_producer *producer, enum verb verb, const void *ptr,
                                    struct wire_reply *reply, const char *call)
{
    struct window **link = &producer->window;
    while (*link && (uintptr_t)ptr - (uintptr_t)(*link)->base >= (*link)->size)
        link = &(*link)->older;
    const struct window *window = *link;
    uint64_t offset =
        window ? window->offset + (size_t)((const char *)ptr - window->base) : UINT64_MAX;
    pinpool_status status = ask(producer, (struct wire_request){verb, offset, 0}, reply, call);
    if (status == PINPOOL_OK && window && window->ends_with_its_block)
        remove_window(link);
    return status;
}

pinpool_status pinpool_producer_publish(pinpool_producer *producer, void *ptr, pinpool_token *token)
{
    if (!producer || !token)
        return FAIL(PINPOOL_ERR_INVALID, "%s: pass a producer, and a place for the token",
                    __func__);
    struct wire_reply reply;
    pinpool_status status = give_up_block(producer, VERB_PUBLISH, ptr, &reply, __func__);
    *token = status == PINPOOL_OK ? reply.token : (pinpool_token){{0}};
    return status;
}

pinpool_status pinpool_producer_free(pinpool_producer *producer, void *ptr)
{
    if (!producer)
        return FAIL(PINPOOL_ERR_INVALID, "%s: the producer is NULL", __func__);
    struct wire_reply reply;
    return ptr ? give_up_block(producer, VERB_FREE, ptr, &reply, __func__) : PINPOOL_OK;
}
