// Finds a k-block of the weight, and packs it if need be (BLIS's "pack B").
//
// A packed weight is read in place. A plain one is transposed, a k-block at a time, into the same
// order.
#pragma once

#include "isa/ops.h"
#include "pack/k_block.h"
#include "pack/prefetcher.h"

GEMM_ISA_BEGIN

// One matrix of the weight, whose columns have kWords words in each k-step. "Column" means a column
// of the output, which is a row of the plain weight.
template <int kWords>
class WeightMatrix {
  static_assert(kWords == 1 || kWords == 2 || kWords == 4 || kWords == 8,
                "an element must have 4, 8, 16 or 32 bits");

 public:
  WeightMatrix(const Params& p, const Operands& o, Index batch)
      : p_(p),
        panels_(ceil_div(p.n, kPanel)),
        panel_bytes_(p.k_steps() * kWords * kWordPitch),
        words_(o.weight + batch * (p.packed() ? panels_ * panel_bytes_ : p.w_batch_stride)) {}

  // Points `block` at its words. Columns past N get harmless values, and their sums are never read.
  // `prefetch` is called after each transpose of kLanes by kLanes words.
  template <class Prefetch = NoPrefetch>
  void pack_weight(Index column, Index step, KBlockBuffers& buffers, KBlock& block,
                   Prefetch prefetch = {}) const {
    if (p_.packed()) return point_at_packed(column, step, block);
    block.words = buffers.packed[0];
    block.panel_stride = sizeof buffers.packed[0];
    transpose_words(column, step * kWords, block.steps * kWords, block, prefetch);
  }

  void point_at_packed(Index column, Index step, KBlock& block) const {
    block.words = words_ + packed_offset(column, step);
    block.panel_stride = column / kPanel + 1 < panels_ ? panel_bytes_ : 0;
  }

  Address address(Index column, Index step) const {
    return Address(words_) + (p_.packed() ? packed_offset(column, step)
                                          : column * p_.w_row_stride + step * kWords * 4);
  }

  // Each of these three spreads its fetches evenly over `calls` calls of Prefetcher::step.

  // Fetches a k-block of a packed weight.
  Prefetcher packed_prefetcher(Index column, Index step, int steps, int calls) const {
    const int advance = (steps * kWords * kWordPitch + calls - 1) / calls;
    return {address(column, step), kCacheLine, advance, (advance + kCacheLine - 1) / kCacheLine,
            panel_bytes_};
  }

  // Fetches the fraction from/whole to to/whole of a plain tile's contiguous rows.
  Prefetcher contiguous_prefetcher(Index column, Index from, Index to, Index whole,
                                   int calls) const {
    const Index bytes = kTileColumns * p_.w_row_stride,
                advance = ceil_div((to - from) * bytes / whole, calls);
    return {address(column, 0) + from * bytes / whole, kCacheLine, advance,
            int(ceil_div(advance, kCacheLine))};
  }

  // Fetches one of `parts` parts of the rows of a plain weight's k-block.
  Prefetcher strided_prefetcher(Index column, Index step, int steps, int part, int parts,
                                int calls) const {
    const int first = part * kTileColumns / parts,
              count = (part + 1) * kTileColumns / parts - first;
    return {address(column + first, step), p_.w_row_stride,
            (steps * kWords * 4 + kCacheLine + calls - 1) / calls, count};
  }

 private:
  const char* row(Index column) const { return words_ + column * p_.w_row_stride; }

  Index packed_offset(Index column, Index step) const {
    return column / kPanel * panel_bytes_ + step * kWords * kWordPitch;
  }

  template <class Prefetch>
  void transpose_words(Index column, Index first, int count, const KBlock& block,
                       Prefetch prefetch) const {
    constexpr int kSize = kWords > 1 ? kWords / 2 : 1;  // bytes of an element
    const Index row_bytes = ceil_div(p_.k * kWords, 2), pitch = p_.w_row_stride,
                stride = p_.w_k_stride;
    for (int v = 0; v < kTileVectors; ++v, column += kLanes) {
      const Index rows = std::clamp<Index>(p_.n - column, 0, kLanes);
      const Index whole = rows == kLanes && stride == kSize ? row_bytes / 4 - first : 0;
      char* to = const_cast<char*>(block.vector(v));
      const char* from = rows ? row(column) : nullptr;
      int w = 0;
      if constexpr (kWords >= 4) {  // a transposed dense weight has its columns side by side
        const Index words = rows == kLanes && pitch == kSize ? row_bytes / 4 - first : 0;
        for (; w < count && w + kLanes <= words; w += kLanes, prefetch())
          for (int j = w; j < w + kLanes; ++j)
            store(to + j * kWordPitch, word_of_columns(from + (first + j) * (4 / kSize) * stride));
      }
      for (; w < count && w + kLanes <= whole; w += kLanes, prefetch())
        store_transposed(from + 4 * (first + w), pitch, to + w * kWordPitch);
      for (; w < count; w += kLanes) {  // at an edge, or from a weight whose K is strided
        char square[kLanes][sizeof(U)] = {};
        const Index start = 4 * (first + w), bytes = std::min<Index>(sizeof(U), row_bytes - start);
        for (Index r = 0; r < rows && bytes > 0; ++r) {
          const char* element = from + r * pitch + start / kSize * stride;
          if (stride == kSize)
            std::memcpy(square[r], element, bytes);
          else
            for (Index i = 0; i < bytes / kSize; ++i)
              std::memcpy(square[r] + i * kSize, element + i * stride, kSize);
        }
        store_transposed(square[0], sizeof(U), to + w * kWordPitch);
      }
    }
  }

  // One word of each of kLanes columns that lie side by side. load_bf16 only moves bits.
  GEMM_INLINE U word_of_columns(const char* from) const {
    prefetch_l2(Address(from) + kCacheLine),
        prefetch_l2(Address(from) + p_.w_k_stride + kCacheLine);
    if constexpr (kWords == 8) return load<U>(from);
    return (U)load_bf16(from) >> 16 | (U)load_bf16(from + p_.w_k_stride);
  }

  static GEMM_INLINE void store_transposed(const char* from, Index pitch, char* to) {
    U square[kLanes];
    transpose(from, pitch, square);
    GEMM_UNROLL
    for (int j = 0; j < kLanes; ++j) store(to + j * kWordPitch, square[j]);
  }

  const Params& p_;
  const Index panels_, panel_bytes_;
  const char* const words_;
};

GEMM_ISA_END
