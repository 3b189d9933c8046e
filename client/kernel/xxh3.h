// Unseeded XXH3-64 of more than 240 bytes, written from the algorithm's specification.
//
// The input is cut into stripes of 64 bytes, and each is added to eight 64-bit lanes. The lanes are
// scrambled after every 16 stripes. The last 64 bytes have a key of their own, and may overlap the
// stripe before them.
#pragma once

#include <stddef.h>
#include <stdint.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The kernel needs a little-endian processor."
#endif

enum { STRIPE_BYTES = 64, BLOCK_STRIPES = 16, MIN_INPUT_BYTES = 241 };
// Places in the secret.
enum { SCRAMBLE_KEY = 128, LAST_STRIPE_KEY = 121, MERGE_KEY = 11 };
#define SCRAMBLE_PRIME 0x9E3779B1u

extern const uint8_t SECRET[192];

typedef struct {
  // They are stored after each run. Where that store crosses a memory page, short runs take six times as long.
  _Alignas(64) uint64_t lanes[8];
  // The stripes added since the last scramble.
  size_t stripes;
} Hash;

typedef enum {
  WRITE_NOTHING,
  WRITE_CACHED,
  // Non-temporal stores, for a target that is aligned to 16 or to 64 bytes.
  WRITE_STREAM_16,
  WRITE_STREAM_64,
} Write;

// Adds stripes to the hash, and writes the same registers to `target`. Each byte is read once.
// Meanwhile it prefetches as many bytes from `upcoming`, unless that is 0.
typedef void Absorb(Hash *hash, const uint8_t *source, uint8_t *target, size_t stripes, Write write,
                    uintptr_t upcoming);

Absorb absorb_avx512, absorb_avx2, absorb_neon, absorb_portable;

Hash start_hash(void);
uint64_t finish_hash(Hash *hash, const uint8_t *last_stripe, uint64_t input_bytes);
