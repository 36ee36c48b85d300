// Packs bf16 x as 16-bit integers with no rounding, in the order that m_tiles.h describes.
//
// Each block of x is written as integers times one shared power of two. A bf16 value has eight
// significant bits, so it fits exactly if it is within a factor of 2^7 of the block's largest. The
// few that do not fit are outliers.
#pragma once

#include "common/params.h"
#include "decode/decoder.h"
#include "isa/floats.h"
#include "pack/outliers.h"

GEMM_ISA_BEGIN

// Tiled names this on every instruction set, in a branch that only some compile.
template <class D>
void pack_x_int16(Index k, const char* x, int rows, std::uint32_t* to, float* stats,
                  Outliers outliers);

#ifdef GEMM_HAS_INT16_DOT
// One block of x, converted.
template <int kSteps>
struct Int16Block {
  static constexpr int kParts = kSteps * kKStep / kLanes;
  I codes[kParts];
  float scale;
  std::uint32_t outliers = 0;  // a bit for each value

  GEMM_INLINE Int16Block(const char* x, Index count) {
    // Infinity and NaN are outliers, as are values whose sums could leave f32's normal range.
    constexpr std::int32_t kLeast = 27 << 23, kMost = 227 << 23;
    F values[kParts];
    I bounded[kParts], top = I{} + kLeast;
    GEMM_UNROLL
    for (int i = 0; i < kParts; ++i) {
      const Index left = count - i * kLanes;
      values[i] = left > 0 ? load_floats(FloatType::kBF16, x + 2 * i * kLanes, left) : F{};
      const I size = (I)magnitude(values[i]);
      bounded[i] = size < kMost;
      top = larger(top, size & bounded[i]);
    }
    const U exponent = (U)largest_lane(top) & 0x7f800000u;
    const F down = (F)(exponent - (14u << 23)), up = (F)((268u << 23) - exponent);
    scale = down[0];
    GEMM_UNROLL
    for (int i = 0; i < kParts; ++i) {
      const I code = truncate(values[i] * up);
      const I fits = (to_float((U)code) * down == values[i]) & bounded[i];
      codes[i] = code & fits;
      outliers |= (lane_bits(fits) ^ ((1u << kLanes) - 1)) << i * kLanes;
    }
  }
};

template <class D>
void pack_x_int16(Index k, const char* x, int rows, std::uint32_t* to, float* stats,
                  Outliers outliers) {
  constexpr Index kSegment = kAlignSteps * kKStep;
  std::uint32_t found = 0, *start = outliers.starts;
  for (Index first = 0; first < k; first += D::kXBlockSteps * kKStep, stats += D::kXStats * rows) {
    if (first % kSegment == 0) *start++ = found;
    const Int16Block<D::kXBlockSteps> block(x + 2 * first, k - first);
    I sum = {};
    GEMM_UNROLL
    for (int part = 0; part < block.kParts; ++part) {
      std::int16_t codes[kLanes];
      store_i16(codes, block.codes[part], D::kOrder);
      GEMM_UNROLL
      for (int i = 0; i < kLanes; i += kKStep, to += rows * D::kOps)
        if (first + part * kLanes + i < k) std::memcpy(to, codes + i, 2 * kKStep);
      sum -= block.codes[part];
    }
    stats[0] = block.scale * D::kSumFactor;
    if constexpr (D::kZeros) stats[rows] = sum_lanes(to_float((U)sum));
    for (std::uint32_t bits = block.outliers; bits; bits &= bits - 1) {
      const Index i = first + __builtin_ctz(bits);
      outliers.entries[found++] =
          std::uint32_t(load<std::uint16_t>(x + 2 * i)) << 16 | (i & 0xffff);
    }
  }
  *start = found;
}

// Estimates the outliers per thousand values, from a few blocks spread over the rows.
template <int kSteps>
int sample_outliers(const char* x, Index pitch, int rows, Index k) {
  constexpr int kSize = kSteps * kKStep;
  const Index blocks = ceil_div(k, kSize), count = std::min<Index>(12 + rows, blocks * rows);
  Index outliers = 0;
  for (Index i = 0; i < count; ++i) {
    const Index first = i * blocks / count * kSize;
    const Int16Block<kSteps> block(x + i * rows / count * pitch + 2 * first, k - first);
    outliers += __builtin_popcount(block.outliers);
  }
  return int(1000 * outliers / (count * kSize));
}

// It is slower than f32 with too many rows, or too many outliers.
template <int kSteps>
bool int16_is_faster(const Params& p, Row first, int rows) {
  constexpr auto kLimits = kTuning.int16.max_outliers;
  const int limit = rows <= 2    ? kLimits.up_to_2_rows
                    : rows <= 16 ? kLimits.up_to_16_rows
                                 : kLimits.more_rows;
  return rows <= kTuning.int16.max_rows &&
         sample_outliers<kSteps>(first.data, p.x_row_stride, rows, p.k) <= limit;
}
#endif

GEMM_ISA_END
