/*
 * What passes between a producer and its channel, over a Unix socket that keeps message boundaries.
 *
 * The shared mapping holds the blocks' bytes and nothing else: no lock, no list and no count. So a
 * producer has nothing there to leave half done or to garble, and the kernel tells each side when
 * the other has died. The price is a round trip for each call, which a batch hardly notices.
 */
#ifndef PINPOOL_CHANNEL_WIRE_H
#define PINPOOL_CHANNEL_WIRE_H

#include <pinpool/channel.h>
#include <stdbool.h>
#include <sys/socket.h>
#include <sys/un.h>

/*
 * Both sides may be different builds. So that each can say so, a channel speaks first, and a
 * reply's size and the place of its version never change.
 */
enum { WIRE_VERSION = 3 };
enum { ADDRESS_BYTES = 64 };

/* A withdrawal has no reply of its own: it hastens that of the allocation before it. */
enum verb {
    VERB_ALLOC = 1,
    VERB_ALLOC_UNPINNED,
    VERB_PUBLISH,
    VERB_FREE,
    VERB_WITHDRAW,
    VERB_JOIN
};

struct wire_request {
    uint64_t verb;
    uint64_t value; /* a size, or a block's offset */
    int64_t timeout_ms;
};

/* One answers each request, and a greeting comes unasked. A join's has the memory's descriptor. */
struct wire_reply {
    uint32_t version;
    uint32_t status;
    uint64_t value; /* a block's offset; or for a join the channel's size, 0 if it is elastic */
    pinpool_token token;
    char message[256];
};

/* What the kernel has added to a message. */
struct wire_extras {
    int file;            /* or -1; the receiver closes it */
    struct ucred sender; /* NO_SENDER's if the kernel has not said */
};

#define NO_SENDER ((struct ucred){0, (uid_t)-1, (gid_t)-1})

/* False if the text cannot be an address. It is in the abstract namespace, so it leaves no file. */
bool pp_wire_address(const char *text, struct sockaddr_un *address, socklen_t *length);
/* Who connected the socket. False where the kernel cannot say, as in older gVisor. */
bool pp_wire_peer(int socket, struct ucred *peer);
/* False unless the peer runs as this user, or as root. */
bool pp_wire_trusts(struct ucred peer);
/* Never waits. file goes along unless it is -1. */
bool pp_wire_send(int socket, const void *message, size_t size, int file);
/* Waits, if the socket does. False at the peer's end, and for a message of another size. */
bool pp_wire_receive(int socket, void *message, size_t size, struct wire_extras *extras);

#endif
