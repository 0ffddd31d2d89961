#include "base/biased_lock.h"
#include "support/fixtures.h"

static struct biased_lock lock;
static size_t guarded;
static atomic_bool finished;

static void *count_as_owner(void *entries)
{
    while (!finished) {
        if (biased_try_enter(&lock)) {
            guarded++;
            biased_leave(&lock);
            ++*(size_t *)entries;
        }
    }
    return NULL;
}

static const bool without_membarrier[] = {false, true};

TEST_EACH(no_update_is_lost_between_owner_and_visitor, without_membarrier)
{
    enum { VISITS = 50000 };
    if (!without_membarrier[_i])
        pp_biased_setup();
    pp_biased_init(&lock);
    size_t entries = 0;
    pthread_t owner = start_thread(count_as_owner, &entries);
    for (int i = 0; i < VISITS; i++) {
        pp_biased_announce(&lock);
        REQUIRE(pp_biased_barrier());
        pp_biased_await_owner(&lock);
        guarded++;
        pp_biased_depart(&lock);
    }
    finished = true;
    join_thread(owner);
    ck_assert_uint_eq(guarded, entries + VISITS);
}
