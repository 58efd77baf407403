/* Turns Python's frames into short chunks on a ring, and back, as `short` and `Decoder.feed` do.
 *
 * Every small message that does not take MPI's fast path comes this way, whatever its API.
 */

#include "link.h"

/* Other links, and the program, get their turn after this many frames. */
#define MOST_FRAMES_A_READ 1024

/* Writing. */

/* Convert a new reference to a number. Returns false unless it is an int from 0 to `most`. */
static bool get_number(PyObject *reference, uint64_t most, uint64_t *number)
{
    OWNED *value = reference;
    if (!value || !PyLong_CheckExact(value))
        return false;
    *number = PyLong_AsSize_t(value);
    return !PyErr_Occurred() && *number <= most;
}

static bool fill_head(PyObject *frame, bool is_direct, struct short_head *head)
{
    uint64_t kind, first, second, third;
    bool is_valid = is_direct ? get_number(GET(frame, purpose), DIRECT - 1, &kind) &&
                                    get_number(GET(frame, tag), UINT32_MAX, &first) &&
                                    get_number(GET(frame, context), UINT64_MAX, &second) &&
                                    get_number(GET(frame, key), UINT64_MAX, &third)
                              : get_number(GET(frame, kind), DIRECT - 1, &kind) &&
                                    get_number(GET(frame, generation), UINT32_MAX, &first) &&
                                    get_number(GET(frame, phase), UINT64_MAX, &second) &&
                                    get_number(GET(frame, dest), UINT64_MAX, &third);
    if (is_valid)
        *head = (struct short_head){SHORT, 0, kind + is_direct * DIRECT, first, second, third};
    else
        PyErr_Clear(); /* Python will use the flat form, or say what is wrong */
    return is_valid;
}

PyObject *write_short(PyObject *module, PyObject *const *args, Py_ssize_t count)
{
    if (!has_arguments(count, 3))
        return NULL;
    PyObject *link = args[0], *frame = args[1], *direct_type = args[2];
    OWNED *body = GET(frame, body);
    int has_buffers = body ? IS_TRUE(frame, buffers) : -1;
    if (has_buffers < 0)
        return NULL;
    struct short_head head;
    if (has_buffers || !PyBytes_CheckExact(body) || PyBytes_GET_SIZE(body) > SHORT_BODY_BYTES ||
        !fill_head(frame, Py_IS_TYPE(frame, (PyTypeObject *)direct_type), &head))
        Py_RETURN_FALSE;
    head.length = PyBytes_GET_SIZE(body);
    SharedChannel *channel;
    int outcome = get_idle_ring(link, &channel);
    size_t total = sizeof head + head.length;
    if (outcome <= 0 || rings_room(&channel->rings, total) < total)
        return outcome < 0 ? NULL : Py_NewRef(Py_False);
    rings_put(&channel->rings, &head, sizeof head);
    rings_put(&channel->rings, PyBytes_AS_STRING(body), head.length);
    channel_publish(channel);
    Py_RETURN_TRUE;
}

/* Reading. */

static PyObject *new_frame(const struct short_head *head, PyObject *body, PyObject *const *types)
{
    bool is_direct = head->kind >= DIRECT;
    OWNED *kind = PyLong_FromLong(head->kind % DIRECT);
    OWNED *first = PyLong_FromUnsignedLong(head->tag);
    OWNED *second = PyLong_FromUnsignedLongLong(head->context);
    OWNED *third = PyLong_FromUnsignedLongLong(head->key);
    OWNED *buffers = PyTuple_New(0);
    OWNED *frame = kind && first && second && third ? new_object(types[is_direct]) : NULL;
    if (!frame || SET(frame, body, body) || SET(frame, buffers, buffers))
        return NULL;
    bool has_failed = is_direct ? SET(frame, purpose, kind) || SET(frame, tag, first) ||
                                      SET(frame, context, second) || SET(frame, key, third)
                                : SET(frame, kind, kind) || SET(frame, generation, first) ||
                                      SET(frame, phase, second) || SET(frame, dest, third);
    return has_failed ? NULL : Py_NewRef(frame);
}

/* Move the next frame to `events`, if it is short and has come whole. */
static int read_one(SharedChannel *channel, PyObject *peer, PyObject *events,
                    PyObject *const *types)
{
    struct short_head head;
    size_t available = rings_available(&channel->rings);
    if (available < sizeof head)
        return 0;
    rings_peek(&channel->rings, 0, &head, sizeof head);
    size_t total = sizeof head + head.length;
    if (head.chunk_type != SHORT || head.length > SHORT_BODY_BYTES || total > available)
        return 0;
    OWNED *body = PyBytes_FromStringAndSize(NULL, head.length);
    if (!body)
        return -1;
    rings_peek(&channel->rings, sizeof head, PyBytes_AS_STRING(body), head.length);
    channel_consume(channel, total); /* first, since making objects can run finalizers */
    OWNED *frame = new_frame(&head, body, types);
    OWNED *event = frame ? PyTuple_Pack(2, peer, frame) : NULL;
    OWNED *appended = event ? PyObject_CallMethodOneArg(events, names.append, event) : NULL;
    return appended ? 1 : -1;
}

PyObject *read_short(PyObject *module, PyObject *const *args, Py_ssize_t count)
{
    if (!has_arguments(count, 5))
        return NULL;
    int frames = 0, outcome = 1;
    while (outcome > 0 && frames < MOST_FRAMES_A_READ) {
        OWNED *ring = GET(args[0], bypass);
        if (!ring)
            return NULL;
        SharedChannel *channel = (SharedChannel *)ring;
        bool is_usable = Py_IS_TYPE(ring, &SharedChannelType) && channel_is_usable(channel);
        outcome = is_usable ? read_one(channel, args[1], args[2], args + 3) : 0;
        frames += outcome;
    }
    return outcome < 0 ? NULL : PyBool_FromLong(frames);
}
