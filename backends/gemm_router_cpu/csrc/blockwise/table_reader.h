// Reads one segment of a RecordBlock in NF4 or FP4. arithmetic.h says what a reader has.
#pragma once

#include "blockwise/weight.h"

GEMM_ISA_BEGIN

// clang-format off
constexpr float kNF4[16] = {
    -1.f, -0.6961928009986877f, -0.5250730514526367f, -0.39491748809814453f,
    -0.28444138169288635f, -0.18477343022823334f, -0.09105003625154495f, 0.f,
    0.07958029955625534f, 0.16093020141124725f, 0.24611230194568634f, 0.33791524171829224f,
    0.44070982933044434f, 0.5626170039176941f, 0.7229568362236023f, 1.f};
constexpr float kFP4[16] = {
    0.f, 1 / 192.f, 2 / 3.f, 1.f, 1 / 3.f, .5f, 1 / 6.f, .25f,
    0.f, -1 / 192.f, -2 / 3.f, -1.f, -1 / 3.f, -.5f, -1 / 6.f, -.25f};
// clang-format on

// The bytes of each code's value, as tables for lookup_u8. The two narrow types are rounded, so
// they serve only a result in bf16.
struct CodeTable {
  // This keeps FP4 exact, and 32 products with any x within a 32-bit sum.
  static constexpr int kInt16Scale = 1920;

  const float* values;
  std::int8_t f32[4][16] = {}, int16[2][16] = {}, bf16[2][16] = {};
  std::uint16_t bf16_twice[32] = {};  // for lookup_u16, which reads a fifth bit

  constexpr explicit CodeTable(const float (&values)[16]) : values(values) {
    for (int code = 0; code < 16; ++code) {
      const float value = values[code];
      const std::uint32_t bits = bits_of(value);
      const int whole = int(value * kInt16Scale + (value < 0 ? -.5f : .5f));
      bf16_twice[code] = bf16_twice[16 + code] = std::uint16_t((bits + 0x8000) >> 16);
      for (int byte = 0; byte < 4; ++byte) f32[byte][code] = std::int8_t(bits >> 8 * byte);
      for (int byte = 0; byte < 2; ++byte) {
        int16[byte][code] = std::int8_t(whole >> 8 * byte);
        bf16[byte][code] = std::int8_t(bf16_twice[code] >> 8 * byte);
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
  static constexpr bool kHasMinimum = false, kHasTable = true, kIsCommon = true;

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
#if defined(GEMM_HAS_BF16_DOT) && defined(GEMM_HAS_F32_LOOKUP)
    return lookup_u16(load<U>(table_.bf16_twice), word(g, v, step) >> 4 * j);
#else
    return pairs(table_.bf16, word(g, v, step), j);
#endif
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
    const U code = word(i / 32, v, i % 32 / kKStep) >> i % 8 * 4 & 15u;
    const U top =
        lookup_u8(table_.int16[1], code) << 24 | lookup_u8(table_.int16[0], code) << 24 >> 8;
    return to_float(top) * scale(i / 32, v) * (0x1p-16f / CodeTable::kInt16Scale);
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
    F found;
    for (int i = 0; i < kLanes; ++i) found[i] = table_.values[codes[i] & 15];
    return found;
#endif
  }

  // Zipping reads only half of each sixteen bytes, so the first shuffle gives each half two bytes
  // of every column.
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
