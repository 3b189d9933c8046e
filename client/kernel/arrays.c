#include "arrays.h"

bool refuse(const char *cause) {
  PyErr_SetString(PyExc_ValueError, cause);
  return false;
}

const Array *array_of(PyObject *object, PyObject *owners) {
  PyObject *capsule = PyObject_GetAttrString(object, "__array_struct__");
  if (!capsule) return NULL;
  const Array *array = PyList_Append(owners, capsule) ? NULL : PyCapsule_GetPointer(capsule, NULL);
  Py_DECREF(capsule);
  return array;
}

static const Array *checked(const Array *array, int axis_count, const char *name, const char *type,
                            bool is_written) {
  if (!array) return NULL;
  const int flags = CONTIGUOUS | ALIGNED | NOT_SWAPPED | (is_written ? WRITABLE : 0);
  if (array->axis_count != axis_count || array->kind != type[0] || array->item_bytes != type[1] - '0' ||
      (array->flags & flags) != flags) {
    PyErr_Format(PyExc_ValueError, "%s must be a %s, contiguous%s array of %s", name,
                 axis_count == 1 ? "flat" : "two-dimensional", is_written ? ", writable" : "", type);
    return NULL;
  }
  return array;
}

const Array *vector_of(PyObject *object, PyObject *owners, const char *name, const char *type, bool is_written) {
  return checked(array_of(object, owners), 1, name, type, is_written);
}

const Array *matrix_of(PyObject *object, PyObject *owners, const char *name, const char *type, bool is_written) {
  return checked(array_of(object, owners), 2, name, type, is_written);
}

PyObject *with_owners(PyObject *(*function)(PyObject *arguments, PyObject *owners), PyObject *arguments) {
  PyObject *owners = PyList_New(0);
  PyObject *result = owners ? function(arguments, owners) : NULL;
  Py_XDECREF(owners);
  return result;
}
