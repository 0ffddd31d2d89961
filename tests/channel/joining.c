/* A producer joins, or is told why not, whatever the kernel and the consumer lack. */
#include "channel/support.h"
#include "channel/wire.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

enum peer_option { WORKS, IS_MISSING, NAMES_THE_CALLER };
static enum peer_option peer_option;

/* The library's calls come here. Older gVisor has had both faults. */
/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): libc's are reserved */
__attribute__((visibility("default"))) int getsockopt(int file, int level, int name, void *value,
                                                      socklen_t *size)
{
    if (name != SO_PEERCRED || peer_option == WORKS)
        return (int)syscall(SYS_getsockopt, file, level, name, value, size);
    *(struct ucred *)value = (struct ucred){getpid(), geteuid(), getegid()};
    errno = ENOPROTOOPT;
    return peer_option == IS_MISSING ? -1 : 0;
}

static void publish_two(pinpool_producer *producer)
{
    send_token(make_token(producer, 100, 1));
    make_token(producer, 200, 2);
}

static const enum peer_option faults[] = {IS_MISSING, NAMES_THE_CALLER};

TEST_EACH(a_producer_is_known_without_the_sockets_peer, faults)
{
    peer_option = faults[_i];
    set_up(NULL, MIB);
    pid_t child = fork_producer(publish_two);
    expect_success(child);
    pinpool_token token;
    REQUIRE(next_token(&token, 20000));
    OK(pinpool_free(claim(token, 100, 1)));
    OK(pinpool_channel_discard(channel, getpid()));
    ck_assert_uint_eq(channel_stats().live_bytes, 200);
    OK(pinpool_channel_discard(channel, child));
    ck_assert_uint_eq(channel_stats().live_bytes, 0);
}

static void join_as_another_user(pinpool_producer *producer)
{
    REQUIRE(setuid(12345) == 0);
    EXPECT(PINPOOL_ERR_INVALID,
           pinpool_producer_connect(pinpool_channel_address(channel), &producer));
    EXPECT_MESSAGE("another user's");
}

static const enum peer_option ways_to_ask[] = {WORKS, IS_MISSING};

TEST_EACH_WITH(ROOT, another_user_gets_no_memory, ways_to_ask)
{
    peer_option = ways_to_ask[_i];
    set_up("source=pageable", MIB);
    expect_success(fork_producer(join_as_another_user));
}

static void *greet_as_another_version(void *listener)
{
    int connection = accept(*(int *)listener, NULL, NULL);
    struct wire_reply greeting = {.version = WIRE_VERSION - 1};
    REQUIRE(send(connection, &greeting, sizeof greeting, 0) == sizeof greeting);
    REQUIRE(recv(connection, &greeting, sizeof greeting, 0) == 0);
    close(connection);
    return NULL;
}

TEST(a_channel_of_another_version_is_a_clear_error)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    char *name = address.sun_path + 1;
    int length = snprintf(name, ADDRESS_BYTES, "pinpool-%d-older", getpid());
    int listener = socket(AF_UNIX, SOCK_SEQPACKET, 0);
    REQUIRE(bind(listener, (void *)&address, (socklen_t)(name + length - (char *)&address)) == 0);
    REQUIRE(listen(listener, 1) == 0);
    pthread_t thread = start_thread(greet_as_another_version, &listener);
    EXPECT(PINPOOL_ERR_UNSUPPORTED, pinpool_producer_connect(name, &(pinpool_producer *){NULL}));
    EXPECT_MESSAGE("another version");
    join_thread(thread);
    close(listener);
}

static struct rlimit usual;

TEST(a_consumer_with_no_descriptor_left_refuses_and_recovers)
{
    set_up_elastic("source=pageable", 0);
    REQUIRE(getrlimit(RLIMIT_NOFILE, &usual) == 0);
    REQUIRE(setrlimit(RLIMIT_NOFILE, &(struct rlimit){3, usual.rlim_max}) == 0);
    pid_t child = fork();
    if (child == 0) {
        pinpool_producer *producer;
        (void)setrlimit(RLIMIT_NOFILE, &usual);
        pinpool_status status =
            pinpool_producer_connect(pinpool_channel_address(channel), &producer);
        _exit(status != PINPOOL_ERR_IO || !strstr(pinpool_last_error(), "ulimit -n"));
    }
    expect_success(child);
    REQUIRE(setrlimit(RLIMIT_NOFILE, &usual) == 0);
    pinpool_producer *producer;
    for (int tries = 0;
         pinpool_producer_connect(pinpool_channel_address(channel), &producer) != PINPOOL_OK;
         tries++, sleep_ms(1))
        REQUIRE(tries < 10000);
    OK(pinpool_free(claim(make_token(producer, 100, 1), 100, 1)));
    OK(pinpool_producer_close(producer));
}
