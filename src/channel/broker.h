/*
 * The consumer's thread that serves the producers.
 *
 * The channel's memory is the one chunk of a pool of its own, so its blocks are ordinary blocks.
 * The broker allocates from that pool for the producers. While one of them waits it keeps trying,
 * and each try retires the copies that have completed, so space comes back with no call by the
 * consumer.
 */
#ifndef PINPOOL_CHANNEL_BROKER_H
#define PINPOOL_CHANNEL_BROKER_H

#include "channel/leases.h"
#include "channel/own_socket.h"
#include "channel/wire.h"
#include "pool/pool.h"

#include <poll.h>

enum { FIXED_WATCHES = 2 }; /* the wakeup and the listener */

struct pinpool_channel {
    pinpool_pool *parent; /* whose budget pays for it */
    pinpool_pool *blocks;
    char *base;
    size_t size;
    int memory; /* the memfd */
    int wakeup; /* an eventfd, which ends the broker */
    struct own_socket listener;
    char address[ADDRESS_BYTES];
    pthread_t broker;

    struct lock lock; /* RANK_CHANNEL: guards the rest; the broker drops it only to sleep */
    struct leases leases;
    struct list connections;
    size_t connection_count;
    struct list line; /* the connections that wait for room, in order of arrival */
    uint64_t total_waits;
    bool stopping;
    struct pollfd *watched; /* the broker's own: the fixed ones, and one for each connection */
};

/* Runs until stopping is set, and then disconnects everyone. */
void *pp_broker_run(void *argument);

#endif
