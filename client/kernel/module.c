// The Python module around copy.c. It checks every bound, so that no argument can lead outside an array.
// _kernel.pyi describes its functions.
#include "arrays.h"  // It includes Python.h, which must come first.

#include <stdlib.h>
#include <string.h>

#include "copy.h"
#include "matches.h"
#include "requests.h"
#include "table.h"

typedef struct {
  int64_t band_count, part_count, slot_count;
  bool is_writable, has_gaps;
  Band *bands;
  Part *parts;
  // Keeps the tensors' memory.
  PyObject *arrays;
} Layout;

static const char LAYOUT_NAME[] = "kvrouterd_client.Layout";
#define MAX_PAGE_BYTES (INT64_C(1) << 48)
#define MAX_SHORT_JOB_BYTES (INT64_C(2) << 20)

static struct {
  const char *name;
  Absorb *absorb;
} instruction_sets[3];
static int instruction_set_count;

static void free_layout(Layout *layout) {
  for (int64_t part = 0; part < layout->part_count; part++) free(layout->parts[part].axes);
  free(layout->parts);
  free(layout->bands);
  Py_XDECREF(layout->arrays);
  free(layout);
}

static void on_layout_dropped(PyObject *capsule) { free_layout(PyCapsule_GetPointer(capsule, LAYOUT_NAME)); }

// Describes one slot of a tensor with the longest runs, and the fewest axes. Returns its bytes, or 0.
static int64_t add_tensor(Layout *layout, PyObject *object) {
  const Array *tensor = array_of(object, layout->arrays);
  if (!tensor) return 0;
  if (tensor->axis_count < 1 || tensor->axis_count > MAX_AXES || tensor->kind == 'O' || !tensor->data) {
    return refuse("a tensor must hold numbers, and have a slot axis");
  }
  Part *part = &layout->parts[layout->part_count++];
  *part = (Part){.base = tensor->data, .slot_stride_bytes = tensor->strides[0], .run_bytes = tensor->item_bytes};
  if (!(part->axes = malloc(tensor->axis_count * sizeof(Axis)))) return PyErr_NoMemory() != NULL;
  int64_t size_bytes = tensor->item_bytes;
  for (int index = tensor->axis_count - 1; index > 0; index--) {
    const Axis axis = {tensor->shape[index], tensor->strides[index]};
    if (__builtin_mul_overflow(size_bytes, axis.size, &size_bytes)) return refuse("a tensor is too large");
    if (axis.size == 1) continue;
    Axis *inner = part->axis_count ? &part->axes[part->axis_count - 1] : NULL;
    if (!inner && axis.stride_bytes == part->run_bytes) {
      part->run_bytes *= axis.size;
    } else if (inner && axis.stride_bytes == inner->size * inner->stride_bytes) {
      inner->size *= axis.size;
    } else {
      part->axes[part->axis_count++] = axis;
    }
  }
  if (tensor->shape[0] < layout->slot_count) layout->slot_count = tensor->shape[0];
  layout->is_writable &= (tensor->flags & WRITABLE) != 0;
  return size_bytes > 0 ? size_bytes : refuse("a tensor's slots must not be empty");
}

// Returns its bytes, or 0.
static int64_t add_gap(Layout *layout, PyObject *number) {
  const int64_t size_bytes = PyLong_AsLongLong(number);
  if (size_bytes < 1) return refuse("a gap must have 1 byte or more");
  layout->parts[layout->part_count++] = (Part){.run_bytes = size_bytes};
  layout->has_gaps = true;
  return size_bytes;
}

// Tuples cannot change between the count of their parts and the walk over them.
static bool fill_layout(Layout *layout, PyObject *bands) {
  int64_t part_count = 0, page_bytes = 0;
  if ((layout->band_count = PyTuple_Size(bands)) < 1) return refuse("a layout needs a tuple of bands");
  for (int64_t band = 0; band < layout->band_count; band++) {
    const int64_t count = PyTuple_Size(PyTuple_GetItem(bands, band));
    if (count < 1) return refuse("a band must be a tuple of tensors and gaps");
    part_count += count;
  }
  layout->bands = calloc(layout->band_count, sizeof(Band));
  layout->parts = calloc(part_count, sizeof(Part));
  layout->arrays = PyList_New(0);
  if (!layout->bands || !layout->parts || !layout->arrays) return PyErr_NoMemory() != NULL;
  for (int64_t index = 0; index < layout->band_count; index++) {
    PyObject *parts = PyTuple_GetItem(bands, index);
    Band *band = &layout->bands[index];
    *band = (Band){.start_byte = page_bytes, .parts = &layout->parts[layout->part_count]};
    for (int64_t position = 0; position < PyTuple_Size(parts); position++) {
      PyObject *part = PyTuple_GetItem(parts, position);
      const int64_t size_bytes = PyLong_Check(part) ? add_gap(layout, part) : add_tensor(layout, part);
      if (!size_bytes) return false;
      if (size_bytes >= MAX_PAGE_BYTES - page_bytes) return refuse("the page is too large");
      layout->parts[layout->part_count - 1].start_byte = page_bytes - band->start_byte;
      layout->parts[layout->part_count - 1].size_bytes = size_bytes;
      page_bytes += size_bytes;
    }
    band->size_bytes = page_bytes - band->start_byte;
  }
  return true;
}

static PyObject *make_layout(PyObject *Py_UNUSED(module), PyObject *bands) {
  Layout *layout = malloc(sizeof *layout);
  if (!layout) return PyErr_NoMemory();
  *layout = (Layout){.slot_count = INT64_MAX, .is_writable = true};
  PyObject *capsule = fill_layout(layout, bands) ? PyCapsule_New(layout, LAYOUT_NAME, on_layout_dropped) : NULL;
  if (!capsule) free_layout(layout);
  return capsule;
}

typedef struct {
  const char *instruction_set;
  int direction, threads;
  long long first_band, band_count;
  PyObject *layout, *pool, *offsets, *slots, *digests, *stop;
} Arguments;

static bool choose_bands(Job *job, const Layout *layout, const Arguments *given) {
  for (int index = 0; index < instruction_set_count; index++) {
    if (!strcmp(given->instruction_set, instruction_sets[index].name)) job->absorb = instruction_sets[index].absorb;
  }
  if (!job->absorb) return refuse("this processor lacks that instruction set");
  if (given->threads < 1 || given->threads > MAX_THREADS) return refuse("the number of threads is out of range");
  if (given->direction < CHECK || given->direction > GATHER) return refuse("there is no such direction");
  if (given->direction == SCATTER && !layout->is_writable) return refuse("a tensor is read-only");
  if (given->direction == GATHER && layout->has_gaps) return refuse("a layout with gaps cannot be gathered");
  if (given->first_band < 0 || given->band_count < 1 || given->band_count > layout->band_count - given->first_band) {
    return refuse("the bands are out of range");
  }
  job->direction = given->direction;
  job->bands = &layout->bands[given->first_band];
  job->band_count = given->band_count;
  for (int64_t band = 0; band < job->band_count; band++) {
    if (job->bands[band].size_bytes < MIN_INPUT_BYTES) return refuse("a band must have more than 240 bytes");
  }
  return true;
}

// The offsets and slots are copied into `*places`, so that no other thread can change them once checked.
static bool choose_pages(Job *job, const Layout *layout, const Arguments *given, PyObject *owners,
                         int64_t **places) {
  const Array *pool, *offsets, *slots, *digests, *stop;
  if (!(pool = vector_of(given->pool, owners, "pool", "u1", job->direction == GATHER)) ||
      !(offsets = vector_of(given->offsets, owners, "offsets", "i8", false)) ||
      !(slots = vector_of(given->slots, owners, "slots", "i8", false)) ||
      !(digests = vector_of(given->digests, owners, "digests", "u8", true)) ||
      !(stop = vector_of(given->stop, owners, "stop", "u1", false))) {
    return false;
  }
  const int64_t pages = offsets->shape[0];
  if (slots->shape[0] != pages || digests->shape[0] != pages * job->band_count || stop->shape[0] != 1) {
    return refuse("the arrays' lengths do not fit each other");
  }
  if (!(*places = malloc((2 * pages + 1) * sizeof(int64_t)))) return PyErr_NoMemory() != NULL;
  job->offsets = memcpy(*places, offsets->data, pages * sizeof(int64_t));
  job->slots = memcpy(*places + pages, slots->data, pages * sizeof(int64_t));
  const Band *last = &job->bands[job->band_count - 1];
  const int64_t last_offset = pool->shape[0] - (last->start_byte + last->size_bytes - job->bands[0].start_byte);
  for (int64_t page = 0; page < pages; page++) {
    if (job->offsets[page] < 0 || job->offsets[page] > last_offset) return refuse("a page lies outside the pool");
    if (job->slots[page] < 0 || job->slots[page] >= layout->slot_count) return refuse("a slot is out of range");
  }
  job->pages = pages;
  job->pool = pool->data;
  job->digests = (uint64_t *)digests->data;
  job->stop = stop->data;
  return true;
}

// A short job keeps the GIL. Beside an engine that runs Python, getting it back would take 5 ms.
static bool is_short(const Job *job) {
  const Band *last = &job->bands[job->band_count - 1];
  return job->pages <= MAX_SHORT_JOB_BYTES / (last->start_byte + last->size_bytes - job->bands[0].start_byte);
}

static PyObject *copy(PyObject *Py_UNUSED(module), PyObject *tuple) {
  Arguments given;
  if (!PyArg_ParseTuple(tuple, "sOiLLOOOOOi", &given.instruction_set, &given.layout, &given.direction,
                        &given.first_band, &given.band_count, &given.pool, &given.offsets, &given.slots,
                        &given.digests, &given.stop, &given.threads)) {
    return NULL;
  }
  const Layout *layout = PyCapsule_GetPointer(given.layout, LAYOUT_NAME);
  PyObject *owners = layout ? PyList_New(0) : NULL, *result = NULL;
  int64_t *places = NULL;
  Job job = {0};
  if (owners && choose_bands(&job, layout, &given) && choose_pages(&job, layout, &given, owners, &places)) {
    PyThreadState *thread = is_short(&job) ? NULL : PyEval_SaveThread();
    const int64_t pages = run_job(&job, given.threads);
    if (thread) PyEval_RestoreThread(thread);
    result = PyLong_FromLongLong(pages);
  }
  free(places);
  Py_XDECREF(owners);
  return result;
}

static PyObject *list_instruction_sets(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
  PyObject *names = PyTuple_New(instruction_set_count);
  for (int index = 0; names && index < instruction_set_count; index++) {
    PyObject *name = PyUnicode_FromString(instruction_sets[index].name);
    if (!name || PyTuple_SetItem(names, index, name)) Py_CLEAR(names);
  }
  return names;
}

static void offer(const char *name, Absorb *absorb) {
  instruction_sets[instruction_set_count].name = name;
  instruction_sets[instruction_set_count++].absorb = absorb;
}

static PyMethodDef functions[] = {
    {"instruction_sets", list_instruction_sets, METH_NOARGS, NULL},
    {"layout", make_layout, METH_O, NULL},
    {"copy", copy, METH_VARARGS, NULL},
    {"are_plain_hashes", are_plain_hashes, METH_O, NULL},
    {"pack_plain_slots", pack_plain_slots, METH_VARARGS, NULL},
    {"router_keys", router_keys, METH_VARARGS, NULL},
    {"find_keys", find_keys, METH_VARARGS, NULL},
    {"put_keys", put_keys, METH_VARARGS, NULL},
    {"holders_of_runs", holders_of_runs, METH_VARARGS, NULL},
    {"merge_rows", merge_rows, METH_VARARGS, NULL},
    {"count_pages", count_pages, METH_VARARGS, NULL},
    {"node_entries", node_entries, METH_VARARGS, NULL},
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernel", .m_methods = functions};

PyMODINIT_FUNC PyInit__kernel(void) {
  instruction_set_count = 0;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f")) offer("avx512", absorb_avx512);
  if (__builtin_cpu_supports("avx2")) offer("avx2", absorb_avx2);
#elif defined(__aarch64__)
  offer("neon", absorb_neon);
#endif
  offer("portable", absorb_portable);
  return PyModuleDef_Init(&definition);
}
