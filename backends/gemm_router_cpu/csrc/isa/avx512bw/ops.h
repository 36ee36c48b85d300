// The rest of the operations of isa/ops.h, for Skylake's AVX-512. Its integer arithmetic is AVX2's
// at twice the width.
#pragma once

#include "isa/avx2/integer_dots.h"
#include "isa/avx512bw/shared_ops.h"

GEMM_ISA_BEGIN

inline bool has_fast_decode() { return false; }

GEMM_INLINE I widen_sums(I sum) { return (I)_mm512_madd_epi16((__m512i)sum, _mm512_set1_epi16(1)); }

GEMM_INLINE void store_i16(void* to, I value, const int (&order)[kKStep]) {
  store(to, _mm256_shuffle_epi8(_mm512_cvtepi32_epi16((__m512i)value),
                                _mm256_broadcastsi128_si256(shuffle_of(order))));
}

GEMM_INLINE I truncate(F value) { return (I)_mm512_cvttps_epi32((__m512)value); }
GEMM_INLINE unsigned lane_bits(I mask) { return _mm512_movepi32_mask((__m512i)mask); }

GEMM_ISA_END
