#include "single_copy.h"

#include <errno.h>
#include <stdatomic.h>
#include <sys/random.h>
#include <sys/uio.h>
#include <unistd.h>

/* The pid in a location may be another process's, if the reader is in another container or the
 * owner has died. So each process has a random mark, which a copy looks for before and after. A
 * process that changes its mark thereby revokes all its locations. */
#define MARK_BYTES 16
static char own_mark[MARK_BYTES];

struct location {
    uint64_t pid, mark_address;
    char mark[MARK_BYTES];
    uint64_t address, size;
};

typedef ssize_t (*copy_call)(pid_t, const struct iovec *, unsigned long, const struct iovec *,
                             unsigned long, unsigned long);

int single_copy_prepare(void)
{
    return getentropy(own_mark, sizeof own_mark) ? (PyErr_SetFromErrno(PyExc_OSError), -1) : 0;
}

PyObject *revoke_locations(PyObject *module, PyObject *unused)
{
    if (single_copy_prepare() < 0)
        return NULL;
    atomic_thread_fence(memory_order_seq_cst); /* before the program changes a located buffer */
    Py_RETURN_NONE;
}

PyObject *locate(PyObject *module, PyObject *buffer)
{
    Py_buffer view;
    if (PyObject_GetBuffer(buffer, &view, PyBUF_SIMPLE) < 0)
        return NULL;
    struct location location = {getpid(), (uintptr_t)own_mark, {0}, (uintptr_t)view.buf, view.len};
    memcpy(location.mark, own_mark, sizeof own_mark);
    PyBuffer_Release(&view);
    return PyBytes_FromStringAndSize((char *)&location, sizeof location);
}

/* Returns 0, or the number of an error. */
static int copy(copy_call call, pid_t pid, uint64_t address, void *local, size_t size)
{
    struct iovec here = {local, size}, there = {(void *)(uintptr_t)address, size};
    ssize_t count = call(pid, &here, 1, &there, 1, 0);
    return count < 0 ? errno : (size_t)count == size ? 0 : EFAULT;
}

static int check_mark(const struct location *location)
{
    char mark[MARK_BYTES];
    int error = copy(process_vm_readv, location->pid, location->mark_address, mark, sizeof mark);
    return error ? error : memcmp(mark, location->mark, sizeof mark) ? ESRCH : 0;
}

static int check_and_copy(copy_call call, const struct location *location, size_t offset,
                          const Py_buffer *local)
{
    if (offset > location->size || (size_t)local->len > location->size - offset)
        return EINVAL;
    int error = check_mark(location);
    if (!error)
        error = copy(call, location->pid, location->address + offset, local->buf, local->len);
    atomic_thread_fence(memory_order_seq_cst);
    return error ? error : check_mark(location);
}

static PyObject *copy_remote(copy_call call, PyObject *args, const char *format)
{
    const char *packed;
    Py_ssize_t packed_bytes, offset;
    Py_buffer local;
    if (!PyArg_ParseTuple(args, format, &packed, &packed_bytes, &offset, &local))
        return NULL;
    struct location location;
    int error = EINVAL;
    if (packed_bytes == sizeof location) {
        memcpy(&location, packed, sizeof location);
        Py_BEGIN_ALLOW_THREADS
        error = check_and_copy(call, &location, offset, &local);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&local);
    return PyLong_FromLong(error);
}

PyObject *read_remote(PyObject *module, PyObject *args)
{
    return copy_remote(process_vm_readv, args, "y#nw*");
}

PyObject *write_remote(PyObject *module, PyObject *args)
{
    return copy_remote(process_vm_writev, args, "y#ny*");
}
