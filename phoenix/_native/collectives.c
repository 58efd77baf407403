/* The fast path's small collectives. They follow schedules, which Python records from its own
 * algorithms (see _comm/blocking/schedule.py), so no algorithm is written here.
 *
 * A schedule may stop at any step, such as when another rank is late. What was sent and received is
 * then noted in `unfinished`, and Python runs the collective from its start with the help of that.
 * The program's input is not changed before the schedule has ended, so it is still there.
 */

#include "fast_path.h"
#include "reductions.h"

/* These are as in schedule.py. */
enum { SEND, RECEIVE, COMBINE };
enum { IN_BODY, IN_BUFFER, AS_FLOAT, AS_BYTES };
enum { SIGNATURE, CHECKSUMS, FORM, VALUE_BYTES, REDUCTION, STEPS, RESULT, SCHEDULE_FIELDS };
enum { ACTION, RANK, LEFT, RIGHT, ENVELOPE, STEP_FIELDS };
#define MOST_STEPS 64
#define MOST_ENVELOPE_BYTES 256
#define CHECKSUM_COUNT 33
/* A rank that has left the last collective to Python is late by a time that grows with the size. If
 * the others gave up on it, they would be late in turn, and all would stay in Python. */
#define PATIENCE_NS_PER_BYTE 2

/* In the scratch memory, each step's value comes after this much room for the rest of its frame. */
#define FRONT_BYTES 384
/* Marks the start of an envelope, which is a msgpack array of six items. */
#define ARRAY_OF_SIX 0x96

/* One run of a schedule. */
struct run {
    FastPath *fast;
    uint64_t context, number;
    long form;
    size_t value_bytes; /* of every value; for AS_BYTES, the most that one may have */
    struct span values[MOST_STEPS + 1]; /* the input, and then what each step has given */
    struct span frames[MOST_STEPS];     /* those that have been consumed */
    int sends, receives;
    char *output; /* the program's memory for the result, unless it overlaps the input; or NULL */
};

static long field(PyObject *tuple, int index)
{
    return PyLong_AsLong(PyTuple_GET_ITEM(tuple, index));
}

/* The parts of msgpack that vary between runs. Each returns the end of what it has written. */

static char *pack_big_endian(char *to, int marker, uint64_t number, int size)
{
    *to++ = marker;
    while (size--)
        *to++ = number >> 8 * size;
    return to;
}

static char *pack_integer(char *to, uint64_t number)
{
    return number < 0x80         ? pack_big_endian(to, number, 0, 0)
           : number <= UINT8_MAX  ? pack_big_endian(to, 0xcc, number, 1)
           : number <= UINT16_MAX ? pack_big_endian(to, 0xcd, number, 2)
           : number <= UINT32_MAX ? pack_big_endian(to, 0xce, number, 4)
                                  : pack_big_endian(to, 0xcf, number, 8);
}

static char *pack_length(char *to, size_t size)
{
    return size <= UINT8_MAX ? pack_big_endian(to, 0xc4, size, 1)
                             : pack_big_endian(to, 0xc5, size, 2);
}

/* Write all of a step's envelope that comes before the bytes of its value. */
static char *pack_envelope(const struct run *run, PyObject *step, char *to, size_t value_bytes)
{
    PyObject *fixed = PyTuple_GET_ITEM(step, ENVELOPE);
    *to++ = (char)ARRAY_OF_SIX;
    to = mempcpy(pack_integer(to, run->number), PyBytes_AS_STRING(fixed), PyBytes_GET_SIZE(fixed));
    return run->form == AS_BYTES ? pack_length(to, value_bytes) : to;
}

/* Convert a double to or from msgpack's byte order. */
static void swap_double(const void *from, void *to)
{
    uint64_t bits;
    memcpy(&bits, from, sizeof bits);
    bits = __builtin_bswap64(bits);
    memcpy(to, &bits, sizeof bits);
}

/* The steps. */

static int send_step(struct run *run, PyObject *step)
{
    char envelope[FRONT_BYTES], swapped[sizeof(double)];
    struct span value = run->values[field(step, LEFT)];
    struct span front = {envelope, pack_envelope(run, step, envelope, value.size) - envelope};
    if (run->form == AS_FLOAT) {
        swap_double(value.data, swapped);
        value.data = swapped;
    }
    struct frame frame = {COLLECTIVE, 0, run->context, .body_bytes = front.size};
    *(run->form == IN_BUFFER ? &frame.buffer_bytes : &frame.body_bytes) += value.size;
    int outcome = send_frame(run->fast, PyTuple_GET_ITEM(step, RANK), &frame, front, value);
    run->sends += outcome > 0;
    return outcome;
}

/* Take the next frame from the step's rank, if it is byte for byte the awaited one but for its
 * value. So the collective's number, signature and plan are all checked. */
static int receive_step(struct run *run, PyObject *step, char *room, struct span *value)
{
    struct reader reader;
    struct frame frame;
    PyObject *rank = PyTuple_GET_ITEM(step, RANK);
    int outcome = may_read(run->fast);
    if (outcome <= 0 || (outcome = open_reader(run->fast, rank, &reader)) <= 0)
        return outcome;
    reader.patience_ns += reader.patience_ns ? run->value_bytes * PATIENCE_NS_PER_BYTE : 0;
    if (!reader_next(&reader, &frame) || frame.purpose != COLLECTIVE ||
        frame.context != run->context)
        return 0;

    char envelope[FRONT_BYTES];
    size_t size = run->value_bytes, content_bytes = frame.body_bytes + frame.buffer_bytes;
    if (run->form == AS_BYTES) {
        size = content_bytes - (pack_envelope(run, step, envelope, 0) - envelope);
        size -= size > UINT8_MAX; /* its length then takes another byte */
    }
    size_t envelope_bytes = pack_envelope(run, step, envelope, size) - envelope;
    if (size > run->value_bytes || content_bytes != envelope_bytes + size ||
        frame.buffer_bytes != (run->form == IN_BUFFER ? size : 0))
        return 0;
    char *start = room - envelope_bytes - frame.head_bytes;
    if (!reader_copy(&reader, &frame, 0, start) ||
        memcmp(room - envelope_bytes, envelope, envelope_bytes))
        return 0;
    if ((outcome = accept_frame(run->fast, rank, &reader, &frame)) <= 0)
        return outcome;
    run->frames[run->receives++] = (struct span){start, frame_bytes(&frame)};
    *value = (struct span){room, size};
    if (run->form == AS_FLOAT) { /* the frame itself must stay as it came */
        swap_double(room, room + size);
        value->data = room + size;
    }
    return 1;
}

static int run_steps(struct run *run, PyObject *schedule)
{
    FastPath *fast = run->fast;
    PyObject *steps = PyTuple_GET_ITEM(schedule, STEPS);
    size_t stride = FRONT_BYTES + _Py_SIZE_ROUND_UP(run->value_bytes + sizeof(double), 64);
    if (fast->scratch_bytes < stride * PyTuple_GET_SIZE(steps)) {
        char *larger = PyMem_Realloc(fast->scratch, stride * PyTuple_GET_SIZE(steps));
        if (!larger)
            return 0;
        fast->scratch = larger;
        fast->scratch_bytes = stride * PyTuple_GET_SIZE(steps);
    }
    int outcome = 1;
    for (Py_ssize_t index = 0; index < PyTuple_GET_SIZE(steps) && outcome > 0; index++) {
        PyObject *step = PyTuple_GET_ITEM(steps, index);
        char *room = fast->scratch + index * stride + FRONT_BYTES;
        struct span *value = &run->values[index + 1];
        switch (field(step, ACTION)) {
        case SEND:
            outcome = send_step(run, step);
            break;
        case RECEIVE:
            outcome = receive_step(run, step, room, value);
            break;
        default:
            if (run->output && index + 1 == PyTuple_GET_SIZE(steps))
                room = run->output; /* which saves a copy */
            *value = (struct span){room, run->value_bytes};
            outcome = reduction_at(field(schedule, REDUCTION))(run->values[field(step, LEFT)].data,
                                                               run->values[field(step, RIGHT)].data,
                                                               room, value->size);
        }
    }
    return outcome;
}

/* The bookkeeping around the steps. */

/* Leave Python what it needs to finish the collective. */
static int note_unfinished(const struct run *run, PyObject *id)
{
    OWNED *frames = PyList_New(run->receives);
    for (int index = 0; frames && index < run->receives; index++) {
        struct span bytes = run->frames[index];
        PyObject *frame = PyBytes_FromStringAndSize(bytes.data, bytes.size);
        if (!frame)
            return -1;
        PyList_SET_ITEM(frames, index, frame);
    }
    OWNED *progress = frames ? Py_BuildValue("iO", run->sends, frames) : NULL;
    return !progress || PyDict_SetItem(run->fast->unfinished, id, progress) < 0 ? -1 : 0;
}

/* As `crc32(signature, number)`. */
static uint32_t checksum_of(PyObject *schedule, uint32_t number)
{
    uint32_t checksums[CHECKSUM_COUNT];
    memcpy(checksums, PyBytes_AS_STRING(PyTuple_GET_ITEM(schedule, CHECKSUMS)), sizeof checksums);
    uint32_t checksum = checksums[0];
    for (; number; number &= number - 1)
        checksum ^= checksums[1 + __builtin_ctz(number)];
    return checksum;
}

/* Enter the collective in the `CollectiveLog`, as making and signing a `Channel` does. */
static int note_finished(FastPath *self, PyObject *log, PyObject *number, PyObject *schedule)
{
    long long count = PyLong_AsLongLong(number);
    OWNED *checksum = PyLong_FromUnsignedLong(checksum_of(schedule, count));
    OWNED *old_digest = checksum ? GET(log, digest) : NULL;
    OWNED *digest = old_digest ? PyNumber_Add(old_digest, checksum) : NULL;
    if (!digest || SET(log, digest, digest))
        return -1;
    OWNED *next = PyLong_FromLongLong(count + 1);
    OWNED *forgotten = PyLong_FromLongLong(count - PyLong_AsLong(self->remembered_collectives));
    OWNED *recent = next && forgotten ? GET(log, recent) : NULL;
    if (!recent || SET(log, count, next) ||
        PyObject_SetItem(recent, number, PyTuple_GET_ITEM(schedule, SIGNATURE)))
        return -1;
    if (PyObject_DelItem(recent, forgotten) < 0)
        PyErr_Clear(); /* the log is still short */
    return 1;
}

/* Whether every rank that the schedule receives from has a link that can be read here. */
static int can_read_all(FastPath *self, PyObject *steps)
{
    int outcome = may_read(self);
    for (Py_ssize_t index = 0; index < PyTuple_GET_SIZE(steps) && outcome > 0; index++) {
        PyObject *step = PyTuple_GET_ITEM(steps, index);
        if (field(step, ACTION) == RECEIVE)
            outcome = can_read(self, PyTuple_GET_ITEM(step, RANK));
    }
    return outcome;
}

static bool overlap(struct span one, struct span other)
{
    uintptr_t first = (uintptr_t)one.data, second = (uintptr_t)other.data;
    return first < second + other.size && second < first + one.size;
}

/* Run the schedule as the context's next collective. The result is valid until `leave`, and may
 * have at most `room` bytes. It may be in `output`, if that is given. */
static int run_schedule(FastPath *self, PyObject *context, PyObject *schedule, struct span input,
                        char *output, size_t room, struct span *result)
{
    OWNED *id = GET(context, id);
    OWNED *log = id ? GET(context, collectives) : NULL;
    OWNED *number = log ? GET(log, count) : NULL;
    OWNED *early = number ? GET(log, early) : NULL;
    int has_early = early ? PySequence_Contains(early, number) : -1;
    if (has_early)
        return Py_MIN(has_early, 0);
    if (PyDict_GET_SIZE(self->unraised) ||
        (PyDict_GET_SIZE(self->failed) && PyDict_Contains(self->failed, id)))
        return 0;
    int outcome = can_read_all(self, PyTuple_GET_ITEM(schedule, STEPS));
    if (outcome <= 0)
        return outcome;

    struct run run;
    run.fast = self;
    run.context = PyLong_AsUnsignedLongLongMask(id);
    run.number = PyLong_AsUnsignedLongLongMask(number);
    run.form = field(schedule, FORM);
    run.value_bytes = Py_MIN((size_t)field(schedule, VALUE_BYTES), room);
    run.values[0] = input;
    run.sends = run.receives = 0;
    run.output = output && !overlap(input, (struct span){output, room}) ? output : NULL;
    if (input.size > run.value_bytes)
        return 0;
    if ((outcome = run_steps(&run, schedule)) > 0) {
        *result = run.values[field(schedule, RESULT)];
        return note_finished(self, log, number, schedule);
    }
    if (!run.sends && !run.receives)
        return outcome;
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    int noted = note_unfinished(&run, id);
    if (type)
        PyErr_Restore(type, error, traceback);
    return Py_MIN(outcome, noted);
}

/* Check a new schedule as far as is needed for following it to stay within memory. */
static bool is_sound(PyObject *schedule)
{
    if (!PyTuple_Check(schedule) || PyTuple_GET_SIZE(schedule) != SCHEDULE_FIELDS)
        return false;
    PyObject *steps = PyTuple_GET_ITEM(schedule, STEPS);
    PyObject *checksums = PyTuple_GET_ITEM(schedule, CHECKSUMS);
    if (!PyTuple_Check(steps) || PyTuple_GET_SIZE(steps) > MOST_STEPS ||
        !PyBytes_Check(checksums) || PyBytes_GET_SIZE(checksums) != CHECKSUM_COUNT * 4)
        return false;
    for (Py_ssize_t index = 0; index < PyTuple_GET_SIZE(steps); index++) {
        PyObject *step = PyTuple_GET_ITEM(steps, index);
        if (!PyTuple_Check(step) || PyTuple_GET_SIZE(step) != STEP_FIELDS ||
            !PyBytes_Check(PyTuple_GET_ITEM(step, ENVELOPE)) ||
            PyBytes_GET_SIZE(PyTuple_GET_ITEM(step, ENVELOPE)) > MOST_ENVELOPE_BYTES ||
            (size_t)field(step, LEFT) > (size_t)index ||
            (size_t)field(step, RIGHT) > (size_t)index ||
            (field(step, ACTION) == COMBINE && !reduction_at(field(schedule, REDUCTION))))
            return false;
    }
    return (size_t)field(schedule, RESULT) <= (size_t)PyTuple_GET_SIZE(steps);
}

static bool are_same(const struct call *a, const struct call *b)
{
    return a->name == b->name && a->context == b->context && a->op == b->op &&
           a->datatype == b->datatype && a->size_or_root == b->size_or_root;
}

/* Return a new reference to the call's schedule, or to something false if it has none. */
static PyObject *schedule_for(FastPath *self, PyObject *context, struct call *call)
{
    if (get_context_id(context, &call->context) < 0)
        return NULL;
    for (int index = 0; index < REMEMBERED_SCHEDULES; index++)
        if (are_same(&self->remembered[index].call, call))
            return Py_NewRef(PyTuple_GET_ITEM(self->remembered[index].answer, 0));
    OWNED *schedule = PyObject_CallFunction(self->plan, "OOOOn", context, call->name, call->op,
                                            call->datatype, call->size_or_root);
    if (!schedule || schedule == Py_None) /* it will have one later */
        return Py_XNewRef(schedule);
    if (schedule != Py_False && !is_sound(schedule))
        return PyErr_Format(PyExc_SystemError, "a schedule is malformed");
    PyObject *answer = PyTuple_Pack(3, schedule, call->op, call->datatype);
    if (!answer)
        return NULL;
    unsigned index = self->next_to_forget++ % REMEMBERED_SCHEDULES;
    self->remembered[index].call = *call;
    Py_XSETREF(self->remembered[index].answer, answer);
    return Py_NewRef(schedule);
}

static int enter_with_schedule(FastPath *self, PyObject *context, struct call *call,
                               PyObject **schedule)
{
    if (!(*schedule = schedule_for(self, context, call)))
        return -1;
    return PyTuple_Check(*schedule) ? enter(self) : 0;
}

/* Run a collective whose result, if `output` is given, goes there. */
static int run_into(FastPath *self, PyObject *context, struct call *call, struct span input,
                    void *output, size_t room)
{
    OWNED *schedule = NULL;
    struct span result;
    int outcome = enter_with_schedule(self, context, call, &schedule);
    if (outcome <= 0)
        return outcome;
    outcome = run_schedule(self, context, schedule, input, output, room, &result);
    if (outcome > 0 && output && result.size && result.data != output)
        memmove(output, result.data, result.size);
    return leave(self, outcome);
}

/* The methods. */

PyObject *fast_barrier(FastPath *self, PyObject *const *args, Py_ssize_t count)
{
    if (!has_arguments(count, 1))
        return NULL;
    struct call call = {0, names.Barrier, Py_None, Py_None};
    return outcome_to_bool(run_into(self, args[0], &call, (struct span){0}, NULL, 0));
}

/* Get a new reference to the state of an `Op`. Declines for anything that has none. */
static int get_op(PyObject *op, PyObject **state)
{
    if ((*state = GET(op, _state)))
        return 1;
    PyErr_Clear();
    return 0;
}

PyObject *fast_allreduce(FastPath *self, PyObject *const *args, Py_ssize_t count)
{
    if (!has_arguments(count, 4))
        return NULL;
    OWNED *op = NULL;
    OWNED *datatype = NULL;
    OWNED *sent_datatype = NULL;
    Py_buffer output, input;
    int outcome = get_op(args[3], &op);
    if (!outcome || (outcome = get_buffer(self, args[2], PyBUF_WRITABLE, &output, &datatype)) <= 0)
        return outcome_to_bool(outcome);
    PyObject *sent = args[1] == self->in_place ? args[2] : args[1];
    if ((outcome = get_buffer(self, sent, PyBUF_SIMPLE, &input, &sent_datatype)) > 0) {
        outcome = sent_datatype == datatype && input.len == output.len;
        if (outcome) {
            struct call call = {0, names.Allreduce, op, datatype, input.len};
            struct span value = {input.buf, input.len};
            outcome = run_into(self, args[0], &call, value, output.buf, output.len);
        }
        PyBuffer_Release(&input);
    }
    PyBuffer_Release(&output);
    return outcome_to_bool(outcome);
}

PyObject *fast_allreduce_float(FastPath *self, PyObject *const *args, Py_ssize_t count)
{
    if (!has_arguments(count, 3))
        return NULL;
    OWNED *op = NULL;
    if (!PyFloat_CheckExact(args[1]) || !get_op(args[2], &op))
        Py_RETURN_NONE;
    double mine = PyFloat_AS_DOUBLE(args[1]), total;
    struct call call = {0, names.allreduce, op, Py_None};
    struct span value = {&mine, sizeof mine};
    int outcome = run_into(self, args[0], &call, value, &total, sizeof total);
    return outcome < 0 ? NULL : outcome ? PyFloat_FromDouble(total) : Py_NewRef(Py_None);
}

/* A root that is too large becomes -1, for which there is no schedule. */
static long root_of(PyObject *root)
{
    int overflows;
    return PyLong_CheckExact(root) ? PyLong_AsLongAndOverflow(root, &overflows) : -1;
}

PyObject *fast_bcast(FastPath *self, PyObject *const *args, Py_ssize_t count)
{
    if (!has_arguments(count, 3))
        return NULL;
    OWNED *rank = GET(args[0], rank);
    if (!rank)
        return NULL;
    bool is_root = root_of(rank) == root_of(args[2]);
    Py_buffer view;
    int outcome = get_buffer(self, args[1], is_root ? PyBUF_SIMPLE : PyBUF_WRITABLE, &view, NULL);
    if (outcome > 0) {
        struct call call = {0, names.Bcast, Py_None, Py_None, root_of(args[2])};
        struct span value = {view.buf, is_root ? view.len : 0};
        outcome = run_into(self, args[0], &call, value, is_root ? NULL : view.buf, view.len);
        PyBuffer_Release(&view);
    }
    return outcome_to_bool(outcome);
}

PyObject *fast_bcast_bytes(FastPath *self, PyObject *const *args, Py_ssize_t count)
{
    if (!has_arguments(count, 3))
        return NULL;
    struct span value = {0}, result;
    if (PyBytes_CheckExact(args[1]))
        value = (struct span){PyBytes_AS_STRING(args[1]), PyBytes_GET_SIZE(args[1])};
    else if (args[1] != Py_None)
        Py_RETURN_NONE;
    OWNED *schedule = NULL;
    OWNED *data = NULL;
    struct call call = {0, names.bcast, Py_None, Py_None, root_of(args[2])};
    int outcome = enter_with_schedule(self, args[0], &call, &schedule);
    if (outcome > 0) {
        outcome = run_schedule(self, args[0], schedule, value, NULL, SIZE_MAX, &result);
        if (outcome > 0 && !(data = PyBytes_FromStringAndSize(result.data, result.size)))
            outcome = -1;
        outcome = leave(self, outcome);
    }
    return outcome < 0 ? NULL : Py_NewRef(outcome ? data : Py_None);
}
