#include "table.h"

// Nearly every bucket is a cache miss, so each is fetched this many keys before its turn.
enum { SLOTS = 8, NO_PLACE = -1, KEYS_AHEAD = 16 };

// The table, and the arrays that have an item for each key of the batch.
typedef struct {
  uint64_t *table_keys;
  uint32_t *table_values;
  const uint8_t *has_spill;
  long long round, split;
  int64_t count;
  const uint64_t *keys;
  uint32_t *values;
  int64_t *places;
} Batch;

// `new_values` is NULL for a lookup, which writes the values and places.
static bool read_batch(Batch *batch, PyObject *arguments, PyObject *owners, const uint32_t **new_values) {
  PyObject *given[7] = {0};
  if (!PyArg_ParseTuple(arguments, new_values ? "(OOO)LLOOOO" : "(OOO)LLOOO", &given[0], &given[1], &given[2],
                        &batch->round, &batch->split, &given[3], &given[4], &given[5], &given[6])) {
    return false;
  }
  const Array *table_keys, *table_values, *has_spill, *keys, *values, *places, *fresh = NULL;
  if (!(table_keys = vector_of(given[0], owners, "the table's keys", "u8", true)) ||
      !(table_values = vector_of(given[1], owners, "the table's values", "u4", true)) ||
      !(has_spill = vector_of(given[2], owners, "has_spill", "b1", false)) ||
      !(keys = vector_of(given[3], owners, "keys", "u8", false)) ||
      !(values = vector_of(given[4], owners, "values", "u4", !new_values)) ||
      !(places = vector_of(given[5], owners, "places", "i8", !new_values)) ||
      (new_values && !(fresh = vector_of(given[6], owners, "new values", "u4", false)))) {
    return false;
  }
  const int64_t buckets = has_spill->shape[0];
  batch->count = keys->shape[0];
  if (table_keys->shape[0] / SLOTS != buckets || table_values->shape[0] / SLOTS != buckets ||
      values->shape[0] != batch->count || places->shape[0] != batch->count ||
      (fresh && fresh->shape[0] != batch->count)) {
    return refuse("the arrays' lengths do not fit each other");
  }
  if (batch->round < 1 || batch->round & (batch->round - 1) || batch->split < 0 || batch->split > batch->round ||
      batch->split > buckets - batch->round) {
    return refuse("the buckets in use are out of range");
  }
  batch->table_keys = (uint64_t *)table_keys->data;
  batch->table_values = (uint32_t *)table_values->data;
  batch->has_spill = has_spill->data;
  batch->keys = (const uint64_t *)keys->data;
  batch->values = (uint32_t *)values->data;
  batch->places = (int64_t *)places->data;
  if (fresh) *new_values = (const uint32_t *)fresh->data;
  return true;
}

static int64_t bucket_of(const Batch *batch, uint64_t key) {
  const int64_t bucket = key & (batch->round - 1);
  return bucket < batch->split ? (int64_t)(key & (2 * batch->round - 1)) : bucket;
}

static int64_t place_in(const Batch *batch, int64_t bucket, uint64_t key) {
  for (int64_t place = bucket * SLOTS; place < (bucket + 1) * SLOTS; place++) {
    if (batch->table_keys[place] == key) return place;
  }
  return NO_PLACE;
}

// Drops the list if it fails.
static PyObject *appended(PyObject *positions, int64_t position) {
  PyObject *number = PyLong_FromLongLong(position);
  if (!number || PyList_Append(positions, number)) Py_CLEAR(positions);
  Py_XDECREF(number);
  return positions;
}

static PyObject *find(PyObject *arguments, PyObject *owners) {
  Batch batch;
  PyObject *spilled = read_batch(&batch, arguments, owners, NULL) ? PyList_New(0) : NULL;
  for (int64_t index = -KEYS_AHEAD; spilled && index < batch.count; index++) {
    if (index + KEYS_AHEAD < batch.count) {
      const int64_t ahead = bucket_of(&batch, batch.keys[index + KEYS_AHEAD]);
      __builtin_prefetch(&batch.table_keys[ahead * SLOTS]);
      __builtin_prefetch(&batch.table_values[ahead * SLOTS]);
      __builtin_prefetch(&batch.has_spill[ahead]);
    }
    if (index < 0) continue;
    const int64_t bucket = bucket_of(&batch, batch.keys[index]);
    const int64_t place = place_in(&batch, bucket, batch.keys[index]);
    batch.places[index] = place;
    batch.values[index] = place == NO_PLACE ? 0 : batch.table_values[place];
    if (place == NO_PLACE && batch.has_spill[bucket]) spilled = appended(spilled, index);
  }
  return spilled;
}

static PyObject *put(PyObject *arguments, PyObject *owners) {
  Batch batch;
  const uint32_t *new_values = NULL;
  PyObject *spilled = read_batch(&batch, arguments, owners, &new_values) ? PyList_New(0) : NULL;
  for (int64_t index = 0; spilled && index < batch.count; index++) {
    const uint64_t key = batch.keys[index];
    const uint32_t value = new_values[index];
    if (value == batch.values[index]) continue;
    const int64_t bucket = bucket_of(&batch, key);
    const int64_t place = batch.values[index] ? batch.places[index] : place_in(&batch, bucket, 0);
    if (place == NO_PLACE) {
      spilled = appended(spilled, index);
    } else if (place < bucket * SLOTS || place >= (bucket + 1) * SLOTS) {
      Py_CLEAR(spilled);
      refuse("a place lies outside its key's bucket");
    } else {
      batch.table_keys[place] = value ? key : 0;
      batch.table_values[place] = value;
    }
  }
  return spilled;
}

PyObject *find_keys(PyObject *Py_UNUSED(module), PyObject *arguments) { return with_owners(find, arguments); }

PyObject *put_keys(PyObject *Py_UNUSED(module), PyObject *arguments) { return with_owners(put, arguments); }
