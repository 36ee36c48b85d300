// Writes row_scale * activation(alpha * sums + bias) + residual, while the sums are still in cache.
#pragma once

#include "epilogue/activations.h"
#include "epilogue/n_block.h"
#include "isa/floats.h"

GEMM_ISA_BEGIN

// Scales one row's sums by alpha, and adds the bias, which is laid out as they are.
struct Affine {
  F alpha;
  const float* bias;

  GEMM_INLINE F operator()(const float* sums, int i) const {
    return fma(alpha, load<F>(sums + i), load<F>(bias + i));
  }
};

template <FloatType kOut, class Value>
GEMM_INLINE void write_row(Value value_at, int count, F scale, const char* residual,
                           FloatType residual_type, char* out) {
  int i = 0;
  for (const int whole = residual ? 0 : count - kLanes + 1; i < whole; i += kLanes)
    store_floats(kOut, out + i * bytes_of(kOut), scale * value_at(i));
  for (; i < count; i += kLanes) {
    F value = scale * value_at(i);
    if (residual)
      value += load_floats(residual_type, residual + i * bytes_of(residual_type), count - i);
    store_floats(kOut, out + i * bytes_of(kOut), value, count - i);
  }
}

// `first_row` counts the rows of the whole output, across a batch. The sums are overwritten.
void epilogue(const Params& p, const Operands& o, const NBlock& block, Index batch, Index first_row,
              int rows, float* sums, Index pitch) {
  const FloatType out_type = p.out, bias_type = p.bias, residual_type = p.residual;
  const char* bias = o.bias ? o.bias + batch * p.bias_batch_stride : nullptr;
  const F alpha = splat(o.alphas ? load<float>(o.alphas + 4 * batch * p.alpha_stride) : o.alpha);
  const bool is_affine = bias || alpha[0] != 1.f, activates = p.activation != Activation::kNone;
  alignas(kCacheLine) float biases[kMaxNBlock + 2 * kPanel];
  for (int n = 0; is_affine && n < block.range_count; ++n) {
    const ColumnRange range = block.ranges[n];
    for (int i = 0; i < range.count; i += kLanes)
      store(biases + range.at + i,
            bias ? load_floats(bias_type, bias + (range.column + i) * bytes_of(bias_type),
                               range.count - i)
                 : F{});
  }
  const Affine affine = {alpha, biases};
  const int count = block.out_count;
  for (Index r = first_row; r < first_row + rows; ++r, sums += pitch) {
    for (int n = 0; is_affine && activates && n < block.range_count; ++n)
      for (int i = block.ranges[n].at, end = i + block.ranges[n].count; i < end; i += kLanes)
        store(sums + i, affine(sums, i));
    activate_row(p, block, sums);
    const Index at = r * p.out_columns() + block.out_column;
    const F scale = splat(o.row_scale ? load<float>(o.row_scale + 4 * r) : 1.f);
    const char* residual = o.residual ? o.residual + at * bytes_of(residual_type) : nullptr;
    char* out = o.out + at * bytes_of(out_type);
    with_type(out_type, [&](auto type) __attribute__((always_inline)) {
      auto write = [&](auto value_at) __attribute__((always_inline)) {
        write_row<type()>(value_at, count, scale, residual, residual_type, out);
      };
      if (is_affine && !activates)
        write([&](int i) __attribute__((always_inline)) { return affine(sums, i); });
      else
        write([&](int i) __attribute__((always_inline)) { return load<F>(sums + i); });
    });
  }
}

GEMM_ISA_END
