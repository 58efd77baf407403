/* The memory of a sequence of Python's buffers, held so that it can be used without the GIL. */

#pragma once

#include "../module.h"

#include <sys/uio.h>

struct pieces {
    Py_buffer *views;
    struct iovec *vectors;
    size_t count, bytes;
};

static inline void pieces_release(struct pieces *pieces)
{
    while (pieces->count)
        PyBuffer_Release(&pieces->views[--pieces->count]);
    PyMem_Free(pieces->views);
    PyMem_Free(pieces->vectors);
    *pieces = (struct pieces){0};
}

/* Returns false with an exception set, and then holds nothing. */
static inline bool pieces_borrow(struct pieces *pieces, PyObject *const *objects, size_t count)
{
    *pieces = (struct pieces){PyMem_New(Py_buffer, count), PyMem_New(struct iovec, count)};
    if (!pieces->views || !pieces->vectors)
        return pieces_release(pieces), PyErr_NoMemory(), false;
    for (; pieces->count < count; pieces->count++) {
        Py_buffer *view = &pieces->views[pieces->count];
        if (PyObject_GetBuffer(objects[pieces->count], view, PyBUF_SIMPLE) < 0)
            return pieces_release(pieces), false;
        pieces->vectors[pieces->count] = (struct iovec){view->buf, view->len};
        pieces->bytes += view->len;
    }
    return true;
}
