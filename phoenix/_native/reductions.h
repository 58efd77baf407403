/* The predefined reductions, on arrays of each of NumPy's real and integer types. */

#pragma once

#include "module.h"

/* Combines `size` bytes of `left` and `right` into `result`. None need be aligned. Returns false if
 * the result could differ from NumPy's. */
typedef bool (*reduction)(const char *left, const char *right, char *restrict result, size_t size);

/* Return the reduction that has this number, or NULL. */
reduction reduction_at(Py_ssize_t number);
PyObject *find_reduction(PyObject *module, PyObject *name);
