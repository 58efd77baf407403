#include "libssl.h"

#include <dlfcn.h>

struct libssl libssl;

bool libssl_load(const char *path)
{
    /* A search in the module's handle also covers the libraries that it was linked with, and no
     * other copy of OpenSSL that the process may have. */
    void *module = dlopen(path, RTLD_NOW | RTLD_NOLOAD);
    struct libssl found;
#define FIND(result, name, ...) \
    if (!module || !(found.name = dlsym(module, #name))) \
        return false;
    LIBSSL_FUNCTIONS(FIND)
    unsigned long version = found.OpenSSL_version_num();
    if (version >> 28 != 3 && version >> 12 != 0x10101)
        return false;
    libssl = found;
    return true;
}

/* How CPython's `_SSLSocket` begins. That is no public interface, so the fields on both sides of
 * `session` are checked before it is used, and the session must then point back to the object. */
struct ssl_socket {
    PyObject_HEAD
    PyObject *socket;
    SSL *session;
    PyObject *context;
};

SSL *libssl_session_of(PyObject *object, PyObject *context)
{
    struct ssl_socket *fields = (struct ssl_socket *)object;
    PyTypeObject *type = Py_TYPE(object);
    if (strcmp(type->tp_name, "_ssl._SSLSocket") || (size_t)type->tp_basicsize < sizeof *fields ||
        fields->socket || !fields->session || fields->context != context)
        return NULL;
    return libssl.SSL_get_ex_data(fields->session, 0) == object ? fields->session : NULL;
}
