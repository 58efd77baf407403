/* Writes and reads single direct frames on a `TcpLink`, in the format of _transport/framing.py.
 *
 * The caller holds the transport's lock. Only a frame that is one chunk and has at most one buffer
 * is handled here. A frame is consumed only once it has been copied whole, so at any earlier point
 * the caller can give up and leave the frame to Python.
 */

#pragma once

#include "channel.h"
#include "streams/tls.h"

#define SHORT_BODY_BYTES (16 * 1024)
#define LONGEST_HEAD_BYTES 47
#define PEEK_BYTES 512

/* These are the numbers of framing.py and flat_frame.py. */
enum { DATA_LANE = 1, SHORT = 3, DIRECT = 128 };

/* A chunk's head, followed by the first fields of a frame. A short frame has no others. These
 * are a direct frame's names. A `Frame` has its generation, phase and dest in the last three. */
struct __attribute__((packed)) short_head {
    uint8_t chunk_type;
    uint32_t length;
    uint8_t kind;
    uint32_t tag;
    uint64_t context, key;
};

struct span {
    const void *data;
    size_t size;
};

/* What a frame's head says. The body follows the head, and the buffer follows the body. */
struct frame {
    int purpose;
    uint32_t tag;
    uint64_t context;
    size_t head_bytes, body_bytes, buffer_bytes;
};

static inline size_t frame_bytes(const struct frame *frame)
{
    return frame->head_bytes + frame->body_bytes + frame->buffer_bytes;
}

/* The state of reading one frame. No Python code may run from `reader_open` until the frame
 * is consumed or given up, since that code could close the channel. */
struct reader {
    PyObject *link;
    SharedChannel *ring; /* or NULL, for a socket */
    TlsChannel *tls;     /* if the socket has TLS */
    int socket;
    int64_t since_ns, patience_ns;
    char peeked[PEEK_BYTES];
    size_t peeked_bytes;
};

/* Unless they are void or bool, these return 1 for success, 0 if Python must do it, or -1 with an
 * exception set. */

/* Get a borrowed reference to the link's ring, if a frame may be written straight to it. */
int get_idle_ring(PyObject *link, SharedChannel **channel);
/* Write a frame to an idle link. Its body and buffer together are `front` and then `rest`. */
int link_write(PyObject *link, const struct frame *frame, struct span front, struct span rest,
               int64_t patience_ns);

/* Have Python flush held writes, and acknowledge earlier reads. Call it before `reader_open`. */
int link_prepare_to_read(PyObject *link);
/* Begin to read. The reader's waits end when one has lasted for `patience_ns`. */
int reader_open(struct reader *reader, PyObject *link, int64_t patience_ns);
/* Wait for the head of the next frame. */
bool reader_next(struct reader *reader, struct frame *frame);
/* Wait for the frame's bytes from `offset` to its end, and copy them. */
bool reader_copy(struct reader *reader, const struct frame *frame, size_t offset, char *to);
int reader_consume(struct reader *reader, const struct frame *frame);

/* In short_frames.c. _datapath.pyi says what they do. */
PyObject *write_short(PyObject *module, PyObject *const *args, Py_ssize_t count);
PyObject *read_short(PyObject *module, PyObject *const *args, Py_ssize_t count);
