// Decodes a whole k-block into a buffer. With many rows of x, that is cheaper than decoding it in
// registers again for each m-tile.
#pragma once

#include "decode/to_bf16.h"
#include "decode/to_f32.h"
#include "pack/k_block.h"
#include "pack/prefetcher.h"

GEMM_ISA_BEGIN

// E4M3ToF32 would read the NaN code as 480, so a column that has one gets a NaN scale.
void mark_nan_codes(const KBlock& block, float* scales) {
  S8 signed_max[kTileVectors] = {};    // finds 0x7f
  U8 unsigned_max[kTileVectors] = {};  // finds 0xff
  for (int w = 0; w < block.steps * E4M3ToF32::kWords; w += 2) {
    GEMM_UNROLL
    for (int i = 0; i < 2 * kTileVectors; ++i) {
      const int v = i % kTileVectors;
      const S8 codes = load<S8>(block.vector(v) + (w + i / kTileVectors) * kWordPitch);
      signed_max[v] = codes > signed_max[v] ? codes : signed_max[v];
      unsigned_max[v] = (U8)codes > unsigned_max[v] ? (U8)codes : unsigned_max[v];
    }
  }
  GEMM_UNROLL
  for (int v = 0; v < kTileVectors; ++v) {
    const I found = (I)((signed_max[v] == 0x7f) | (unsigned_max[v] == 0xff)) != 0;
    store(scales + v * kLanes, load<I>(scales + v * kLanes) | found);
  }
}

// Returns the true values of one operand.
template <class D>
GEMM_INLINE F dequantize(const char* words, int op, F scale, F zero) {
  const F operand = (F)D::operand(words, op, U{}),
          factor = splat(D::x_factor(D::position(op)) * D::kSumFactor);
  if constexpr (D::kZeros) return fma(operand, factor, -zero) * scale;
  return D::kScaled ? operand * factor * scale : operand;
}

// Returns a block for F32ToF32, with the scales and zero points applied. For an act-order weight,
// `group_of` gives the group of each value of K.
template <class D, class GroupOf = std::nullptr_t>
KBlock predecode_f32(const KBlock& block, KBlockBuffers& buffers, GroupOf group_of = nullptr) {
  constexpr bool kInOrder = std::is_same_v<GroupOf, std::nullptr_t>;
  const KBlock decoded = {
      buffers.decoded[0], sizeof buffers.decoded[0], block.steps, 0, nullptr, nullptr};
  const int steps = block.steps, group = D::kScaled && kInOrder ? block.group_steps : steps;
  for (int v = 0; v < kTileVectors; ++v) {
    const char* words = block.vector(v);
    const float *scales = block.scales + v * kLanes, *zeros = block.zeros + v * kLanes;
    char* to = const_cast<char*>(decoded.vector(v));
    for (int start = 0, at = 0; start < steps; start += group, at += kTileColumns) {
      F scale = D::kScaled ? load<F>(scales + at) : F{},
        zero = D::kZeros ? load<F>(zeros + at) : F{};
      for (int step = start, end = std::min(start + group, steps); step < end; ++step) {
        F values[kKStep];
        GEMM_UNROLL
        for (int op = 0; op < kKStep; ++op) {
          if constexpr (!kInOrder) {
            const Index own = group_of(step * kKStep + D::position(op)) * kTileColumns;
            scale = load<F>(scales + own);
            if constexpr (D::kZeros) zero = load<F>(zeros + own);
          }
          values[op] = dequantize<D>(words, op, scale, zero);
        }
        GEMM_UNROLL
        for (int op = 0; op < kKStep; ++op) store(to + D::position(op) * kWordPitch, values[op]);
        words += D::kWords * kWordPitch;
        to += kKStep * kWordPitch;
      }
    }
  }
  return decoded;
}

// Reads what predecode_integers<D> writes.
template <class D>
struct PredecodedIntegers : D {
  static constexpr int kWords = D::kOps, kTileRows = kTuning.tile.predecoded_integer_rows;
  static constexpr bool kZeros = D::kZeros && !D::kCanSubtractZero;
  static constexpr int kXStats = D::kXStats - D::kCanSubtractZero;
  static GEMM_INLINE U operand(const char* words, int op) {
    return load<U>(words + op * kWordPitch);
  }
};

template <class D>
KBlock predecode_integers(KBlock block, KBlockBuffers& buffers) {
  KBlock decoded = block;
  decoded.words = buffers.decoded[0], decoded.panel_stride = sizeof buffers.decoded[0];
  for (int v = 0; v < kTileVectors; ++v) {
    const char* words = block.vector(v);
    const float* zeros = block.zeros + v * kLanes;
    char* to = const_cast<char*>(decoded.vector(v));
    for (int left = block.steps; left > 0; left -= block.group_steps, zeros += kTileColumns) {
      const F zero = D::kCanSubtractZero ? load<F>(zeros) : F{};
      for (int n = std::min(left, block.group_steps); n; --n, words += D::kWords * kWordPitch) {
        U operands[D::kOps];
        GEMM_UNROLL
        for (int op = 0; op < D::kOps; ++op)
          operands[op] = D::subtract_zero(D::operand(words, op), zero);
        GEMM_UNROLL
        for (int op = 0; op < D::kOps; ++op, to += kWordPitch) store(to, operands[op]);
      }
    }
  }
  return decoded;
}

#ifdef GEMM_HAS_BF16_DOT
// Reads what predecode_operands<D> writes, where D decodes to bf16.
template <class D>
struct PredecodedBf16 : Bf16ToBf16 {
  static constexpr bool kScaled = true, kInterleaved = D::kInterleaved;
  static constexpr int kTileRows =
      D::kFoldsScale ? kTuning.tile.rows : kTuning.tile.register_total_rows;
};
#endif

constexpr int kStepsPerPrefetch = 4;

// Stores D's operands, for the bf16 dot product or for AMX. If D folds its scales in, the result is
// a single group, and the caller must supply that group's scale. `prefetch` is called once in every
// kStepsPerPrefetch k-steps of each vector.
template <class D, class Prefetch = NoPrefetch>
KBlock predecode_operands(KBlock block, KBlockBuffers& buffers, Prefetch prefetch = {}) {
  KBlock decoded = block;
  decoded.words = buffers.decoded[0], decoded.panel_stride = sizeof buffers.decoded[0];
  if constexpr (D::kFoldsScale) decoded.group_steps = block.steps;
  unsigned done = 0;
  for (int v = 0; v < kTileVectors; ++v) {
    const char* words = block.vector(v);
    char* to = const_cast<char*>(decoded.vector(v));
    for (int left = block.steps, at = v * kLanes; left > 0;
         left -= block.group_steps, at += kTileColumns) {
      const F scale = load<F>(block.scales + at);
      const U zero = D::kZeros ? D::zero_point(load<F>(block.zeros + at)) : U{};
      for (int n = std::min(left, block.group_steps); n; --n, words += D::kWords * kWordPitch) {
        if (++done % kStepsPerPrefetch == 0) prefetch();
        U operands[D::kOps];
        GEMM_UNROLL
        for (int op = 0; op < D::kOps; ++op) {
          if constexpr (D::kFoldsScale)
            operands[op] = D::scaled_operand(words, op, scale);
          else
            operands[op] = D::operand(words, op, zero);
        }
        GEMM_UNROLL
        for (int op = 0; op < D::kOps; ++op, to += kWordPitch) store(to, operands[op]);
      }
    }
  }
  return decoded;
}

GEMM_ISA_END
