/* The extension's own threads, which never take the GIL. */

#pragma once

#include "../module.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>

extern PyTypeObject SplicerType, TransferThreadType;

/* Start a thread that gets no signals, since those are the program's. Sets errno if it fails. */
static inline bool start_thread(pthread_t *thread, void *(*run)(void *), void *argument)
{
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int failure = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return !(errno = failure);
}
