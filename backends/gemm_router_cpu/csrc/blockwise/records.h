// How a blockwise weight lies in memory. records.py writes it.
//
// These formats have several parts, and reading each as a stream of its own would waste bandwidth.
// So a panel is a series of records, each with every part of some consecutive values of K. Within a
// record, a part has its first element for the panel's sixteen columns, then its second, and so on.
// An element is one f16, or else a word.
#pragma once

#include "common/params.h"

namespace gemm {

// The kernels take K in segments. act_quant="int8" gives each one a scale.
constexpr int kSegment = kAlignSteps * kKStep;

struct Record {
  // A part has a number of that many `bits` for each `span` values, or 0 bits if it is absent.
  struct Part {
    int span, bits, offset;

    constexpr int element_bytes() const { return bits == 16 ? 2 : 4; }
    constexpr Index bytes(Index values) const { return ceil_div(ceil_div(values, span) * bits, 8); }
  };

  int values, code_bits, bytes = 0;
  Part super_scales{}, super_mins{}, scales{}, mins{}, high{}, codes{};

  // Scales of 8 bits have super scales. gemm_router/spec/formats/ggml.py explains the parts.
  constexpr Record(int values, int group, int code_bits, int scale_bits, bool has_mins)
      : values(values), code_bits(code_bits) {
    const bool two_levels = scale_bits == 8;
    super_scales = add(values, 16 * two_levels);
    super_mins = add(values, 16 * (two_levels && has_mins));
    scales = add(group, scale_bits);
    mins = add(group, scale_bits * has_mins);
    high = add(group, 32 * (code_bits > 4));
    codes = add(1, 4);
  }

 private:
  constexpr Part add(int span, int bits) {
    Part part = {span, bits, 0};
    part.offset = int(round_up(bytes, kPanel * part.element_bytes()));
    if (bits) bytes = part.offset + int(kPanel * part.bytes(values));
    return part;
  }
};

constexpr Record record_of(BlockwiseFormat format, int group) {
  switch (format) {
    case BlockwiseFormat::kQ4K: return {256, group, 4, 8, true};
    case BlockwiseFormat::kQ5K: return {256, group, 5, 8, true};
    case BlockwiseFormat::kQ6K: return {256, group, 6, 8, false};
    case BlockwiseFormat::kQ5_0: return {64, group, 5, 16, false};
    case BlockwiseFormat::kQ5_1: return {64, group, 5, 16, true};
    case BlockwiseFormat::kNF4:
    case BlockwiseFormat::kFP4:
    case BlockwiseFormat::kNone: break;
  }
  return {group, group, 4, 32, false};
}

constexpr bool has_group_size(BlockwiseFormat format, Index size) {
  switch (format) {
    case BlockwiseFormat::kQ4K: return size == 16 || size == 32;
    case BlockwiseFormat::kQ6K: return size == 16;
    case BlockwiseFormat::kQ5K:
    case BlockwiseFormat::kQ5_0:
    case BlockwiseFormat::kQ5_1: return size == 32;
    case BlockwiseFormat::kNF4:
    case BlockwiseFormat::kFP4: return size == 32 || size == 64 || size == 128;
    case BlockwiseFormat::kNone: break;
  }
  return false;
}

}  // namespace gemm
