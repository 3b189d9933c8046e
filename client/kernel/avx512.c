// The stripe loop for AVX-512.
#include "xxh3.h"

#ifdef __x86_64__
#include <immintrin.h>

#define ABSORB absorb_avx512
#define TARGET __attribute__((target("avx512f")))
typedef __m512i Vector;

TARGET static inline Vector load(const uint8_t *source) { return _mm512_loadu_si512(source); }

TARGET static inline void store(uint8_t *target, Vector data, Write write) {
  if (write == WRITE_STREAM_64) {
    _mm512_stream_si512((void *)target, data);
  } else if (write == WRITE_STREAM_16) {
    _mm_stream_si128((__m128i *)target, _mm512_castsi512_si128(data));
    _mm_stream_si128((__m128i *)target + 1, _mm512_extracti32x4_epi32(data, 1));
    _mm_stream_si128((__m128i *)target + 2, _mm512_extracti32x4_epi32(data, 2));
    _mm_stream_si128((__m128i *)target + 3, _mm512_extracti32x4_epi32(data, 3));
  } else {
    _mm512_storeu_si512(target, data);
  }
}

TARGET static inline Vector accumulate(Vector lanes, Vector data, Vector key) {
  Vector keyed = _mm512_xor_si512(data, key);
  Vector products = _mm512_mul_epu32(keyed, _mm512_srli_epi64(keyed, 32));
  Vector neighbours = _mm512_shuffle_epi32(data, _MM_PERM_BADC);
  return _mm512_add_epi64(lanes, _mm512_add_epi64(products, neighbours));
}

TARGET static inline Vector scramble(Vector lanes, Vector key) {
  Vector prime = _mm512_set1_epi64(SCRAMBLE_PRIME);
  Vector mixed = _mm512_xor_si512(_mm512_xor_si512(lanes, _mm512_srli_epi64(lanes, 47)), key);
  Vector high = _mm512_mul_epu32(_mm512_srli_epi64(mixed, 32), prime);
  return _mm512_add_epi64(_mm512_mul_epu32(mixed, prime), _mm512_slli_epi64(high, 32));
}

#include "absorb.h"
#endif
