/* The OpenSSL that Python's `ssl` module uses, found at run time so that the build needs none of
 * its headers. These declarations and numbers hold for OpenSSL 1.1.1 and 3. */

#pragma once

#include "../module.h"

typedef struct ssl_st SSL;
typedef struct bio_st BIO;
typedef struct bio_method_st BIO_METHOD;

enum { SSL_ERROR_WANT_READ = 2, SSL_ERROR_ZERO_RETURN = 6 };
enum { BIO_TYPE_SOURCE_SINK = 0x400, BIO_CTRL_FLUSH = 11 };
enum { BIO_FLAGS_READ = 1, BIO_FLAGS_SHOULD_RETRY = 8 };

#define LIBSSL_FUNCTIONS(X) \
    X(unsigned long, OpenSSL_version_num, void) \
    X(void, ERR_clear_error, void) \
    X(BIO_METHOD *, BIO_meth_new, int, const char *) \
    X(int, BIO_meth_set_read, BIO_METHOD *, int (*)(BIO *, char *, int)) \
    X(int, BIO_meth_set_write, BIO_METHOD *, int (*)(BIO *, const char *, int)) \
    X(int, BIO_meth_set_ctrl, BIO_METHOD *, long (*)(BIO *, int, long, void *)) \
    X(BIO *, BIO_new, const BIO_METHOD *) \
    X(void, BIO_set_init, BIO *, int) \
    X(void, BIO_set_data, BIO *, void *) \
    X(void *, BIO_get_data, BIO *) \
    X(void, BIO_set_flags, BIO *, int) \
    X(void, BIO_clear_flags, BIO *, int) \
    X(void *, SSL_get_ex_data, const SSL *, int) \
    X(int, SSL_is_init_finished, const SSL *) \
    X(void, SSL_set_bio, SSL *, BIO *, BIO *) \
    X(int, SSL_read, SSL *, void *, int) \
    X(int, SSL_peek, SSL *, void *, int) \
    X(int, SSL_write, SSL *, const void *, int) \
    X(int, SSL_pending, const SSL *) \
    X(int, SSL_get_error, const SSL *, int)

#define DECLARE(result, name, ...) result (*name)(__VA_ARGS__);
extern struct libssl { LIBSSL_FUNCTIONS(DECLARE) } libssl;
#undef DECLARE

/* Fill `libssl`. `path` is the file of the module `_ssl`, or NULL if that is built into Python.
 * Returns false if there is no OpenSSL of a known version there. */
bool libssl_load(const char *path);
/* Return the session inside an `_ssl._SSLSocket` that `context.wrap_bio` made, or NULL if it cannot
 * be found. The object keeps the session alive. */
SSL *libssl_session_of(PyObject *object, PyObject *context);
