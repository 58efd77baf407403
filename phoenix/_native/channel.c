#include "channel.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <structmember.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

/* A long copy waits this long for the other end's next piece, before it returns what it has. */
#define NEXT_PIECE_NS 10000
/* A copy of at least this size lets other threads have the GIL. */
#define LONG_COPY_BYTES (64 * 1024)
#define SEALS (F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL)

static pid_t this_process;

static void note_process(void) { this_process = getpid(); }

int channel_prepare(void)
{
    note_process();
    errno = pthread_atfork(NULL, NULL, note_process);
    return errno ? (PyErr_SetFromErrno(PyExc_OSError), -1) : 0;
}

static PyObject *raise_errno(int number)
{
    errno = number;
    return PyErr_SetFromErrno(PyExc_OSError);
}

static PyObject *close_and_raise(int fd, int number)
{
    close(fd);
    return raise_errno(number);
}

static size_t segment_bytes(size_t capacity) { return RINGS_HEADER_BYTES + 2 * capacity; }

/* Segments. They are made here, since a resumable rank records what Python's `open` does. */

PyObject *create_segment(PyObject *module, PyObject *args)
{
    const char *name;
    Py_ssize_t capacity;
    if (!PyArg_ParseTuple(args, "sn", &name, &capacity))
        return NULL;
    if (capacity <= 0)
        return raise_errno(EINVAL);
    int fd = memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (fd < 0)
        return raise_errno(errno);
    /* The seals keep the other end from shrinking the file, which would kill this one by SIGBUS. */
    if (fchmod(fd, 0600) || ftruncate(fd, segment_bytes(capacity)) || fcntl(fd, F_ADD_SEALS, SEALS))
        return close_and_raise(fd, errno);
    char *header = mmap(NULL, RINGS_HEADER_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (header == MAP_FAILED)
        return close_and_raise(fd, errno);
    rings_format(header);
    munmap(header, RINGS_HEADER_BYTES);
    return PyLong_FromLong(fd);
}

PyObject *open_segment(PyObject *module, PyObject *args)
{
    const char *name;
    unsigned int pid, their_fd;
    if (!PyArg_ParseTuple(args, "sII", &name, &pid, &their_fd))
        return NULL;
    /* In another container the pid may be any process's, and merely opening a device can change it.
     * So the file is first only located, and is opened once its random name has been seen. */
    char path[64], wanted[128], found[128] = {0};
    snprintf(path, sizeof path, "/proc/%u/fd/%u", pid, their_fd);
    int located = open(path, O_PATH | O_CLOEXEC);
    if (located < 0)
        return raise_errno(errno);
    snprintf(path, sizeof path, "/proc/self/fd/%d", located);
    snprintf(wanted, sizeof wanted, "/memfd:%s (deleted)", name);
    struct stat file;
    if (readlink(path, found, sizeof found - 1) < 0 || fstat(located, &file))
        return close_and_raise(located, errno);
    if (strcmp(found, wanted) || file.st_uid != geteuid())
        return close_and_raise(located, EACCES);
    int fd = open(path, O_RDWR | O_CLOEXEC);
    if (fd < 0)
        return close_and_raise(located, errno);
    close(located);
    return PyLong_FromLong(fd);
}

/* Making and closing a channel. */

static PyObject *channel_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    int fd, end, socket;
    struct stat file;
    if (!PyArg_ParseTuple(args, "ipi", &fd, &end, &socket))
        return NULL;
    if (fstat(fd, &file))
        return raise_errno(errno);
    size_t size = file.st_size, capacity = (size - RINGS_HEADER_BYTES) / 2;
    int seals = fcntl(fd, F_GET_SEALS);
    if (size <= RINGS_HEADER_BYTES || size != segment_bytes(capacity) ||
        (capacity & (capacity - 1)) || seals < 0 || (seals & SEALS) != SEALS)
        return raise_errno(EINVAL);
    char *segment = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (segment == MAP_FAILED)
        return raise_errno(errno);
    SharedChannel *self = (SharedChannel *)type->tp_alloc(type, 0);
    if (!self) {
        munmap(segment, size);
        return NULL;
    }
    rings_open(&self->rings, segment, capacity, end);
    self->segment = segment;
    self->socket = socket;
    self->process = this_process;
    return (PyObject *)self;
}

static PyObject *channel_close(SharedChannel *self, PyObject *unused)
{
    if (self->segment)
        munmap(self->segment, segment_bytes(self->rings.capacity));
    self->segment = NULL;
    Py_RETURN_NONE;
}

static void channel_dealloc(SharedChannel *self)
{
    Py_DECREF(channel_close(self, NULL));
    Py_TYPE(self)->tp_free(self);
}

bool channel_is_usable(const SharedChannel *self)
{
    return self->segment && self->process == this_process;
}

/* Wake-ups. If one cannot be sent, the connection is broken, and both ends will see that. */

static void wake(SharedChannel *self) { send(self->socket, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL); }

void channel_publish(SharedChannel *self)
{
    if (rings_publish(&self->rings))
        wake(self);
}

void channel_consume(SharedChannel *self, size_t size)
{
    if (rings_consume(&self->rings, size))
        wake(self);
}

void channel_ask_for_wake_up(SharedChannel *self)
{
    if (!channel_is_usable(self) || self->has_ended)
        return;
    char wake_up;
    ssize_t count = recv(self->socket, &wake_up, 1, MSG_DONTWAIT | MSG_PEEK);
    if (count > 0 && rings_sleep(&self->rings, self->is_blocked))
        count = recv(self->socket, &wake_up, 1, MSG_DONTWAIT);
    if (count == 0 || (count < 0 && errno != EAGAIN && errno != EINTR)) {
        self->has_ended = true;
        self->ending_errno = count ? errno : 0;
    }
}

static PyObject *channel_sleep(SharedChannel *self, PyObject *unused)
{
    channel_ask_for_wake_up(self);
    Py_RETURN_NONE;
}

/* Writing. */

/* Wait briefly for room, and return how much there is. Before giving up, ask the other end for a
 * wake-up when it next frees some. */
static size_t wait_for_room(SharedChannel *self, size_t wanted)
{
    struct rings *rings = &self->rings;
    size_t room;
    int64_t since_ns = 0;
    /* If data is waiting, the other end may be blocked as well, and so will free nothing. */
    while (!(room = rings_room(rings, wanted))) {
        if (rings_available(rings) || !keep_spinning(&since_ns, NEXT_PIECE_NS)) {
            rings_want_room(rings);
            return rings_room(rings, wanted);
        }
    }
    return room;
}

/* Copy as much as fits. The last piece is left unpublished, since more may follow at once. */
size_t channel_put(SharedChannel *self, const char *data, size_t size)
{
    size_t done = 0;
    while (done < size) {
        size_t wanted = Py_MIN(size - done, PIECE_BYTES), room = rings_room(&self->rings, wanted);
        if (done || !room)
            channel_publish(self);
        if (!room && !(room = wait_for_room(self, wanted)))
            break;
        size_t piece = Py_MIN(wanted, room);
        rings_put(&self->rings, data + done, piece);
        done += piece;
    }
    return done;
}

static PyObject *write_pieces(SharedChannel *self, PyObject *const *pieces, Py_ssize_t count)
{
    if (!channel_is_usable(self))
        return raise_errno(EBADF);
    size_t total = 0;
    self->is_blocked = false;
    for (Py_ssize_t index = 0; index < count && !self->is_blocked; index++) {
        Py_buffer piece;
        if (PyObject_GetBuffer(pieces[index], &piece, PyBUF_SIMPLE) < 0) {
            if (!total)
                return NULL;
            PyErr_Clear(); /* the caller must learn what was written, and its next call will fail */
            break;
        }
        PyThreadState *thread = piece.len >= LONG_COPY_BYTES ? PyEval_SaveThread() : NULL;
        size_t done = channel_put(self, piece.buf, piece.len);
        if (thread) {
            channel_publish(self); /* getting the GIL back may take milliseconds */
            PyEval_RestoreThread(thread);
        }
        total += done;
        self->is_blocked = done < (size_t)piece.len;
        PyBuffer_Release(&piece);
    }
    if (self->is_blocked && !total)
        return raise_errno(EAGAIN);
    channel_publish(self);
    return PyLong_FromSize_t(total);
}

static PyObject *channel_send(SharedChannel *self, PyObject *const *args, Py_ssize_t count)
{
    if (!count)
        return PyErr_Format(PyExc_TypeError, "send takes the data");
    return write_pieces(self, args, 1);
}

static PyObject *channel_sendmsg(SharedChannel *self, PyObject *const *args, Py_ssize_t count)
{
    if (!count)
        return PyErr_Format(PyExc_TypeError, "sendmsg takes the pieces");
    OWNED *pieces = PySequence_Tuple(args[0]);
    if (!pieces)
        return NULL;
    return write_pieces(self, PySequence_Fast_ITEMS(pieces), PyTuple_GET_SIZE(pieces));
}

static PyObject *channel_copy_unread(SharedChannel *self, PyObject *unused)
{
    size_t size = channel_is_usable(self) ? rings_unread(&self->rings) : 0;
    PyObject *data = PyBytes_FromStringAndSize(NULL, size);
    if (data && size)
        rings_copy_unread(&self->rings, PyBytes_AS_STRING(data), size);
    return data;
}

/* Reading. */

/* How many bytes can be read. That is 0 after an orderly close, and -1 with an exception set. */
static Py_ssize_t readable_bytes(SharedChannel *self)
{
    if (!channel_is_usable(self))
        return raise_errno(EBADF), -1;
    size_t available = rings_available(&self->rings);
    if (available || (self->has_ended && !self->ending_errno))
        return available;
    return raise_errno(self->has_ended ? self->ending_errno : EAGAIN), -1;
}

/* Copy out what has come, and go on for as long as the other end keeps up. */
size_t channel_take(SharedChannel *self, char *to, size_t size)
{
    struct rings *rings = &self->rings;
    size_t done = 0;
    int64_t since_ns = 0;
    while (done < size) {
        size_t available = rings_available(rings), wanted = Py_MIN(size - done, PIECE_BYTES);
        size_t piece = Py_MIN(available, wanted);
        if (piece) {
            rings_peek(rings, 0, to + done, piece);
            channel_consume(self, piece);
            done += piece;
            since_ns = 0;
        } else if ((self->is_blocked && rings_room(rings, 1)) ||
                   !keep_spinning(&since_ns, NEXT_PIECE_NS)) {
            break;
        }
    }
    return done;
}

static PyObject *channel_recv(SharedChannel *self, PyObject *most)
{
    Py_ssize_t limit = PyLong_AsSsize_t(most);
    if (limit < 0)
        return PyErr_Occurred() ? NULL : raise_errno(EINVAL);
    Py_ssize_t available = readable_bytes(self);
    if (available < 0)
        return NULL;
    Py_ssize_t size = Py_MIN(available, limit);
    PyObject *data = PyBytes_FromStringAndSize(NULL, size);
    if (data && size) {
        rings_peek(&self->rings, 0, PyBytes_AS_STRING(data), size);
        channel_consume(self, size);
    }
    return data;
}

static PyObject *channel_recv_into(SharedChannel *self, PyObject *buffer)
{
    Py_buffer gap;
    if (PyObject_GetBuffer(buffer, &gap, PyBUF_WRITABLE) < 0)
        return NULL;
    Py_ssize_t count = readable_bytes(self);
    if (count > 0) {
        PyThreadState *thread = gap.len >= LONG_COPY_BYTES ? PyEval_SaveThread() : NULL;
        count = channel_take(self, gap.buf, gap.len);
        if (thread)
            PyEval_RestoreThread(thread);
    }
    PyBuffer_Release(&gap);
    return count < 0 ? NULL : PyLong_FromSsize_t(count);
}

static PyObject *channel_is_readable(SharedChannel *self, PyObject *const *args, Py_ssize_t count)
{
    return PyBool_FromLong(!channel_is_usable(self) || self->has_ended ||
                           (!self->is_hidden && rings_available(&self->rings)));
}

static PyObject *channel_unread_bytes(SharedChannel *self, void *unused)
{
    return PyLong_FromSize_t(channel_is_usable(self) ? rings_unread(&self->rings) : 0);
}

/* _datapath.pyi says what each of these does. */

static PyMethodDef methods[] = {
    {"send", (PyCFunction)channel_send, METH_FASTCALL},
    {"sendmsg", (PyCFunction)channel_sendmsg, METH_FASTCALL},
    {"recv", (PyCFunction)channel_recv, METH_O},
    {"recv_into", (PyCFunction)channel_recv_into, METH_O},
    {"is_readable", (PyCFunction)channel_is_readable, METH_FASTCALL},
    {"sleep", (PyCFunction)channel_sleep, METH_NOARGS},
    {"copy_unread", (PyCFunction)channel_copy_unread, METH_NOARGS},
    {"close", (PyCFunction)channel_close, METH_NOARGS},
    {NULL},
};

static PyMemberDef members[] = {
    {"is_blocked", T_BOOL, offsetof(SharedChannel, is_blocked), READONLY},
    {"written_bytes", T_ULONGLONG, offsetof(SharedChannel, rings.written), READONLY},
    {"read_bytes", T_ULONGLONG, offsetof(SharedChannel, rings.consumed), READONLY},
    {NULL},
};

static PyGetSetDef properties[] = {{"unread_bytes", (getter)channel_unread_bytes}, {NULL}};

PyTypeObject SharedChannelType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "phoenix._native._datapath.SharedChannel",
    .tp_basicsize = sizeof(SharedChannel),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = channel_new,
    .tp_dealloc = (destructor)channel_dealloc,
    .tp_methods = methods,
    .tp_members = members,
    .tp_getset = properties,
};
