/* The fast path's non-blocking sends and receives, and its waits for them.
 *
 * The objects are Python's own: a `Request` has a `_RequestState`, whose operation is an
 * `MpiReceive` or `DONE`. So Python can go on with any request at any point.
 */

#include "point_to_point.h"

/* Python indexes the posted receives when a search is long, so the searches here give up after this
 * many: those that compare sources and tags, and those that only compare addresses. */
enum { LONG_MATCH = 256, LONG_LOOKUP = 4096 };

/* Starting. */

/* As `Request._of`. */
static PyObject *new_request(FastPath *self, PyObject *operation)
{
    OWNED *state = new_object(self->state_type);
    OWNED *request = state ? new_object(self->request_type) : NULL;
    if (!request || SET(state, operation, operation) || SET(state, begin, Py_None) ||
        SET(request, _state, state))
        return NULL;
    return Py_NewRef(request);
}

PyObject *fast_start_send(FastPath *self, PyObject *const *args, Py_ssize_t count)
{
    int outcome = has_arguments(count, 4) ? send_eagerly(self, args) : -1;
    return outcome < 0 ? NULL : outcome ? new_request(self, self->done) : Py_NewRef(Py_None);
}

/* Get a new reference to a writable memoryview of a buffer argument's bytes. */
static int get_bytes(FastPath *self, PyObject *spec, PyObject **bytes)
{
    OWNED *exporter = NULL;
    int outcome = get_exporter(self, spec, &exporter, NULL);
    if (outcome <= 0)
        return outcome;
    OWNED *memory = PyMemoryView_FromObject(exporter);
    if (!memory)
        return decline_on_error(-1);
    const Py_buffer *view = PyMemoryView_GET_BUFFER(memory);
    if (view->readonly || !view->len || !PyBuffer_IsContiguous(view, 'C'))
        return 0;
    return (*bytes = PyObject_CallMethodOneArg(memory, names.cast, names.B)) ? 1 : -1;
}

/* As `Matcher.post`, for a receive that has no unexpected message to look at. Declines if the
 * posted receives are in an index. */
static int post(PyObject *context, PyObject *source, PyObject *receive)
{
    OWNED *matcher = GET(context, matcher);
    OWNED *unexpected = matcher ? GET(matcher, _unexpected) : NULL;
    OWNED *posted = unexpected ? GET(matcher, posted) : NULL;
    int has_unexpected = posted ? PySequence_Contains(unexpected, source) : -1;
    if (has_unexpected)
        return Py_MIN(has_unexpected, 0);
    if (!PyList_CheckExact(posted))
        return 0;
    return PyList_Append(posted, receive) < 0 ? -1 : 1;
}

PyObject *fast_start_receive(FastPath *self, PyObject *const *args, Py_ssize_t count)
{
    struct address from;
    OWNED *bytes = NULL;
    int outcome = has_arguments(count, 4) ? get_address(args[0], args[2], args[3], ANY_TAG, &from)
                                          : -1;
    if (outcome <= 0 || (outcome = get_bytes(self, args[1], &bytes)) <= 0)
        return outcome ? NULL : Py_NewRef(Py_None);
    OWNED *room = PyLong_FromSsize_t(PyMemoryView_GET_BUFFER(bytes)->len);
    OWNED *zero = PyLong_FromLong(0);
    OWNED *receive = room ? new_object(self->receive_type) : NULL;
    if (!receive || SET(receive, context, args[0]) || SET(receive, source, from.rank) ||
        SET(receive, tag, from.tag == ANY_TAG ? self->wildcard : args[3]) ||
        SET(receive, buffer, bytes) || SET(receive, room, room) ||
        SET(receive, size, zero) || SET(receive, done, Py_False))
        return NULL;
    OWNED *request = new_request(self, receive);
    if ((outcome = request ? enter(self) : -1) > 0)
        outcome = leave(self, post(args[0], from.rank, receive));
    return outcome < 0 ? NULL : Py_NewRef(outcome ? request : Py_None);
}

/* Matching posted receives. */

/* Whether a receive's source or tag is `value` or the wildcard. Takes the reference to it. */
static int accepts(FastPath *self, PyObject *reference, PyObject *value)
{
    OWNED *pattern = reference;
    if (!pattern)
        return -1;
    return pattern == self->wildcard ? 1 : PyObject_RichCompareBool(pattern, value, Py_EQ);
}

/* Find the first receive that a message matches, as `Matcher.arrive` does, unless it is far in. */
static int find_receive(FastPath *self, PyObject *posted, PyObject *source, PyObject *tag,
                        Py_ssize_t *index)
{
    for (*index = 0; *index < Py_MIN(PyList_GET_SIZE(posted), LONG_MATCH); ++*index) {
        PyObject *receive = PyList_GET_ITEM(posted, *index);
        int matches = accepts(self, GET(receive, source), source);
        if (matches > 0)
            matches = accepts(self, GET(receive, tag), tag);
        if (matches)
            return matches;
    }
    return 0;
}

/* Give the next message from `source` to the posted receive that it matches. */
static int match_next(FastPath *self, PyObject *posted, PyObject *source, uint64_t context)
{
    struct reader reader;
    struct frame frame;
    Py_ssize_t index;
    int outcome = next_message(self, source, context, &reader, &frame);
    if (outcome <= 0)
        return outcome;
    OWNED *tag = PyLong_FromUnsignedLong(frame.tag);
    OWNED *size = PyLong_FromSize_t(message_bytes(&frame));
    if ((outcome = tag && size ? find_receive(self, posted, source, tag, &index) : -1) <= 0)
        return outcome;
    OWNED *receive = Py_NewRef(PyList_GET_ITEM(posted, index));
    if (!Py_IS_TYPE(receive, (PyTypeObject *)self->receive_type))
        return 0;
    /* A copy may be given up half way. If another rank's shorter message then got this receive,
     * the rest of its buffer would have been overwritten. */
    OWNED *wanted = GET(receive, source);
    if (!wanted || wanted == self->wildcard)
        return wanted ? 0 : -1;
    OWNED *buffer = GET(receive, buffer);
    if (!buffer || !PyMemoryView_Check(buffer))
        return buffer ? 0 : -1;
    Py_buffer view;
    if (PyObject_GetBuffer(buffer, &view, PyBUF_WRITABLE) < 0)
        return -1;
    outcome = take_message(self, source, &reader, &frame, view.buf, view.len);
    PyBuffer_Release(&view);
    if (outcome <= 0)
        return outcome;
    bool has_failed = PySequence_DelItem(posted, index) ||
                      SET(receive, source, source) ||
                      SET(receive, tag, tag) ||
                      SET(receive, size, size) ||
                      SET(receive, done, Py_True);
    return has_failed ? -1 : 1;
}

static bool is_near_front(PyObject *posted, PyObject *receive)
{
    for (Py_ssize_t index = 0; index < Py_MIN(PyList_GET_SIZE(posted), LONG_LOOKUP); index++)
        if (PyList_GET_ITEM(posted, index) == receive)
            return true;
    return false;
}

static int match_until_done(FastPath *self, PyObject *receive)
{
    uint64_t id;
    OWNED *source = GET(receive, source);
    OWNED *context = source ? GET(receive, context) : NULL;
    OWNED *matcher = context ? GET(context, matcher) : NULL;
    OWNED *posted = matcher ? GET(matcher, posted) : NULL;
    if (!posted || get_context_id(context, &id) < 0)
        return -1;
    if (!PyLong_CheckExact(source) || !PyList_CheckExact(posted))
        return 0;
    for (;;) {
        int outcome = IS_TRUE(receive, done);
        if (outcome)
            return outcome;
        /* A receive that has matched an offer is no longer posted, and waits for a large write. */
        if ((outcome = is_near_front(posted, receive)) <= 0 ||
            (outcome = may_read(self)) <= 0 ||
            (outcome = match_next(self, posted, source, id)) <= 0)
            return outcome;
    }
}

PyObject *fast_complete(FastPath *self, PyObject *const *args, Py_ssize_t count)
{
    if (!has_arguments(count, 1))
        return NULL;
    int outcome = Py_IS_TYPE(args[0], (PyTypeObject *)self->receive_type) ? enter(self) : 0;
    return outcome_to_bool(outcome <= 0 ? outcome : leave(self, match_until_done(self, args[0])));
}

/* Waiting. */

/* Declines unless the operation ends with neither a value nor an error. */
static int wait_for(FastPath *self, PyObject *operation)
{
    if (operation == self->done || operation == Py_None)
        return 1;
    int outcome = Py_IS_TYPE(operation, (PyTypeObject *)self->receive_type);
    if (!outcome || (outcome = match_until_done(self, operation)) <= 0)
        return outcome;
    OWNED *buffer = GET(operation, buffer);
    OWNED *size = buffer ? GET(operation, size) : NULL;
    if (!size)
        return -1;
    return PyMemoryView_Check(buffer) &&
           PyLong_AsSsize_t(size) <= PyMemoryView_GET_BUFFER(buffer)->len;
}

static int wait_for_request(FastPath *self, PyObject *request)
{
    if (!PyObject_TypeCheck(request, (PyTypeObject *)self->request_type))
        return 0;
    OWNED *state = GET(request, _state);
    if (!state || state == Py_None)
        return state ? 1 : -1;
    OWNED *operation = GET(state, operation);
    return operation ? wait_for(self, operation) : -1;
}

/* As `Request._collect`: a persistent request becomes inactive, and any other becomes null. */
static int collect(PyObject *request)
{
    OWNED *state = GET(request, _state);
    if (!state || state == Py_None)
        return state ? 1 : -1;
    OWNED *begin = GET(state, begin);
    if (!begin)
        return -1;
    int error = begin == Py_None ? SET(request, _state, Py_None) : SET(state, operation, Py_None);
    return error ? -1 : 1;
}

PyObject *fast_wait_all(FastPath *self, PyObject *const *args, Py_ssize_t count)
{
    if (!has_arguments(count, 1))
        return NULL;
    if (!PyList_CheckExact(args[0]) && !PyTuple_CheckExact(args[0]))
        Py_RETURN_FALSE;
    OWNED *requests = PySequence_Tuple(args[0]);
    int outcome = requests ? enter(self) : -1;
    if (outcome <= 0)
        return outcome_to_bool(outcome);
    for (Py_ssize_t index = 0; index < PyTuple_GET_SIZE(requests) && outcome > 0; index++)
        outcome = wait_for_request(self, PyTuple_GET_ITEM(requests, index));
    outcome = leave(self, outcome);
    for (Py_ssize_t index = 0; index < PyTuple_GET_SIZE(requests) && outcome > 0; index++)
        outcome = collect(PyTuple_GET_ITEM(requests, index));
    return outcome_to_bool(outcome);
}
