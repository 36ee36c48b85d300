// The quantized decoders of to_bf16.h, for an instruction set that can look up only bytes.
#pragma once

#include "decode/to_bf16.h"

#if defined(GEMM_HAS_BF16_DOT) && !defined(GEMM_HAS_F32_LOOKUP)
GEMM_ISA_BEGIN

// Each code is looked up twice, for the two bytes of its value. Operands j and j + 2 share that.
template <class Codes>
struct LookedUpToBf16 : NibbleToBf16 {
  static GEMM_INLINE U operand(const char* words, int op, U zero) {
    const U index = (load<U>(words) >> op % 2 * 4 & 0x0f0f0f0fu) + zero;
    return pair_bytes(lookup_u5(Codes::kTables.low, index), lookup_u5(Codes::kTables.high, index),
                      op / 2);
  }
};

// Entry i holds i - kZero.
template <int kZero>
struct IntegerCodes {
  static constexpr ByteTables<32> kTables{[](int i) {
    return i < kZero ? 0x8000 | bf16_bits(kZero - i, 0) : bf16_bits(i - kZero, 0);
  }};
};

struct E2M1Codes {
  static constexpr ByteTables<32> kTables{[](int i) {
    return (i & 8) << 12 | (i % 8 < 2 ? bf16_bits(i % 2, -1) : bf16_bits(2 + i % 2, i % 8 / 2 - 2));
  }};
};

using Int4ToBf16 = LookedUpToBf16<IntegerCodes<8>>;

struct AsymmetricInt4ToBf16 : LookedUpToBf16<IntegerCodes<16>> {
  static constexpr bool kZeros = true;
  static GEMM_INLINE U zero_point(F zero) {
    return (U) __builtin_convertvector(16.f - zero, I) * 0x01010101u;
  }
};

struct E2M1ToBf16 : LookedUpToBf16<E2M1Codes> {
  static constexpr bool kFoldsScale = true;
  static GEMM_INLINE U scaled_operand(const char* words, int op, F scale) {
    const U pair = operand(words, op, U{});
    return bf16_pair((F)(pair << 16) * scale, (F)(pair & 0xffff0000u) * scale);
  }
};

// Converts each byte to f32, from the top of its lane.
template <F kValue(U)>
struct WidenedToBf16 : Bf16Decoder {
  static constexpr int kWords = 2;
  static constexpr bool kScaled = true;
  static GEMM_INLINE U operand(const char* words, int op, U) {
    const U word = load<U>(words + op / 2 * kWordPitch);
    return bf16_pair(kValue(byte_on_top(word, op % 2 * 2)),
                     kValue(byte_on_top(word, op % 2 * 2 + 1)));
  }
};

GEMM_INLINE F int8_on_top(U code) { return to_float((U)((I)code >> 24)); }

GEMM_INLINE F e4m3_on_top(U code) {
  const U size = code & 0x7f000000u;
  const F value = select(size == 0x7f000000u, splat(__builtin_nanf("")), (F)(size >> 4) * 0x1p120f);
  return with_sign_of((F)code, value);
}

using Int8ToBf16 = WidenedToBf16<int8_on_top>;
using E4M3ToBf16 = WidenedToBf16<e4m3_on_top>;

GEMM_ISA_END
#endif
