#include "fast_path.h"
#include "reductions.h"
#include "single_copy.h"
#include "streams/threads.h"
#include "streams/tls.h"

#include <structmember.h>

struct names names;

void fill_slot_cache(struct slot_cache *cache, PyTypeObject *type, PyObject *name)
{
    OWNED *descriptor = PyObject_GetAttr((PyObject *)type, name);
    if (!descriptor)
        PyErr_Clear();
    PyMemberDef *member = NULL;
    if (descriptor && Py_IS_TYPE(descriptor, &PyMemberDescr_Type) &&
        PyType_IsSubtype(type, PyDescr_TYPE(descriptor)))
        member = ((PyMemberDescrObject *)descriptor)->d_member;
    cache->offset = member && member->type == T_OBJECT_EX ? member->offset : 0;
    Py_XSETREF(cache->type, (PyTypeObject *)Py_NewRef(type));
}

static PyMethodDef functions[] = {
    {"create_segment", create_segment, METH_VARARGS},
    {"open_segment", open_segment, METH_VARARGS},
    {"find_reduction", find_reduction, METH_O},
    {"write_short", (PyCFunction)write_short, METH_FASTCALL},
    {"read_short", (PyCFunction)read_short, METH_FASTCALL},
    {"locate", locate, METH_O},
    {"revoke_locations", revoke_locations, METH_NOARGS},
    {"read_remote", read_remote, METH_VARARGS},
    {"write_remote", write_remote, METH_VARARGS},
    {"load_libssl", load_libssl, METH_VARARGS},
    {NULL},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "phoenix._native._datapath",
    .m_size = -1,
    .m_methods = functions,
};

PyMODINIT_FUNC PyInit__datapath(void)
{
#define INTERN(attribute) \
    if (!(names.attribute = PyUnicode_InternFromString(#attribute))) \
        return NULL;
    ATTRIBUTES(INTERN)
    OWNED *module = PyModule_Create(&definition);
    if (!module || channel_prepare() < 0 || single_copy_prepare() < 0 ||
        PyModule_AddType(module, &SharedChannelType) < 0 ||
        PyModule_AddType(module, &FastPathType) < 0 || PyModule_AddType(module, &LockType) < 0 ||
        PyModule_AddType(module, &SplicerType) < 0 ||
        PyModule_AddType(module, &TransferThreadType) < 0 ||
        PyModule_AddType(module, &TlsChannelType) < 0)
        return NULL;
    return Py_NewRef(module);
}
