// Decoders for the bf16 dot product, which has twice the rate of f32 and needs bf16 x.
//
// Every 4-bit and 8-bit code is exact in bf16, so tables decode them and nothing is rounded.
#pragma once

#include "decode/decoder.h"

#ifdef GEMM_HAS_BF16_DOT
GEMM_ISA_BEGIN

// It has one accumulator, for the same reason as F32ToF32.
struct Bf16ToBf16 : Bf16Decoder {
  static constexpr int kWords = 4, kMaxAccumulators = 1;
  static GEMM_INLINE U operand(const char* words, int op, U) {
    return load<U>(words + op * kWordPitch);
  }
};

// Both values must be exact in bf16.
GEMM_INLINE U bf16_pair(F low, F high) { return (U)low >> 16 | (U)high; }

struct NibbleToBf16 : Bf16Decoder {
  static constexpr int kWords = 1;
  static constexpr bool kScaled = true, kInterleaved = true;
};

// The low and high bytes of the bf16 value of each of kCount codes.
template <int kCount>
struct alignas(kCacheLine) ByteTables {
  std::uint8_t low[kCount] = {}, high[kCount] = {};

  template <class Bits>
  constexpr explicit ByteTables(Bits bits) {
    for (int i = 0; i < kCount; ++i) low[i] = bits(i) & 255, high[i] = bits(i) >> 8;
  }
};

// Returns the bits of whole * 2^exponent, where `whole` has at most eight significant bits.
constexpr int bf16_bits(int whole, int exponent) {
  if (!whole) return 0;
  const int top = 31 - __builtin_clz(whole);
  return (127 + exponent + top) << 7 | (whole << (7 - top) & 127);
}

// The rest need AVX-512's wide look-ups. to_bf16_by_bytes.h has them for other instruction sets.
#ifdef GEMM_HAS_F32_LOOKUP
// For symmetric INT4. This table and E2M1's repeat, so that an index's fifth bit needs no mask.
struct Int4ToBf16 : NibbleToBf16 {
  static GEMM_INLINE U operand(const char* words, int op, U) {
    const F even = {-8, -6, -4, -2, 0, 2, 4, 6, -8, -6, -4, -2, 0, 2, 4, 6};
    return lookup_u16(bf16_pair(even, even + 1.f), load<U>(words) >> 4 * op);
  }
};

// One addition takes the zero point off four nibbles of a word.
struct AsymmetricInt4ToBf16 : NibbleToBf16 {
  static constexpr bool kZeros = true;
  static GEMM_INLINE U zero_point(F zero) {
    return broadcast_low_byte((U) __builtin_convertvector(16.f - zero, I));
  }
  static GEMM_INLINE U operand(const char* words, int op, U zero) {
    const F even = {-16, -14, -12, -10, -8, -6, -4, -2, 0, 2, 4, 6, 8, 10, 12, 14};
    const U bytes = (load<U>(words) >> op % 2 * 4 & 0x0f0f0f0fu) + zero;
    return lookup_u16(bf16_pair(even, even + 1.f), bytes >> op / 2 * 8);
  }
};

struct E2M1ToBf16 : NibbleToBf16 {
  static constexpr bool kFoldsScale = true;
  static GEMM_INLINE U operand(const char* words, int op, U) {
    const F even = {0, 1, 2, 4, 0, -1, -2, -4, 0, 1, 2, 4, 0, -1, -2, -4};
    const F odd = {.5, 1.5, 3, 6, -.5, -1.5, -3, -6, .5, 1.5, 3, 6, -.5, -1.5, -3, -6};
    return lookup_u16(bf16_pair(even, odd), load<U>(words) >> 4 * op);
  }
  static GEMM_INLINE U scaled_operand(const char* words, int op, F scale) {
    const F values = {0, .5, 1, 1.5, 2, 3, 4, 6, 0, -.5, -1, -1.5, -2, -3, -4, -6};
    const U low = load<U>(words) >> 4 * op;
    return bf16_pair(lookup_f32(values, low) * scale, lookup_f32(values, low >> 16) * scale);
  }
};

// Looks up each byte's magnitude, and copies its sign.
template <class Codes>
struct ByteToBf16 : Bf16Decoder {
  static constexpr int kWords = 2;
  static constexpr bool kScaled = true;
  static GEMM_INLINE U operand(const char* words, int op, U) {
    const U word = load<U>(words + op / 2 * kWordPitch), size = Codes::magnitudes(word);
    const U high = Codes::high_bytes(word, size) | (word & 0x80808080u);
    return zip_bytes(lookup_u7(Codes::kTables.low, size), high, op % 2);
  }
};

struct E4M3Codes {
  static constexpr ByteTables<128> kTables{[](int i) {
    return i == 127 ? 0x7fc0 : i < 8 ? bf16_bits(i, -9) : bf16_bits(8 + i % 8, i / 8 - 10);
  }};
  static GEMM_INLINE U magnitudes(U word) { return word; }
  static GEMM_INLINE U high_bytes(U, U size) { return lookup_u7(kTables.high, size); }
};

// Entry 0 of the tables holds 128. Zero has the same low byte, so only its high byte is masked.
struct Int8Codes {
  static constexpr ByteTables<128> kTables{[](int i) { return bf16_bits(i ? i : 128, 0); }};
  static GEMM_INLINE U magnitudes(U word) { return byte_magnitudes(word); }
  static GEMM_INLINE U high_bytes(U word, U size) {
    return (U)((S8)word != 0 ? (S8)lookup_u7(kTables.high, size) : S8{});
  }
};

using E4M3ToBf16 = ByteToBf16<E4M3Codes>;
using Int8ToBf16 = ByteToBf16<Int8Codes>;
#endif

GEMM_ISA_END
#endif
