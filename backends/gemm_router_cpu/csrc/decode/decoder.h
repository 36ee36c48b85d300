// What every decoder has, with the defaults.
//
// To the kernels, a weight is a matrix of 32-bit words, and a vector holds the same word of
// neighbouring output columns. A decoder turns the words of one k-step into the operands of kOps
// multiply-adds. Beside what it overrides here, it defines:
//
//   kWords                    the words of one column in a k-step
//   operand(words, op, zero)  the weight's operand for multiply-add number `op`
#pragma once

#include "isa/ops.h"

GEMM_ISA_BEGIN

struct Decoder {
  static constexpr int kOps = 8;  // packed x has one word for each, in every row and k-step
  static constexpr int kTileRows = kTuning.tile.rows;
  static constexpr int kMaxAccumulators = 2;  // for one output

  static constexpr bool kScaled = false;  // whether a group's sum must be multiplied by its scale
  static constexpr bool kZeros = false;   // whether it reads zero points

  // Whether the operands still include the zero point. The microkernel then subtracts the zero
  // point times the sum of x from each group's sum.
  static constexpr bool kZeroTimesXSum = false;

  // The floats that packing stores for each group or block of a row of x, such as that sum.
  static constexpr int kXStats = 0;

  // Whether a code times its scale is exact as an operand, so that predecoding can apply the scale.
  static constexpr bool kFoldsScale = false;

  // Decoding is cheapest if the operand may be off by a power of two. The true value is
  // operand * x_factor(position) * kSumFactor. Packing multiplies x by the first factor, and the
  // microkernel multiplies the sum by the second. That is exact while x is 0 or between
  // 1 / kXRange and kXRange. A range of 0 means that it always is.
  static constexpr float x_factor(int) { return 1; }
  static constexpr float kSumFactor = 1, kXRange = 0;

  // Which value of the k-step an operand holds.
  static constexpr int position(int op) { return op; }

  // Converts a group's zero points to the form that `operand` takes.
  static GEMM_INLINE U zero_point(F) { return U{}; }

  static GEMM_INLINE F madd(U x, U weight, F sum) { return accumulate((F)weight, (F)x, sum); }
};

// The base of the decoders for micro/integer.h. Their `operand` takes no zero point, and they add:
//
//   dot(weight, x[, sum])  multiplies two operands
//   total(sum)             converts such a sum to 32-bit integers
//
// x is quantized in blocks. A block's stats are its scale, then its negated sum if the weight has
// zero points, and then the value that kMergesXBlocks describes.
struct IntegerDecoder : Decoder {
  static constexpr int kXBlockSteps = 4;
  static constexpr bool kScaled = true;

  // Whether all the blocks of x in one of the weight's groups may share one sum. The first block
  // then has the negated sum of them all as its third stat, or NaN if one sum could overflow.
  static constexpr bool kMergesXBlocks = false;

  // Whether a negated sum is stored times the weight's one zero point, as an integer, and a sum
  // starts from that. All the blocks of a group are then merged.
  static constexpr bool kStartsFromXSum = false;

  // Whether an operand has room to go negative, so that predecoding can subtract the zero point.
  static constexpr bool kCanSubtractZero = false;
  static GEMM_INLINE U subtract_zero(U operand, F) { return operand; }
};

// The base of the decoders whose lanes hold two bf16 values.
struct Bf16Decoder : Decoder {
  static constexpr int kOps = 4;

  // Whether operand j holds values j and j + 4 of the k-step, rather than 2j and 2j + 1.
  static constexpr bool kInterleaved = false;
#ifdef GEMM_HAS_BF16_DOT
  static GEMM_INLINE F madd(U x, U weight, F sum) { return dot_bf16(x, weight, sum); }
#endif
};

// The base of the decoders whose lanes hold two 16-bit integers. They add:
//
//   kOrder            the positions in the k-step of the operands' values
//   value(words, i)   the weight at position i as f32, for multiplying an outlier
//
// A longer block of x would have more outliers.
struct Int16Decoder : IntegerDecoder {
  static constexpr int kOps = 4, kXStats = 1;
#ifdef GEMM_HAS_INT16_DOT
  template <class... Sum>
  static GEMM_INLINE I dot(U weight, U x, Sum... sum) {
    return dot_int16(weight, x, sum...);
  }
  static GEMM_INLINE I total(I sum) { return sum; }
#endif
};

template <class D>
constexpr bool kIsInteger = std::is_base_of_v<IntegerDecoder, D>;
template <class D>
constexpr bool kIsBf16 = std::is_base_of_v<Bf16Decoder, D>;
template <class D>
constexpr bool kIsInt16 = std::is_base_of_v<Int16Decoder, D>;

GEMM_ISA_END
