// The stripe loop for NEON. Its stores are plain, since Arm's server cores detect streaming by themselves.
#include "xxh3.h"

#ifdef __aarch64__
#include <arm_neon.h>

#define ABSORB absorb_neon
#define TARGET
typedef uint64x2_t Vector;

static inline Vector load(const uint8_t *source) { return vreinterpretq_u64_u8(vld1q_u8(source)); }

static inline void store(uint8_t *target, Vector data, Write write) {
  (void)write;
  vst1q_u8(target, vreinterpretq_u8_u64(data));
}

static inline Vector accumulate(Vector lanes, Vector data, Vector key) {
  Vector keyed = veorq_u64(data, key);
  Vector neighbours = vextq_u64(data, data, 1);
  return vaddq_u64(lanes, vmlal_u32(neighbours, vmovn_u64(keyed), vshrn_n_u64(keyed, 32)));
}

static inline Vector scramble(Vector lanes, Vector key) {
  uint32x2_t prime = vdup_n_u32(SCRAMBLE_PRIME);
  Vector mixed = veorq_u64(veorq_u64(lanes, vshrq_n_u64(lanes, 47)), key);
  Vector high = vmull_u32(vshrn_n_u64(mixed, 32), prime);
  return vmlal_u32(vshlq_n_u64(high, 32), vmovn_u64(mixed), prime);
}

#include "absorb.h"
#endif
