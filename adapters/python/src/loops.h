/* The loops that run once for each tensor or number of a save, where Python is too slow.
 * stepkeep/_binding/catcher.pyi has the contracts. */

#pragma once

#include <Python.h>

/* tensors.c */
PyObject* add_tensors(PyObject* module, PyObject* arguments);
PyObject* outline(PyObject* module, PyObject* arguments);
PyObject* sample(PyObject* module, PyObject* arguments);

/* scalars.c */
PyObject* kinds_in(PyObject* module, PyObject* values);
PyObject* pack(PyObject* module, PyObject* values);
PyObject* unpack(PyObject* module, PyObject* arguments);
