// The loop that hashes and copies, for one instruction set. The file that includes it defines:
//
//   ABSORB      the function's name
//   TARGET      the attribute that enables the instructions
//   Vector      an even number of lanes
//   load, store, accumulate and scramble

#define VECTORS (STRIPE_BYTES / sizeof(Vector))
#define EACH_VECTOR _Pragma("GCC unroll 4") for (size_t i = 0, at = 0; i < VECTORS; i++, at += sizeof(Vector))

// How far ahead of the loads memory is requested. A prefetch of an unmapped address does not fault.
#define PREFETCH_BYTES 2048
#define SECOND_CACHE 2

// It is inlined with a constant `write`, so that the loop has no branch on it.
TARGET __attribute__((always_inline)) static inline void absorb_with(
    Hash *hash, const uint8_t *source, uint8_t *target, size_t stripes, Write write, uintptr_t upcoming) {
  Vector lanes[VECTORS];
  EACH_VECTOR lanes[i] = load((const uint8_t *)hash->lanes + at);
  size_t in_block = hash->stripes;
  for (size_t done = 0; done < stripes * STRIPE_BYTES; done += STRIPE_BYTES) {
    __builtin_prefetch((const void *)((uintptr_t)source + done + PREFETCH_BYTES));
    if (upcoming) __builtin_prefetch((const void *)(upcoming + done), 0, SECOND_CACHE);
    Vector data[VECTORS];
    EACH_VECTOR data[i] = load(source + done + at);
    if (write != WRITE_NOTHING) {
      EACH_VECTOR store(target + done + at, data[i], write);
    }
    EACH_VECTOR lanes[i] = accumulate(lanes[i], data[i], load(SECRET + 8 * in_block + at));
    if (++in_block == BLOCK_STRIPES) {
      EACH_VECTOR lanes[i] = scramble(lanes[i], load(SECRET + SCRAMBLE_KEY + at));
      in_block = 0;
    }
  }
  EACH_VECTOR store((uint8_t *)hash->lanes + at, lanes[i], WRITE_CACHED);
  hash->stripes = in_block;
}

TARGET void ABSORB(Hash *hash, const uint8_t *source, uint8_t *target, size_t stripes, Write write,
                   uintptr_t upcoming) {
  switch (write) {
    case WRITE_NOTHING: absorb_with(hash, source, target, stripes, WRITE_NOTHING, upcoming); break;
    case WRITE_CACHED: absorb_with(hash, source, target, stripes, WRITE_CACHED, upcoming); break;
    case WRITE_STREAM_16: absorb_with(hash, source, target, stripes, WRITE_STREAM_16, upcoming); break;
    case WRITE_STREAM_64: absorb_with(hash, source, target, stripes, WRITE_STREAM_64, upcoming); break;
  }
}
