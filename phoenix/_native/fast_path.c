#include "fast_path.h"

/* A program that stays on the fast path tells the progress thread so, to keep it out of the way. */
#define ATTEND_EVERY_NS 500000
/* It must then serve the other links itself. But a poll may give Python the very frame that the
 * next call awaits, so polls are rarer. */
#define POLL_EVERY_NS 4000000
/* A long poll has given Python many frames, and the program needs several times as long to receive
 * them. If the next poll came sooner, a fast sender would keep this rank in Python for good. */
#define PAUSE_PER_POLL 16
#define LONGEST_PAUSE_NS 100000000
/* A poll leaves a ring to the fast path if that will have emptied it within this many polls. */
#define POLLS_PER_BACKLOG 8

#define PyAny_Check(object) true
#define PyLock_Check(object) Py_IS_TYPE(object, &LockType)

static PyObject *fast_path_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    PyObject *parts;
    if (!PyArg_ParseTuple(args, "O", &parts))
        return NULL;
    OWNED *made = type->tp_alloc(type, 0);
    FastPath *self = (FastPath *)made;
    if (!self)
        return NULL;
#define FETCH(part, type) \
    if (!(self->part = PyObject_GetAttrString(parts, #part))) \
        return NULL; \
    if (!Py##type##_Check(self->part)) \
        return PyErr_Format(PyExc_TypeError, #part " has the wrong type");
    PARTS(FETCH)
    self->patience = PyLong_AsLongLong(self->patience_ns);
    return PyErr_Occurred() ? NULL : Py_NewRef(made);
}

static int fast_path_traverse(FastPath *self, visitproc visit, void *arg)
{
#define VISIT(part, type) Py_VISIT(self->part);
    PARTS(VISIT)
    for (int index = 0; index < REMEMBERED_SCHEDULES; index++)
        Py_VISIT(self->remembered[index].answer);
    return 0;
}

static void fast_path_dealloc(FastPath *self)
{
    PyObject_GC_UnTrack(self);
#define CLEAR(part, type) Py_CLEAR(self->part);
    PARTS(CLEAR)
    for (int index = 0; index < REMEMBERED_SCHEDULES; index++)
        Py_CLEAR(self->remembered[index].answer);
    Py_CLEAR(self->last_ring);
    PyMem_Free(self->scratch);
    Py_TYPE(self)->tp_free(self);
}

/* Locks. */

/* Poll the whole transport. If this rank is quickly working through one ring's backlog, that ring
 * is left out, or Python would get all its frames and the calls that follow would be declined. */
static int poll_transport(FastPath *self)
{
    OWNED *last_ring = self->last_ring;
    self->last_ring = NULL;
    SharedChannel *ring = (SharedChannel *)last_ring;
    if (ring && channel_is_usable(ring))
        ring->is_hidden = rings_available(&ring->rings) < POLLS_PER_BACKLOG * self->taken_bytes;
    OWNED *result = PyObject_CallOneArg(self->poll, Py_True);
    if (ring)
        ring->is_hidden = false;
    return result ? 1 : -1;
}

static int poll_if_due(FastPath *self)
{
    int64_t now = now_ns();
    if (now < self->attend_at_ns)
        return 1;
    self->attend_at_ns = now + ATTEND_EVERY_NS;
    if (now < self->poll_at_ns)
        return truth_of(PyObject_CallNoArgs(self->note_attention)) < 0 ? -1 : 1;
    int outcome = poll_transport(self);
    int64_t pause_ns = Py_MIN((now_ns() - now) * PAUSE_PER_POLL, LONGEST_PAUSE_NS);
    self->poll_at_ns = now + Py_MAX(pause_ns, POLL_EVERY_NS);
    return outcome;
}

int enter(FastPath *self)
{
    Lock *lock = (Lock *)self->lock;
    if (lock_is_owned(lock))
        return 0;
    if (lock_acquire(lock) < 0)
        return -1;
    if (poll_if_due(self) < 0 || lock_acquire((Lock *)self->transport_lock) < 0)
        return lock_release(lock), -1;
    return 1;
}

/* Have the meter count the time since a call began to read as a wait, as `Meter.wake` does. */
static int note_rest(PyObject *meter, int64_t since_ns)
{
    OWNED *before = GET(meter, _rested_s);
    OWNED *seconds = before ? PyFloat_FromDouble((now_ns() - since_ns) / 1e9) : NULL;
    OWNED *after = seconds ? PyNumber_Add(before, seconds) : NULL;
    return after ? SET(meter, _rested_s, after) : -1;
}

int leave(FastPath *self, int outcome)
{
    int64_t since_ns = self->resting_since_ns;
    self->resting_since_ns = 0;
    if (since_ns && outcome >= 0 && note_rest(self->meter, since_ns) < 0)
        outcome = -1;
    lock_release((Lock *)self->transport_lock);
    lock_release((Lock *)self->lock);
    return outcome;
}

int may_read(FastPath *self)
{
    if (PyDict_GET_SIZE(self->sleepers))
        return 0;
    int has_events = PyObject_IsTrue(self->events);
    if (has_events)
        return Py_MIN(has_events, 0);
    int is_timed = IS_TRUE(self->meter, is_on);
    if (is_timed > 0 && !self->resting_since_ns)
        self->resting_since_ns = now_ns();
    return is_timed < 0 ? -1 : 1;
}

/* Arguments. */

int decline_on_error(int outcome)
{
    if (outcome >= 0)
        return 1;
    PyErr_Clear(); /* Python will say what is wrong with the argument */
    return 0;
}

int get_exporter(FastPath *self, PyObject *spec, PyObject **exporter, PyObject **datatype)
{
    OWNED *memory = NULL;
    OWNED *handle = NULL;
    if (Py_IS_TYPE(spec, (PyTypeObject *)self->array_type)) {
        OWNED *dtype = GET(spec, dtype);
        if (!dtype || !(handle = Py_XNewRef(PyDict_GetItemWithError(self->datatypes, dtype))))
            return decline_on_error(-1);
        memory = Py_NewRef(spec);
    } else if (PyBytes_CheckExact(spec)) {
        memory = Py_NewRef(spec);
    } else {
        if (!(memory = PyObject_CallOneArg(self->contiguous_bytes, spec)))
            return -1;
        if (memory == Py_None)
            return 0;
        bool names_datatype = PyList_CheckExact(spec) || PyTuple_CheckExact(spec);
        if (datatype && names_datatype && !(handle = PySequence_GetItem(spec, -1)))
            return -1;
    }
    if (datatype && !handle)
        return 0;
    if (datatype && !(*datatype = GET(handle, _state)))
        return -1;
    *exporter = Py_NewRef(memory);
    return 1;
}

int get_buffer(FastPath *self, PyObject *spec, int flags, Py_buffer *view, PyObject **datatype)
{
    OWNED *exporter = NULL;
    int outcome = get_exporter(self, spec, &exporter, datatype);
    return outcome <= 0 ? outcome : decline_on_error(PyObject_GetBuffer(exporter, view, flags));
}

int get_context_id(PyObject *context, uint64_t *id)
{
    OWNED *number = GET(context, id);
    *id = number ? PyLong_AsUnsignedLongLongMask(number) : 0;
    return PyErr_Occurred() ? -1 : 1;
}

/* Frames. */

/* Return a borrowed reference to the rank's peer. That is None for this rank, and after
 * Finalize. */
static PyObject *peer_of(FastPath *self, PyObject *rank)
{
    return PyList_GetItem(self->peers, PyLong_AsSsize_t(rank));
}

static int count_frame(PyObject *counts, PyObject *peer)
{
    PyObject *before = PyDict_GetItemWithError(counts, peer);
    if (!before && PyErr_Occurred())
        return -1;
    OWNED *after = PyLong_FromLongLong(before ? PyLong_AsLongLong(before) + 1 : 1);
    return !after || PyDict_SetItem(counts, peer, after) < 0 ? -1 : 1;
}

/* Have Python send a copy of the frame, since the link is busy or not yet open. */
static int send_through_python(FastPath *self, PyObject *rank, const struct frame *frame,
                               struct span front, struct span rest)
{
    self->poll_at_ns = 0; /* only a poll writes what is queued, and so makes the link idle again */
    OWNED *body = PyBytes_FromStringAndSize(NULL, frame->body_bytes);
    OWNED *buffer = PyBytes_FromStringAndSize(NULL, frame->buffer_bytes);
    if (!body || !buffer)
        return -1;
    if (front.size)
        memcpy(PyBytes_AS_STRING(body), front.data, front.size);
    if (rest.size) {
        char *after_front = PyBytes_AS_STRING(body) + front.size;
        memcpy(frame->buffer_bytes ? PyBytes_AS_STRING(buffer) : after_front, rest.data, rest.size);
    }
    OWNED *result = PyObject_CallFunction(self->send_frame, "OiKIOO", rank, frame->purpose,
                                          (unsigned long long)frame->context, frame->tag, body,
                                          buffer);
    return result ? 1 : -1;
}

int send_frame(FastPath *self, PyObject *rank, const struct frame *frame, struct span front,
               struct span rest)
{
    PyObject *peer = peer_of(self, rank);
    if (!peer || peer == Py_None)
        return peer ? 0 : -1;
    OWNED *link = Py_XNewRef(PyDict_GetItem(self->links, peer));
    int outcome = link ? link_write(link, frame, front, rest, self->patience) : 0;
    if (outcome)
        return outcome < 0 ? -1 : count_frame(self->sent, peer);
    return send_through_python(self, rank, frame, front, rest);
}

static int open_link(FastPath *self, PyObject *rank, struct reader *reader, bool will_read)
{
    PyObject *peer = peer_of(self, rank);
    if (!peer)
        return -1;
    PyObject *link = peer == Py_None ? NULL : PyDict_GetItem(self->links, peer);
    if (link && will_read) {
        if (link_prepare_to_read(link) < 0)
            return -1;
        link = PyDict_GetItem(self->links, peer); /* Python code has run */
    }
    return link ? reader_open(reader, link, self->patience) : 0;
}

int can_read(FastPath *self, PyObject *rank)
{
    struct reader reader;
    return open_link(self, rank, &reader, false);
}

int open_reader(FastPath *self, PyObject *rank, struct reader *reader)
{
    return open_link(self, rank, reader, true);
}

int accept_frame(FastPath *self, PyObject *rank, struct reader *reader, const struct frame *frame)
{
    if (reader->ring && (PyObject *)reader->ring != self->last_ring) {
        Py_XSETREF(self->last_ring, Py_NewRef(reader->ring));
        self->taken_bytes = 0;
    }
    self->taken_bytes += reader->ring ? frame_bytes(frame) : 0;
    OWNED *peer = Py_XNewRef(peer_of(self, rank));
    int outcome = peer ? reader_consume(reader, frame) : -1;
    return outcome <= 0 ? outcome : count_frame(self->received, peer);
}

static PyMethodDef methods[] = {
#define LIST(name) {#name, (PyCFunction)fast_##name, METH_FASTCALL},
    METHODS(LIST)
    {NULL},
};

PyTypeObject FastPathType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "phoenix._native._datapath.FastPath",
    .tp_basicsize = sizeof(FastPath),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = fast_path_new,
    .tp_traverse = (traverseproc)fast_path_traverse,
    .tp_dealloc = (destructor)fast_path_dealloc,
    .tp_methods = methods,
};
