/* Loads the library named by its argument, uses it on a thread, and closes it before that ends. */
#include <dlfcn.h>
#include <pinpool.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#define FIND(name)                                                                                 \
    __typeof__(name) *name##_found;                                                                \
    memcpy(&name##_found, &(void *){dlsym(library, #name)}, sizeof name##_found)

static void *use_and_close(void *path)
{
    void *library = dlopen(path, RTLD_NOW);
    if (!library)
        return dlerror();
    FIND(pinpool_default);
    FIND(pinpool_alloc);
    FIND(pinpool_free_async);
    FIND(pinpool_trim);
    pinpool_pool *pool;
    void *block;
    /* The thread ends with a cache and a message, and the library has a destructor for each. */
    if (pinpool_default_found(NULL, &pool) || pinpool_alloc_found(pool, 100, &block) ||
        pinpool_free_async_found(block, NULL) || !pinpool_trim_found(NULL, 0))
        return path;
    return dlclose(library) == 0 ? NULL : path;
}

int main(int count, char **arguments)
{
    pthread_t thread;
    void *failure = NULL;
    if (count != 2 || pthread_create(&thread, NULL, use_and_close, arguments[1]) != 0 ||
        pthread_join(thread, &failure) != 0 || failure) {
        (void)fprintf(stderr, "failed: %s\n", failure ? (char *)failure : "usage");
        return 1;
    }
    return 0;
}
