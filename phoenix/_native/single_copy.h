/* Copies between this process's memory and another's, with one system call and no ring. */

#pragma once

#include "module.h"

int single_copy_prepare(void);

/* _datapath.pyi says what these do. */
PyObject *locate(PyObject *module, PyObject *buffer);
PyObject *revoke_locations(PyObject *module, PyObject *unused);
PyObject *read_remote(PyObject *module, PyObject *args);
PyObject *write_remote(PyObject *module, PyObject *args);
