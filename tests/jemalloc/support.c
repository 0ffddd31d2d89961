#include "jemalloc/support.h"

pinpool_pool *pool;
pinpool_jemalloc *allocator;

static void tear_down(void *unused)
{
    (void)unused;
    OK(pinpool_jemalloc_destroy(allocator));
    ck_assert_uint_eq(stats_of(pool).live_bytes, 0);
}

void set_up(const char *options, unsigned arenas)
{
    pool = new_pool(options);
    OK(pinpool_jemalloc_create(pool, arenas, &allocator));
    defer(tear_down, NULL);
}

bool is_pinned(const void *address)
{
    pinpool_block block;
    return pinpool_lookup(address, &block, sizeof block) == PINPOOL_OK;
}

void *must_get(size_t size)
{
    void *object;
    OK(pinpool_jemalloc_alloc(allocator, size, &object));
    REQUIRE(is_pinned(object) && is_pinned((char *)object + size - 1));
    REQUIRE(padding_to(object, 64) == 0);
    return object;
}
