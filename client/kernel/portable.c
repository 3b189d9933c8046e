// The stripe loop in plain C, for any other processor.
#include <string.h>

#include "xxh3.h"

#define ABSORB absorb_portable
#define TARGET
typedef struct {
  uint64_t even, odd;
} Vector;

static inline Vector load(const uint8_t *source) {
  Vector data;
  memcpy(&data.even, source, 8);
  memcpy(&data.odd, source + 8, 8);
  return data;
}

static inline void store(uint8_t *target, Vector data, Write write) {
  (void)write;
  memcpy(target, &data.even, 8);
  memcpy(target + 8, &data.odd, 8);
}

static inline uint64_t product_of_halves(uint64_t word) { return (word & 0xFFFFFFFFu) * (word >> 32); }

static inline Vector accumulate(Vector lanes, Vector data, Vector key) {
  lanes.even += product_of_halves(data.even ^ key.even) + data.odd;
  lanes.odd += product_of_halves(data.odd ^ key.odd) + data.even;
  return lanes;
}

static inline Vector scramble(Vector lanes, Vector key) {
  lanes.even = (lanes.even ^ (lanes.even >> 47) ^ key.even) * SCRAMBLE_PRIME;
  lanes.odd = (lanes.odd ^ (lanes.odd >> 47) ^ key.odd) * SCRAMBLE_PRIME;
  return lanes;
}

#include "absorb.h"
