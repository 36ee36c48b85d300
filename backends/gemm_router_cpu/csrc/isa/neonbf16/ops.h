// The operations that GEMM_HAS_BF16_DOT promises, and those of decode/to_bf16_by_bytes.h.
#pragma once

#include "isa/neon/ops.h"

GEMM_ISA_BEGIN

// Each lane of a and b holds two bf16 values, and both products are added to c's. It rounds to odd,
// and flushes subnormals to zero.
GEMM_INLINE F dot_bf16(U a, U b, F c) {
  asm("bfdot %0.4s, %1.8h, %2.8h" : "+w"(c) : "w"(a), "w"(b));
  return c;
}

// Replaces each byte, which must be under 32, by that entry of the table.
GEMM_INLINE U lookup_u5(const std::uint8_t (&table)[32], U index) {
  return (U)vqtbl2q_u8({{vld1q_u8(table), vld1q_u8(table + 16)}}, (uint8x16_t)index);
}

// Pairs the even (0) or the odd (1) bytes of `low` with those of `high`, as 16-bit elements.
GEMM_INLINE U pair_bytes(U low, U high, int odd) {
  const uint8x16_t a = (uint8x16_t)low, b = (uint8x16_t)high;
  return (U)(odd ? vtrn2q_u8(a, b) : vtrn1q_u8(a, b));
}

GEMM_ISA_END
