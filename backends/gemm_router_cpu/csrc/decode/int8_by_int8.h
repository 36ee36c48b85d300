// Decoders for an INT8 weight times x quantized to bytes, for micro/int8.h. Every sum is exact.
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
  static constexpr bool kHasOutliers = false;
  static constexpr int kSumShift = 0;          // a sum is too large by this many bits
  static constexpr int kMostSteps = kNoLimit;  // that one sum can hold
};

template <class D>
constexpr bool kIsInt8ByInt8 = std::is_base_of_v<Int8ByInt8, D>;

template <unsigned kBias>
struct Int8AsBytes : Int8ByInt8 {
  static constexpr int kOps = 2;
  static GEMM_INLINE U operand(const char* words, int op) {
    return load<U>(words + op * kWordPitch) ^ kBias * 0x01010101u;
  }
  static GEMM_INLINE void store_x(void* to, I codes) { store_u8(to, (U)codes); }
  static GEMM_INLINE F x_excess(F codes) { return codes * float(kBias); }
};

#if defined(GEMM_HAS_BYTE_DOT)
struct Int8Dot : Int8AsBytes<kByteDotBias> {
  static GEMM_INLINE I dot(U weight, U x, I sum) { return dot_int8(weight, x, sum); }
};
#elif defined(GEMM_HAS_INT16_DOT)
// Without VNNI, each pair of byte products saturates at 16 bits. The weight is at most 255 once it
// is unsigned, so that cannot happen if the pair of x's codes adds up to at most 128. A row's scale
// suits its largest value, so nearly all pairs do. In the others, the first code is an outlier.
struct Int8InPairs : Int8AsBytes<128> {
  static constexpr bool kHasOutliers = true;
  static GEMM_INLINE I dot(U weight, U x, I sum) {
    return dot_int16((U)dot_int8(weight, x), U{} + 0x10001u, sum);
  }
  static GEMM_INLINE F value(const char* words, unsigned i) { return Int8ToInt16::value(words, i); }
  static GEMM_INLINE I outliers(F codes) {
    typedef std::uint64_t Pairs __attribute__((vector_size(sizeof(F))));
    return magnitude(codes + (F)((Pairs)codes >> 32)) > 128;
  }
  static GEMM_INLINE unsigned outlier_lanes(F codes) { return lane_bits(outliers(codes)); }
};

// For x with many outliers. It leaves each code in the high byte, which saves two shifts of three.
struct Int8AsInt16 : Int8ByInt8 {
  static constexpr int kOps = 4, kSumShift = 8, kMostSteps = 64;
  static_assert((128LL * 127 << kSumShift) * kMostSteps * kKStep < 1LL << 31);
  static GEMM_INLINE U operand(const char* words, int op) {
    const U16 word = load<U16>(words + op / 2 * kWordPitch);
    return (U)(op % 2 ? word & 0xff00 : word << 8);
  }
  static GEMM_INLINE I dot(U weight, U x, I sum) { return dot_int16(weight, x, sum); }
  static GEMM_INLINE void store_x(void* to, I codes) { store_i16(to, codes, Int8ToInt16::kOrder); }
  static GEMM_INLINE F x_excess(F) { return F{}; }
};
#endif

GEMM_ISA_END
