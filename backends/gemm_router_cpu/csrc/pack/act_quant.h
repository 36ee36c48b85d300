// act_quant: rounds a row of x to the same values as gemm_router.kit.quantize_activations does.
#pragma once

#include "common/params.h"
#include "isa/floats.h"

GEMM_ISA_BEGIN

// Stops the compiler from fusing the multiplication that made `value` into a later addition, which
// would skip its rounding.
GEMM_INLINE F no_fma(F value) {
  asm("" : "+m"(value));
  return value;
}

// Returns the largest magnitude among `count` values, or NaN if one of them is NaN.
GEMM_INLINE float absmax(Row row, Index first, Index count) {
  I most = {};
  for (Index i = 0; i < count; i += kLanes)
    most = larger(most, (I)magnitude(load_floats(row.type, row.at(first + i), count - i)));
  return ((F)largest_lane(most))[0];
}

// The values that a QuantType can hold.
struct Grid {
  float largest;
  bool has_nan, is_float;
  float smallest_normal, magic;  // of a float type; `magic` is 2^(23 - its mantissa's bits)
};

constexpr Grid kInt8Grid = {127, false, false, 0, 0};
constexpr Grid kE4M3Grid = {448, true, true, 0x1p-6f, 0x1p20f};
constexpr Grid kE2M1Grid = {6, false, true, 1, 0x1p22f};

// Rounds to the nearest code's value, with ties to even, and saturates. NaN becomes 0 if no code
// stands for it.
GEMM_INLINE F nearest_code(const Grid& grid, F value) {
  F size = at_most(magnitude(value), grid.largest), magic = splat(0x1p23f);
  if (!grid.has_nan) size = select(size == size, size, F{});
  // Adding a power of two whose ulp is the code's own makes the hardware do the rounding.
  if (grid.is_float) {
    const F binade = (F)((U)size & 0x7f800000u), least = splat(grid.smallest_normal);
    magic = no_fma(select(binade > least, binade, least) * grid.magic);
  }
  return with_sign_of(value, size + magic - magic);
}

// A zero scale belongs to a block of zeros, which must not become NaN.
GEMM_INLINE float divisor(float scale) { return scale == 0 ? __builtin_inff() : scale; }

// Rounds values to int8's codes, given the largest magnitude among them.
class Int8Rounding {
 public:
  GEMM_INLINE explicit Int8Rounding(float largest)
      : scale(largest / kInt8Grid.largest),
        by_(splat(divisor(scale))),
        normal_(scale >= 0x1p-126f && scale < __builtin_inff()) {}

  // Under a normal scale, no value is NaN or needs to saturate.
  GEMM_INLINE F code(F value) const {
    if (__builtin_expect(normal_, 1)) return value / by_ + 0x1.8p23f - 0x1.8p23f;
    return nearest_code(kInt8Grid, value / by_);
  }

  const float scale;

 private:
  const F by_;
  const bool normal_;
};

GEMM_INLINE float power_of_two_above(float value) {
  if (!(value < __builtin_inff())) return __builtin_nanf("");
  const std::uint32_t bits = (load<std::uint32_t>(&value) + 0x7fffffu) & 0x7f800000u;
  return value <= 0x1p-127f ? 0x1p-127f : load<float>(&bits);
}

template <const Grid& kGrid>
void fake_quantize_row(const ActQuant& how, Row row, Index k, const char* input_scale, float* to) {
  const bool two_level = how.scale == ScaleType::kE4M3;  // as in NVFP4
  float outer = 1;
  if (two_level)
    outer = input_scale ? load<float>(input_scale)
                        : absmax(row, 0, k) / (kGrid.largest * kE4M3Grid.largest);
  for (Index first = 0, block = how.block ? how.block : k; first < k; first += block) {
    const Index count = std::min(block, k - first);
    float scale = input_scale && !two_level ? load<float>(input_scale)
                                            : absmax(row, first, count) / kGrid.largest;
    switch (how.scale) {
      case ScaleType::kF32:
      case ScaleType::kF16:
      case ScaleType::kBF16: break;  // a float scale is not rounded
      case ScaleType::kE4M3:
        scale = nearest_code(kE4M3Grid, splat(scale / divisor(outer)))[0];
        break;
      case ScaleType::kE8M0: scale = power_of_two_above(scale); break;
    }
    const float by = divisor(scale * outer);
    for (Index i = 0; i < count; i += kLanes) {
      const F value = load_floats(row.type, row.at(first + i), count - i);
      store(to + first + i, nearest_code(kGrid, value / by) * scale * outer);
    }
  }
}

// Quantizes a row and writes it dequantized, as f32. `input_scale` is the weight's static scale for
// x, or null.
void fake_quantize_row(const ActQuant& how, Row row, Index k, const char* input_scale, float* to) {
  switch (how.code) {
    case QuantType::kNone: break;
    case QuantType::kInt8: return fake_quantize_row<kInt8Grid>(how, row, k, input_scale, to);
    case QuantType::kE4M3: return fake_quantize_row<kE4M3Grid>(how, row, k, input_scale, to);
    case QuantType::kE2M1: return fake_quantize_row<kE2M1Grid>(how, row, k, input_scale, to);
  }
}

GEMM_ISA_END
