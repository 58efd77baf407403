/* `SharedChannel`: a pair of rings that Python uses in place of a socket. */

#pragma once

#include "module.h"
#include "rings.h"

/* Long copies are published in pieces of this size, so that both ends copy at the same time. */
#define PIECE_BYTES (32 * 1024)

typedef struct {
    PyObject_HEAD
    struct rings rings;
    char *segment; /* NULL once the channel is closed */
    int socket;    /* the TCP connection, which carries only wake-ups; Python owns it */
    pid_t process; /* that made the channel, since a forked child must not use it */
    char is_blocked;  /* the last write found the outgoing ring full */
    bool is_hidden;   /* from Python's polls, since the fast path will read what has come */
    bool has_ended;   /* the connection has closed or broken */
    int ending_errno; /* how it broke, or 0 for an orderly close */
} SharedChannel;

extern PyTypeObject SharedChannelType;

bool channel_is_usable(const SharedChannel *channel);
/* As `rings_publish` and `rings_consume`. These also send the wake-up if one is needed. */
void channel_publish(SharedChannel *channel);
void channel_consume(SharedChannel *channel, size_t size);
/* The work of `send`, `recv_into` and `sleep`, which needs no GIL. */
size_t channel_put(SharedChannel *channel, const char *data, size_t size);
size_t channel_take(SharedChannel *channel, char *to, size_t size);
void channel_ask_for_wake_up(SharedChannel *channel);

int channel_prepare(void);
PyObject *create_segment(PyObject *module, PyObject *args);
PyObject *open_segment(PyObject *module, PyObject *args);
