#include "link.h"

#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "heads are copied as they are");

/* The head of a flat frame that has one buffer. */
struct __attribute__((packed)) flat_head {
    struct short_head start;
    uint8_t form;
    uint32_t buffers;
    uint64_t body_bytes, buffer_bytes;
};

_Static_assert(sizeof(struct flat_head) == LONGEST_HEAD_BYTES, "the heads have no padding");
#define CHUNK_HEAD_BYTES offsetof(struct short_head, kind)
/* The part of a flat chunk's length that is neither body nor buffer. */
#define FLAT_FIELDS_BYTES (sizeof(struct flat_head) - CHUNK_HEAD_BYTES)
/* Smaller than PIECE_BYTES, since these frames are short enough for the first piece to matter. */
#define FRAME_PIECE_BYTES (16 * 1024)

int get_idle_ring(PyObject *link, SharedChannel **channel)
{
    OWNED *ring = GET(link, ring); /* the link keeps it alive */
    int is_idle = ring ? IS_TRUE(link, is_idle) : -1;
    *channel = (SharedChannel *)ring;
    return is_idle <= 0 ? is_idle
                        : Py_IS_TYPE(ring, &SharedChannelType) && channel_is_usable(*channel);
}

/* Fill in the head of a frame's only chunk, and return how many of its bytes are to be sent. */
static size_t make_head(const struct frame *frame, struct flat_head *head)
{
    *head = (struct flat_head){
        .start = {SHORT, frame->body_bytes, DIRECT + frame->purpose, frame->tag, frame->context},
        .buffers = 1,
        .body_bytes = frame->body_bytes,
        .buffer_bytes = frame->buffer_bytes,
    };
    if (!frame->buffer_bytes)
        return sizeof head->start;
    head->start.chunk_type = DATA_LANE;
    head->start.length = FLAT_FIELDS_BYTES + frame->body_bytes + frame->buffer_bytes;
    return sizeof *head;
}

/* Give a whole chunk to the link's channel, and enter it in the retransmit buffer. */
static int send_chunk(PyObject *link, PyObject *chunk)
{
    OWNED *channel = GET(link, _channel);
    OWNED *recent = channel ? GET(link, _recent) : NULL;
    OWNED *flags = recent ? PyLong_FromLong(MSG_NOSIGNAL) : NULL;
    OWNED *count = flags ? PyObject_CallMethodObjArgs(channel, names.send, chunk, flags, NULL)
                         : NULL;
    if (!count) /* if the socket is full or broken, Python will find out which */
        return PyErr_ExceptionMatches(PyExc_OSError) ? (PyErr_Clear(), 0) : -1;
    OWNED *outcome = PyLong_AsSsize_t(count) == PyBytes_GET_SIZE(chunk)
                         ? PySequence_InPlaceConcat(recent, chunk)
                         : PyObject_CallMethodObjArgs(link, names.queue_rest, chunk, count, NULL);
    return outcome ? 1 : -1;
}

static int write_to_socket(PyObject *link, const struct frame *frame, struct span front,
                           struct span rest)
{
    PyObject *is_short = frame->buffer_bytes ? Py_False : Py_True;
    OWNED *chunk_type = PyObject_CallMethodOneArg(link, names.before_native_write, is_short);
    if (!chunk_type || chunk_type == Py_None)
        return chunk_type ? 0 : -1;
    struct flat_head head;
    size_t head_bytes = make_head(frame, &head);
    head.start.chunk_type = PyLong_AsLong(chunk_type);
    OWNED *chunk = PyBytes_FromStringAndSize(NULL, head_bytes + front.size + rest.size);
    if (!chunk)
        return -1;
    char *end = mempcpy(PyBytes_AS_STRING(chunk), &head, head_bytes);
    if (front.size)
        end = mempcpy(end, front.data, front.size);
    if (rest.size)
        memcpy(end, rest.data, rest.size);
    return send_chunk(link, chunk);
}

static int write_to_ring(SharedChannel *channel, const struct frame *frame, struct span front,
                         struct span rest, int64_t patience_ns)
{
    struct flat_head head;
    size_t head_bytes = make_head(frame, &head);
    struct rings *rings = &channel->rings;
    size_t total = head_bytes + front.size + rest.size;
    int64_t since_ns = 0;
    while (rings_room(rings, total) < total)
        if (total > rings->capacity || !keep_spinning(&since_ns, patience_ns))
            return 0;

    rings_put(rings, &head, head_bytes);
    if (front.size)
        rings_put(rings, front.data, front.size);
    for (size_t done = 0; done < rest.size; done += FRAME_PIECE_BYTES) {
        if (done)
            channel_publish(channel);
        size_t piece = Py_MIN(rest.size - done, FRAME_PIECE_BYTES);
        rings_put(rings, (const char *)rest.data + done, piece);
    }
    channel_publish(channel);
    return 1;
}

int link_write(PyObject *link, const struct frame *frame, struct span front, struct span rest,
               int64_t patience_ns)
{
    SharedChannel *channel;
    int outcome = get_idle_ring(link, &channel);
    if (outcome)
        return outcome < 0 ? -1 : write_to_ring(channel, frame, front, rest, patience_ns);
    bool has_ring = (PyObject *)channel != Py_None; /* which is busy or closed, in that case */
    if (has_ring || (outcome = IS_TRUE(link, is_idle)) <= 0)
        return outcome;
    return write_to_socket(link, frame, front, rest);
}

int link_prepare_to_read(PyObject *link)
{
    OWNED *ring = GET(link, ring);
    if (ring != Py_None)
        return ring ? 1 : -1;
    OWNED *outcome = PyObject_CallMethodNoArgs(link, names.before_native_read);
    return outcome ? 1 : -1;
}

int reader_open(struct reader *reader, PyObject *link, int64_t patience_ns)
{
    OWNED *bypass = GET(link, bypass); /* the link keeps it alive */
    if (!bypass)
        return -1;
    reader->link = link;
    reader->ring = NULL;
    reader->tls = NULL;
    reader->since_ns = 0;
    reader->patience_ns = patience_ns;
    if (Py_IS_TYPE(bypass, &SharedChannelType)) {
        reader->ring = (SharedChannel *)bypass;
        return channel_is_usable(reader->ring);
    }
    if (Py_IS_TYPE(bypass, &TlsChannelType)) {
        reader->tls = (TlsChannel *)bypass;
        reader->socket = reader->tls->socket;
        return tls_is_usable(reader->tls);
    }
    if (!PyLong_CheckExact(bypass))
        return 0;
    reader->socket = PyObject_AsFileDescriptor(bypass);
    return reader->socket < 0 ? -1 : 1;
}

static bool keep_waiting(struct reader *reader)
{
    return keep_spinning(&reader->since_ns, reader->patience_ns);
}

/* Wait for any bytes, and copy the first of them to `peeked`. */
static bool peek(struct reader *reader)
{
    if (reader->ring) {
        size_t available;
        while (!(available = rings_available(&reader->ring->rings)))
            if (!keep_waiting(reader))
                return false;
        reader->peeked_bytes = Py_MIN(available, LONGEST_HEAD_BYTES);
        rings_peek(&reader->ring->rings, 0, reader->peeked, reader->peeked_bytes);
        return true;
    }
    /* A loop of `recv` would hold the socket's lock, which delays the very bytes that it awaits. */
    struct pollfd watched = {reader->socket, POLLIN};
    while (poll(&watched, 1, 0) <= 0)
        if (!keep_waiting(reader))
            return false;
    ssize_t count = -1;
    if (watched.revents == POLLIN && reader->tls)
        count = tls_peek(reader->tls, reader->peeked, PEEK_BYTES);
    else if (watched.revents == POLLIN) /* an error is reported only once, and Python must see it */
        count = recv(reader->socket, reader->peeked, PEEK_BYTES, MSG_PEEK | MSG_DONTWAIT);
    reader->peeked_bytes = count;
    return count > 0;
}

bool reader_next(struct reader *reader, struct frame *frame)
{
    struct flat_head head;
    if (!peek(reader) || reader->peeked_bytes < sizeof head.start)
        return false;
    memcpy(&head, reader->peeked, sizeof head);
    if (head.start.kind < DIRECT || head.start.key)
        return false;
    *frame = (struct frame){head.start.kind - DIRECT, head.start.tag, head.start.context};
    if (head.start.chunk_type == SHORT) {
        frame->head_bytes = sizeof head.start;
        frame->body_bytes = head.start.length;
        return frame->body_bytes <= SHORT_BODY_BYTES;
    }
    if (head.start.chunk_type != DATA_LANE || reader->peeked_bytes < sizeof head)
        return false;
    frame->head_bytes = sizeof head;
    frame->body_bytes = head.body_bytes;
    frame->buffer_bytes = head.buffer_bytes;
    return !head.form && head.buffers == 1 && head.body_bytes <= SHORT_BODY_BYTES &&
           head.buffer_bytes && head.buffer_bytes <= UINT32_MAX &&
           head.start.length == FLAT_FIELDS_BYTES + head.body_bytes + head.buffer_bytes;
}

static bool copy_from_ring(struct reader *reader, size_t offset, size_t end, char *to)
{
    struct rings *rings = &reader->ring->rings;
    for (size_t done = offset; done < end;) {
        size_t available = rings_available(rings), reached = Py_MIN(available, end);
        if (reached > done) {
            rings_peek(rings, done, to + done - offset, reached - done);
            done = reached;
            reader->since_ns = 0;
        } else if (end > rings->capacity || !keep_waiting(reader)) {
            return false;
        }
    }
    return true;
}

static bool copy_from_socket(struct reader *reader, size_t offset, size_t end, char *to)
{
    int available;
    while (!ioctl(reader->socket, FIONREAD, &available) && (size_t)available < end)
        if (!keep_waiting(reader))
            return false;
    struct iovec parts[] = {{reader->peeked, offset}, {to, end - offset}};
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = 2};
    return recvmsg(reader->socket, &message, MSG_PEEK | MSG_DONTWAIT) == (ssize_t)end;
}

/* A frame that goes on in another record is left to Python. */
static bool copy_from_record(struct reader *reader, size_t offset, size_t end, char *to)
{
    char record[RECORD_BYTES];
    if (end > sizeof record || tls_peek(reader->tls, record, end) != (ssize_t)end)
        return false;
    memcpy(to, record + offset, end - offset);
    return true;
}

bool reader_copy(struct reader *reader, const struct frame *frame, size_t offset, char *to)
{
    size_t end = frame_bytes(frame);
    if (end <= reader->peeked_bytes) {
        if (end > offset)
            memcpy(to, reader->peeked + offset, end - offset);
        return true;
    }
    if (reader->tls)
        return copy_from_record(reader, offset, end, to);
    reader->since_ns = 0;
    return (reader->ring ? copy_from_ring : copy_from_socket)(reader, offset, end, to);
}

int reader_consume(struct reader *reader, const struct frame *frame)
{
    size_t size = frame_bytes(frame);
    if (reader->ring) {
        channel_consume(reader->ring, size);
        return 1;
    }
    /* TCP discards bytes that are read with MSG_TRUNC. All of these have been seen in the socket,
     * so the read takes them all or, after a reset, none. The next connection then brings them
     * again. */
    char record[RECORD_BYTES];
    ssize_t count = reader->tls ? tls_read(reader->tls, record, Py_MIN(size, sizeof record))
                                : recv(reader->socket, NULL, size, MSG_TRUNC | MSG_DONTWAIT);
    if (count <= 0)
        return 0;
    if ((size_t)count != size) {
        PyErr_SetString(PyExc_SystemError, "the socket gave up only part of a frame");
        return -1;
    }
    OWNED *stream = GET(reader->link, byte_stream);
    OWNED *before = stream ? GET(stream, received) : NULL;
    OWNED *after = before ? PyLong_FromLongLong(PyLong_AsLongLong(before) + size) : NULL;
    return !after || SET(stream, received, after) ? -1 : 1;
}
