/* `FastPath`: the commonest MPI calls, done without Python when nothing else is going on.
 *
 * The state stays in Python's objects. A call here checks that the case is simple, and then has the
 * same effect on those objects and on the wire as the Python code would. In any other case,
 * including every error, it declines, and its caller goes on to the Python code.
 *
 * The functions that return an int give 1 for success, 0 to decline, or -1 with an exception set.
 */

#pragma once

#include "link.h"
#include "lock.h"

/* The purposes of frames, as in _comm/blocking/purposes.py. */
enum { EAGER = 0, COLLECTIVE = 5 };

/* The fields of `FastPathParts`, which explains them, by the type that each must have. */
#define PARTS(X) \
    X(lock, Lock) X(transport_lock, Lock) X(links, Dict) X(events, Any) X(peers, List) \
    X(sent, Dict) X(received, Dict) X(sleepers, Dict) X(meter, Any) X(poll, Any) \
    X(send_frame, Any) X(failed, Dict) X(unraised, Dict) X(unfinished, Dict) X(plan, Any) \
    X(array_type, Type) X(datatypes, Dict) X(contiguous_bytes, Any) X(receive_type, Type) \
    X(wildcard, Any) X(in_place, Any) X(patience_ns, Long) X(eager_bytes, Long) \
    X(remembered_collectives, Long) X(request_type, Type) X(state_type, Type) X(done, Any) \
    X(note_attention, Any)

/* A collective, with the arguments that decide its schedule. Those that it lacks are None or 0. */
struct call {
    uint64_t context;
    PyObject *name, *op, *datatype;
    Py_ssize_t size_or_root;
};

#define REMEMBERED_SCHEDULES 16

typedef struct {
    PyObject_HEAD
#define DECLARE(part, type) PyObject *part;
    PARTS(DECLARE)
#undef DECLARE
    int64_t patience, attend_at_ns, poll_at_ns;
    int64_t resting_since_ns; /* 0 unless this call reads, and the meter is on */
    PyObject *last_ring;      /* that a frame was taken from since the last poll, or NULL */
    size_t taken_bytes;       /* from that ring, in that time */
    struct {
        struct call call;
        PyObject *answer; /* what `plan` gave; it also keeps the call's objects alive */
    } remembered[REMEMBERED_SCHEDULES];
    unsigned next_to_forget;
    char *scratch; /* for the values of a collective */
    size_t scratch_bytes;
} FastPath;

extern PyTypeObject FastPathType;

/* Take the driver's lock and the transport's. Declines inside another call of MPI. */
int enter(FastPath *self);
/* Release the locks. Returns `outcome`, or -1 if that fails. */
int leave(FastPath *self, int outcome);
/* Whether frames may be read here: none waits to be handled, and no thread waits for one. */
int may_read(FastPath *self);

/* Turn a failed call into a decline, and clear its exception. */
int decline_on_error(int outcome);
/* Get a new reference to the object that has a buffer argument's memory. If `datatype` is given, it
 * gets a new reference to the state of the argument's datatype. */
int get_exporter(FastPath *self, PyObject *spec, PyObject **exporter, PyObject **datatype);
/* The same, but get that memory. Declines unless it is contiguous. */
int get_buffer(FastPath *self, PyObject *spec, int flags, Py_buffer *view, PyObject **datatype);
int get_context_id(PyObject *context, uint64_t *id);

/* Ranks are world ranks in these. */
int send_frame(FastPath *self, PyObject *rank, const struct frame *frame, struct span front,
               struct span rest);
/* Whether `open_reader` would succeed. Unlike that, it runs no Python code. */
int can_read(FastPath *self, PyObject *rank);
int open_reader(FastPath *self, PyObject *rank, struct reader *reader);
/* Consume the frame, and count it as received. */
int accept_frame(FastPath *self, PyObject *rank, struct reader *reader, const struct frame *frame);

static inline PyObject *outcome_to_bool(int outcome)
{
    return outcome < 0 ? NULL : PyBool_FromLong(outcome);
}

/* The methods. _datapath.pyi says what each does. */
#define METHODS(X) \
    X(send) X(receive) X(receive_bytes) X(exchange) X(start_send) X(start_receive) X(complete) \
    X(wait_all) X(barrier) X(allreduce) X(allreduce_float) X(bcast) X(bcast_bytes)
#define DECLARE(name) PyObject *fast_##name(FastPath *, PyObject *const *args, Py_ssize_t count);
METHODS(DECLARE)
#undef DECLARE
