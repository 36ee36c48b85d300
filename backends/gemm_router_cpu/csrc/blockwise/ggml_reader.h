// Reads one segment of a RecordBlock in one of ggml's formats. arithmetic.h says what a reader has.
#pragma once

#include "blockwise/weight.h"

GEMM_ISA_BEGIN

template <BlockwiseFormat kFormat, int kGroupSize>
class GgmlReader {
  static constexpr Record kRecord = record_of(kFormat, kGroupSize);
  static constexpr bool kTwoLevels = kRecord.super_scales.bits;
  static constexpr int kRecordGroups = kRecord.values / kGroupSize;

 public:
  static constexpr int kGroup = kGroupSize, kBits = kRecord.code_bits;
  static constexpr bool kHasMinimum = kRecord.mins.bits, kHasTable = false;
  static constexpr bool kIsCommon = kBits == 6 || (kBits == 4 && kGroup == 32);  // Q6_K and Q4_K
  static constexpr int kMiddle = kHasMinimum ? 0 : 1 << (kBits - 1), kBf16Excess = 128;
  static constexpr int kGroupBytes = kRecord.bytes / kRecordGroups;

  GEMM_INLINE GgmlReader(const RecordBlock& block, unsigned segment) : stride_(block.panel_stride) {
    const unsigned first = (block.first_segment + segment) * kSegment;
    record_ = block.records + first / kRecord.values * kRecord.bytes;
    first_group_ = first % kRecord.values / kGroup;
    GEMM_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      if constexpr (kTwoLevels) super_scale_[v] = half(record_ + kRecord.super_scales.offset, v);
      if constexpr (kTwoLevels && kHasMinimum)
        super_min_[v] = half(record_ + kRecord.super_mins.offset, v);
    }
  }

  GEMM_INLINE F scale(unsigned g, int v) const {
    return number(kRecord.scales.offset, g, v, super_scale_[v]);
  }
  GEMM_INLINE F minimum(unsigned g, int v) const {
    return kHasMinimum ? number(kRecord.mins.offset, g, v, super_min_[v]) : F{};
  }

  // The codes at the even (0) or the odd (1) positions, one in each byte.
  GEMM_INLINE U bytes(unsigned g, int v, int step, int odd) const {
    const U low = word(g, v, step) >> 4 * odd & 0x0f0f0f0fu;
    if constexpr (kBits == 4) return low;
    const int left = 4 - (kBits - 4) * (2 * step + odd);
    const U top = high(g, v);
    return low | ((left >= 0 ? top << left : top >> -left) & ((1u << kBits) - 16) * 0x01010101u);
  }

  GEMM_INLINE U int16s(unsigned g, int v, int step, int j) const {
    if constexpr (kBits == 4) {
      const U16 shifted = (U16)word(g, v, step) >> 4 * j;
      return (U)(j < 3 ? shifted & 15 : shifted);
    }
    const U16 both = (U16)bytes(g, v, step, j % 2);
    return (U)(j < 2 ? both & 255 : both >> 8);
  }

  // From 128 to 255, a bf16's mantissa counts in ones.
  GEMM_INLINE U bf16s(unsigned g, int v, int step, int j) const {
    return int16s(g, v, step, j) | 0x43004300u;
  }

  GEMM_INLINE F floats(unsigned g, int v, int step, int i) const {
    const U codes = (U)((U8)bytes(g, v, step, i % 2) - std::uint8_t{kMiddle});
    const F code = to_float(byte_on_top(codes, i / 2)), unit = scale(g, v) * 0x1p-24f;
    return kHasMinimum ? fma(code, unit, minimum(g, v)) : code * unit;
  }

  GEMM_INLINE F value(int v, unsigned i) const {
    const unsigned g = i / kGroup, step = i % kGroup / kKStep;
    U code = word(g, v, step) >> i % 8 * 4 & 15u;
    if constexpr (kBits > 4)
      code |= high(g, v) >> (i % 8 / 2 * 8 + (kBits - 4) * (2 * step + i % 2)) << 4 &
              ((1u << kBits) - 16);
    return fma(to_float(code - kMiddle), scale(g, v), minimum(g, v));
  }

 private:
  // A record with two levels of scales holds two segments, and any other holds half of one.
  GEMM_INLINE const char* record(unsigned g) const {
    return kTwoLevels ? record_ : record_ + g / kRecordGroups * kRecord.bytes;
  }
  GEMM_INLINE Index index(unsigned g) const {
    return kTwoLevels ? first_group_ + g : g % kRecordGroups;
  }

  GEMM_INLINE U words(const char* at, int v) const {
    return load<U>(at + vector_offset(v, stride_));
  }
  GEMM_INLINE F half(const char* at, int v) const {
    return load_f16(at + v * kLanes / kPanel * stride_ + v * kLanes % kPanel * 2);
  }
  GEMM_INLINE U word(unsigned g, int v, int step) const {
    const char* codes = record(g) + kRecord.codes.offset;
    return words(codes + (index(g) * (kGroup / kKStep) + step) * kWordPitch, v);
  }
  GEMM_INLINE U high(unsigned g, int v) const {
    return words(record(g) + kRecord.high.offset + index(g) * kWordPitch, v);
  }

  GEMM_INLINE F number(int offset, unsigned g, int v, const F& super) const {
    if constexpr (!kTwoLevels) return half(record(g) + offset + index(g) * 2 * kPanel, v);
    // The load starts early enough to leave the group's byte at the top of each lane.
    const std::size_t i = index(g);
    return to_float((U)((I)words(record_ + offset + i / 4 * kWordPitch + i % 4 - 3, v) >> 24)) *
           super;
  }

  const char* record_;
  Index stride_;
  unsigned first_group_;
  F super_scale_[kTileVectors], super_min_[kTileVectors];
};

GEMM_ISA_END
