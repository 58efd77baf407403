#include "lock.h"

/* Wait until this thread may become the owner: it has shut the gate, or nobody else is left. */
int lock_wait(Lock *lock)
{
    while (lock->depth || lock->waiters) {
        if (lock->depth && !lock->is_gate_shut)
            lock->is_gate_shut = PyThread_acquire_lock(lock->gate, NOWAIT_LOCK);
        lock->waiters++;
        PyLockStatus status;
        Py_BEGIN_ALLOW_THREADS
        status = PyThread_acquire_lock_timed(lock->gate, -1, true);
        Py_END_ALLOW_THREADS
        lock->waiters--;
        if (status == PY_LOCK_ACQUIRED) {
            lock->is_gate_shut = true;
            break;
        }
        /* A signal has come. Its handler may use this lock too, so this thread is no waiter now. */
        if (Py_MakePendingCalls() < 0)
            return -1;
    }
    return 0;
}

static PyObject *lock_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    OWNED *self = type->tp_alloc(type, 0);
    if (self && !(((Lock *)self)->gate = PyThread_allocate_lock()))
        return PyErr_NoMemory();
    return Py_XNewRef(self);
}

static void lock_dealloc(Lock *self)
{
    if (self->is_gate_shut)
        PyThread_release_lock(self->gate);
    if (self->gate)
        PyThread_free_lock(self->gate);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *acquire(Lock *self, PyObject *unused)
{
    return lock_acquire(self) < 0 ? NULL : Py_NewRef(Py_True);
}

/* As `__exit__`, it ignores its arguments. */
static PyObject *release(Lock *self, PyObject *const *args, Py_ssize_t count)
{
    if (!lock_is_owned(self))
        return PyErr_Format(PyExc_RuntimeError, "cannot release un-acquired lock");
    lock_release(self);
    Py_RETURN_NONE;
}

static PyObject *is_owned(Lock *self, PyObject *unused)
{
    return PyBool_FromLong(lock_is_owned(self));
}

static PyMethodDef methods[] = {
    {"acquire", (PyCFunction)acquire, METH_NOARGS},
    {"__enter__", (PyCFunction)acquire, METH_NOARGS},
    {"release", (PyCFunction)release, METH_FASTCALL},
    {"__exit__", (PyCFunction)release, METH_FASTCALL},
    {"_is_owned", (PyCFunction)is_owned, METH_NOARGS},
    {NULL},
};

PyTypeObject LockType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "phoenix._native._datapath.Lock",
    .tp_basicsize = sizeof(Lock),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = lock_new,
    .tp_dealloc = (destructor)lock_dealloc,
    .tp_methods = methods,
};
