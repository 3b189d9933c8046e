// Reads numpy arrays that are given as arguments. A function that fails has set an exception.
#pragma once

#define Py_LIMITED_API 0x030A0000
#include <Python.h>
#include <stdbool.h>
#include <stdint.h>

// What numpy's `__array_struct__` points to. The buffer protocol is not in Python 3.10's stable ABI.
typedef struct {
  int two, axis_count;
  char kind;
  int item_bytes, flags;
  Py_intptr_t *shape, *strides;
  uint8_t *data;
} Array;
enum { CONTIGUOUS = 0x1, ALIGNED = 0x100, NOT_SWAPPED = 0x200, WRITABLE = 0x400 };

// Raises ValueError, and returns false.
bool refuse(const char *cause);

// Each result is valid for as long as `owners`, a list, lives. `type` is numpy's, such as "u8".
const Array *array_of(PyObject *object, PyObject *owners);
const Array *vector_of(PyObject *object, PyObject *owners, const char *name, const char *type, bool is_written);
const Array *matrix_of(PyObject *object, PyObject *owners, const char *name, const char *type, bool is_written);

// Runs a function with a new list of owners.
PyObject *with_owners(PyObject *(*function)(PyObject *arguments, PyObject *owners), PyObject *arguments);
