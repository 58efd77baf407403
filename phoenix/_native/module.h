/* What every file of the extension needs: Python's API, a clock, and the names of attributes. */

#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>
#include <stdint.h>
#include <time.h>

/* The attributes and methods of Python objects that the extension uses, and the names of calls. */
#define ATTRIBUTES(X) \
    X(_state) X(_unexpected) X(begin) X(buffer) X(bypass) X(cast) X(collectives) X(context) \
    X(count) X(digest) X(done) X(dtype) X(early) X(id) X(is_idle) X(is_on) X(matcher) X(members) \
    X(received) X(operation) X(posted) X(rank) X(recent) X(ring) X(room) X(size) X(source) \
    X(tag) X(body) X(buffers) X(dest) X(generation) X(key) X(kind) X(phase) X(purpose) X(append) \
    X(_channel) X(_recent) X(byte_stream) X(before_native_read) X(before_native_write) \
    X(queue_rest) X(send) X(_rested_s) \
    X(Allreduce) X(Barrier) X(Bcast) X(allreduce) X(bcast) X(B)

#define DECLARE(attribute) PyObject *attribute;
extern struct names { ATTRIBUTES(DECLARE) } names;
#undef DECLARE

static inline int64_t now_ns(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

/* Call this in each turn of a busy wait, with `*since_ns` at 0 before the first. Returns false once
 * the wait has lasted for `patience_ns`. */
static inline bool keep_spinning(int64_t *since_ns, int64_t patience_ns)
{
    int64_t now = now_ns();
    if (!*since_ns)
        *since_ns = now;
    return now - *since_ns < patience_ns;
}

/* A variable that is declared with OWNED gives up its reference when it goes out of scope. */
static inline void release_reference(PyObject **object) { Py_XDECREF(*object); }
#define OWNED __attribute__((cleanup(release_reference))) PyObject

static inline bool has_arguments(Py_ssize_t count, Py_ssize_t expected)
{
    if (count != expected)
        PyErr_Format(PyExc_TypeError, "expected %zd arguments, not %zd", expected, count);
    return count == expected;
}

/* As `object.__new__(type)`. */
static inline PyObject *new_object(PyObject *type)
{
    OWNED *no_arguments = PyTuple_New(0);
    return PyBaseObject_Type.tp_new((PyTypeObject *)type, no_arguments, NULL);
}

/* Attributes. Looking one up by name takes a tenth as long as a whole message. So the classes put
 * the busiest in `__slots__`, and each use of GET or SET remembers where the slot is. */

struct slot_cache {
    PyTypeObject *type;
    Py_ssize_t offset; /* 0 if the attribute is not a slot of that type */
};

void fill_slot_cache(struct slot_cache *cache, PyTypeObject *type, PyObject *name);

static inline PyObject **find_slot(PyObject *object, PyObject *name, struct slot_cache *cache)
{
    if (!Py_IS_TYPE(object, cache->type))
        fill_slot_cache(cache, Py_TYPE(object), name);
    return cache->offset ? (PyObject **)((char *)object + cache->offset) : NULL;
}

static inline PyObject *get_attribute(PyObject *object, PyObject *name, struct slot_cache *cache)
{
    PyObject **slot = find_slot(object, name, cache);
    return slot && *slot ? Py_NewRef(*slot) : PyObject_GetAttr(object, name);
}

static inline int set_attribute(PyObject *object, PyObject *name, struct slot_cache *cache,
                                PyObject *value)
{
    PyObject **slot = find_slot(object, name, cache);
    if (!slot)
        return PyObject_SetAttr(object, name, value);
    Py_XSETREF(*slot, Py_NewRef(value));
    return 0;
}

/* Give up a new reference, and return its truth. Returns -1 for NULL. */
static inline int truth_of(PyObject *reference)
{
    OWNED *value = reference;
    return value ? PyObject_IsTrue(value) : -1;
}

#define NEW_CACHE ({ static struct slot_cache cache; &cache; })
/* As PyObject_GetAttr and PyObject_SetAttr. */
#define GET(object, name) get_attribute(object, names.name, NEW_CACHE)
#define SET(object, name, value) set_attribute(object, names.name, NEW_CACHE, value)
#define IS_TRUE(object, name) truth_of(GET(object, name))
