// The ways to multiply a blockwise weight, and how each packs x. m_tiles.h describes the order.
//
// A reader decodes one segment of the weight. `g` counts its groups, `v` the tile's vectors, and
// `step` the group's k-steps. A weight is (code - kMiddle) * scale + minimum. A reader has:
//
//   scale(g, v), minimum(g, v)
//   floats(g, v, step, i)      the true value at position i
//   int16s(g, v, step, j)      the codes at positions j and j + 4, as 16-bit integers
//   bf16s(g, v, step, j)       the same in bf16, with kBf16Excess added to each
//   value(v, i)                the weight at any position of the segment, for int16's outliers
//
// An arithmetic has what Arithmetic lists, and:
//
//   kOps, Sum, dot(weight, x[, sum])   a k-step's multiply-adds
//   operand(reader, g, v, step, op)    the weight's side of one
//   total(sum)                         a group's sum as floats
#pragma once

#include "blockwise/ggml_reader.h"
#include "blockwise/table_reader.h"
#include "decode/decoder.h"
#include "pack/act_quant.h"
#include "pack/x_bf16.h"
#include "pack/x_int16.h"
#include "pack/x_int8.h"

GEMM_ISA_BEGIN

// Each group of each row of x has these.
enum XStat { kXScale, kXNegatedSum, kXFirstSum, kXStats };

// A row of an m-tile, where it is packed.
struct PackedRow {
  std::uint32_t* x;
  float* stats;
  int rows;
};

struct Arithmetic {
  static constexpr bool kScaled = true;         // whether the operands lack the weight's scales
  static constexpr bool kSegmentScale = false;  // whether x has a scale for each segment
  static constexpr bool kOutliers = false;      // whether it has one for each group, and outliers
  static constexpr bool kIsBf16 = false;

  // A sum starts from minus this many times the sum of x.
  template <class Reader>
  static constexpr int kCentre = 0;

  // In effect, an operand is code / kUnit + kExcess.
  template <class Reader>
  static constexpr int kExcess = 0;
  template <class Reader>
  static constexpr float kUnit = 1;
};

// Takes any x, and multiplies by the weight's true values.
struct F32Arithmetic : Arithmetic {
  using Sum = F;
  static constexpr int kOps = 8;
  static constexpr bool kScaled = false;

  template <class Reader>
  static GEMM_INLINE U operand(const Reader& reader, unsigned g, int v, int step, int op) {
    return (U)reader.floats(g, v, step, op);
  }
  static GEMM_INLINE F dot(U weight, U x) { return (F)weight * (F)x; }
  static GEMM_INLINE F dot(U weight, U x, F sum) { return accumulate((F)weight, (F)x, sum); }
};

// For act_quant="int8".
//
// Without VNNI a lane has two 16-bit sums, and a group of 5-bit or 6-bit codes could overflow them.
// Such a sum therefore starts from minus the middle code times the sum of x. It may still wrap
// around on the way, but it ends in range.
struct Int8Arithmetic : Arithmetic {
  using Sum = I;
  static constexpr int kOps = 2;
  static constexpr bool kSegmentScale = true;
  template <class Reader>
  static constexpr int kCentre = Reader::kBits > 4 ? 1 << (Reader::kBits - 1) : 0;
  template <class Reader>
  static constexpr int kExcess = -kCentre<Reader>;

  template <class Reader>
  static GEMM_INLINE U operand(const Reader& reader, unsigned g, int v, int step, int op) {
    return reader.bytes(g, v, step, op);
  }
  template <class... Before>
  static GEMM_INLINE I dot(U weight, U x, Before... sum) {
    return dot_int8(weight, x, sum...);
  }
  static GEMM_INLINE F total(I sum) { return to_float((U)widen_sums(sum)); }

  __attribute__((noinline)) static void pack_x(const Params& p, Row row, PackedRow to, int group,
                                               int centre) {
    const Index padded = p.k_steps() * kKStep;
    for (Index first = 0; first < padded; first += kSegment) {
      F values[kSegment / kLanes];
      I most = {};
      for (int i = 0; i < kSegment / kLanes; ++i) {
        const Index at = first + i * kLanes;
        values[i] = at < p.k ? load_floats(row.type, row.at(at), p.k - at) : F{};
        most = larger(most, (I)magnitude(values[i]));
      }
      const Int8Rounding rounding(((F)largest_lane(most))[0]);
      std::uint8_t codes[kSegment];
      for (int i = 0; i < kSegment / kLanes; ++i)
        store_u8(codes + i * kLanes, (U) __builtin_convertvector(rounding.code(values[i]), I));
      for (int at = 0; at < std::min<Index>(kSegment, padded - first); at += group)
        pack_group(codes + at, group, rounding.scale, centre, to);
    }
  }

 private:
  // A k-step's even values make one word, and its odd values the next.
  static GEMM_INLINE void pack_group(const std::uint8_t* codes, int group, float scale, int centre,
                                     PackedRow& to) {
    constexpr std::uint64_t kEvenBytes = 0x00ff00ff00ff00ff;
    std::uint64_t sums = 0;  // four of 16 bits, of the codes plus 128
    for (int i = 0; i < group; i += kKStep, to.x += kOps * to.rows) {
      const auto step = load<std::uint64_t>(codes + i), raised = step ^ 0x8080808080808080;
      sums += (raised & kEvenBytes) + (raised >> 8 & kEvenBytes);
      store(to.x, evens_then_odds(step));
    }
    // The first 16-bit sum of a lane takes the first half of each k-step.
    sums += sums >> 16;
    const int low = 64 * group - int(sums & 0xffff), high = 64 * group - int(sums >> 32 & 0xffff);
    const std::uint32_t first_sum =
        kInt8DotHas16BitSums ? std::uint16_t(centre * low) | std::uint32_t(centre * high) << 16
                             : centre * (low + high);
    to.stats[kXScale * to.rows] = scale;
    to.stats[kXNegatedSum * to.rows] = float(low + high);
    store(to.stats + kXFirstSum * to.rows, first_sum);
    to.stats += kXStats * to.rows;
  }
};

#ifdef GEMM_HAS_INT16_DOT
// For bf16 x, as pack/x_int16.h writes it.
struct Int16Arithmetic : Arithmetic {
  using Sum = I;
  static constexpr int kOps = 4;
  static constexpr bool kOutliers = true;
  template <class Reader>
  static constexpr float kUnit = Reader::kHasTable ? 1.f / CodeTable::kInt16Scale : 1;

  template <class Reader>
  static GEMM_INLINE U operand(const Reader& reader, unsigned g, int v, int step, int op) {
    return reader.int16s(g, v, step, op);
  }
  template <class... Before>
  static GEMM_INLINE I dot(U weight, U x, Before... sum) {
    return dot_int16(weight, x, sum...);
  }
  static GEMM_INLINE F total(I sum) { return to_float((U)sum); }

  template <int kGroup>
  struct Packing : Int16Decoder {
    static constexpr int kXBlockSteps = kGroup / kKStep, kXStats = XStat::kXStats;
    static constexpr int kOrder[kKStep] = {0, 4, 1, 5, 2, 6, 3, 7};
    static constexpr bool kZeros = true;
  };
};
#endif

#ifdef GEMM_HAS_BF16_DOT
// For bf16 x.
struct Bf16Arithmetic : Arithmetic {
  using Sum = F;
  static constexpr int kOps = 4;
  static constexpr bool kIsBf16 = true;
  template <class Reader>
  static constexpr int kExcess = Reader::kBf16Excess;

  template <class Reader>
  static GEMM_INLINE U operand(const Reader& reader, unsigned g, int v, int step, int op) {
    return reader.bf16s(g, v, step, op);
  }
  static GEMM_INLINE F dot(U weight, U x, F sum = F{}) { return dot_bf16(x, weight, sum); }
  static GEMM_INLINE F total(F sum) { return sum; }

  struct Packing : Bf16Decoder {
    static constexpr bool kInterleaved = true;
  };

  __attribute__((noinline)) static void pack_x(const Params& p, Row row, PackedRow to, int group) {
    pack_x_bf16<Packing>(p.k, row.data, to.rows, to.x);
    for (Index first = 0; first < p.k; first += group, to.stats += kXStats * to.rows) {
      F sum = {};
      for (Index i = first; i < std::min(first + group, p.k); i += kLanes)
        sum -= load_floats(row.type, row.at(i), p.k - i);
      to.stats[kXNegatedSum * to.rows] = sum_lanes(sum);
    }
  }
};
#endif

GEMM_ISA_END
