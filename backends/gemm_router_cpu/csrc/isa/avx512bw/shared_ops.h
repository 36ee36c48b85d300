// The operations of isa/ops.h that are the same for avx512bw and avx512.
#pragma once

#include "isa/vector.h"
#include "isa/x86.h"

GEMM_ISA_BEGIN

GEMM_INLINE F fma(F a, F b, F c) { return (F)_mm512_fmadd_ps((__m512)a, (__m512)b, (__m512)c); }
GEMM_INLINE F accumulate(F a, F b, F sum) { return fma(a, b, sum); }

GEMM_INLINE F load_f16(const void* from) { return (F)_mm512_cvtph_ps(load<__m256i>(from)); }

GEMM_INLINE F load_bf16(const void* from) {
  return (F)((U)_mm512_cvtepu16_epi32(load<__m256i>(from)) << 16);
}

GEMM_INLINE U load_u8(const void* from) { return (U)_mm512_cvtepu8_epi32(load<__m128i>(from)); }

GEMM_INLINE void store_u8(void* to, U value) { store(to, _mm512_cvtepi32_epi8((__m512i)value)); }

GEMM_INLINE U byte_on_top(U words, int byte) {
  if (byte == 3) return words & 0xff000000u;
  const U order = U{0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12} + byte;
  return (U)_mm512_shuffle_epi8((__m512i)words, (__m512i)(order << 24 | 0x808080u));
}

GEMM_INLINE U lookup_u8(const std::int8_t (&table)[16], U index) {
  return (U)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), (__m512i)index);
}

GEMM_INLINE F lookup_f32(F table, U index) {
  return (F)_mm512_permutexvar_ps((__m512i)index, (__m512)table);
}

GEMM_INLINE void store_u16(void* to, U value) { store(to, _mm512_cvtepi32_epi16((__m512i)value)); }

GEMM_INLINE void store_f16(void* to, F value) {
  store(to, _mm512_cvtps_ph((__m512)value, _MM_FROUND_TO_NEAREST_INT));
}

GEMM_INLINE F f16_half(U words, int half) {
  return (F)_mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)(half ? words >> 16 : words)));
}

GEMM_INLINE void transpose(const char* from, Index pitch, U out[kLanes]) {
  __m512i t[4][4];  // each 128-bit block of t[q][j] holds its word j of rows 4q to 4q + 3
  GEMM_UNROLL
  for (int q = 0; q < 4; ++q) {
    const char* row = from + 4 * q * pitch;
    const __m512i r0 = load<__m512i>(row), r1 = load<__m512i>(row + pitch);
    const __m512i r2 = load<__m512i>(row + 2 * pitch), r3 = load<__m512i>(row + 3 * pitch);
    const __m512i a = _mm512_unpacklo_epi32(r0, r1), b = _mm512_unpackhi_epi32(r0, r1);
    const __m512i c = _mm512_unpacklo_epi32(r2, r3), d = _mm512_unpackhi_epi32(r2, r3);
    t[q][0] = _mm512_unpacklo_epi64(a, c);
    t[q][1] = _mm512_unpackhi_epi64(a, c);
    t[q][2] = _mm512_unpacklo_epi64(b, d);
    t[q][3] = _mm512_unpackhi_epi64(b, d);
  }
  GEMM_UNROLL
  for (int j = 0; j < 4; ++j) {
    const __m512i a = _mm512_shuffle_i32x4(t[0][j], t[1][j], 0x88);
    const __m512i b = _mm512_shuffle_i32x4(t[0][j], t[1][j], 0xdd);
    const __m512i c = _mm512_shuffle_i32x4(t[2][j], t[3][j], 0x88);
    const __m512i d = _mm512_shuffle_i32x4(t[2][j], t[3][j], 0xdd);
    out[j] = (U)_mm512_shuffle_i32x4(a, c, 0x88);
    out[j + 4] = (U)_mm512_shuffle_i32x4(b, d, 0x88);
    out[j + 8] = (U)_mm512_shuffle_i32x4(a, c, 0xdd);
    out[j + 12] = (U)_mm512_shuffle_i32x4(b, d, 0xdd);
  }
}

GEMM_INLINE I largest_lane(I value) { return I{} + _mm512_reduce_max_epi32((__m512i)value); }

GEMM_INLINE float sum_lanes(F value) { return _mm512_reduce_add_ps((__m512)value); }

GEMM_ISA_END
