/*
 * A channel: pinned memory that other processes fill, without calling CUDA.
 *
 * A producer takes a block, fills it, and turns it into a token, which it passes on by any means.
 * The consumer claims the token, and has a block for pinpool_record and pinpool_free. Its space
 * goes back to the producers when the recorded copies have completed, whatever the consumer is
 * doing.
 *
 * SPDX-License-Identifier: MIT
 */
#ifndef PINPOOL_CHANNEL_H
#define PINPOOL_CHANNEL_H

#include <pinpool.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct pinpool_channel pinpool_channel;
typedef struct pinpool_producer pinpool_producer;

/* A plain value that stands for one filled block, and can be claimed once. */
typedef struct pinpool_token {
    uint64_t words[2];
} pinpool_token;

/* The consumer's calls. They are thread-safe, except for the destroy. */

/*
 * Makes a channel of size bytes, rounded up to 2 MiB, in the budget of a pool that outlives it. At
 * the budget it waits as pinpool_alloc does. The memory is one memfd, on huge pages from Linux 6.1
 * on, and counts as a file for ulimit -f. For its blocks, pinpool_lookup gives an internal pool,
 * which you must not use or destroy.
 */
PINPOOL_API pinpool_status pinpool_channel_create(pinpool_pool *pool, size_t size,
                                                  pinpool_channel **channel);

/*
 * Makes a channel that starts empty, and grows as its blocks need, so that no producer waits. It
 * pins up to max_pinned bytes, rounded up to 2 MiB, of the pool's budget; 0 leaves only the budget.
 * Beyond that its blocks are not pinned. Producers take at most half of the remaining budget, and
 * leave the consumer room for three blocks. It takes at most 1.5 times its peak use, plus its
 * largest block, plus 16 MiB; or 3 times the peak while sizes keep growing. For that it may unpin
 * idle memory before it grows. That also goes back in a trim and at the budget, which waits for the
 * GPU. Where the kernel cannot punch holes, only pages behind the last segment do.
 */
PINPOOL_API pinpool_status pinpool_channel_create_elastic(pinpool_pool *pool, size_t max_pinned,
                                                          pinpool_channel **channel);

/*
 * Disconnects the producers, drops the unclaimed tokens, and waits for pending blocks. Gives BUSY,
 * and leaves the channel usable, while a claimed block is live or in a graph. Accepts NULL.
 */
PINPOOL_API pinpool_status pinpool_channel_destroy(pinpool_channel *channel);

/* Gives a short printable text for pinpool_producer_connect. It lasts as long as the channel. */
PINPOOL_API const char *pinpool_channel_address(const pinpool_channel *channel);

/* Gives the token's block, and its size unless size is NULL. Any other token gives INVALID. */
PINPOOL_API pinpool_status pinpool_channel_claim(pinpool_channel *channel, pinpool_token token,
                                                 void **ptr, size_t *size);

/*
 * Makes sure that the claimed block at *ptr is pinned. If it is not, this copies it to pinned room,
 * for which it may wait 10 s for pending blocks, and frees it. A failure leaves the block as it
 * was: BUDGET if there is no room, and UNSUPPORTED if the pool or the driver pins no shared memory.
 */
PINPOOL_API pinpool_status pinpool_channel_pin(pinpool_channel *channel, void **ptr);

/*
 * Releases an elastic channel's idle memory, until it has at most keep_bytes in all. Unpinning
 * waits for the GPU. A fixed channel stays as it is.
 */
PINPOOL_API pinpool_status pinpool_channel_trim(pinpool_channel *channel, size_t keep_bytes);

/*
 * Frees the blocks of the unclaimed tokens that the process pid has made; 0 is every process. Call
 * it for a producer that has died, once you have claimed what you want of its work.
 */
PINPOOL_API pinpool_status pinpool_channel_discard(pinpool_channel *channel, int64_t pid);

/* Is pinpool_get_stats for the channel's memory. A block is live once a producer takes it. */
PINPOOL_API pinpool_status pinpool_channel_get_stats(pinpool_channel *channel, pinpool_stats *stats,
                                                     size_t stats_size);

/*
 * A producer's calls. They make no CUDA call, and give IO once the channel or its process is gone.
 * One thread at a time may use a producer; others, and a forked child, connect their own.
 */

/*
 * Joins the channel at an address from pinpool_channel_address, and maps its memory. The producer
 * must run as the consumer's user, in its network namespace, and with the same protocol. If the
 * consumer has no descriptor left, this fails within about a second. Under ulimit -v, an elastic
 * channel's producer maps each block on its own.
 */
PINPOOL_API pinpool_status pinpool_producer_connect(const char *address,
                                                    pinpool_producer **producer);

/* Leaves the channel. The blocks that it has made no token for go back. Accepts NULL. */
PINPOOL_API pinpool_status pinpool_producer_close(pinpool_producer *producer);

/*
 * Takes a block of at least one byte, aligned as pinpool_alloc's are. In a full channel it waits,
 * first come first served, and then gives TIMEOUT; PINPOOL_WAIT_DEFAULT has no limit. Gives BUDGET
 * at once for a size that cannot fit, and CANCELLED after an interrupt or the pool's cancel. An
 * elastic channel is never full, and gives NO_MEMORY only for more than the host has. A thread of
 * the consumer enforces the timeout, so a stopped consumer blocks its producers. While one waits,
 * that thread wakes up to a thousand times a second.
 */
PINPOOL_API pinpool_status pinpool_producer_alloc(pinpool_producer *producer, size_t size,
                                                  int64_t timeout_ms, void **ptr);

/*
 * Is pinpool_producer_alloc for bytes that no GPU will read. The block is not pinned, and takes
 * nothing of the budget. Only an elastic channel has such blocks; a fixed one gives UNSUPPORTED.
 */
PINPOOL_API pinpool_status pinpool_producer_alloc_unpinned(pinpool_producer *producer, size_t size,
                                                           void **ptr);

/* Gives the block up, for a token. The producer must not touch it again. */
PINPOOL_API pinpool_status pinpool_producer_publish(pinpool_producer *producer, void *ptr,
                                                    pinpool_token *token);

/* Gives a block back with no token. Accepts NULL for ptr. */
PINPOOL_API pinpool_status pinpool_producer_free(pinpool_producer *producer, void *ptr);

#ifdef __cplusplus
}
#endif

#endif
