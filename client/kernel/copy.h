// Copies bands of pages between a pool and an engine's tensors, and hashes them in the same pass.
// It trusts its arguments: module.c checks them.
#pragma once

#include <stdbool.h>

#include "xxh3.h"

enum { MAX_AXES = 64, MAX_THREADS = 16 };

typedef struct {
  int64_t size, stride_bytes;
} Axis;

// Consecutive bytes of a band, which lie in a tensor as equally long runs.
typedef struct {
  // Slot 0 of the tensor. It is NULL for a gap: bytes that are hashed, but belong in no tensor.
  uint8_t *base;
  // Its place in the band.
  int64_t start_byte, size_bytes;
  int64_t slot_stride_bytes, run_bytes;
  // The axes that lead from one run to the next, innermost first.
  int axis_count;
  Axis *axes;
} Part;

typedef struct {
  int64_t start_byte, size_bytes;
  // They cover the band, in order.
  const Part *parts;
} Band;

typedef enum { CHECK, SCATTER, GATHER } Direction;

typedef struct {
  Absorb *absorb;
  Direction direction;
  const Band *bands;
  int64_t band_count, pages;
  uint8_t *pool;
  // For each page: where its first band of the job starts in the pool, and its slot.
  const int64_t *offsets, *slots;
  // For each page, one for each band.
  uint64_t *digests;
  // Another thread sets it to end the job early.
  const uint8_t *stop;
} Job;

// Returns how many leading pages are done. Nothing is written after it returns.
int64_t run_job(const Job *job, int threads);
