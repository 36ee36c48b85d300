// The integer dot products of isa/ops.h without VNNI. They suit any width, so avx512bw shares them.
// They are in assembly for the same reason as `accumulate` in ops.h.
#pragma once

#include "isa/vector.h"
#include "isa/x86.h"

GEMM_ISA_BEGIN

GEMM_INLINE I dot_int16(U a, U b) {
  I products;
  asm volatile("vpmaddwd %2, %1, %0" : "=v"(products) : "v"(a), "v"(b));
  return products;
}
GEMM_INLINE I dot_int16(U a, U b, I sum) {
  asm volatile("vpaddd %1, %0, %0" : "+v"(sum) : "v"(dot_int16(a, b)));
  return sum;
}

constexpr bool kInt8DotHas16BitSums = true;
GEMM_INLINE I dot_int8(U nibbles, U bytes) {
  I products;
  asm volatile("vpmaddubsw %2, %1, %0" : "=v"(products) : "v"(nibbles), "v"(bytes));
  return products;
}
GEMM_INLINE I dot_int8(U nibbles, U bytes, I sum) {
  asm volatile("vpaddw %1, %0, %0" : "+v"(sum) : "v"(dot_int8(nibbles, bytes)));
  return sum;
}

// The byte shuffle that puts eight 16-bit values in the given order.
GEMM_INLINE __m128i shuffle_of(const int (&order)[kKStep]) {
  auto lane = [&](int i)
                  __attribute__((always_inline)) { return short(0x0100 + 0x0202 * order[i]); };
  return _mm_setr_epi16(lane(0), lane(1), lane(2), lane(3), lane(4), lane(5), lane(6), lane(7));
}

GEMM_ISA_END
