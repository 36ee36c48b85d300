// The element types, activations and layouts that the kernels know, and Python's names for them.
//
// Whatever depends on a type is a switch that lists every case. A new enumerator therefore does not
// compile until each of those places handles it, and a `default` does not excuse a missing case.
#pragma once

#include "common/base.h"

#pragma GCC diagnostic error "-Wswitch"
#pragma GCC diagnostic error "-Wswitch-enum"

namespace gemm {

// The type of x, the bias, the residual or the output.
enum class FloatType { kF32, kF16, kBF16 };

// The type of a weight's values or codes. A kBlockwise weight has a BlockwiseFormat.
enum class WeightType { kF32, kF16, kBF16, kInt4, kInt8, kE4M3, kE2M1, kBlockwise };

// The formats that blockwise/ multiplies: ggml's and bitsandbytes'.
enum class BlockwiseFormat { kNone, kQ4K, kQ5K, kQ6K, kQ5_0, kQ5_1, kNF4, kFP4 };

enum class ScaleType { kF32, kF16, kBF16, kE4M3, kE8M0 };

// The type that act_quant rounds x to.
enum class QuantType { kNone, kInt8, kE4M3, kE2M1 };

enum class Activation { kNone, kRelu, kRelu2, kGelu, kGeluTanh, kSilu, kClampedSilu, kSitu };

// Where a GLU's gates are among the columns.
enum class Gating { kNone, kHalves, kInterleaved, kBlocks32 };

enum class Layout { kPlain, kPanels, kSwizzled };

// What the code outside a type's decoders must know about it.
struct WeightInfo {
  enum Flags {
    kHasInt16Decoder = 1,  // decode/to_int16.h has a decoder for it
    kNeedsXStats = 2,      // a decoder other than that one has kXStats
    kNeedsSubnormals = 4,  // its operands may be subnormal floats
    kAllowsActOrder = 8,   // Tiled::to_f32 can follow a g_idx
  };

  const char* name;
  int bits, flags;

  constexpr bool has(Flags flag) const { return flags & flag; }
};

constexpr WeightInfo info_of(WeightType type) {
  using W = WeightInfo;
  switch (type) {
    case WeightType::kF32: return {"f32", 32, 0};
    case WeightType::kF16: return {"f16", 16, 0};
    case WeightType::kBF16: return {"bf16", 16, 0};
    case WeightType::kInt4:
      return {"int4", 4, W::kHasInt16Decoder | W::kNeedsXStats | W::kAllowsActOrder};
    case WeightType::kInt8:
      return {"int8", 8, W::kHasInt16Decoder | W::kNeedsXStats | W::kAllowsActOrder};
    case WeightType::kE4M3: return {"e4m3", 8, W::kNeedsSubnormals};
    case WeightType::kE2M1: return {"e2m1", 4, W::kHasInt16Decoder};
    case WeightType::kBlockwise: return {"blockwise", 4, W::kHasInt16Decoder};
  }
  return {};
}

constexpr int bytes_of(FloatType type) {
  switch (type) {
    case FloatType::kF32: return 4;
    case FloatType::kF16:
    case FloatType::kBF16: return 2;
  }
  __builtin_unreachable();
}

constexpr int bytes_of(ScaleType type) {
  switch (type) {
    case ScaleType::kF32: return 4;
    case ScaleType::kF16:
    case ScaleType::kBF16: return 2;
    case ScaleType::kE4M3:
    case ScaleType::kE8M0: return 1;
  }
  __builtin_unreachable();
}

// Each name_of returns null for a value past the last enumerator.

constexpr const char* name_of(WeightType type) { return info_of(type).name; }

constexpr const char* name_of(BlockwiseFormat format) {
  switch (format) {
    case BlockwiseFormat::kNone: return "none";
    case BlockwiseFormat::kQ4K: return "q4_k";
    case BlockwiseFormat::kQ5K: return "q5_k";
    case BlockwiseFormat::kQ6K: return "q6_k";
    case BlockwiseFormat::kQ5_0: return "q5_0";
    case BlockwiseFormat::kQ5_1: return "q5_1";
    case BlockwiseFormat::kNF4: return "nf4";
    case BlockwiseFormat::kFP4: return "fp4";
  }
  return nullptr;
}

constexpr const char* name_of(FloatType type) {
  switch (type) {
    case FloatType::kF32: return "f32";
    case FloatType::kF16: return "f16";
    case FloatType::kBF16: return "bf16";
  }
  return nullptr;
}

constexpr const char* name_of(ScaleType type) {
  switch (type) {
    case ScaleType::kF32: return "f32";
    case ScaleType::kF16: return "f16";
    case ScaleType::kBF16: return "bf16";
    case ScaleType::kE4M3: return "e4m3";
    case ScaleType::kE8M0: return "e8m0";
  }
  return nullptr;
}

constexpr const char* name_of(QuantType type) {
  switch (type) {
    case QuantType::kNone: return "none";
    case QuantType::kInt8: return "int8";
    case QuantType::kE4M3: return "e4m3";
    case QuantType::kE2M1: return "e2m1";
  }
  return nullptr;
}

constexpr const char* name_of(Activation activation) {
  switch (activation) {
    case Activation::kNone: return "none";
    case Activation::kRelu: return "relu";
    case Activation::kRelu2: return "relu2";
    case Activation::kGelu: return "gelu";
    case Activation::kGeluTanh: return "gelu_tanh";
    case Activation::kSilu: return "silu";
    case Activation::kClampedSilu: return "clamped_silu";
    case Activation::kSitu: return "situ";
  }
  return nullptr;
}

constexpr const char* name_of(Gating gating) {
  switch (gating) {
    case Gating::kNone: return "none";
    case Gating::kHalves: return "halves";
    case Gating::kInterleaved: return "interleaved";
    case Gating::kBlocks32: return "blocks32";
  }
  return nullptr;
}

constexpr const char* name_of(Layout layout) {
  switch (layout) {
    case Layout::kPlain: return "plain";
    case Layout::kPanels: return "cpu-panels-1";
    case Layout::kSwizzled: return "swizzled";
  }
  return nullptr;
}

}  // namespace gemm
