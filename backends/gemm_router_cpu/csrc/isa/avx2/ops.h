// The operations of isa/ops.h, for AVX2.
#pragma once

#include "isa/avx2/integer_dots.h"

GEMM_ISA_BEGIN

inline bool has_fast_decode() { return false; }

GEMM_INLINE F fma(F a, F b, F c) { return _mm256_fmadd_ps(a, b, c); }

// The assembly keeps each sum in its register, and the instructions in program order. With twelve
// sums in sixteen registers, GCC otherwise moves them about and spills some.
GEMM_INLINE F accumulate(F a, F b, F sum) {
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
}

GEMM_INLINE F load_f16(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }

// One shuffle does the work of a zero extension and a shift.
GEMM_INLINE F load_bf16(const void* from) {
  const U order = {0x0100ffff, 0x0302ffff, 0x0504ffff, 0x0706ffff,
                   0x0908ffff, 0x0b0affff, 0x0d0cffff, 0x0f0effff};
  return (F)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(from)), (__m256i)order);
}

GEMM_INLINE U load_u8(const void* from) {
  return (U)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<long long>(from)));
}

GEMM_INLINE void store_u8(void* to, U value) {
  const __m256i bytes = _mm256_shuffle_epi8((__m256i)value, _mm256_set1_epi32(0x0c080400));
  store(to, _mm_cvtsi128_si64(_mm_unpacklo_epi32(_mm256_castsi256_si128(bytes),
                                                 _mm256_extracti128_si256(bytes, 1))));
}

GEMM_INLINE U byte_on_top(U words, int byte) {
  if (byte == 3) return words & 0xff000000u;
  const U order = U{0, 4, 8, 12, 0, 4, 8, 12} + byte;
  return (U)_mm256_shuffle_epi8((__m256i)words, (__m256i)(order << 24 | 0x808080u));
}

GEMM_INLINE U lookup_u8(const std::int8_t (&table)[16], U index) {
  return (U)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), (__m256i)index);
}

GEMM_INLINE I widen_sums(I sum) { return (I)_mm256_madd_epi16((__m256i)sum, _mm256_set1_epi16(1)); }

GEMM_INLINE void store_i16(void* to, I value, const int (&order)[kKStep]) {
  const __m128i words = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)value),
                                        _mm256_extracti128_si256((__m256i)value, 1));
  store(to, _mm_shuffle_epi8(words, shuffle_of(order)));
}

GEMM_INLINE I truncate(F value) { return (I)_mm256_cvttps_epi32(value); }
GEMM_INLINE unsigned lane_bits(I mask) { return _mm256_movemask_ps((F)mask); }

GEMM_INLINE I largest_lane(I value) {
  value = larger(value, (I)_mm256_permute4x64_epi64((__m256i)value, 0x4e));
  value = larger(value, (I)_mm256_shuffle_epi32((__m256i)value, 0x4e));
  return larger(value, (I)_mm256_shuffle_epi32((__m256i)value, 0xb1));
}

GEMM_INLINE __m128i narrow(U value) {
  return _mm_packus_epi32(_mm256_castsi256_si128((__m256i)value),
                          _mm256_extracti128_si256((__m256i)value, 1));
}

GEMM_INLINE void store_u16(void* to, U value) { store(to, narrow(value)); }

GEMM_INLINE void store_f16(void* to, F value) {
  store(to, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

GEMM_INLINE F f16_half(U words, int half) {
  const U order = {0x05040100, 0x0d0c0908, 0x07060302, 0x0f0e0b0a,
                   0x05040100, 0x0d0c0908, 0x07060302, 0x0f0e0b0a};
  const __m256i sorted =
      _mm256_permute4x64_epi64(_mm256_shuffle_epi8((__m256i)words, (__m256i)order), 0xd8);
  return _mm256_cvtph_ps(half ? _mm256_extracti128_si256(sorted, 1)
                              : _mm256_castsi256_si128(sorted));
}

// The loads move data between the 128-bit halves, so that no shuffle has to.
GEMM_INLINE void transpose(const char* from, Index pitch, U out[kLanes]) {
  GEMM_UNROLL
  for (int half = 0; half < 2; ++half) {
    __m256i r[4];
    GEMM_UNROLL
    for (int i = 0; i < 4; ++i) {
      const char* row = from + i * pitch + 16 * half;
      r[i] = _mm256_inserti128_si256(_mm256_castsi128_si256(load<__m128i>(row)),
                                     load<__m128i>(row + 4 * pitch), 1);
    }
    const __m256i a = _mm256_unpacklo_epi32(r[0], r[1]), b = _mm256_unpackhi_epi32(r[0], r[1]);
    const __m256i c = _mm256_unpacklo_epi32(r[2], r[3]), d = _mm256_unpackhi_epi32(r[2], r[3]);
    out[4 * half + 0] = (U)_mm256_unpacklo_epi64(a, c);
    out[4 * half + 1] = (U)_mm256_unpackhi_epi64(a, c);
    out[4 * half + 2] = (U)_mm256_unpacklo_epi64(b, d);
    out[4 * half + 3] = (U)_mm256_unpackhi_epi64(b, d);
  }
}

GEMM_INLINE float sum_lanes(F value) {
  __m128 sum = _mm256_castps256_ps128(value) + _mm256_extractf128_ps(value, 1);
  sum += _mm_movehl_ps(sum, sum);
  return sum[0] + sum[1];
}

GEMM_ISA_END
