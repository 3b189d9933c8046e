#include "matches.h"

#include <stdlib.h>
#include <string.h>

enum { WORD_BITS = 64 };

static int64_t words_for(int64_t bits) { return bits ? (bits + WORD_BITS - 1) / WORD_BITS : 1; }

static void set_range(uint64_t *row, int64_t start, int64_t end) {
  for (int64_t word = start / WORD_BITS; word * WORD_BITS < end; word++) {
    uint64_t bits = UINT64_MAX;
    if (word == start / WORD_BITS) bits <<= start % WORD_BITS;
    if (end - word * WORD_BITS < WORD_BITS) bits &= (UINT64_C(1) << end % WORD_BITS) - 1;
    row[word] |= bits;
  }
}

// The first bit from `start` on that has the value, or else `bits`.
static int64_t next_bit(const uint64_t *row, int64_t bits, int64_t start, bool value) {
  for (int64_t word = start / WORD_BITS; word * WORD_BITS < bits; word++) {
    uint64_t found = value ? row[word] : ~row[word];
    if (word == start / WORD_BITS) found &= UINT64_MAX << start % WORD_BITS;
    if (found) {
      const int64_t bit = word * WORD_BITS + __builtin_ctzll(found);
      return bit < bits ? bit : bits;
    }
  }
  return bits;
}

// A set of holders: the bytes of a little-endian number.
typedef struct {
  char *bytes;
  Py_ssize_t size_bytes;
} Set;

static uint64_t word_of(Set set, int64_t word) {
  const int64_t left_bytes = set.size_bytes - 8 * word;
  uint64_t bits = 0;
  if (left_bytes >= 8) {
    memcpy(&bits, set.bytes + 8 * word, 8);
  } else if (left_bytes > 0) {
    memcpy(&bits, set.bytes + 8 * word, left_bytes);
  }
  return __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ ? bits : __builtin_bswap64(bits);
}

// Does 64 holders, of which `present` have any run, and returns the next row. Neighbouring runs mostly have
// the same holders, so it visits only those that begin or end.
static uint64_t *fill_rows(uint64_t *rows, const Set *sets, int64_t runs, int64_t word, uint64_t present) {
  uint64_t *row_of[WORD_BITS], before = 0;
  int64_t start_of[WORD_BITS];
  for (uint64_t left = present; left; left &= left - 1) {
    row_of[__builtin_ctzll(left)] = rows;
    rows += words_for(runs);
  }
  for (int64_t run = 0; present && run <= runs; run++) {
    const uint64_t now = run < runs ? word_of(sets[run], word) & present : 0;
    for (uint64_t changed = now ^ before; changed; changed &= changed - 1) {
      const int bit = __builtin_ctzll(changed);
      if (now >> bit & 1) {
        start_of[bit] = run;
      } else {
        set_range(row_of[bit], start_of[bit], run);
      }
    }
    before = now;
  }
  return rows;
}

// Zeroed memory in a new bytes object, which `owners` keeps.
static void *new_bytes(int64_t size_bytes, PyObject *owners, PyObject **object) {
  PyObject *made = PyBytes_FromStringAndSize(NULL, size_bytes);
  if (!made) return NULL;
  void *memory = PyList_Append(owners, made) ? NULL : memset(PyBytes_AsString(made), 0, size_bytes);
  Py_DECREF(made);
  if (object) *object = made;
  return memory;
}

static PyObject *transpose(PyObject *arguments, PyObject *owners) {
  PyObject *given, *all_sets, *holders_object, *cuts_object, *rows_object;
  PyObject *live_object;
  if (!PyArg_ParseTuple(arguments, "OO!S", &given, &PyList_Type, &all_sets, &live_object)) return NULL;
  const Array *array = vector_of(given, owners, "set numbers", "u4", false);
  if (!array) return NULL;
  // Copied, so that no other thread can change them once their runs are counted.
  const int64_t pages = array->shape[0];
  uint32_t *numbers = new_bytes(pages * sizeof *numbers, owners, NULL);
  if (!numbers) return NULL;
  memcpy(numbers, array->data, pages * sizeof *numbers);
  int64_t runs = 0;
  for (int64_t page = 0; page < pages; page++) runs += !page || numbers[page] != numbers[page - 1];

  const Set live = {PyBytes_AsString(live_object), PyBytes_Size(live_object)};
  const int64_t holder_words = words_for(8 * live.size_bytes);
  int64_t *cuts;
  Set *sets;
  uint64_t *present;
  if (!(cuts = new_bytes((runs + 1) * sizeof *cuts, owners, &cuts_object)) ||
      !(sets = new_bytes(runs * sizeof *sets, owners, NULL)) ||
      !(present = new_bytes(holder_words * sizeof *present, owners, NULL))) {
    return NULL;
  }
  cuts[runs] = pages;
  for (int64_t page = 0, run = 0; page < pages; page++) {
    if (page && numbers[page] == numbers[page - 1]) continue;
    PyObject *set = PyList_GetItem(all_sets, numbers[page]);
    if (!set || PyBytes_AsStringAndSize(set, &sets[run].bytes, &sets[run].size_bytes)) {
      return PyErr_Format(PyExc_ValueError, "a set number must name bytes in the list");
    }
    for (int64_t word = 0; word < holder_words && 8 * word < sets[run].size_bytes; word++) {
      present[word] |= word_of(sets[run], word) & word_of(live, word);
    }
    cuts[run++] = page;
  }

  int64_t count = 0, *holders;
  uint64_t *rows;
  for (int64_t word = 0; word < holder_words; word++) count += __builtin_popcountll(present[word]);
  if (!(holders = new_bytes(count * sizeof *holders, owners, &holders_object)) ||
      !(rows = new_bytes(count * words_for(runs) * sizeof *rows, owners, &rows_object))) {
    return NULL;
  }
  for (int64_t word = 0; word < holder_words; word++) {
    for (uint64_t left = present[word]; left; left &= left - 1) *holders++ = word * WORD_BITS + __builtin_ctzll(left);
    rows = fill_rows(rows, sets, runs, word, present[word]);
  }
  return PyTuple_Pack(3, holders_object, cuts_object, rows_object);
}

// Returns how many runs the cuts make, if the rows have a bit for each. Otherwise -1.
static int64_t count_runs(const Array *rows, const Array *cuts) {
  if (cuts->shape[0] >= 1 && words_for(cuts->shape[0] - 1) == rows->shape[1]) return cuts->shape[0] - 1;
  refuse("the rows' width does not fit the cuts");
  return -1;
}

static PyObject *merge(PyObject *arguments, PyObject *owners) {
  PyObject *given[4];
  if (!PyArg_ParseTuple(arguments, "OOOO", &given[0], &given[1], &given[2], &given[3])) return NULL;
  const Array *target, *places, *rows, *cuts;
  int64_t runs;
  if (!(target = matrix_of(given[0], owners, "target", "u8", true)) ||
      !(places = vector_of(given[1], owners, "places", "i8", false)) ||
      !(rows = matrix_of(given[2], owners, "rows", "u8", false)) ||
      !(cuts = vector_of(given[3], owners, "cuts", "i8", false)) || (runs = count_runs(rows, cuts)) < 0) {
    return NULL;
  }
  if (places->shape[0] != rows->shape[0]) return PyErr_Format(PyExc_ValueError, "each row needs one place");
  for (int64_t index = 0; index < rows->shape[0]; index++) {
    const uint64_t *row = (const uint64_t *)rows->data + index * rows->shape[1];
    const int64_t place = ((const int64_t *)places->data)[index];
    if (place < 0 || place >= target->shape[0]) return PyErr_Format(PyExc_ValueError, "a place is out of range");
    for (int64_t start, end = 0; (start = next_bit(row, runs, end, true)) < runs;) {
      end = next_bit(row, runs, start + 1, false);
      const int64_t first = ((const int64_t *)cuts->data)[start], last = ((const int64_t *)cuts->data)[end];
      if (first < 0 || last < first || last > target->shape[1] * WORD_BITS) {
        return PyErr_Format(PyExc_ValueError, "a cut is out of range");
      }
      set_range((uint64_t *)target->data + place * target->shape[1], first, last);
    }
  }
  Py_RETURN_NONE;
}

static PyObject *count(PyObject *arguments, PyObject *owners) {
  PyObject *given[2], *result;
  if (!PyArg_ParseTuple(arguments, "OO", &given[0], &given[1])) return NULL;
  const Array *rows, *cuts;
  int64_t runs;
  uint64_t *counts;
  if (!(rows = matrix_of(given[0], owners, "rows", "u8", false)) ||
      !(cuts = vector_of(given[1], owners, "cuts", "i8", false)) || (runs = count_runs(rows, cuts)) < 0 ||
      !(counts = new_bytes(2 * rows->shape[0] * sizeof *counts, owners, &result))) {
    return NULL;
  }
  const uint64_t *page_at = (const uint64_t *)cuts->data;
  for (int64_t index = 0; index < rows->shape[0]; index++) {
    const uint64_t *row = (const uint64_t *)rows->data + index * rows->shape[1];
    for (int64_t start, end = 0; (start = next_bit(row, runs, end, true)) < runs;) {
      end = next_bit(row, runs, start + 1, false);
      if (!start) counts[index] = page_at[end];
      counts[rows->shape[0] + index] += page_at[end] - page_at[start];
    }
  }
  Py_INCREF(result);
  return result;
}

enum { MAX_FIELD = 15, MAX_NUMBERS = MAX_FIELD - 1, MAX_VARINT_BYTES = 10, LENGTH_DELIMITED = 2 };

// One node. Those with the same numbers form a list, whose first has `last` and the size of all their names.
typedef struct {
  char *name;
  Py_ssize_t name_bytes, all_name_bytes;
  int64_t next, last;
  bool is_first;
} Node;

static uint8_t *write_varint(uint8_t *out, uint64_t number) {
  for (; number >= 0x80; number >>= 7) *out++ = number | 0x80;
  *out++ = number;
  return out;
}

static bool link_alike(Node *nodes, const Array *numbers, PyObject *owners) {
  const int64_t node_count = numbers->shape[0], width = numbers->shape[1];
  const uint64_t *rows = (const uint64_t *)numbers->data;
  uint64_t size = 4;
  while (size < 2 * (uint64_t)node_count) size *= 2;
  // A hash table of the first nodes, in which 0 marks a free place.
  int64_t *firsts = new_bytes(size * sizeof *firsts, owners, NULL);
  for (int64_t index = 0; firsts && index < node_count; index++) {
    const uint64_t *row = &rows[index * width];
    uint64_t hash = 0;
    for (int64_t column = 0; column < width; column++) hash = (hash + row[column]) * UINT64_C(0x9E3779B97F4A7C15);
    uint64_t place = (hash >> 32) & (size - 1);
    while (firsts[place] && memcmp(row, &rows[(firsts[place] - 1) * width], width * sizeof *row)) {
      place = (place + 1) & (size - 1);
    }
    nodes[index].is_first = !firsts[place];
    if (nodes[index].is_first) firsts[place] = index + 1;
    Node *first = &nodes[firsts[place] - 1];
    if (!nodes[index].is_first) nodes[first->last].next = index;
    first->last = index;
    first->all_name_bytes += nodes[index].name_bytes;
  }
  return firsts != NULL;
}

static uint8_t *write_entry(uint8_t *out, int field, const Node *nodes, int64_t first, const Array *numbers) {
  const uint64_t *row = (const uint64_t *)numbers->data + first * numbers->shape[1];
  uint8_t tail[MAX_NUMBERS * (1 + MAX_VARINT_BYTES)], *tail_end = tail;
  for (int64_t column = 0; column < numbers->shape[1]; column++) {
    if (!row[column]) continue;
    *tail_end++ = (column + 2) << 3;
    tail_end = write_varint(tail_end, row[column]);
  }
  *out++ = field << 3 | LENGTH_DELIMITED;
  out = write_varint(out, nodes[first].all_name_bytes + (tail_end - tail));
  // Node 0 is always a first, so a `next` of 0 ends the list.
  int64_t index = first;
  do {
    memcpy(out, nodes[index].name, nodes[index].name_bytes);
    out += nodes[index].name_bytes;
  } while ((index = nodes[index].next));
  memcpy(out, tail, tail_end - tail);
  return out + (tail_end - tail);
}

static PyObject *entries(PyObject *arguments, PyObject *owners) {
  PyObject *names, *given[2];
  int field;
  if (!PyArg_ParseTuple(arguments, "iO!OO", &field, &PyList_Type, &names, &given[0], &given[1])) return NULL;
  const Array *slots, *numbers;
  if (!(slots = vector_of(given[0], owners, "slots", "i8", false)) ||
      !(numbers = matrix_of(given[1], owners, "numbers", "i8", false))) {
    return NULL;
  }
  const int64_t node_count = slots->shape[0], width = numbers->shape[1];
  if (numbers->shape[0] != node_count) return PyErr_Format(PyExc_ValueError, "each slot needs one row of numbers");
  if (field < 1 || field > MAX_FIELD || width > MAX_NUMBERS) {
    return PyErr_Format(PyExc_ValueError, "a field number is out of range");
  }
  Node *nodes = new_bytes(node_count * sizeof *nodes, owners, NULL);
  if (!nodes) return NULL;
  int64_t most_bytes = node_count * (1 + width) * (1 + MAX_VARINT_BYTES);
  for (int64_t index = 0; index < node_count; index++) {
    PyObject *name = PyList_GetItem(names, ((const int64_t *)slots->data)[index]);
    if (!name || PyBytes_AsStringAndSize(name, &nodes[index].name, &nodes[index].name_bytes)) {
      return PyErr_Format(PyExc_ValueError, "a slot must name bytes in the list");
    }
    most_bytes += nodes[index].name_bytes;
  }
  uint8_t *start = link_alike(nodes, numbers, owners) ? new_bytes(most_bytes, owners, NULL) : NULL, *end = start;
  if (!start) return NULL;
  for (int64_t index = 0; index < node_count; index++) {
    if (nodes[index].is_first) end = write_entry(end, field, nodes, index, numbers);
  }
  return PyBytes_FromStringAndSize((const char *)start, end - start);
}

PyObject *holders_of_runs(PyObject *Py_UNUSED(module), PyObject *arguments) {
  return with_owners(transpose, arguments);
}

PyObject *merge_rows(PyObject *Py_UNUSED(module), PyObject *arguments) { return with_owners(merge, arguments); }

PyObject *count_pages(PyObject *Py_UNUSED(module), PyObject *arguments) { return with_owners(count, arguments); }

PyObject *node_entries(PyObject *Py_UNUSED(module), PyObject *arguments) { return with_owners(entries, arguments); }
