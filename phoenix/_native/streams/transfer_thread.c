/* `TransferThread`: a thread that moves the large frames of the links that Python has lent to it.
 *
 * The thread only counts what it moves, and Python does the accounting once it has stopped the
 * thread. When a link needs Python, the thread writes to `wakeup_fd` and goes on with whatever else
 * it can do. _transport/tcp/lending.py has the rules.
 */

#include "../channel.h"
#include "threads.h"
#include "tls.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

/* The most that is moved between two looks at the request to stop. */
#define STEP_BYTES (256 * 1024)
#define STEP_PIECES 64
/* The other end is often about to provide more, so the thread spins this long before it sleeps. */
#define SPIN_NS 20000

/* These are the numbers and the layout of framing.py. */
enum { ACK = 5, CHUNK_HEAD_BYTES = 5, LARGEST_CHUNK_BYTES = 4160 * 1024 };
struct __attribute__((packed)) chunk_head {
    uint8_t type;
    uint32_t length;
    uint64_t acknowledged; /* only in an ack */
};

struct loan {
    SharedChannel *ring; /* at most one of these two is set */
    TlsChannel *tls;
    int socket;

    struct pieces pieces; /* to be written; the vectors shrink as they are */
    size_t *ends;         /* for each chunk, the index of the piece after it */
    size_t piece, chunks_begun, written;
    bool is_writing;

    Py_buffer gap;
    int lane;
    Py_ssize_t owed, filled, received;
    uint64_t acknowledged;
    bool is_reading;

    bool needs_python;
};

typedef struct {
    PyObject_HEAD
    PyObject *terms; /* as given, which keeps the channels alive */
    struct loan *loans;
    struct pollfd *watched; /* one for each loan, and then `stop_signal` */
    Py_ssize_t count;
    int wakeup_fd, stop_signal;
    pid_t process; /* in which the thread runs, or 0 if it does not */
    pthread_t thread;
    atomic_bool is_stopping, needs_attention;
} TransferThread;

/* One step on any kind of channel. The results are those of `writev` and `recv`. */

static ssize_t try_later(void) { return errno = EAGAIN, -1; }

static ssize_t write_ring(SharedChannel *ring, const struct iovec *pieces, size_t count)
{
    size_t total = 0;
    for (size_t index = 0; index < count; index++) {
        size_t done = channel_put(ring, pieces[index].iov_base, pieces[index].iov_len);
        total += done;
        if ((ring->is_blocked = done < pieces[index].iov_len))
            break;
    }
    channel_publish(ring);
    return ring->is_blocked && !total ? try_later() : (ssize_t)total;
}

static ssize_t write_step(struct loan *loan, struct iovec *pieces, size_t count)
{
    if (loan->ring)
        return write_ring(loan->ring, pieces, count);
    if (loan->tls)
        return tls_write(loan->tls, pieces, count);
    struct msghdr message = {.msg_iov = pieces, .msg_iovlen = count};
    return sendmsg(loan->socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
}

static ssize_t read_step(struct loan *loan, void *to, size_t size, bool is_peek)
{
    if (loan->tls)
        return (is_peek ? tls_peek : tls_read)(loan->tls, to, size);
    if (!loan->ring)
        return recv(loan->socket, to, size, MSG_DONTWAIT | (is_peek ? MSG_PEEK : 0));
    size_t available = rings_available(&loan->ring->rings);
    if (!available)
        return loan->ring->has_ended ? 0 : try_later();
    if (!is_peek)
        return channel_take(loan->ring, to, size);
    size = Py_MIN(size, available);
    rings_peek(&loan->ring->rings, 0, to, size);
    return size;
}

/* The thread. Errors are left for Python to find, when it tries the channel itself. */

/* A write stays within one chunk. TLS may encrypt more than it reports as written, and a chunk that
 * has not begun must be free to wait for a control frame. */
static bool write_some(struct loan *loan)
{
    if (!loan->is_writing)
        return false;
    if (!loan->chunks_begun || loan->piece == loan->ends[loan->chunks_begun - 1])
        loan->chunks_begun++;
    size_t end = loan->ends[loan->chunks_begun - 1], count = 0, room = STEP_BYTES;
    struct iovec step[STEP_PIECES], *pieces = loan->pieces.vectors;
    for (; loan->piece + count < end && count < STEP_PIECES && room; count++) {
        step[count] = pieces[loan->piece + count];
        step[count].iov_len = Py_MIN(step[count].iov_len, room);
        room -= step[count].iov_len;
    }
    ssize_t written = write_step(loan, step, count);
    if (written < 0 && errno == EAGAIN)
        return false;
    size_t left = Py_MAX(written, 0);
    loan->written += left;
    while (loan->piece < end && left >= pieces[loan->piece].iov_len)
        left -= pieces[loan->piece++].iov_len;
    if (left) {
        pieces[loan->piece].iov_base = (char *)pieces[loan->piece].iov_base + left;
        pieces[loan->piece].iov_len -= left;
    }
    loan->is_writing = written >= 0 && loan->piece < loan->pieces.count;
    loan->needs_python |= !loan->is_writing;
    return true;
}

/* Consume a head that has been peeked, if it continues the frame or is an ack. */
static bool take_head(struct loan *loan, struct chunk_head head, size_t peeked_bytes)
{
    bool is_ack = peeked_bytes == sizeof head && head.type == ACK &&
                  head.length == sizeof head.acknowledged;
    bool is_next = loan->filled < loan->gap.len && peeked_bytes >= CHUNK_HEAD_BYTES &&
                   head.type == loan->lane && head.length && head.length <= LARGEST_CHUNK_BYTES;
    ssize_t size = is_ack ? sizeof head : CHUNK_HEAD_BYTES;
    if (!(is_ack || is_next) || read_step(loan, &head, size, false) != size)
        return false;
    loan->received += size;
    if (is_ack)
        loan->acknowledged = Py_MAX(loan->acknowledged, head.acknowledged);
    else
        loan->owed = head.length;
    loan->needs_python |= is_ack && !loan->is_writing; /* the ack may let Python write more */
    return true;
}

static bool read_some(struct loan *loan)
{
    if (!loan->is_reading)
        return false;
    struct chunk_head head = {0};
    size_t wanted = Py_MIN(Py_MIN(loan->owed, loan->gap.len - loan->filled), STEP_BYTES);
    ssize_t count = wanted ? read_step(loan, (char *)loan->gap.buf + loan->filled, wanted, false)
                           : read_step(loan, &head, sizeof head, true);
    if (count < 0 && errno == EAGAIN)
        return false;
    if (count > 0 && wanted) {
        loan->filled += count;
        loan->received += count;
        loan->owed -= count;
    } else if (count <= 0 || loan->owed || !take_head(loan, head, count)) {
        loan->is_reading = false;
        loan->needs_python = true;
    }
    return true;
}

static void sleep_until_ready(TransferThread *self)
{
    int timeout_ms = -1;
    for (Py_ssize_t index = 0; index < self->count; index++) {
        struct loan *loan = &self->loans[index];
        short events = loan->is_reading ? POLLIN : 0;
        if (!loan->ring)
            events |= loan->is_writing ? POLLOUT : 0;
        else if (loan->is_reading)
            channel_ask_for_wake_up(loan->ring);
        else if (loan->is_writing)
            timeout_ms = 1; /* while bytes wait for Python, the socket cannot tell of room */
        self->watched[index] = (struct pollfd){events ? loan->socket : -1, events};
    }
    self->watched[self->count] = (struct pollfd){self->stop_signal, POLLIN};
    poll(self->watched, self->count + 1, timeout_ms);
}

static void *run(void *argument)
{
    TransferThread *self = argument;
    for (int64_t since_ns = 0; !self->is_stopping;) {
        bool has_moved = false;
        for (Py_ssize_t index = 0; index < self->count && !self->is_stopping; index++) {
            struct loan *loan = &self->loans[index];
            has_moved |= write_some(loan);
            has_moved |= read_some(loan);
            if (loan->needs_python && !atomic_exchange(&self->needs_attention, true))
                send(self->wakeup_fd, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
        }
        if (has_moved)
            since_ns = 0;
        else if (!keep_spinning(&since_ns, SPIN_NS))
            sleep_until_ready(self);
    }
    return NULL;
}

/* Python's side. _datapath.pyi says what each method does. */

static bool open_loan(struct loan *loan, PyObject *terms)
{
    PyObject *channel, *pieces, *ends;
    if (!PyArg_ParseTuple(terms, "OO!O!w*ni", &channel, &PyTuple_Type, &pieces, &PyTuple_Type,
                          &ends, &loan->gap, &loan->owed, &loan->lane) ||
        !pieces_borrow(&loan->pieces, PySequence_Fast_ITEMS(pieces), PyTuple_GET_SIZE(pieces)))
        return false;
    if (!(loan->ends = PyMem_New(size_t, PyTuple_GET_SIZE(ends))))
        return PyErr_NoMemory(), false;
    size_t last = 0;
    bool is_valid = loan->owed >= 0;
    for (Py_ssize_t index = 0; is_valid && index < PyTuple_GET_SIZE(ends); index++) {
        loan->ends[index] = PyLong_AsSize_t(PyTuple_GET_ITEM(ends, index));
        is_valid = loan->ends[index] > last;
        last = loan->ends[index];
    }
    if (Py_IS_TYPE(channel, &SharedChannelType)) {
        loan->ring = (SharedChannel *)channel;
        loan->socket = channel_is_usable(loan->ring) ? loan->ring->socket : -1;
    } else if (Py_IS_TYPE(channel, &TlsChannelType)) {
        loan->tls = (TlsChannel *)channel;
        loan->socket = tls_is_usable(loan->tls) ? loan->tls->socket : -1;
    } else {
        loan->socket = PyObject_AsFileDescriptor(channel);
    }
    if (!is_valid || last != loan->pieces.count || loan->socket < 0)
        return PyErr_Format(PyExc_ValueError, "the terms of a loan are impossible"), false;
    loan->is_writing = last > 0;
    loan->is_reading = true;
    return true;
}

static PyObject *transfer_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    OWNED *made = type->tp_alloc(type, 0);
    TransferThread *self = (TransferThread *)made;
    PyObject *terms;
    if (!self)
        return NULL;
    if ((self->stop_signal = eventfd(0, EFD_CLOEXEC)) < 0)
        return PyErr_SetFromErrno(PyExc_OSError);
    if (!PyArg_ParseTuple(args, "iO!", &self->wakeup_fd, &PyTuple_Type, &terms))
        return NULL;
    self->terms = Py_NewRef(terms);
    Py_ssize_t count = PyTuple_GET_SIZE(terms);
    if (!(self->loans = PyMem_Calloc(count, sizeof *self->loans)) ||
        !(self->watched = PyMem_New(struct pollfd, count + 1)))
        return PyErr_NoMemory();
    self->count = count;
    for (Py_ssize_t index = 0; index < count; index++)
        if (!open_loan(&self->loans[index], PyTuple_GET_ITEM(terms, index)))
            return NULL;
    if (!start_thread(&self->thread, run, self))
        return PyErr_SetFromErrno(PyExc_OSError);
    self->process = getpid();
    return Py_NewRef(made);
}

/* The wait keeps the GIL, since it lasts for one step at most. A forked child has no thread. */
static void stop_thread(TransferThread *self)
{
    if (self->process == getpid()) {
        self->is_stopping = true;
        eventfd_write(self->stop_signal, 1);
        pthread_join(self->thread, NULL);
    }
    self->process = 0;
}

static PyObject *transfer_stop(TransferThread *self, PyObject *unused)
{
    stop_thread(self);
    OWNED *outcomes = PyList_New(self->count);
    for (Py_ssize_t index = 0; outcomes && index < self->count; index++) {
        struct loan *loan = &self->loans[index];
        PyObject *outcome = Py_BuildValue("nnnnnK", loan->chunks_begun, loan->written,
                                          loan->received, loan->filled, loan->owed,
                                          (unsigned long long)loan->acknowledged);
        if (!outcome)
            return NULL;
        PyList_SET_ITEM(outcomes, index, outcome);
    }
    return Py_XNewRef(outcomes);
}

static PyObject *transfer_needs_attention(TransferThread *self, PyObject *unused)
{
    return PyBool_FromLong(self->needs_attention);
}

static void transfer_dealloc(TransferThread *self)
{
    stop_thread(self);
    for (Py_ssize_t index = 0; index < self->count; index++) {
        pieces_release(&self->loans[index].pieces);
        PyBuffer_Release(&self->loans[index].gap);
        PyMem_Free(self->loans[index].ends);
    }
    if (self->stop_signal >= 0)
        close(self->stop_signal);
    PyMem_Free(self->loans);
    PyMem_Free(self->watched);
    Py_XDECREF(self->terms);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef methods[] = {
    {"stop", (PyCFunction)transfer_stop, METH_NOARGS},
    {"needs_attention", (PyCFunction)transfer_needs_attention, METH_NOARGS},
    {NULL},
};

PyTypeObject TransferThreadType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "phoenix._native._datapath.TransferThread",
    .tp_basicsize = sizeof(TransferThread),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = transfer_new,
    .tp_dealloc = (destructor)transfer_dealloc,
    .tp_methods = methods,
};
