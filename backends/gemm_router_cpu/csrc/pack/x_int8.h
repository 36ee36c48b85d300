// Quantizes x to bytes and packs it, in the order that m_tiles.h describes.
#pragma once

#include "decode/int8_by_int8.h"
#include "decode/to_int8.h"
#include "isa/prefetch.h"
#include "pack/act_quant.h"
#include "pack/k_block.h"
#include "pack/outliers.h"

GEMM_ISA_BEGIN

// Finds out whether a group's products fit in dot_int8's two 16-bit sums, whatever the weight is.
// One sum takes the first half of every k-step, and the other takes the second half. A block of x
// always fits, and a whole group nearly always does.
class OverflowCheck {
 public:
  GEMM_INLINE void add(Index i, F code) {
    sums_[i / kLanes % kParts] += code, sizes_[i / kLanes % kParts] += magnitude(code);
  }

  GEMM_INLINE bool fits() const {
    bool fits = true;
    for (int half = 0; kInt8DotHas16BitSums && half < 2; ++half) {
      float sum = 0, size = 0;
      GEMM_UNROLL
      for (int i = 0; i < kParts * kLanes; ++i)
        if (i % kKStep / 4 == half)
          sum += sums_[i / kLanes][i % kLanes], size += sizes_[i / kLanes][i % kLanes];
      // size + |sum| is twice the total of the values that have the prevailing sign.
      fits &= 15 * (size + __builtin_fabsf(sum)) <= 2 * 32767;
    }
    return fits;
  }

 private:
  static constexpr int kParts = ceil_div(kKStep, kLanes);
  F sums_[kParts] = {}, sizes_[kParts] = {};
};

GEMM_INLINE std::uint64_t evens_then_odds(std::uint64_t bytes) {
  typedef std::uint8_t Line __attribute__((vector_size(16)));
  typedef std::uint64_t Pair __attribute__((vector_size(16)));
  const Line from = (Line)Pair{bytes, 0};
  return ((Pair)Line{from[0], from[2], from[4], from[6], from[1], from[3], from[5], from[7],
                     from[8], from[9], from[10], from[11], from[12], from[13], from[14],
                     from[15]})[0];
}

// x gets one scale for each of the weight's groups. A k-step's even values make one word and its
// odd values the next, to match the low and high nibbles of the weight's word.
template <FloatType kType, bool kStartsFromXSum>
void pack_x_int8(const Params& p, const char* x, int rows, std::uint32_t* to, float* stats) {
  constexpr Index kBlock = Int4ToUint8::kXBlockSteps * kKStep;
  const Row row = {x, kType};
  const Index k = p.k, group = group_steps(p) * kKStep;
  const float row_max = p.group_size ? 0 : absmax(row, 0, k);
  for (Index first = 0; first < k; first += group) {
    const Index count = std::min(group, k - first);
    const Int8Rounding rounding(p.group_size ? absmax(row, first, count) : row_max);
    float *merged = stats + 2 * rows, negated_total = 0;
    OverflowCheck check;
    F sum = {};
    for (Index start = 0; start < count; start += kBlock, stats += Int4ToUint8::kXStats * rows) {
      std::uint8_t bytes[kBlock];
      GEMM_UNROLL
      for (int i = 0; i < kBlock; i += kLanes) {
        const Index left = count - start - i;
        const F value = left > 0 ? load_floats(kType, row.at(first + start + i), left) : F{};
        const F code = rounding.code(value);
        sum -= code;
        if (group > kBlock) check.add(i, code);
        store_u8(bytes + i, (U) __builtin_convertvector(code, I));
      }
      for (Index i = 0; i < std::min(kBlock, count - start); i += kKStep, to += 2 * rows)
        store(to, evens_then_odds(load<std::uint64_t>(bytes + i)));
      stats[0] = rounding.scale;
      if (kInt8DotHas16BitSums || group == kBlock) {  // otherwise the blocks are always merged
        negated_total += stats[rows] = sum_lanes(sum);
        sum = F{};
      }
    }
    if constexpr (!kInt8DotHas16BitSums) negated_total = sum_lanes(sum);
    *merged = group > kBlock && check.fits() ? negated_total : __builtin_nanf("");
    if constexpr (kStartsFromXSum) {
      float* negated_sum = group > kBlock ? merged : merged - rows;
      store(negated_sum, 8 * std::int32_t(*negated_sum));
    }
  }
}

// For an INT8 weight, x gets one scale for the whole row. D is an Int8ByInt8 decoder.
template <class D, FloatType kType>
void pack_x_for_int8(const Params& p, const char* x, int rows, std::uint32_t* to, float* stats,
                     Outliers outliers) {
  constexpr int kRowsAhead = 2;  // or finding each row's scale would wait for memory
  constexpr int kStepBytes = 4 * D::kOps, kSteps = ceil_div(kLanes, kKStep);
  const Row row = {x, kType};
  const Index k = p.k, group = group_steps(p) * kKStep, ahead = kRowsAhead * p.x_row_stride;
  const Int8Rounding rounding(absmax(row, 0, k));
  std::uint32_t excess = 0;  // it may wrap around, as only differences are used
  std::uint32_t found = 0, *start = outliers.starts;
  for (Index first = 0; first < k; first += group, stats += D::kXStats * rows) {
    if (D::kHasOutliers && first % (kAlignSteps * kKStep) == 0) *start++ = found;
    F sum = {};  // which is exact for one group
    for (Index at = first, end = std::min(first + group, k); at < end; at += kSteps * kKStep) {
      prefetch_l2(Address(row.at(at)) + ahead);
      char codes[kSteps * kStepBytes];
      GEMM_UNROLL
      for (int i = 0; i < kSteps * kKStep; i += kLanes) {
        const Index left = k - at - i;
        F code = rounding.code(left > 0 ? load_floats(kType, row.at(at + i), left) : F{});
        if constexpr (D::kHasOutliers) {
          for (unsigned bits = D::outlier_lanes(code); bits; bits &= bits - 1) {
            const int lane = __builtin_ctz(bits);  // a code is exact in bf16
            outliers.entries[found++] = ((U)code)[lane] | ((at + i + lane) & 0xffff);
          }
          code = (F)((I)code & ~D::outliers(code));
        }
        sum += D::x_excess(code);
        D::store_x(codes + i * kStepBytes / kKStep, __builtin_convertvector(code, I));
      }
      GEMM_UNROLL
      for (int step = 0; step < kSteps; ++step, to += rows * D::kOps)
        if (at + step * kKStep < k) std::memcpy(to, codes + step * kStepBytes, kStepBytes);
    }
    stats[0] = rounding.scale;
    store(stats + rows, excess);
    store(stats + 2 * rows, excess += std::int32_t(sum_lanes(sum)));
  }
  if constexpr (D::kHasOutliers) *start = found;
}

// Estimates from a few rows whether decoder D would meet few enough outliers to pay.
template <class D>
bool has_few_outliers(const Params& p, Row first, int rows) {
  const int count = 1 + rows / 48;
  Index outliers = 0;
  for (int r = 0; r < count; ++r) {
    const Row row = {first.data + (2 * r + 1) * rows / (2 * count) * p.x_row_stride, first.type};
    const Int8Rounding rounding(absmax(row, 0, p.k));
    for (Index i = 0; i < p.k; i += kLanes)
      outliers += __builtin_popcount(
          D::outlier_lanes(rounding.code(load_floats(row.type, row.at(i), p.k - i))));
  }
  return 1000 * outliers <= kTuning.int8_by_int8_max_outliers * count * p.k;
}

GEMM_ISA_END
