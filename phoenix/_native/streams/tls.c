#include "tls.h"

#include <errno.h>
#include <sys/socket.h>

/* A block holds many records for each system call, yet few enough to stay in the cache. */
#define BLOCK_BYTES (128 * 1024)
/* A block is closed once it is full, so its last record may reach beyond BLOCK_BYTES. */
#define OUTGOING_BYTES (BLOCK_BYTES + 2 * RECORD_BYTES)
/* A long read stops after this many blocks, so that other links get a turn. */
#define BLOCKS_A_TURN 4
/* A call for at least this much lets other threads have the GIL. */
#define LONG_CALL_BYTES (128 * 1024)

static ssize_t fail(int number) { return errno = number, -1; }

/* The BIO, which is OpenSSL's way to the two buffers. */

static BIO_METHOD *buffers;

static int give_records(BIO *bio, char *to, int most)
{
    struct records *incoming = &((TlsChannel *)libssl.BIO_get_data(bio))->incoming;
    size_t size = Py_MIN((size_t)most, incoming->end - incoming->start);
    int try_again = BIO_FLAGS_READ | BIO_FLAGS_SHOULD_RETRY;
    (size ? libssl.BIO_clear_flags : libssl.BIO_set_flags)(bio, try_again);
    memcpy(to, incoming->data + incoming->start, size);
    incoming->start += size;
    return size ? (int)size : -1;
}

static int take_records(BIO *bio, const char *data, int size)
{
    struct records *outgoing = &((TlsChannel *)libssl.BIO_get_data(bio))->outgoing;
    libssl.BIO_clear_flags(bio, BIO_FLAGS_READ | BIO_FLAGS_SHOULD_RETRY);
    if (outgoing->end + size > OUTGOING_BYTES)
        return -1;
    memcpy(outgoing->data + outgoing->end, data, size);
    outgoing->end += size;
    return size;
}

static long control(BIO *bio, int command, long number, void *pointer)
{
    return command == BIO_CTRL_FLUSH;
}

PyObject *load_libssl(PyObject *module, PyObject *args)
{
    OWNED *path = NULL;
    if (!PyArg_ParseTuple(args, "|O&", PyUnicode_FSConverter, &path))
        return NULL;
    if (!buffers && libssl_load(path ? PyBytes_AS_STRING(path) : NULL) &&
        (buffers = libssl.BIO_meth_new(BIO_TYPE_SOURCE_SINK, "phoenix"))) {
        libssl.BIO_meth_set_read(buffers, give_records);
        libssl.BIO_meth_set_write(buffers, take_records);
        libssl.BIO_meth_set_ctrl(buffers, control);
    }
    return PyBool_FromLong(buffers != NULL);
}

/* Writing. */

static bool seal_record(TlsChannel *self, const char *data, size_t size)
{
    libssl.ERR_clear_error();
    if (libssl.SSL_write(self->session, data, size) != (int)size)
        return libssl.ERR_clear_error(), false;
    self->sealed_bytes += size;
    return true;
}

/* Encrypt the next block of `pieces`, after the first `skipped` bytes. */
static bool seal_block(TlsChannel *self, const struct iovec *pieces, size_t count, size_t skipped)
{
    char joined[RECORD_BYTES]; /* small pieces share a record */
    size_t joined_bytes = 0;
    for (size_t index = 0; index < count && self->outgoing.end < BLOCK_BYTES;) {
        if (skipped >= pieces[index].iov_len) {
            skipped -= pieces[index++].iov_len;
            continue;
        }
        const char *data = (const char *)pieces[index].iov_base + skipped;
        size_t size = Py_MIN(pieces[index].iov_len - skipped, RECORD_BYTES - joined_bytes);
        skipped += size;
        if (size < RECORD_BYTES) {
            memcpy(joined + joined_bytes, data, size);
            data = joined;
        }
        if ((joined_bytes += size) == RECORD_BYTES) {
            if (!seal_record(self, data, RECORD_BYTES))
                return false;
            joined_bytes = 0;
        }
    }
    return !joined_bytes || seal_record(self, joined, joined_bytes);
}

static bool flush(TlsChannel *self)
{
    struct records *outgoing = &self->outgoing;
    while (outgoing->start < outgoing->end) {
        ssize_t count = send(self->socket, outgoing->data + outgoing->start,
                             outgoing->end - outgoing->start, MSG_DONTWAIT | MSG_NOSIGNAL);
        if (count < 0)
            return false;
        outgoing->start += count;
    }
    outgoing->start = outgoing->end = 0;
    return true;
}

/* Bytes count as sent only when the kernel has their whole block. */
ssize_t tls_write(TlsChannel *self, const struct iovec *pieces, size_t count)
{
    size_t done = 0, total = 0;
    for (size_t index = 0; index < count; index++)
        total += pieces[index].iov_len;
    while (flush(self)) {
        size_t sent = Py_MIN(self->sealed_bytes, total - done);
        self->sealed_bytes -= sent;
        if ((done += sent) == total)
            return done;
        if (!seal_block(self, pieces, count, done)) {
            errno = EPROTO;
            break;
        }
    }
    return done ? (ssize_t)done : -1;
}

/* Reading. */

static void end_reading(TlsChannel *self, int number)
{
    self->has_ended = true;
    self->ending_errno = number;
}

static bool has_input(TlsChannel *self)
{
    return self->incoming.start < self->incoming.end || libssl.SSL_pending(self->session);
}

/* Once all that a peek pulled has been used, take it out of the socket too. */
static void discard_used(TlsChannel *self)
{
    if (!self->peeked_bytes || self->has_ended || has_input(self))
        return;
    ssize_t count = recv(self->socket, self->incoming.data, self->peeked_bytes,
                         MSG_TRUNC | MSG_DONTWAIT);
    if (count != (ssize_t)self->peeked_bytes)
        end_reading(self, ECONNRESET);
    self->peeked_bytes = 0;
}

/* Refill `incoming`, which is empty, from the socket. */
static bool pull(TlsChannel *self, bool is_peek)
{
    int flags = MSG_DONTWAIT | (is_peek ? MSG_PEEK : 0);
    ssize_t count = recv(self->socket, self->incoming.data, BLOCK_BYTES, flags);
    if (count == 0 || (count < 0 && errno != EAGAIN))
        end_reading(self, count ? errno : 0);
    self->incoming.start = 0;
    self->incoming.end = Py_MAX(count, 0);
    self->peeked_bytes = is_peek ? self->incoming.end : 0;
    self->pulls++;
    return count > 0;
}

/* Decrypt from one record. Returns 0 if there is none to be had. */
static size_t open_record(TlsChannel *self, char *to, size_t size, bool is_peek, bool may_pull)
{
    while (!self->has_ended && (has_input(self) || (may_pull && pull(self, is_peek)))) {
        libssl.ERR_clear_error();
        int most = Py_MIN(size, RECORD_BYTES);
        int count = (is_peek ? libssl.SSL_peek : libssl.SSL_read)(self->session, to, most);
        int error = count > 0 ? 0 : libssl.SSL_get_error(self->session, count);
        if (count <= 0 && error != SSL_ERROR_WANT_READ) {
            libssl.ERR_clear_error();
            end_reading(self, error == SSL_ERROR_ZERO_RETURN ? 0 : EBADMSG);
        }
        discard_used(self);
        if (count > 0)
            return count;
    }
    return 0;
}

static ssize_t result_of_read(TlsChannel *self, size_t count)
{
    if (count || (self->has_ended && !self->ending_errno))
        return count;
    return fail(self->has_ended ? self->ending_errno : EAGAIN);
}

ssize_t tls_read(TlsChannel *self, char *to, size_t size)
{
    size_t done = 0;
    for (size_t count = 1; count && done < size; done += count) {
        /* A pull that did not fill the block has emptied the socket. */
        bool may_pull = !done || (self->incoming.end == BLOCK_BYTES && self->pulls % BLOCKS_A_TURN);
        count = open_record(self, to + done, size - done, false, may_pull);
    }
    return result_of_read(self, done);
}

ssize_t tls_peek(TlsChannel *self, char *to, size_t size)
{
    return result_of_read(self, open_record(self, to, size, true, true));
}

/* Python's side. _datapath.pyi says what each method does. */

static PyObject *tls_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    PyObject *raw, *owner, *context;
    if (!PyArg_ParseTuple(args, "OOO", &raw, &owner, &context))
        return NULL;
    SSL *session = buffers ? libssl_session_of(owner, context) : NULL;
    if (!session || !libssl.SSL_is_init_finished(session))
        return PyErr_Format(PyExc_ValueError, "the TLS session cannot be taken over");
    OWNED *made = type->tp_alloc(type, 0);
    TlsChannel *self = (TlsChannel *)made;
    if (!self || (self->socket = PyObject_AsFileDescriptor(raw)) < 0)
        return NULL;
    BIO *bio;
    if (!(self->incoming.data = malloc(BLOCK_BYTES)) ||
        !(self->outgoing.data = malloc(OUTGOING_BYTES)) || !(bio = libssl.BIO_new(buffers)))
        return PyErr_NoMemory();
    libssl.BIO_set_data(bio, self);
    libssl.BIO_set_init(bio, 1);
    libssl.SSL_set_bio(session, bio, bio);
    self->session = session;
    self->raw = Py_NewRef(raw);
    self->owner = Py_NewRef(owner);
    return Py_NewRef(made);
}

static void tls_dealloc(TlsChannel *self)
{
    if (self->session)
        libssl.SSL_set_bio(self->session, NULL, NULL); /* the session may outlive the buffers */
    Py_XDECREF(self->owner);
    Py_XDECREF(self->raw);
    free(self->incoming.data);
    free(self->outgoing.data);
    Py_TYPE(self)->tp_free(self);
}

bool tls_is_usable(TlsChannel *self)
{
    if (PyObject_AsFileDescriptor(self->raw) == self->socket)
        return true;
    PyErr_Clear();
    return false;
}

static PyObject *to_python(ssize_t count, int number)
{
    errno = number;
    return count < 0 ? PyErr_SetFromErrno(PyExc_OSError) : PyLong_FromSsize_t(count);
}

static PyObject *write_objects(TlsChannel *self, PyObject *const *objects, Py_ssize_t count)
{
    if (!tls_is_usable(self))
        return to_python(-1, EBADF);
    struct pieces pieces;
    if (!pieces_borrow(&pieces, objects, count))
        return NULL;
    PyThreadState *thread = pieces.bytes >= LONG_CALL_BYTES ? PyEval_SaveThread() : NULL;
    ssize_t done = tls_write(self, pieces.vectors, count);
    int number = errno;
    if (thread)
        PyEval_RestoreThread(thread);
    pieces_release(&pieces);
    return to_python(done, number);
}

static PyObject *tls_send(TlsChannel *self, PyObject *const *args, Py_ssize_t count)
{
    return count ? write_objects(self, args, 1) : PyErr_Format(PyExc_TypeError, "no data given");
}

static PyObject *tls_sendmsg(TlsChannel *self, PyObject *const *args, Py_ssize_t count)
{
    OWNED *all = count ? PySequence_Tuple(args[0]) : PyErr_Format(PyExc_TypeError, "no data given");
    return all ? write_objects(self, PySequence_Fast_ITEMS(all), PyTuple_GET_SIZE(all)) : NULL;
}

static PyObject *tls_recv(TlsChannel *self, PyObject *most)
{
    Py_ssize_t limit = PyLong_AsSsize_t(most);
    if (limit <= 0)
        return PyErr_Occurred() ? NULL : to_python(-1, EINVAL);
    char data[RECORD_BYTES];
    ssize_t count = tls_is_usable(self) ? tls_read(self, data, Py_MIN(limit, RECORD_BYTES))
                                        : fail(EBADF);
    return count < 0 ? to_python(-1, errno) : PyBytes_FromStringAndSize(data, count);
}

static PyObject *tls_recv_into(TlsChannel *self, PyObject *buffer)
{
    Py_buffer gap;
    if (!tls_is_usable(self))
        return to_python(-1, EBADF);
    if (PyObject_GetBuffer(buffer, &gap, PyBUF_WRITABLE) < 0)
        return NULL;
    PyThreadState *thread = gap.len >= LONG_CALL_BYTES ? PyEval_SaveThread() : NULL;
    ssize_t count = tls_read(self, gap.buf, gap.len);
    int number = errno;
    if (thread)
        PyEval_RestoreThread(thread);
    PyBuffer_Release(&gap);
    return to_python(count, number);
}

static PyObject *tls_has_buffered(TlsChannel *self, PyObject *unused)
{
    return PyBool_FromLong(self->has_ended || has_input(self));
}

static PyMethodDef methods[] = {
    {"send", (PyCFunction)tls_send, METH_FASTCALL},
    {"sendmsg", (PyCFunction)tls_sendmsg, METH_FASTCALL},
    {"recv", (PyCFunction)tls_recv, METH_O},
    {"recv_into", (PyCFunction)tls_recv_into, METH_O},
    {"has_buffered", (PyCFunction)tls_has_buffered, METH_NOARGS},
    {NULL},
};

PyTypeObject TlsChannelType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "phoenix._native._datapath.TlsChannel",
    .tp_basicsize = sizeof(TlsChannel),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = tls_new,
    .tp_dealloc = (destructor)tls_dealloc,
    .tp_methods = methods,
};
