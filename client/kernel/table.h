// Batches of lookups and writes in the router's hash table, kvrouterd/router/table.py. _kernel.pyi describes them.
#pragma once

#include "arrays.h"

PyObject *find_keys(PyObject *module, PyObject *arguments);
PyObject *put_keys(PyObject *module, PyObject *arguments);
