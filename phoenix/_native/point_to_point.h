/* The fast path's blocking sends and receives of eager messages. */

#pragma once

#include "fast_path.h"

enum { ANY_TAG = -1 };

/* The other end of a message, and its tag. */
struct address {
    PyObject *rank; /* in the world; borrowed from the context's members */
    long tag;
    uint64_t context;
};

static inline size_t message_bytes(const struct frame *frame)
{
    return frame->body_bytes + frame->buffer_bytes;
}

/* Declines unless the rank is a member's, and the tag is valid and at least `least_tag`. */
int get_address(PyObject *context, PyObject *rank, PyObject *tag, long least_tag,
                struct address *address);
/* `args` are the context, the buffer, the rank and the tag. */
int send_eagerly(FastPath *self, PyObject *const *args);
/* Wait for the next frame from `rank`. Declines unless it is an eager message on this context. */
int next_message(FastPath *self, PyObject *rank, uint64_t context, struct reader *reader,
                 struct frame *frame);
/* Copy and consume that message. Declines if it has more than `room` bytes. */
int take_message(FastPath *self, PyObject *rank, struct reader *reader, const struct frame *frame,
                 char *to, size_t room);
