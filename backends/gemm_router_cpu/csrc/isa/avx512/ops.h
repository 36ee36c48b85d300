// The rest of the operations of isa/ops.h for AVX-512 with VNNI, and those that GEMM_HAS_BF16_DOT
// promises.
#pragma once

#include "isa/avx512bw/shared_ops.h"

GEMM_ISA_BEGIN

// This holds from Zen 5, which is the first of AMD's cores to have VP2INTERSECT.
inline bool has_fast_decode() {
  return __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512vp2intersect");
}

// Each lane of a and b holds two bf16 values, and both products are added to c's.
GEMM_INLINE F dot_bf16(U a, U b, F c) {
  return (F)_mm512_dpbf16_ps((__m512)c, (__m512bh)a, (__m512bh)b);
}

// Each 16-bit element picks one of the table's 32 by its low five bits.
GEMM_INLINE U lookup_u16(U table, U index) {
  return (U)_mm512_permutexvar_epi16((__m512i)index, (__m512i)table);
}

// Each byte picks one of the table's by its low seven bits.
GEMM_INLINE U lookup_u7(const std::uint8_t (&table)[128], U index) {
  return (U)_mm512_permutex2var_epi8(load<__m512i>(table), (__m512i)index,
                                     load<__m512i>(table + 64));
}

// Interleaves the first (0) or last (1) two bytes of each word of `low` and `high`, which gives two
// 16-bit elements.
GEMM_INLINE U zip_bytes(U low, U high, int half) {
  const U lane = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const U order = (4 * lane + 2 * half) * 0x01010101u + 0x41014000u;
  return (U)_mm512_permutex2var_epi8((__m512i)low, (__m512i)order, (__m512i)high);
}

GEMM_INLINE U byte_magnitudes(U bytes) { return (U)_mm512_abs_epi8((__m512i)bytes); }

// Copies each lane's low byte into all four of its bytes.
GEMM_INLINE U broadcast_low_byte(U words) {
  const U order = U{0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12} * 0x01010101u;
  return (U)_mm512_shuffle_epi8((__m512i)words, (__m512i)order);
}

// Puts each sixteen bytes in the given order.
GEMM_INLINE U reorder_bytes(U bytes, const std::int8_t (&order)[16]) {
  return (U)_mm512_shuffle_epi8((__m512i)bytes, _mm512_broadcast_i32x4(load<__m128i>(order)));
}

// Stores the low byte of each lane, in the given order.
GEMM_INLINE void store_u8(void* to, U value, const std::int8_t (&order)[16]) {
  store(to, _mm_shuffle_epi8(_mm512_cvtepi32_epi8((__m512i)value), load<__m128i>(order)));
}

constexpr bool kInt8DotHas16BitSums = false;
constexpr unsigned kByteDotBias = 128;
GEMM_INLINE I dot_int8(U nibbles, U bytes, I sum) {
  return (I)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)nibbles, (__m512i)bytes);
}
GEMM_INLINE I dot_int8(U nibbles, U bytes) { return dot_int8(nibbles, bytes, I{}); }
GEMM_INLINE I widen_sums(I sum) { return sum; }

GEMM_ISA_END
