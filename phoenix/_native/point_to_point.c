#include "point_to_point.h"

int get_address(PyObject *context, PyObject *rank, PyObject *tag, long least_tag,
                struct address *address)
{
    if (!PyLong_CheckExact(rank) || !PyLong_CheckExact(tag))
        return 0;
    OWNED *members = GET(context, members);
    if (!members)
        return -1;
    int rank_overflows, tag_overflows;
    long index = PyLong_AsLongAndOverflow(rank, &rank_overflows);
    address->tag = PyLong_AsLongAndOverflow(tag, &tag_overflows);
    if (!PyTuple_CheckExact(members) || index < 0 || index >= PyTuple_GET_SIZE(members) ||
        tag_overflows || address->tag < least_tag || address->tag > INT32_MAX)
        return 0;
    address->rank = PyTuple_GET_ITEM(members, index);
    return get_context_id(context, &address->context);
}

/* An argument's memory, with where it goes to or comes from. */
struct message {
    struct address address;
    Py_buffer view;
};

static void release_message(struct message *message) { PyBuffer_Release(&message->view); }
#define MESSAGE(name) __attribute__((cleanup(release_message))) struct message name = {0}

/* `args` are the buffer, the rank and the tag, in both of these. */

static int get_outgoing(FastPath *self, PyObject *context, PyObject *const *args,
                        struct message *to)
{
    int outcome = get_address(context, args[1], args[2], 0, &to->address);
    if (outcome <= 0 || (outcome = get_buffer(self, args[0], PyBUF_SIMPLE, &to->view, NULL)) <= 0)
        return outcome;
    return to->view.len <= PyLong_AsSsize_t(self->eager_bytes);
}

static int get_incoming(FastPath *self, PyObject *context, PyObject *const *args,
                        struct message *from)
{
    int outcome = get_address(context, args[1], args[2], ANY_TAG, &from->address);
    return outcome <= 0 ? outcome : get_buffer(self, args[0], PyBUF_WRITABLE, &from->view, NULL);
}

/* Sends. */

static int send_message(FastPath *self, const struct message *message)
{
    struct span data = {message->view.buf, message->view.len};
    struct frame frame = {EAGER, message->address.tag, message->address.context};
    *(data.size <= SHORT_BODY_BYTES ? &frame.body_bytes : &frame.buffer_bytes) = data.size;
    return send_frame(self, message->address.rank, &frame, (struct span){0}, data);
}

int send_eagerly(FastPath *self, PyObject *const *args)
{
    MESSAGE(outgoing);
    int outcome = get_outgoing(self, args[0], args + 1, &outgoing);
    if (outcome <= 0 || (outcome = enter(self)) <= 0)
        return outcome;
    return leave(self, send_message(self, &outgoing));
}

PyObject *fast_send(FastPath *self, PyObject *const *args, Py_ssize_t count)
{
    return has_arguments(count, 4) ? outcome_to_bool(send_eagerly(self, args)) : NULL;
}

/* Blocking receives, which need no request. */

int next_message(FastPath *self, PyObject *rank, uint64_t context, struct reader *reader,
                 struct frame *frame)
{
    int outcome = open_reader(self, rank, reader);
    if (outcome <= 0)
        return outcome;
    return reader_next(reader, frame) && frame->purpose == EAGER && frame->context == context &&
           !(frame->body_bytes && frame->buffer_bytes);
}

int take_message(FastPath *self, PyObject *rank, struct reader *reader, const struct frame *frame,
                 char *to, size_t room)
{
    if (message_bytes(frame) > room || !reader_copy(reader, frame, frame->head_bytes, to))
        return 0;
    return accept_frame(self, rank, reader, frame);
}

/* Wait for the message that a receive would get if it were posted now. That is the next frame from
 * its source only if no receive is ahead of it, and no earlier message from there is unmatched. */
static int next_match(FastPath *self, PyObject *context, const struct address *from,
                      struct reader *reader, struct frame *frame)
{
    int outcome = may_read(self);
    if (outcome <= 0)
        return outcome;
    OWNED *matcher = GET(context, matcher);
    OWNED *unexpected = matcher ? GET(matcher, _unexpected) : NULL;
    int is_behind = unexpected ? IS_TRUE(matcher, posted) : -1;
    is_behind = is_behind ? is_behind : PySequence_Contains(unexpected, from->rank);
    if (is_behind)
        return Py_MIN(is_behind, 0);
    outcome = next_message(self, from->rank, from->context, reader, frame);
    return outcome <= 0 ? outcome : from->tag == ANY_TAG || from->tag == frame->tag;
}

static int receive_message(FastPath *self, PyObject *context, const struct message *message)
{
    struct reader reader;
    struct frame frame;
    int outcome = next_match(self, context, &message->address, &reader, &frame);
    if (outcome <= 0)
        return outcome;
    const Py_buffer *view = &message->view;
    return take_message(self, message->address.rank, &reader, &frame, view->buf, view->len);
}

PyObject *fast_receive(FastPath *self, PyObject *const *args, Py_ssize_t count)
{
    MESSAGE(incoming);
    int outcome = has_arguments(count, 4) ? get_incoming(self, args[0], args + 1, &incoming) : -1;
    if (outcome > 0 && (outcome = enter(self)) > 0)
        outcome = leave(self, receive_message(self, args[0], &incoming));
    return outcome_to_bool(outcome);
}

PyObject *fast_exchange(FastPath *self, PyObject *const *args, Py_ssize_t count)
{
    MESSAGE(outgoing);
    MESSAGE(incoming);
    int halves = 0;
    int outcome = has_arguments(count, 7) ? get_outgoing(self, args[0], args + 1, &outgoing) : -1;
    if (outcome > 0 && (outcome = get_incoming(self, args[0], args + 4, &incoming)) > 0 &&
        (outcome = enter(self)) > 0) {
        if ((outcome = send_message(self, &outgoing)) > 0) {
            outcome = receive_message(self, args[0], &incoming);
            halves = outcome > 0 ? 2 : 1;
        }
        outcome = leave(self, outcome);
    }
    return outcome < 0 ? NULL : PyLong_FromLong(halves);
}

PyObject *fast_receive_bytes(FastPath *self, PyObject *const *args, Py_ssize_t count)
{
    if (!has_arguments(count, 3))
        return NULL;
    struct address from;
    OWNED *message = NULL;
    int outcome = get_address(args[0], args[1], args[2], ANY_TAG, &from);
    if (outcome > 0 && (outcome = enter(self)) > 0) {
        struct reader reader;
        struct frame frame;
        if ((outcome = next_match(self, args[0], &from, &reader, &frame)) > 0) {
            Py_ssize_t size = message_bytes(&frame);
            if (size > PyLong_AsSsize_t(self->eager_bytes))
                outcome = 0;
            else if (!(message = PyBytes_FromStringAndSize(NULL, size)))
                outcome = -1;
            else
                outcome = take_message(self, from.rank, &reader, &frame,
                                       PyBytes_AS_STRING(message), size);
        }
        outcome = leave(self, outcome);
    }
    return outcome < 0 ? NULL : Py_NewRef(outcome ? message : Py_None);
}
