// Decoders for an INT8 weight times x quantized to bytes, for micro/int8.h. Every sum is exact.
//
// AVX2's product of bytes is not used, since it saturates at 16 bits.
#pragma once

#include "decode/decoder.h"
#include "decode/to_int16.h"

GEMM_ISA_BEGIN

// Beside `operand` and `dot`, as an IntegerDecoder has them, they define:
//
//   store_x(to, codes)  stores kLanes codes of x as the operands take them
//   x_excess(codes)     what those add to a sum beyond their products, whatever the weight is
//
// Each group of x has three stats: the row's scale, and its excess before and after the group.
struct Int8ByInt8 : Decoder {
  static constexpr int kWords = 2, kXStats = 3, kTileRows = kTuning.int8_by_int8_tile_rows;
  static constexpr bool kScaled = true;
  static constexpr bool kWinograd = false;
  static constexpr int kSumShift = 0;          // a sum is too large by this many bits
  static constexpr int kMostSteps = kNoLimit;  // that one sum can hold
};

template <class D>
constexpr bool kIsInt8ByInt8 = std::is_base_of_v<Int8ByInt8, D>;

#if defined(GEMM_HAS_BYTE_DOT)
struct Int8Dot : Int8ByInt8 {
  static constexpr int kOps = 2;
  static GEMM_INLINE U operand(const char* words, int op) {
    return load<U>(words + op * kWordPitch) ^ kByteDotBias * 0x01010101u;
  }
  static GEMM_INLINE I dot(U weight, U x, I sum) { return dot_int8(weight, x, sum); }
  static GEMM_INLINE void store_x(void* to, I codes) { store_u8(to, (U)codes); }
  static GEMM_INLINE F x_excess(F codes) { return codes * float(kByteDotBias); }
};
#elif defined(GEMM_HAS_INT16_DOT)
struct Int8Dot : Int8ByInt8 {
  static constexpr int kOps = 4;
  static GEMM_INLINE U operand(const char* words, int op) {
    return Int8ToInt16::operand(words, op);
  }
  static GEMM_INLINE I dot(U weight, U x, I sum) { return dot_int16(weight, x, sum); }
  static GEMM_INLINE void store_x(void* to, I codes) { store_i16(to, codes, Int8ToInt16::kOrder); }
  static GEMM_INLINE F x_excess(F) { return F{}; }
};

// Leaves each code in the high byte, which saves two shifts of three.
struct Int8DotOfHighBytes : Int8Dot {
  static constexpr int kSumShift = 8, kMostSteps = 64;
  static_assert((128LL * 127 << kSumShift) * kMostSteps * kKStep < 1LL << 31);
  static GEMM_INLINE U operand(const char* words, int op) {
    const U16 word = load<U16>(words + op / 2 * kWordPitch);
    return (U)(op % 2 ? word & 0xff00 : word << 8);
  }
};

// Winograd's inner product (1968) trades half of the multiplications for additions, which more of
// a core's pipes can do:
//
//   x0 w0 + x1 w1 = (x0 + w1) (x1 + w0) - x0 x1 - w0 w1
//
// The last two terms are summed once for each row and each column. This decoder reads what
// predecode_winograd writes. Each even operand has the w0 of two such pairs, and the next their w1.
struct Int8Winograd : Int8Dot {
  static constexpr int kWords = kOps;
  static constexpr bool kWinograd = true;
  static GEMM_INLINE U operand(const char* words, int op) {
    return load<U>(words + op * kWordPitch);
  }
  template <class... Operands>
  static GEMM_INLINE void dot(Operands&... operands) {
    dot_int16_of_sums(operands...);
  }
  static GEMM_INLINE F x_excess(F codes) {
    typedef std::uint64_t Pairs __attribute__((vector_size(sizeof(F))));
    return codes * (F)((Pairs)codes >> 32);
  }
};
#endif

GEMM_ISA_END
