/* `Splicer`: a thread that copies bytes between the hops of a relay, by the rules of `Splice` in
 * _transport/relay/splices.py. */

#include "threads.h"

#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

#define EVENTS_A_WAIT 32

/* One socket of a splice, with the bytes that were read from it and are not yet passed on. */
struct hop {
    PyObject *socket; /* NULL in a free entry. The reference keeps the descriptor open. */
    int partner;
    uint32_t watched;
    bool has_ended; /* nothing more can be read */
    char *held;
    size_t held_from, held_to;
};

typedef struct {
    PyObject_HEAD
    int epoll;
    /* The thread writes to this socket when a splice ends, and stops when it is shut down. */
    int wakeup_fd;
    pid_t process; /* in which the thread runs, or 0 if it does not */
    pthread_t thread;
    pthread_mutex_t turnstile, lock;
    struct hop *hops; /* by descriptor, so an event that is out of date does no harm */
    int hop_count;
    char *block; /* for one read */
    Py_ssize_t block_bytes;
} Splicer;

/* Mutexes are not fair. A waiter holds the turnstile, so the busy thread cannot overtake it. */
static void lock(Splicer *self)
{
    pthread_mutex_lock(&self->turnstile);
    pthread_mutex_lock(&self->lock);
    pthread_mutex_unlock(&self->turnstile);
}

static void unlock(Splicer *self) { pthread_mutex_unlock(&self->lock); }

/* The thread. */

/* Return how many bytes the sink took. A broken sink takes all: the other direction will find it
 * broken, and tell the source. */
static size_t pass_on(int sink, const char *data, size_t size)
{
    ssize_t count = send(sink, data, size, MSG_DONTWAIT | MSG_NOSIGNAL);
    return count >= 0 ? (size_t)count : errno == EAGAIN ? 0 : size;
}

static void end_direction(struct hop *hop)
{
    hop->has_ended = true;
    shutdown(hop->partner, SHUT_WR);
}

/* Pass on what is held from `source`, or else one more read. */
static void move(Splicer *self, int source)
{
    struct hop *hop = &self->hops[source];
    if (hop->held) {
        size_t left = hop->held_to - hop->held_from;
        hop->held_from += pass_on(hop->partner, hop->held + hop->held_from, left);
        if (hop->held_from == hop->held_to) {
            free(hop->held);
            hop->held = NULL;
        }
    } else if (!hop->has_ended) {
        ssize_t count = recv(source, self->block, self->block_bytes, MSG_DONTWAIT);
        if (count < 0 && errno == EAGAIN)
            return;
        if (count <= 0)
            return end_direction(hop);
        size_t passed = pass_on(hop->partner, self->block, count);
        if (passed == (size_t)count)
            return;
        hop->held_from = 0;
        hop->held_to = count - passed;
        if (!(hop->held = malloc(hop->held_to)))
            return end_direction(hop); /* the link will send the rest on another connection */
        memcpy(hop->held, self->block + passed, hop->held_to);
    }
}

/* A socket that waits for nothing leaves the epoll, or its hang-up would be reported for ever. */
static bool watch(Splicer *self, int fd)
{
    struct hop *hop = &self->hops[fd];
    uint32_t wanted = (hop->held || hop->has_ended ? 0 : EPOLLIN) |
                      (self->hops[hop->partner].held ? EPOLLOUT : 0);
    int change = !wanted ? EPOLL_CTL_DEL : hop->watched ? EPOLL_CTL_MOD : EPOLL_CTL_ADD;
    struct epoll_event event = {wanted, {.fd = fd}};
    if (wanted != hop->watched && epoll_ctl(self->epoll, change, fd, &event))
        return false;
    hop->watched = wanted;
    return true;
}

static void give_up(Splicer *self, int fd)
{
    struct hop *hop = &self->hops[fd];
    epoll_ctl(self->epoll, EPOLL_CTL_DEL, fd, NULL);
    free(hop->held);
    *hop = (struct hop){hop->socket, hop->partner, .has_ended = true};
}

static bool is_over(Splicer *self, int fd)
{
    struct hop *hop = &self->hops[fd];
    return hop->socket && hop->has_ended && self->hops[hop->partner].has_ended;
}

/* Watch both sockets for what they now need, and wake Python if the splice is over. */
static void review(Splicer *self, int fd)
{
    int partner = self->hops[fd].partner;
    if (!watch(self, fd) || !watch(self, partner)) {
        give_up(self, fd);
        give_up(self, partner);
    }
    if (is_over(self, fd))
        send(self->wakeup_fd, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
}

static void *run(void *splicer)
{
    Splicer *self = splicer;
    for (;;) {
        struct epoll_event events[EVENTS_A_WAIT];
        int count = epoll_wait(self->epoll, events, EVENTS_A_WAIT, -1);
        for (int index = 0; index < count; index++) {
            int fd = events[index].data.fd;
            if (fd == self->wakeup_fd)
                return NULL;
            lock(self);
            if (self->hops[fd].socket) {
                if (events[index].events != EPOLLOUT)
                    move(self, fd);
                if (events[index].events != EPOLLIN)
                    move(self, self->hops[fd].partner);
                review(self, fd);
            }
            unlock(self);
        }
    }
}

/* Python's side. In a forked child these do nothing, since the epoll is still the parent's. */

static PyObject *splicer_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    OWNED *made = type->tp_alloc(type, 0);
    Splicer *self = (Splicer *)made;
    if (!self)
        return NULL;
    self->epoll = -1;
    self->turnstile = self->lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    if (!PyArg_ParseTuple(args, "in", &self->wakeup_fd, &self->block_bytes))
        return NULL;
    struct epoll_event event = {EPOLLIN, {.fd = self->wakeup_fd}};
    if (!(self->block = malloc(self->block_bytes)) ||
        (self->epoll = epoll_create1(EPOLL_CLOEXEC)) < 0 ||
        epoll_ctl(self->epoll, EPOLL_CTL_ADD, self->wakeup_fd, &event) ||
        !start_thread(&self->thread, run, self))
        return PyErr_SetFromErrno(PyExc_OSError);
    self->process = getpid();
    Py_INCREF(made); /* the thread's reference, which `close` gives up */
    return Py_NewRef(made);
}

static bool make_room(Splicer *self, int fd)
{
    if (fd < self->hop_count)
        return true;
    struct hop *hops = reallocarray(self->hops, 2 * fd + 1, sizeof *hops);
    if (!hops)
        return false;
    memset(hops + self->hop_count, 0, (2 * fd + 1 - self->hop_count) * sizeof *hops);
    self->hops = hops;
    self->hop_count = 2 * fd + 1;
    return true;
}

static PyObject *splicer_add(Splicer *self, PyObject *args)
{
    PyObject *one, *other;
    int fd, partner;
    if (!PyArg_ParseTuple(args, "OO", &one, &other) || (fd = PyObject_AsFileDescriptor(one)) < 0 ||
        (partner = PyObject_AsFileDescriptor(other)) < 0)
        return NULL;
    if (self->process != getpid())
        Py_RETURN_NONE;
    lock(self);
    bool has_room = make_room(self, Py_MAX(fd, partner));
    if (has_room) {
        self->hops[fd] = (struct hop){Py_NewRef(one), partner};
        self->hops[partner] = (struct hop){Py_NewRef(other), fd};
        review(self, fd);
    }
    unlock(self);
    return has_room ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

static PyObject *splicer_remove(Splicer *self, PyObject *socket)
{
    if (self->process != getpid())
        Py_RETURN_NONE;
    int fd = PyObject_AsFileDescriptor(socket);
    if (fd < 0 || fd >= self->hop_count || self->hops[fd].socket != socket)
        return fd < 0 ? NULL : PyErr_Format(PyExc_ValueError, "the socket is in no splice");
    lock(self);
    int partner = self->hops[fd].partner;
    OWNED *one = self->hops[fd].socket;
    OWNED *other = self->hops[partner].socket;
    give_up(self, fd);
    give_up(self, partner);
    self->hops[fd].socket = self->hops[partner].socket = NULL;
    unlock(self);
    Py_RETURN_NONE;
}

static PyObject *splicer_list_ended(Splicer *self, PyObject *unused)
{
    PyObject *ended = PyList_New(0);
    if (!ended || self->process != getpid())
        return ended;
    lock(self);
    for (int fd = 0; ended && fd < self->hop_count; fd++)
        if (is_over(self, fd) && PyList_Append(ended, self->hops[fd].socket) < 0)
            Py_CLEAR(ended);
    unlock(self);
    return ended;
}

static PyObject *splicer_close(Splicer *self, PyObject *unused)
{
    if (self->process == getpid()) {
        shutdown(self->wakeup_fd, SHUT_RDWR);
        pthread_join(self->thread, NULL);
        self->process = 0;
        Py_DECREF(self);
    }
    Py_RETURN_NONE;
}

static void splicer_dealloc(Splicer *self)
{
    for (int fd = 0; fd < self->hop_count; fd++) {
        Py_XDECREF(self->hops[fd].socket);
        free(self->hops[fd].held);
    }
    if (self->epoll >= 0)
        close(self->epoll);
    free(self->hops);
    free(self->block);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef methods[] = {
    {"add", (PyCFunction)splicer_add, METH_VARARGS},
    {"remove", (PyCFunction)splicer_remove, METH_O},
    {"list_ended", (PyCFunction)splicer_list_ended, METH_NOARGS},
    {"close", (PyCFunction)splicer_close, METH_NOARGS},
    {NULL},
};

PyTypeObject SplicerType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "phoenix._native._datapath.Splicer",
    .tp_basicsize = sizeof(Splicer),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = splicer_new,
    .tp_dealloc = (destructor)splicer_dealloc,
    .tp_methods = methods,
};
