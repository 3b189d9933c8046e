// Steps of a request that cost Python an object, or numpy a call, too many. _kernel.pyi describes them.
#pragma once

#define Py_LIMITED_API 0x030A0000
#include <Python.h>

PyObject *are_plain_hashes(PyObject *module, PyObject *hashes);
PyObject *pack_plain_slots(PyObject *module, PyObject *arguments);
PyObject *router_keys(PyObject *module, PyObject *arguments);
