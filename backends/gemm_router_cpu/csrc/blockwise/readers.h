// A reader gives one segment of a RecordBlock as the operands of each arithmetic.
//
// `g` counts the segment's groups, `v` the tile's vectors, and `step` the group's k-steps. A weight
// is (code - kMiddle) * kUnit * scale + minimum. Each reader has:
//
//   kGroup, kMiddle, kHasMinimum, scale(g, v), minimum(g, v)
//   floats(g, v, step, i)        the true value at position i
//   int16s(g, v, step, j)        the codes at positions j and j + 4, as 16-bit integers
//   bf16s(g, v, step, j)         the same in bf16, with kBf16Excess added to each
//   value(v, i)                  the true value at any position of the segment
#pragma once

#include <utility>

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
  // A record holds either several segments or several records make up a segment.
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

constexpr float kNF4[16] = {-1.f,
                            -0.6961928009986877f,
                            -0.5250730514526367f,
                            -0.39491748809814453f,
                            -0.28444138169288635f,
                            -0.18477343022823334f,
                            -0.09105003625154495f,
                            0.f,
                            0.07958029955625534f,
                            0.16093020141124725f,
                            0.24611230194568634f,
                            0.33791524171829224f,
                            0.44070982933044434f,
                            0.5626170039176941f,
                            0.7229568362236023f,
                            1.f};
constexpr float kFP4[16] = {0.f, 1 / 192.f,  2 / 3.f,  1.f,  1 / 3.f,  .5f,  1 / 6.f,  .25f,
                            0.f, -1 / 192.f, -2 / 3.f, -1.f, -1 / 3.f, -.5f, -1 / 6.f, -.25f};

// The bytes of each code's value, as tables for lookup_u8. The two narrow types are rounded, so
// they serve only a result in bf16.
struct CodeTable {
  // This keeps FP4 exact, and 32 products with any x within a 32-bit sum.
  static constexpr int kInt16Scale = 1920;

  const float* values;
  std::int8_t f32[4][16] = {}, int16[2][16] = {}, bf16[2][16] = {};

  constexpr explicit CodeTable(const float (&values)[16]) : values(values) {
    for (int code = 0; code < 16; ++code) {
      const float value = values[code];
      const std::uint32_t bits = bits_of(value);
      const int whole = int(value * kInt16Scale + (value < 0 ? -.5f : .5f));
      for (int byte = 0; byte < 4; ++byte) f32[byte][code] = std::int8_t(bits >> 8 * byte);
      for (int byte = 0; byte < 2; ++byte) {
        int16[byte][code] = std::int8_t(whole >> 8 * byte);
        bf16[byte][code] = std::int8_t((bits + 0x8000) >> (16 + 8 * byte));
      }
    }
  }

 private:
  // This is std::bit_cast for a magnitude of at most 1, which C++17 lacks.
  static constexpr std::uint32_t bits_of(float value) {
    if (value == 0) return 0;
    float size = value < 0 ? -value : value;
    std::uint32_t exponent = 127;
    for (; size < 1; size *= 2) --exponent;
    return std::uint32_t(value < 0) << 31 | exponent << 23 | std::uint32_t((size - 1) * 0x1p23f);
  }
};

constexpr CodeTable kNF4Table(kNF4), kFP4Table(kFP4);

class TableReader {
 public:
  static constexpr int kGroup = 32, kMiddle = 0, kBf16Excess = 0, kGroupBytes = 5 * kWordPitch;
  static constexpr bool kHasMinimum = false, kHasTable = true;

  GEMM_INLINE TableReader(const RecordBlock& block, unsigned segment)
      : stride_(block.panel_stride), shift_(block.group_shift), table_(*block.table) {
    records_ = block.records + segment * (kAlignSteps + (4 >> shift_)) * kWordPitch;
  }

  GEMM_INLINE F scale(unsigned g, int v) const {
    return (F)words((g >> shift_) * (1 + (4 << shift_)), v);
  }
  GEMM_INLINE F minimum(unsigned, int) const { return F{}; }

  GEMM_INLINE U int16s(unsigned g, int v, int step, int j) const {
    return pairs(table_.int16, word(g, v, step), j);
  }
  GEMM_INLINE U bf16s(unsigned g, int v, int step, int j) const {
    return pairs(table_.bf16, word(g, v, step), j);
  }

  GEMM_INLINE F floats(unsigned g, int v, int step, int i) const {
    if constexpr (kLanes != 8) return looked_up(word(g, v, step) >> 4 * i) * scale(g, v);
    // Eight lanes have no quick look-up among sixteen floats, so this one goes byte by byte.
    constexpr auto kTranspose = [](int at) { return at % 4 * 4 + at / 4; };
    const U codes = shuffle<U8>(word(g, v, step), U{}, kTranspose) >> i % 2 * 4 & 0x0f0f0f0fu;
    auto two_bytes = [&](int first) __attribute__((always_inline)) {
      return zip<U8>(lookup_u8(table_.f32[first], codes), lookup_u8(table_.f32[first + 1], codes),
                     i / 4);
    };
    return (F)zip<U16>(two_bytes(0), two_bytes(2), i / 2 % 2) * scale(g, v);
  }

  GEMM_INLINE F value(int v, unsigned i) const {
    return looked_up(word(i / 32, v, i % 32 / kKStep) >> i % 8 * 4) * scale(i / 32, v);
  }

 private:
  GEMM_INLINE U words(Index index, int v) const {
    return load<U>(records_ + index * kWordPitch + vector_offset(v, stride_));
  }
  GEMM_INLINE U word(unsigned g, int v, int step) const {
    return words(Index(4 * g + (g >> shift_)) + 1 + step, v);
  }

  // The entry for the low four bits of each lane.
  GEMM_INLINE F looked_up(U codes) const {
#ifdef GEMM_HAS_F32_LOOKUP
    return lookup_f32(load<F>(table_.values), codes);
#else
    U found = {};
    GEMM_UNROLL
    for (int i = 0; i < 4; ++i) {
      if constexpr (kLanes == 4)
        found[i] = load<std::uint32_t>(table_.values + (codes[i] & 15));
      else
        found |= (lookup_u8(table_.f32[i], codes & 15) & 255) << 8 * i;
    }
    return (F)found;
#endif
  }

  // Zipping takes its bytes from two columns' words. The first shuffle makes up for that.
  static GEMM_INLINE U pairs(const std::int8_t (&table)[2][16], U word, int j) {
    constexpr auto kGather = [](int at) { return at % 8 * 2 + at / 8; };
    const U codes = shuffle<U8>(word, U{}, kGather) >> j % 2 * 4 & 0x0f0f0f0fu;
    return zip<U8>(lookup_u8(table[0], codes), lookup_u8(table[1], codes), j / 2);
  }

  // Interleaves the first (0) or second (1) half of each sixteen bytes of a and of b.
  template <class V>
  static GEMM_INLINE U zip(U a, U b, int half) {
    constexpr int kCount = 16 / sizeof(V{}[0]);
    return half ? shuffle<V>(a, b, [](int at) { return at % 2 * kCount + (kCount + at) / 2; })
                : shuffle<V>(a, b, [](int at) { return at % 2 * kCount + at / 2; });
  }

  // Rearranges the elements of V within each sixteen bytes. `source` numbers a's and then b's.
  template <class V, class Source>
  static GEMM_INLINE U shuffle(U a, U b, Source source) {
    return shuffle((V)a, (V)b, source,
                   std::make_integer_sequence<int, sizeof(V) / sizeof(V{}[0])>{});
  }
  template <class V, class Source, int... kAt>
  static GEMM_INLINE U shuffle(V a, V b, Source source, std::integer_sequence<int, kAt...>) {
    constexpr int kCount = 16 / sizeof(a[0]), kAll = sizeof...(kAt);
#ifdef __clang__
    return (U)__builtin_shufflevector(a, b,
                                      (kAt / kCount * kCount + source(kAt % kCount) % kCount +
                                       source(kAt % kCount) / kCount * kAll)...);
#else
    using Element = std::remove_reference_t<decltype(a[0])>;
    return (U)__builtin_shuffle(a, b,
                                V{Element(kAt / kCount * kCount + source(kAt % kCount) % kCount +
                                          source(kAt % kCount) / kCount * kAll)...});
#endif
  }

  const char* records_;
  Index stride_;
  int shift_;
  const CodeTable& table_;
};

GEMM_ISA_END
