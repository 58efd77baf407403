/* `TlsChannel`: takes over a TLS session that Python's `ssl` has set up, and moves its bytes.
 *
 * So the certificates, the versions and the handshake are settled in _transport/tls.py alone, and
 * OpenSSL makes and checks every record. It reads and writes two buffers here, and never the
 * socket. That way one system call moves many records, and none raises SIGPIPE.
 */

#pragma once

#include "libssl.h"
#include "pieces.h"

#define RECORD_BYTES (16 * 1024) /* the most plain bytes in one record */

/* Encrypted bytes. Those from `start` to `end` have yet to be used. */
struct records {
    char *data;
    size_t start, end;
};

typedef struct {
    PyObject_HEAD
    PyObject *raw, *owner; /* the socket, and the object that owns `session` */
    SSL *session;
    int socket;
    struct records incoming, outgoing;
    size_t sealed_bytes; /* plain bytes that are encrypted, and not yet reported as sent */
    size_t peeked_bytes; /* of `incoming`, which the socket still has too */
    unsigned pulls;      /* how often `incoming` has been filled */
    bool has_ended;      /* nothing more can be read */
    int ending_errno;    /* why, or 0 for an orderly close */
} TlsChannel;

extern PyTypeObject TlsChannelType;

/* Call this with the GIL before the functions below. Returns false if the socket has been closed,
 * as it is in a forked child. */
bool tls_is_usable(TlsChannel *channel);

/* These need no GIL, and give their results as `writev` and `recv` do on a non-blocking socket. */

/* After a write that took less than it was given, the next must begin with the rest. */
ssize_t tls_write(TlsChannel *channel, const struct iovec *pieces, size_t count);
ssize_t tls_read(TlsChannel *channel, char *to, size_t size);
/* This sees no further than the end of one record. What it takes from the socket also stays there
 * until it has been read, so a caller that gives up hides nothing from the poller. */
ssize_t tls_peek(TlsChannel *channel, char *to, size_t size);

PyObject *load_libssl(PyObject *module, PyObject *args);
