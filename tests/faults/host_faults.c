#include "faults/host_faults.h"

#include "support/expect.h"

#include <errno.h>
#include <pthread.h>
#include <sys/mman.h>

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static bool armed;
static unsigned countdown;
static const char *failed_call;
static void *outstanding[4096];
static size_t outstanding_count;

void host_faults_arm(unsigned nth)
{
    pthread_mutex_lock(&mutex);
    armed = true;
    countdown = nth;
    failed_call = NULL;
    pthread_mutex_unlock(&mutex);
}

unsigned host_faults_disarm(void)
{
    pthread_mutex_lock(&mutex);
    armed = false;
    unsigned left = countdown;
    pthread_mutex_unlock(&mutex);
    return left;
}

const char *host_faults_failed_call(void)
{
    return failed_call;
}

size_t host_faults_outstanding(void)
{
    return outstanding_count;
}

static bool fails(const char *call)
{
    pthread_mutex_lock(&mutex);
    bool fails = armed && countdown > 0 && --countdown == 0;
    if (fails) {
        failed_call = call;
        errno = ENOMEM;
    }
    pthread_mutex_unlock(&mutex);
    return fails;
}

static void *taken(void *memory)
{
    pthread_mutex_lock(&mutex);
    REQUIRE(outstanding_count < ARRAY_LENGTH(outstanding));
    if (armed)
        outstanding[outstanding_count++] = memory;
    pthread_mutex_unlock(&mutex);
    return memory;
}

static void *given_back(void *memory)
{
    pthread_mutex_lock(&mutex);
    for (size_t i = 0; i < outstanding_count; i++) {
        if (outstanding[i] == memory)
            outstanding[i] = outstanding[--outstanding_count];
    }
    pthread_mutex_unlock(&mutex);
    return memory;
}

#define WRAP(type, name, ...)                                                                      \
    type __real_##name(__VA_ARGS__);                                                               \
    type __wrap_##name(__VA_ARGS__);                                                               \
    type __wrap_##name(__VA_ARGS__)

WRAP(void *, malloc, size_t size)
{
    return fails("malloc") ? NULL : taken(__real_malloc(size));
}

WRAP(void *, calloc, size_t count, size_t size)
{
    return fails("calloc") ? NULL : taken(__real_calloc(count, size));
}

WRAP(void *, aligned_alloc, size_t alignment, size_t size)
{
    return fails("aligned_alloc") ? NULL : taken(__real_aligned_alloc(alignment, size));
}

WRAP(void, free, void *memory)
{
    __real_free(given_back(memory));
}

WRAP(void *, mmap, void *at, size_t size, int protection, int flags, int file, off_t offset)
{
    return fails("mmap") ? MAP_FAILED
                         : taken(__real_mmap(at, size, protection, flags, file, offset));
}

WRAP(int, munmap, void *memory, size_t size)
{
    return __real_munmap(given_back(memory), size);
}

WRAP(int, pthread_key_create, pthread_key_t *key, void (*destructor)(void *))
{
    return fails("pthread_key_create") ? EAGAIN : __real_pthread_key_create(key, destructor);
}

WRAP(int, pthread_setspecific, pthread_key_t key, const void *value)
{
    return fails("pthread_setspecific") ? ENOMEM : __real_pthread_setspecific(key, value);
}

WRAP(int, pthread_create, pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *),
     void *argument)
{
    return fails("pthread_create") ? EAGAIN
                                   : __real_pthread_create(thread, attributes, run, argument);
}
