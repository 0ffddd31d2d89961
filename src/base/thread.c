#include "base/thread.h"

#include "base/cpus.h"

#include <signal.h>

bool pp_thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument)
{
    pthread_attr_t attributes;
    if (pthread_attr_init(&attributes) != 0)
        return false;
    cpu_set_t cpus;
    if (pp_process_cpus(&cpus))
        (void)pthread_attr_setaffinity_np(&attributes, sizeof cpus, &cpus);
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    bool started = pthread_create(thread, &attributes, run, argument) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    if (started)
        (void)pthread_setname_np(*thread, name);
    return started;
}
