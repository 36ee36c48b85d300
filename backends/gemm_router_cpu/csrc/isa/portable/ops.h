// The operations of isa/ops.h, in the compiler's own vectors.
#pragma once

#include "isa/vector.h"

GEMM_ISA_BEGIN

typedef std::uint16_t Halves __attribute__((vector_size(2 * kLanes)));
typedef std::uint8_t Bytes __attribute__((vector_size(kLanes)));

inline bool has_fast_decode() { return false; }

GEMM_INLINE F fma(F a, F b, F c) { return a * b + c; }
GEMM_INLINE F accumulate(F a, F b, F sum) { return fma(a, b, sum); }

GEMM_INLINE U load_u16(const void* from) { return __builtin_convertvector(load<Halves>(from), U); }
GEMM_INLINE void store_u16(void* to, U value) { store(to, __builtin_convertvector(value, Halves)); }
GEMM_INLINE U load_u8(const void* from) { return __builtin_convertvector(load<Bytes>(from), U); }
GEMM_INLINE void store_u8(void* to, U value) { store(to, __builtin_convertvector(value, Bytes)); }
GEMM_INLINE F load_bf16(const void* from) { return (F)(load_u16(from) << 16); }

GEMM_INLINE U byte_on_top(U words, int byte) { return words << (24 - 8 * byte) & 0xff000000u; }

GEMM_INLINE U lookup_u8(const std::int8_t (&table)[16], U index) {
  S8 found;
  for (int i = 0; i < 4 * kLanes; ++i) found[i] = table[((U8)index)[i]];
  return (U)found;
}

constexpr bool kInt8DotHas16BitSums = true;
GEMM_INLINE I dot_int8(U nibbles, U bytes, I sum) {
  const S16 even = (S16)(bytes << 8 & 0xff00ff00u) >> 8, odd = (S16)bytes >> 8;
  return (I)((U16)sum + ((U16)nibbles & 255) * (U16)even + ((U16)nibbles >> 8) * (U16)odd);
}
GEMM_INLINE I dot_int8(U nibbles, U bytes) { return dot_int8(nibbles, bytes, I{}); }
GEMM_INLINE I widen_sums(I sum) { return ((I)((U)sum << 16) >> 16) + (sum >> 16); }

GEMM_INLINE F f16_half(U words, int half) {
  const U bits = half ? words >> 16 : words;
  const U size = bits & 0x7fffu;
  const F normal = (F)((size << 13) + (112u << 23));
  const F special = (F)((size << 13) | 0x7f800000u);
  const F value =
      select((I)size < 0x400, to_float(size) * 0x1p-24f, select((I)size < 0x7c00, normal, special));
  return (F)((U)value | ((bits & 0x8000u) << 16));
}

GEMM_INLINE F load_f16(const void* from) { return f16_half(load_u16(from), 0); }

GEMM_INLINE void store_f16(void* to, F value) {
  const F size = magnitude(value);
  const U bits = (U)size;
  const U normal = (bits - (112u << 23) + 0xfffu + ((bits >> 13) & 1u)) >> 13;
  const U subnormal = (U)(size + 0.5f) & 0x7ffu;  // the ulp of 0.5f is f16's smallest value
  const U special = (U)select(size == size, (F)(U{} + 0x7c00u), (F)(U{} + 0x7e00u));
  const F rounded =
      select(size < 0x1p-14f, (F)subnormal, select(size < 65520.f, (F)normal, (F)special));
  store_u16(to, (U)rounded | (((U)value >> 16) & 0x8000u));
}

GEMM_INLINE void transpose(const char* from, Index pitch, U out[kLanes]) {
  const U a = load<U>(from), b = load<U>(from + pitch);
  const U c = load<U>(from + 2 * pitch), d = load<U>(from + 3 * pitch);
  GEMM_UNROLL
  for (int j = 0; j < kLanes; ++j) out[j] = U{a[j], b[j], c[j], d[j]};
}

GEMM_INLINE I largest_lane(I value) {
  return I{} + std::max({value[0], value[1], value[2], value[3]});
}

GEMM_INLINE float sum_lanes(F value) { return (value[0] + value[2]) + (value[1] + value[3]); }

GEMM_ISA_END
