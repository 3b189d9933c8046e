#include "copy.h"

#include <pthread.h>
#include <stdatomic.h>
#include <string.h>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

// A job of this size would push its own writes out of the cache, so they bypass it.
#define STREAM_JOB_BYTES (1 << 20)
// A run that begins or ends inside a cache line pays for those lines, so it streams only if it is this long.
#define STREAM_UNALIGNED_BYTES 1024
// Two parts of this size fit in the second cache.
#define PREFETCHED_PART_BYTES (256 << 10)
// Short runs pass through a buffer of this size, which stays in the first cache.
#define BUFFER_BYTES 4096
// The work that a thread takes at a time, unless one band is larger. A stop takes effect between turns.
#define TURN_BYTES (256 << 10)

// A position in one slot of a band's parts.
typedef struct {
  const Part *part;
  int64_t slot;
  // The run's offset from the part's base, and its bytes that are still to come.
  int64_t run_offset, left_bytes;
  int64_t indexes[MAX_AXES];
} Cursor;

static int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

static void enter_part(Cursor *cursor, const Part *part) {
  cursor->part = part;
  cursor->run_offset = cursor->slot * part->slot_stride_bytes;
  cursor->left_bytes = part->run_bytes;
  for (int axis = 0; axis < part->axis_count; axis++) cursor->indexes[axis] = 0;
}

// Moves to the next run if this one is used up. The band must have more bytes.
static inline void refill(Cursor *cursor) {
  if (cursor->left_bytes) return;
  const Part *part = cursor->part;
  for (int axis = 0; axis < part->axis_count; axis++) {
    const Axis *each = &part->axes[axis];
    if (++cursor->indexes[axis] < each->size) {
      cursor->run_offset += each->stride_bytes;
      cursor->left_bytes = part->run_bytes;
      return;
    }
    cursor->indexes[axis] = 0;
    cursor->run_offset -= (each->size - 1) * each->stride_bytes;
  }
  enter_part(cursor, part + 1);
}

// The cursor's address in the tensor, or NULL in a gap.
static inline uint8_t *address_of(const Cursor *cursor) {
  const Part *part = cursor->part;
  return part->base ? part->base + (cursor->run_offset + part->run_bytes - cursor->left_bytes) : NULL;
}

static void copy_runs(uint8_t *target, int64_t target_stride, const uint8_t *source, int64_t source_stride,
                      int64_t runs, int64_t run_bytes) {
#define COPY_EACH(size) \
  for (int64_t run = 0; run < runs; run++) memcpy(target + run * target_stride, source + run * source_stride, size)
  // With a constant size, each memcpy is one load and one store.
  switch (run_bytes) {
    case 1: COPY_EACH(1); break;
    case 2: COPY_EACH(2); break;
    case 4: COPY_EACH(4); break;
    case 8: COPY_EACH(8); break;
    case 16: COPY_EACH(16); break;
    default: COPY_EACH(run_bytes);
  }
}

// Copies the cursor's next bytes from or to `buffer`. It leaves alone what `buffer` has for a gap.
static void exchange(Cursor *cursor, uint8_t *buffer, int64_t size_bytes, Direction direction) {
  while (size_bytes) {
    refill(cursor);
    const Part *part = cursor->part;
    uint8_t *in_tensor = address_of(cursor);
    int64_t run_bytes = smaller(cursor->left_bytes, size_bytes), runs = 1, stride_bytes = 0;
    if (run_bytes == part->run_bytes && part->axis_count) {
      runs = smaller(size_bytes / run_bytes, part->axes[0].size - cursor->indexes[0]);
      stride_bytes = part->axes[0].stride_bytes;
      cursor->indexes[0] += runs - 1;
      cursor->run_offset += (runs - 1) * stride_bytes;
    }
    if (in_tensor && direction == GATHER) copy_runs(buffer, run_bytes, in_tensor, stride_bytes, runs, run_bytes);
    if (in_tensor && direction == SCATTER) copy_runs(in_tensor, stride_bytes, buffer, run_bytes, runs, run_bytes);
    cursor->left_bytes -= run_bytes;
    buffer += runs * run_bytes;
    size_bytes -= runs * run_bytes;
  }
}

// Copies bytes of a row by way of `buffer`, which then holds exactly the bytes that were written.
static void copy_through(Cursor *cursor, uint8_t *row, uint8_t *buffer, int64_t size_bytes, Direction direction) {
  if (direction != GATHER) memcpy(buffer, row, size_bytes);
  exchange(cursor, buffer, size_bytes, direction);
  if (direction == GATHER) memcpy(row, buffer, size_bytes);
}

static inline Write write_for(const uint8_t *target, int64_t run_bytes, bool streams) {
  if (!target) return WRITE_NOTHING;
  if (streams && (uintptr_t)target % 64 == 0) return WRITE_STREAM_64;
  if (streams && (uintptr_t)target % 16 == 0 && run_bytes >= STREAM_UNALIGNED_BYTES) return WRITE_STREAM_16;
  return WRITE_CACHED;
}

// The processor cannot foresee the jump from one part to the next. So the next part's slot is prefetched, from
// its first byte on, at the pace of this one. Returns the address that has come due, or 0.
static inline uintptr_t place_in_next_part(const Cursor *cursor, const Band *band, int64_t done_bytes) {
  const Part *part = cursor->part, *next = part + 1;
  const bool is_last = part->start_byte + part->size_bytes == band->size_bytes;
  if (is_last || part->size_bytes > PREFETCHED_PART_BYTES || !next->base) return 0;
  return (uintptr_t)next->base + cursor->slot * next->slot_stride_bytes + (done_bytes - part->start_byte);
}

static uint64_t copy_band(const Job *job, const Band *band, uint8_t *row, int64_t slot, bool streams) {
  const Direction direction = job->direction;
  const Part one_gap = {.run_bytes = band->size_bytes};
  _Alignas(64) uint8_t buffer[BUFFER_BYTES];
  Hash hash = start_hash();
  Cursor cursor;
  cursor.slot = slot;
  enter_part(&cursor, direction == CHECK ? &one_gap : band->parts);

  // The last stripe may overlap the one before it. Both are left to the end, so that no byte is read twice.
  const int64_t body_bytes = ((band->size_bytes - 1) / STRIPE_BYTES - 1) * STRIPE_BYTES;
  for (int64_t done = 0, step_bytes; done < body_bytes; done += step_bytes) {
    refill(&cursor);
    const int64_t run_bytes = cursor.part->run_bytes;
    if (cursor.left_bytes >= STRIPE_BYTES) {
      step_bytes = smaller(cursor.left_bytes, body_bytes - done) / STRIPE_BYTES * STRIPE_BYTES;
      uint8_t *source = direction == GATHER ? address_of(&cursor) : row + done;
      uint8_t *target = direction == GATHER ? row + done : address_of(&cursor);
      Write write = write_for(target, direction == GATHER ? band->size_bytes : run_bytes, streams);
      bool uses_cache = direction == GATHER || write == WRITE_CACHED;
      uintptr_t upcoming = uses_cache ? place_in_next_part(&cursor, band, done) : 0;
      job->absorb(&hash, source, target, step_bytes / STRIPE_BYTES, write, upcoming);
      cursor.left_bytes -= step_bytes;
    } else {
      step_bytes = run_bytes < 4 * STRIPE_BYTES ? smaller(BUFFER_BYTES, body_bytes - done) : STRIPE_BYTES;
      copy_through(&cursor, row + done, buffer, step_bytes, direction);
      job->absorb(&hash, buffer, NULL, step_bytes / STRIPE_BYTES, WRITE_NOTHING, (uintptr_t)row + done + step_bytes);
    }
  }
  const int64_t tail_bytes = band->size_bytes - body_bytes;
  copy_through(&cursor, row + body_bytes, buffer, tail_bytes, direction);
  job->absorb(&hash, buffer, NULL, 1, WRITE_NOTHING, 0);
  return finish_hash(&hash, buffer + tail_bytes - STRIPE_BYTES, band->size_bytes);
}

// What a job's threads share. A row is one band of one page, and rows are taken in order.
typedef struct {
  const Job *job;
  int64_t rows, rows_a_turn;
  bool streams;
  _Atomic int64_t next_row;
} Progress;

static void *take_turns(void *argument) {
  Progress *progress = argument;
  const Job *job = progress->job;
  while (!__atomic_load_n(job->stop, __ATOMIC_RELAXED)) {
    const int64_t first = atomic_fetch_add(&progress->next_row, progress->rows_a_turn);
    if (first >= progress->rows) break;
    for (int64_t row = first; row < smaller(first + progress->rows_a_turn, progress->rows); row++) {
      const int64_t page = row / job->band_count;
      const Band *band = &job->bands[row % job->band_count];
      uint8_t *in_pool = job->pool + job->offsets[page] + (band->start_byte - job->bands[0].start_byte);
      job->digests[row] = copy_band(job, band, in_pool, job->slots[page], progress->streams);
    }
  }
#ifdef __x86_64__
  // Other cores must see the non-temporal stores before the job is reported.
  _mm_sfence();
#endif
  return NULL;
}

int64_t run_job(const Job *job, int threads) {
  const Band *last = &job->bands[job->band_count - 1];
  const int64_t page_bytes = last->start_byte + last->size_bytes - job->bands[0].start_byte;
  Progress progress = {
      .job = job,
      .rows = job->pages * job->band_count,
      .rows_a_turn = 1 + TURN_BYTES * job->band_count / page_bytes,
      .streams = job->pages > STREAM_JOB_BYTES / page_bytes,
  };
  // Threads last for one job, so that none is left to idle or to be lost in a fork.
  // If the process may have no more of them, those that it has do all the work.
  pthread_t helpers[MAX_THREADS];
  int started = 0;
  while (started < threads - 1 && !pthread_create(&helpers[started], NULL, take_turns, &progress)) started++;
  take_turns(&progress);
  while (started) pthread_join(helpers[--started], NULL);
  return smaller(progress.next_row, progress.rows) / job->band_count;
}
