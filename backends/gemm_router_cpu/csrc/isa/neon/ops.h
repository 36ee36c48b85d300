// The operations of isa/ops.h, for NEON.
#pragma once

#include <arm_neon.h>

#include "isa/vector.h"

GEMM_ISA_BEGIN

inline bool has_fast_decode() { return false; }

GEMM_INLINE F fma(F a, F b, F c) {
  return (F)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}
GEMM_INLINE F accumulate(F a, F b, F sum) { return fma(a, b, sum); }

GEMM_INLINE F widen_f16(uint16x4_t bits) { return (F)vcvt_f32_f16(vreinterpret_f16_u16(bits)); }
GEMM_INLINE F load_f16(const void* from) { return widen_f16(load<uint16x4_t>(from)); }
GEMM_INLINE F load_bf16(const void* from) { return (F)vshll_n_u16(load<uint16x4_t>(from), 16); }

GEMM_INLINE U load_u8(const void* from) {
  return (U)vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load<std::uint32_t>(from)))));
}

GEMM_INLINE void store_f16(void* to, F value) { store(to, vcvt_f16_f32((float32x4_t)value)); }
GEMM_INLINE void store_u16(void* to, U value) { store(to, vmovn_u32((uint32x4_t)value)); }

// An index past the sixteen bytes gives zero.
GEMM_INLINE U pick_bytes(U bytes, U index) {
  return (U)vqtbl1q_u8((uint8x16_t)bytes, (uint8x16_t)index);
}

GEMM_INLINE void store_u8(void* to, U value) { store(to, pick_bytes(value, U{0x0c080400})[0]); }

GEMM_INLINE F f16_half(U words, int half) {
  return widen_f16(half ? vshrn_n_u32((uint32x4_t)words, 16) : vmovn_u32((uint32x4_t)words));
}

GEMM_INLINE U byte_on_top(U words, int byte) {
  if (byte == 0) return words << 24;
  return pick_bytes(words, (U{0, 4, 8, 12} + byte) << 24 | 0xffffffu);
}

GEMM_INLINE U lookup_u8(const std::int8_t (&table)[16], U index) {
  return pick_bytes(load<U>(table), index);
}

constexpr bool kInt8DotHas16BitSums = false;
constexpr unsigned kByteDotBias = 0;
GEMM_INLINE I dot_int8(U nibbles, U bytes, I sum) {
#ifdef GEMM_HAS_SDOT
  // Some compilers declare an extension's intrinsics only if the whole file is compiled for it.
  asm("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(nibbles), "w"(bytes));
  return sum;
#else
  // Two products fit in 16 bits, since no code of x is -128.
  const int8x16_t a = (int8x16_t)nibbles, b = (int8x16_t)bytes;
  const int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
  return (I)vpadalq_s16((int32x4_t)sum, pairs);
#endif
}
GEMM_INLINE I dot_int8(U nibbles, U bytes) { return dot_int8(nibbles, bytes, I{}); }
GEMM_INLINE I widen_sums(I sum) { return sum; }

GEMM_INLINE void transpose(const char* from, Index pitch, U out[kLanes]) {
  const uint32x4_t a = load<uint32x4_t>(from), b = load<uint32x4_t>(from + pitch);
  const uint32x4_t c = load<uint32x4_t>(from + 2 * pitch), d = load<uint32x4_t>(from + 3 * pitch);
  const uint32x4_t low_ac = vzip1q_u32(a, c), high_ac = vzip2q_u32(a, c);
  const uint32x4_t low_bd = vzip1q_u32(b, d), high_bd = vzip2q_u32(b, d);
  out[0] = (U)vzip1q_u32(low_ac, low_bd), out[1] = (U)vzip2q_u32(low_ac, low_bd);
  out[2] = (U)vzip1q_u32(high_ac, high_bd), out[3] = (U)vzip2q_u32(high_ac, high_bd);
}

GEMM_INLINE I largest_lane(I value) { return I{} + vmaxvq_s32((int32x4_t)value); }
GEMM_INLINE float sum_lanes(F value) { return vaddvq_f32((float32x4_t)value); }

GEMM_ISA_END
