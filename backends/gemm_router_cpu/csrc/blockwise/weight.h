// Finds a k-block of a blockwise weight. A plain one is first rearranged into records.
#pragma once

#include "blockwise/records.h"
#include "isa/ops.h"
#include "isa/prefetch.h"
#include "pack/k_block.h"

GEMM_ISA_BEGIN

struct CodeTable;

// A range of K for the columns of one tile.
struct RecordBlock {
  const char* records;
  Index panel_stride;  // in bytes
  int first_segment;   // counted from `records`; it is 1 if the range starts inside a record
  int steps;

  // For the formats that have a table.
  const CodeTable* table;
  int group_shift;  // a scale covers 32 << group_shift values
};

class BlockwiseMatrix {
 public:
  // The most k-steps that are rearranged at once. They touch up to three of the largest records.
  static constexpr int kPlainSteps = 64;
  using Buffer = char[kTileColumns / kPanel][3 * record_of(BlockwiseFormat::kQ6K, 16).bytes];

  BlockwiseMatrix(const Params& p, const Operands& o, Index batch)
      : p_(p),
        o_(o),
        record_(record_of(p.blockwise, int(p.group_size))),
        shift_(__builtin_ctz(record_.values)),
        batch_(batch),
        panels_(ceil_div(p.n, kPanel)),
        panel_bytes_(ceil_div(p.k, record_.values) * record_.bytes) {}

  // Columns past N get harmless values, and their sums are never read.
  RecordBlock find(Index column, Index step, int steps, Buffer& buffer) const {
    const Index first = step * kKStep, start = first >> shift_ << shift_;
    const int segment = int((first - start) / kSegment);
    if (p_.packed()) {
      const Index stride = column / kPanel + 1 < panels_ ? panel_bytes_ : 0;
      return {o_.weight + offset(column, step), stride, segment, steps, nullptr, 0};
    }
    const std::pair<Record::Part, const char*> parts[] = {{record_.super_scales, o_.super_scales},
                                                          {record_.super_mins, o_.super_mins},
                                                          {record_.scales, o_.scales},
                                                          {record_.mins, o_.mins},
                                                          {record_.high, o_.high},
                                                          {record_.codes, o_.weight}};
    for (const auto& [part, data] : parts)
      if (part.bits) rearrange(part, data, column, first, first + steps * kKStep, buffer);
    return {buffer[0], sizeof buffer[0], segment, steps, nullptr, 0};
  }

  // These describe a packed weight, for prefetching.
  Address address(Index column, Index step) const {
    return Address(o_.weight) + offset(column, step);
  }
  Index bytes(Index step, int steps) const {
    const Index first = step * kKStep, last = first + steps * kKStep - 1;
    return ((last >> shift_) - (first >> shift_) + 1) * record_.bytes;
  }
  Index panel_bytes() const { return panel_bytes_; }

 private:
  Index offset(Index column, Index step) const {
    return (batch_ * panels_ + column / kPanel) * panel_bytes_ +
           (step * kKStep >> shift_) * record_.bytes;
  }

  // Copies the elements of one plain part that cover the values from `first` to `end`.
  void rearrange(Record::Part part, const char* data, Index column, Index first, Index end,
                 Buffer& buffer) const {
    const int size = part.element_bytes(), each = int(part.bytes(record_.values)) / size;
    const int shift = __builtin_ctz(each);
    const Index pitch = part.bytes(p_.k), from = first / part.span * part.bits / 8 / size,
                to = ceil_div(part.bytes(end), size);
    for (int v = 0; v < kTileVectors; ++v, column += kLanes) {
      const Index rows = std::clamp<Index>(p_.n - column, 0, kLanes);
      const char* row = rows ? data + (batch_ * p_.n + column) * pitch : nullptr;
      char* lanes = buffer[v * kLanes / kPanel] + part.offset + v * kLanes % kPanel * size;
      auto place = [&](Index i) {
        return lanes + ((i >> shift) - (first >> shift_)) * record_.bytes +
               (i & (each - 1)) * kPanel * size;
      };
      for (Index i = from; size == 2 && i < to; ++i)
        for (int r = 0; r < kLanes; ++r)
          store(place(i) + 2 * r,
                r < rows ? load<std::uint16_t>(row + r * pitch + 2 * i) : std::uint16_t{});
      for (Index i = from; size == 4 && i < to; i += kLanes) {
        U words[kLanes];
        if (rows == kLanes && 4 * (i + kLanes) <= pitch) {
          transpose(row + 4 * i, pitch, words);
        } else {
          char square[kLanes][sizeof(U)] = {};
          const Index bytes = std::min<Index>(sizeof(U), pitch - 4 * i);
          for (Index r = 0; r < rows && bytes > 0; ++r)
            std::memcpy(square[r], row + r * pitch + 4 * i, bytes);
          transpose(square[0], sizeof(U), words);
        }
        for (Index j = 0; j < std::min<Index>(kLanes, to - i); ++j) store(place(i + j), words[j]);
      }
      // The same rows come next, unless K ends here.
      for (Index r = 0; r < rows; ++r)
        for (Index at = to * size; at < (2 * to - from) * size; at += kCacheLine)
          prefetch_l2(Address(row) + r * pitch + at +
                      (at < pitch ? 0 : (kTileColumns - 1) * pitch));
    }
  }

  const Params& p_;
  const Operands& o_;
  const Record record_;
  const int shift_;
  const Index batch_, panels_, panel_bytes_;
};

GEMM_ISA_END
