// The steps of a router's match that touch every holder, for kvrouterd/router/matches.py and prefixes.py.
// _kernel.pyi describes them.
#pragma once

#include "arrays.h"

PyObject *holders_of_runs(PyObject *module, PyObject *arguments);
PyObject *merge_rows(PyObject *module, PyObject *arguments);
PyObject *count_pages(PyObject *module, PyObject *arguments);
PyObject *node_entries(PyObject *module, PyObject *arguments);
