// Decoders for x quantized to bytes, which is what act_quant="int8" asks for. Except on AMX, an
// INT8 weight's are in int8_by_int8.h.
#pragma once

#include "decode/decoder.h"

GEMM_ISA_BEGIN

// One operand is the four low nibbles of a word, and the other is the four high ones.
struct Int4ToUint8 : IntegerDecoder {
  static constexpr int kWords = 1, kOps = 2, kXStats = 3;
  static constexpr bool kZeros = true, kMergesXBlocks = true;
  static GEMM_INLINE U operand(const char* words, int op) {
    return load<U>(words) >> 4 * op & 0x0f0f0f0fu;
  }
  template <class... Sum>
  static GEMM_INLINE I dot(U nibbles, U bytes, Sum... sum) {
    return dot_int8(nibbles, bytes, sum...);
  }
  static GEMM_INLINE I total(I sum) { return widen_sums(sum); }
};

// A dot product that adds into 32 bits subtracts the zero point for free, as its first addend.
struct SymmetricInt4ToUint8 : Int4ToUint8 {
  static constexpr bool kZeros = false, kStartsFromXSum = true;
};

// AMX can multiply signed bytes by signed bytes, so its operands have the zero point subtracted.
struct Int4ToInt8 : Decoder {
  static constexpr int kWords = 1, kOps = 2;
  static constexpr bool kScaled = true, kZeros = true;
  static GEMM_INLINE U zero_point(F zero) {
    return (U) __builtin_convertvector(zero, I) * 0x01010101u;
  }
  static GEMM_INLINE U operand(const char* words, int op, U zero) {
    return (U)((U8)Int4ToUint8::operand(words, op) - (U8)zero);
  }
};

struct Int8ToInt8 : Decoder {
  static constexpr int kWords = 2, kOps = 2;
  static constexpr bool kScaled = true;
  static GEMM_INLINE U operand(const char* words, int op, U) {
    return load<U>(words + op * kWordPitch);
  }
};

GEMM_ISA_END
