/* `Lock`: a re-entrant lock like `threading.RLock`, which costs next to nothing while it is free.
 *
 * Every message takes two locks, and Python's own show in the time of a short one. Here the GIL
 * guards the fields, so taking a free lock is two stores. The system's lock, the `gate`, is used
 * only when a thread must wait: the first waiter shuts it on behalf of the owner, and the owner
 * opens it on release. While anybody waits, every newcomer goes through the gate too.
 */

#pragma once

#include "module.h"

#include <pthread.h>

typedef struct {
    PyObject_HEAD
    pthread_t owner; /* while `depth` is above 0 */
    unsigned long depth, waiters;
    PyThread_type_lock gate;
    bool is_gate_shut; /* and the owner must open it */
} Lock;

extern PyTypeObject LockType;

int lock_wait(Lock *lock);

static inline bool lock_is_owned(const Lock *lock)
{
    return lock->depth && pthread_equal(lock->owner, pthread_self());
}

/* Returns 0, or -1 if a signal handler has raised during the wait. */
static inline int lock_acquire(Lock *lock)
{
    if ((lock->depth || lock->waiters) && !lock_is_owned(lock) && lock_wait(lock) < 0)
        return -1;
    lock->owner = pthread_self();
    lock->depth++;
    return 0;
}

/* The calling thread must own the lock. */
static inline void lock_release(Lock *lock)
{
    if (!--lock->depth && lock->is_gate_shut) {
        lock->is_gate_shut = false;
        PyThread_release_lock(lock->gate);
    }
}
