// The description of a GEMM that the Python binding hands to the kernels.
#pragma once

#include "common/types.h"

namespace gemm {

// How act_quant quantizes x: to `code`, with one `scale` for each `block` values, or for each row
// if `block` is 0.
struct ActQuant {
  QuantType code;
  ScaleType scale;
  Index block;

  explicit operator bool() const { return code != QuantType::kNone; }
};

// Everything that is the same in each call of a kernel.
struct Params {
  Index batch;  // matrices in the weight
  Index m;      // rows of x for each matrix, or for all of them together if `grouped`
  Index n, k;

  // These strides are in bytes. The weight's apply unless it is packed.
  Index x_batch_stride, x_row_stride;
  Index w_batch_stride, w_row_stride, w_k_stride;
  Index bias_batch_stride;

  Index group_size;  // values of K that share a scale: a power of two, or 0 for a whole row
  Index groups;      // scales in a row of the weight
  Index scale_rows;  // rows of the weight that share a scale: 1, 128, or more than N

  // These strides are in elements. The last three go from one matrix to the next.
  Index scale_batch_stride, global_batch_stride, global_row_stride;
  Index alpha_stride, input_scale_stride, g_idx_stride;

  Index splits;       // slices of K, or 0 to let the schedule choose
  Index max_m_block;  // copied from the Isa
  FloatType x, bias, residual, out;
  WeightType weight;
  BlockwiseFormat blockwise;
  ScaleType scale;
  Layout layout;
  ActQuant act_quant;
  Activation activation;  // in a GLU, the function of the gate
  Gating gating;
  float activation_args[3];  // kClampedSilu: alpha, limit, offset. kSitu: beta1, beta2.
  bool amx;                  // copied from the Isa
  bool grouped;              // whether `offsets` divides the rows of x among the matrices
  bool act_order;            // whether `g_idx` gives each value of K its group
  bool dynamic;              // whether each call's tensors give N, K and the strides
  bool invariant;            // whether a row's bits must not depend on other rows or on threads

  bool packed() const { return layout == Layout::kPanels; }
  // Whether the weight is dense, and the values for neighbouring columns lie side by side.
  bool transposed() const {
    const int bytes = info_of(weight).bits / 8;
    return bytes > 1 && !packed() && w_row_stride == bytes && w_k_stride != bytes;
  }
  Index out_columns() const { return gating == Gating::kNone ? n : n / 2; }
  // A blockwise weight is multiplied in whole groups, of up to four k-steps.
  Index k_steps() const {
    return weight == WeightType::kBlockwise ? 4 * ceil_div(k, 4 * kKStep) : ceil_div(k, kKStep);
  }

  // Whether x may be multiplied as 16-bit integers (see pack/x_int16.h).
  bool allows_int16() const {
    return x == FloatType::kBF16 && info_of(weight).has(WeightInfo::kHasInt16Decoder) &&
           !act_quant && !invariant && !act_order;
  }

  // Whether the packed x may be followed by lists of outliers (see pack/outliers.h).
  bool allows_outliers() const {
    return allows_int16() || (weight == WeightType::kInt8 && act_quant.code == QuantType::kInt8);
  }

  // The size of one row's list, if every value were one.
  Index outlier_words() const { return k + ceil_div(k_steps(), kAlignSteps) + 1; }
};

// Everything that changes from call to call. Absent operands are null. `residual` may be `out`.
struct Operands {
  char* out;
  const char *x, *weight, *bias, *residual, *row_scale, *alphas, *offsets;
  const char *scales, *zeros, *global_scale, *input_scale, *g_idx;
  const char *mins, *high, *super_scales, *super_mins;  // of a plain blockwise weight
  float alpha;
};

// The rows of x that one matrix multiplies. In a batched GEMM, `first` is 0 for every matrix.
struct Rows {
  Index first, count;
};

// The offsets are clamped, so that a wrong one cannot lead outside the operands.
inline Rows rows_of(const Params& p, const Operands& o, Index batch) {
  if (!p.grouped) return {0, p.m};
  std::int32_t ends[2] = {};
  std::memcpy(ends + !batch, o.offsets + 4 * (batch - !!batch), batch ? 8 : 4);
  const Index first = std::clamp<Index>(ends[0], 0, p.m);
  return {first, std::clamp<Index>(ends[1], first, p.m) - first};
}

}  // namespace gemm
