// Chooses the arithmetic and the method for an m-block. The limits are in kTuning and kAmxTuning.
#pragma once

#include "blockwise/method.h"
#include "decode/to_bf16.h"
#include "decode/to_bf16_by_bytes.h"
#include "decode/to_f32.h"
#include "decode/to_int16.h"
#include "decode/to_int8.h"
#include "isa/amx/tuning.h"
#include "methods/axpy_gemv.h"
#include "methods/dot_gemv.h"
#include "methods/int4_gemv.h"
#include "methods/multi_panel_gemv.h"
#include "methods/tiled.h"
#ifdef GEMM_HAS_AMX
#include "amx/swapped.h"
#include "amx/tiled.h"
#endif

GEMM_ISA_BEGIN

int for_this_core(RowLimit limit) { return has_fast_decode() ? limit.fast_decode : limit.usual; }

// A method that decodes in registers.
template <class D>
const Method* direct_method(const Params& p, const MBlock& block) {
  if constexpr (!D::kScaled && kTuning.multi_panel_gemv.enabled) {
    if (p.packed() && !p.invariant && block.rows <= 2)
      return block.rows == 1 ? &kMethod<MultiPanelGemv<D, 1>> : &kMethod<MultiPanelGemv<D, 2>>;
  }
  return &kMethod<Tiled<D>>;
}

// Each function that takes `direct_rows` decodes in registers up to that many rows, and predecodes
// for more. This one also predecodes if x is outside the decoder's range.
template <class D, class Predecoder = D>
const Method* f32_method(const Params& p, const Operands& o, const MBlock& block, int direct_rows) {
  bool direct = block.rows <= direct_rows && !p.invariant && !p.act_order;
  for (int r = 0; D::kXRange != 0 && direct && r < block.rows; ++r)
    direct = in_range(D::kXRange, block.row(p, o, r), p.k);
  return direct ? direct_method<D>(p, block) : &kMethod<Tiled<F32ToF32, Predecoder>>;
}

template <class D>
const Method* integer_method(const MBlock& block, int direct_rows) {
  return block.rows <= direct_rows ? &kMethod<Tiled<D>> : &kMethod<Tiled<PredecodedIntegers<D>, D>>;
}

// Returns null without AMX, or with too few rows.
template <class D>
const Method* amx_method(const Params& p, const MBlock& block, int min_rows) {
#ifdef GEMM_HAS_AMX
  if (p.amx && block.rows >= min_rows) return &kMethod<AmxTiled<D>>;
#endif
  return nullptr;
}

#ifdef GEMM_HAS_BF16_DOT
template <class D>
const Method* bf16_method(const Params& p, const MBlock& block, int direct_rows) {
  constexpr auto kAmxRows = kAmxTuning.min_rows;
  constexpr int kMinRows = std::is_same_v<D, E2M1ToBf16> ? kAmxRows.e2m1 : kAmxRows.other_quantized;
  if (const Method* method = amx_method<D>(p, block, kMinRows)) return method;
  return block.rows <= direct_rows ? &kMethod<Tiled<D>> : &kMethod<Tiled<PredecodedBf16<D>, D>>;
}

const Method* choose_dense_bf16(const Params& p, const MBlock& block, bool dot_gemv) {
#ifdef GEMM_HAS_AMX
  if (amx_swaps(p, block.rows)) return &kMethod<AmxSwapped>;
#endif
  if (dot_gemv) return &kMethod<DotGemv<Bf16Reader>>;
  const Method* amx = amx_method<Bf16ToBf16>(p, block, p.invariant ? 1 : kAmxTuning.min_rows.bf16);
  return amx ? amx : direct_method<Bf16ToBf16>(p, block);
}

// Returns null if x is too large or too small, or if the type has no decoder to bf16.
const Method* choose_quantized_bf16(const Params& p, const Operands& o, const MBlock& block) {
  constexpr Tuning::Bf16 kRows = kTuning.bf16;
  for (int r = 0; r < block.rows; ++r)
    if (!bf16_in_range(block.row(p, o, r).data, p.k)) return nullptr;
  switch (p.weight) {
    case WeightType::kInt4:
      return o.zeros ? bf16_method<AsymmetricInt4ToBf16>(p, block, for_this_core(kRows.int4))
                     : bf16_method<Int4ToBf16>(p, block, for_this_core(kRows.int4));
    case WeightType::kInt8: return bf16_method<Int8ToBf16>(p, block, for_this_core(kRows.int8));
    case WeightType::kE4M3: return bf16_method<E4M3ToBf16>(p, block, for_this_core(kRows.e4m3));
    case WeightType::kE2M1:
      return bf16_method<E2M1ToBf16>(
          p, block, p.group_size == 16 ? for_this_core(kRows.nvfp4) : for_this_core(kRows.mxfp4));
    case WeightType::kF32:
    case WeightType::kF16:
    case WeightType::kBF16:
    case WeightType::kBlockwise: break;
  }
  return nullptr;
}
#endif

#ifdef GEMM_HAS_INT16_DOT
// Returns null if f32 is faster.
template <class D, int kDirectRows>
const Method* int16_method(const Params& p, const Operands& o, const MBlock& block) {
  if (!int16_is_faster<D::kXBlockSteps>(p, block.row(p, o, 0), block.rows)) return nullptr;
  if constexpr (kDirectRows == kNoLimit)  // the predecoded kernels are then not compiled
    return &kMethod<Tiled<D>>;
  else
    return integer_method<D>(block, kDirectRows);
}

const Method* choose_int16(const Params& p, const Operands& o, const MBlock& block) {
  constexpr Tuning::Int16 kRows = kTuning.int16;
  switch (p.weight) {
    case WeightType::kInt4: return int16_method<Int4ToInt16, kRows.int4>(p, o, block);
    case WeightType::kInt8:
      if (block.rows < kRows.int8_min_rows) break;
      return int16_method<Int8ToInt16, kRows.int8>(p, o, block);
    case WeightType::kE2M1:
      return p.group_size == 16 ? int16_method<E2M1ToInt16<2>, kRows.e2m1>(p, o, block)
                                : int16_method<E2M1ToInt16<4>, kRows.e2m1>(p, o, block);
    case WeightType::kF32:
    case WeightType::kF16:
    case WeightType::kBF16:
    case WeightType::kE4M3:
    case WeightType::kBlockwise: break;
  }
  return nullptr;
}
#endif

const Method* int4_by_int8(const Params& p, const Operands& o, const MBlock& block) {
  if (Int4Gemv::suits(p, block.rows)) return &kMethod<Int4Gemv>;
  constexpr auto kAmxRows = kAmxTuning.min_rows;
  const Method* amx = amx_method<Int4ToInt8>(
      p, block, p.group_size == 32 ? kAmxRows.int4_by_int8_in_groups_of_32 : kAmxRows.int4_by_int8);
  if (amx) return amx;
  const int direct_rows = for_this_core(kTuning.int8.int4);
#ifdef GEMM_HAS_BYTE_DOT
  if (!o.zeros && block.rows > direct_rows)
    return &kMethod<Tiled<PredecodedIntegers<SymmetricInt4ToUint8>, SymmetricInt4ToUint8>>;
#endif
  return integer_method<Int4ToUint8>(block, direct_rows);
}

// Returns null if the instruction set has no suitable dot product.
const Method* int8_by_int8(const Params& p, const Operands& o, const MBlock& block) {
  if (const Method* amx = amx_method<Int8ToInt8>(p, block, kAmxTuning.min_rows.int8_by_int8))
    return amx;
#if defined(GEMM_HAS_BYTE_DOT)
  return &kMethod<Tiled<Int8Dot>>;
#elif defined(GEMM_HAS_INT16_DOT)
  return has_few_outliers<Int8InPairs>(p, block.row(p, o, 0), block.rows)
             ? &kMethod<Tiled<Int8InPairs>>
             : &kMethod<Tiled<Int8AsInt16>>;
#else
  return nullptr;
#endif
}

// Returns null unless the weight is dense and transposed, and the rows are few.
const Method* axpy_method(const Params& p, const MBlock& block) {
  static_assert(kLongRunRows <= kTuning.axpy_gemv_rows);
  if (!p.transposed() || p.invariant || block.rows > kTuning.axpy_gemv_rows) return nullptr;
  if (p.weight == WeightType::kF32) return &kMethod<AxpyGemv<FloatType::kF32>>;
  if (p.weight == WeightType::kF16) return &kMethod<AxpyGemv<FloatType::kF16>>;
  return p.weight == WeightType::kBF16 ? &kMethod<AxpyGemv<FloatType::kBF16>> : nullptr;
}

// Tries int8, bf16 and int16 arithmetic in that order, and falls back on f32.
const Method* choose_method(const Params& p, const Operands& o, const MBlock& block) {
  if (const Method* method = axpy_method(p, block)) return method;
  const bool unconstrained = !p.invariant && !p.act_order;
  const bool dot_gemv = unconstrained && !p.packed() && block.rows <= kTuning.dot_gemv.max_rows &&
                        p.w_k_stride == info_of(p.weight).bits / 8;
  if (unconstrained && p.act_quant.code == QuantType::kInt8) {
    if (p.weight == WeightType::kInt4) return int4_by_int8(p, o, block);
    if (p.weight == WeightType::kInt8)
      if (const Method* method = int8_by_int8(p, o, block)) return method;
  }
#ifdef GEMM_HAS_BF16_DOT
  if (p.x == FloatType::kBF16 && !p.act_quant) {
    if (p.weight == WeightType::kBF16) return choose_dense_bf16(p, block, dot_gemv);
    if (unconstrained && info_of(p.weight).bits <= 8 && p.weight != WeightType::kBlockwise)
      if (const Method* method = choose_quantized_bf16(p, o, block)) return method;
  }
#endif
#ifdef GEMM_HAS_INT16_DOT
  if (const Method* method = p.allows_int16() ? choose_int16(p, o, block) : nullptr) return method;
#endif
  constexpr Tuning::F32 kRows = kTuning.f32;
  switch (p.weight) {
    case WeightType::kInt4:
      return p.x == FloatType::kF32 && !p.act_quant
                 ? f32_method<SignedInt4ToF32, Int4ToF32>(p, o, block, kRows.signed_int4)
                 : f32_method<Int4ToF32>(p, o, block, kRows.int4);
    case WeightType::kInt8: return f32_method<Int8ToF32>(p, o, block, kRows.int8);
    case WeightType::kE4M3: return f32_method<E4M3ToF32>(p, o, block, kRows.e4m3);
    case WeightType::kE2M1: return f32_method<E2M1ToF32>(p, o, block, kRows.e2m1);
    case WeightType::kBlockwise: return choose_blockwise(p, o, block);
    case WeightType::kF16:
      return dot_gemv ? &kMethod<DotGemv<F32Reader<FloatType::kF16>>>
                      : f32_method<F16ToF32>(p, o, block, kRows.f16);
    case WeightType::kBF16:
      return dot_gemv ? &kMethod<DotGemv<F32Reader<FloatType::kBF16>>>
                      : f32_method<Bf16ToF32>(p, o, block, kRows.bf16);
    case WeightType::kF32:
      return dot_gemv ? &kMethod<DotGemv<F32Reader<FloatType::kF32>>>
                      : direct_method<F32ToF32>(p, block);
  }
  __builtin_unreachable();
}

GEMM_ISA_END
