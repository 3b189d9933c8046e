// The stripe loop for AVX2.
#include "xxh3.h"

#ifdef __x86_64__
#include <immintrin.h>

#define ABSORB absorb_avx2
#define TARGET __attribute__((target("avx2")))
typedef __m256i Vector;

TARGET static inline Vector load(const uint8_t *source) { return _mm256_loadu_si256((const void *)source); }

TARGET static inline void store(uint8_t *target, Vector data, Write write) {
  if (write == WRITE_STREAM_64) {
    _mm256_stream_si256((void *)target, data);
  } else if (write == WRITE_STREAM_16) {
    _mm_stream_si128((__m128i *)target, _mm256_castsi256_si128(data));
    _mm_stream_si128((__m128i *)target + 1, _mm256_extracti128_si256(data, 1));
  } else {
    _mm256_storeu_si256((void *)target, data);
  }
}

TARGET static inline Vector accumulate(Vector lanes, Vector data, Vector key) {
  Vector keyed = _mm256_xor_si256(data, key);
  Vector products = _mm256_mul_epu32(keyed, _mm256_srli_epi64(keyed, 32));
  Vector neighbours = _mm256_shuffle_epi32(data, _MM_SHUFFLE(1, 0, 3, 2));
  return _mm256_add_epi64(lanes, _mm256_add_epi64(products, neighbours));
}

TARGET static inline Vector scramble(Vector lanes, Vector key) {
  Vector prime = _mm256_set1_epi64x(SCRAMBLE_PRIME);
  Vector mixed = _mm256_xor_si256(_mm256_xor_si256(lanes, _mm256_srli_epi64(lanes, 47)), key);
  Vector high = _mm256_mul_epu32(_mm256_srli_epi64(mixed, 32), prime);
  return _mm256_add_epi64(_mm256_mul_epu32(mixed, prime), _mm256_slli_epi64(high, 32));
}

#include "absorb.h"
#endif
