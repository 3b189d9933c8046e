#include "requests.h"

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { MIN_HASH_BYTES = 8, MAX_HASH_BYTES = 32, HASH_WORDS = 4, MAX_PROBES = 64 };

static uint64_t mix(uint64_t word) {
  word = (word ^ (word >> 33)) * UINT64_C(0xFF51AFD7ED558CCD);
  word = (word ^ (word >> 33)) * UINT64_C(0xC4CEB9FE1A85EC53);
  return word ^ (word >> 33);
}

static uint64_t little_endian(uint64_t word) {
  return __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ ? word : __builtin_bswap64(word);
}

// The router key of a page hash, as router.proto defines it. Bytes past the longest hash do not count.
static uint64_t key_of(const char *hash, Py_ssize_t hash_bytes, const uint64_t namespace[HASH_WORDS]) {
  uint64_t words[HASH_WORDS] = {0}, key = 0;
  if (hash_bytes >= MAX_HASH_BYTES) {
    memcpy(words, hash, MAX_HASH_BYTES);
  } else {
    memcpy(words, hash, hash_bytes);
  }
  for (int index = 0; index < HASH_WORDS; index++) key += mix(little_endian(words[index] ^ namespace[index]));
  return key;
}

// A set of well-mixed keys, in which 0 marks a free place.
typedef struct {
  uint64_t *keys;
  size_t mask;
} Set;

static Set set_for(Py_ssize_t count) {
  size_t size = 4;
  while (size < 2 * (size_t)count) size *= 2;
  return (Set){calloc(size, sizeof(uint64_t)), size - 1};
}

// False if the key may be there already. The probes are bounded, so that no input can make this slow.
static bool add_new(Set set, uint64_t key) {
  key |= UINT64_C(1) << 63;
  for (size_t probe = 0; probe < MAX_PROBES; probe++) {
    uint64_t *place = &set.keys[(key + probe) & set.mask];
    if (*place == key) return false;
    if (!*place) {
      *place = key;
      return true;
    }
  }
  return false;
}

PyObject *are_plain_hashes(PyObject *Py_UNUSED(module), PyObject *hashes) {
  static const uint64_t salts[HASH_WORDS] = {1, 2 << 8, 3 << 16, 4 << 24};
  const Py_ssize_t count = PyList_Size(hashes);
  if (count < 0) return NULL;
  const Set seen = set_for(count);
  Py_ssize_t first_bytes = 0;
  bool is_plain = seen.keys != NULL;
  for (Py_ssize_t index = 0; is_plain && index < count; index++) {
    PyObject *item = PyList_GetItem(hashes, index);
    char *hash;
    Py_ssize_t hash_bytes = 0;
    if (PyBytes_CheckExact(item)) PyBytes_AsStringAndSize(item, &hash, &hash_bytes);
    if (!index) first_bytes = hash_bytes;
    is_plain = hash_bytes >= MIN_HASH_BYTES && hash_bytes <= MAX_HASH_BYTES && hash_bytes == first_bytes &&
               add_new(seen, key_of(hash, hash_bytes, salts));
  }
  free(seen.keys);
  return PyBool_FromLong(is_plain);
}

PyObject *pack_plain_slots(PyObject *Py_UNUSED(module), PyObject *arguments) {
  PyObject *slots;
  long long slot_count;
  if (!PyArg_ParseTuple(arguments, "O!L", &PyList_Type, &slots, &slot_count)) return NULL;
  const Py_ssize_t count = PyList_Size(slots);
  PyObject *packed = PyByteArray_FromStringAndSize(NULL, count * sizeof(int64_t));
  if (!packed) return NULL;
  char *places = PyByteArray_AsString(packed);
  const Set seen = set_for(count);
  bool is_plain = seen.keys != NULL;
  for (Py_ssize_t index = 0; is_plain && index < count; index++) {
    PyObject *item = PyList_GetItem(slots, index);
    int overflow;
    const int64_t slot = PyLong_CheckExact(item) ? PyLong_AsLongLongAndOverflow(item, &overflow) : -1;
    is_plain = slot >= 0 && slot < slot_count && add_new(seen, mix(slot));
    memcpy(places + index * sizeof slot, &slot, sizeof slot);
  }
  free(seen.keys);
  if (is_plain) return packed;
  Py_DECREF(packed);
  Py_RETURN_NONE;
}

PyObject *router_keys(PyObject *Py_UNUSED(module), PyObject *arguments) {
  PyObject *hashes, *digest;
  if (!PyArg_ParseTuple(arguments, "O!S", &PyList_Type, &hashes, &digest)) return NULL;
  uint64_t namespace[HASH_WORDS];
  if (PyBytes_Size(digest) != sizeof namespace) return PyErr_Format(PyExc_ValueError, "a namespace has 32 bytes");
  memcpy(namespace, PyBytes_AsString(digest), sizeof namespace);
  const Py_ssize_t count = PyList_Size(hashes);
  PyObject *packed = PyByteArray_FromStringAndSize(NULL, count * sizeof(uint64_t));
  if (!packed) return NULL;
  char *keys = PyByteArray_AsString(packed);
  for (Py_ssize_t index = 0; index < count; index++) {
    char *hash;
    Py_ssize_t hash_bytes;
    if (PyBytes_AsStringAndSize(PyList_GetItem(hashes, index), &hash, &hash_bytes)) {
      Py_DECREF(packed);
      return PyErr_Format(PyExc_ValueError, "a page hash must be bytes");
    }
    const uint64_t key = key_of(hash, hash_bytes, namespace);
    memcpy(keys + index * sizeof key, &key, sizeof key);
  }
  return packed;
}
