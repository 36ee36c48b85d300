// Multiplies the values of x that pack/outliers.h lists.
#pragma once

#include "pack/k_block.h"
#include "pack/outliers.h"

GEMM_ISA_BEGIN

// Adds the products of the outliers that fall in `block`, which starts at k-step `step`. `first` is
// the list of the first of `rows` rows. If x is quantized, `x_scales` has each row's scale.
template <class D, class Scales = std::nullptr_t>
__attribute__((noinline)) void multiply_outliers(const Params& p, const KBlock& block, Index step,
                                                 Outliers first, int rows, float* sums, Index pitch,
                                                 Scales x_scales = nullptr) {
  constexpr bool kQuantized = !std::is_same_v<Scales, std::nullptr_t>;
  const Index from = step / kAlignSteps, to = ceil_div(step + block.steps, kAlignSteps);
  const std::uint32_t *starts = first.starts, *entries = first.entries, base = step * kKStep;
  const Index words = p.outlier_words();
  const int shift = __builtin_ctz(group_steps(p) * kKStep);
  for (int r = 0; r < rows; ++r, starts += words, entries += words, sums += pitch) {
    const std::uint32_t *at = entries + starts[from], *end = entries + starts[to];
    if (kQuantized && at == end) continue;
    F sum[kTileVectors] = {};
    GEMM_UNROLL
    for (int v = 0; v < kTileVectors && !kQuantized; ++v) sum[v] = load<F>(sums + v * kLanes);
    for (; at < end; ++at) {
      const unsigned i = (*at - base) & 0xffffu, group = (i >> shift) * kTileColumns;
      const F value = (F)((U)splat(load<float>(at)) & 0xffff0000u);
      GEMM_UNROLL
      for (int v = 0; v < kTileVectors; ++v) {
        F weight = D::value(block.vector(v), i);
        if constexpr (D::kZeros) weight -= load<F>(block.zeros + group + v * kLanes);
        sum[v] = fma(weight * load<F>(block.scales + group + v * kLanes), value, sum[v]);
      }
    }
    GEMM_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      if constexpr (kQuantized)
        sum[v] = fma(sum[v], splat(x_scales[r]), load<F>(sums + v * kLanes));
      store(sums + v * kLanes, sum[v]);
    }
  }
}

GEMM_ISA_END
