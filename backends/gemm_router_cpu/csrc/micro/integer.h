// The integer microkernel: one m-tile of x times one k-block of the weight. Each block of x gives
// an exact integer sum, which is then scaled in f32.
#pragma once

#include "isa/ops.h"
#include "micro/registers.h"
#include "pack/k_block.h"
#include "pack/prefetcher.h"

GEMM_ISA_BEGIN

template <int R>
GEMM_INLINE bool none_is_nan(const float* values) {
  float sum = values[0];
  GEMM_UNROLL
  for (int r = 1; r < R; ++r) sum += values[r];
  return sum == sum;
}

// Computes sums[r][c] += dot(x[r], block[c]) for R rows, with the IntegerDecoder D.
template <class D, int R>
__attribute__((noinline)) void integer_microkernel(const KBlock& block, const std::uint32_t* x,
                                                   const float* x_stats, float* sums, Index pitch,
                                                   Prefetcher prefetcher) {
  constexpr bool kRegisterTotals = R <= kTuning.tile.register_total_rows;
  const char* words = block.words;
  const Index stride = block.panel_stride;
  const float *scales = block.scales, *zeros = block.zeros;
  const int group = block.group_steps;
  F totals[R][kTileVectors] = {};
  I sum[R][kTileVectors];

  auto k_step = [&](auto is_first) __attribute__((always_inline)) {
    prefetcher.step();
    GEMM_UNROLL
    for (int op = 0; op < D::kOps; ++op) {
      U weight[kTileVectors];
      GEMM_UNROLL
      for (int v = 0; v < kTileVectors; ++v)
        weight[v] = D::operand(words + vector_offset(v, stride), op);
      GEMM_UNROLL
      for (int r = 0; r < R; ++r) {
        const U values = (U)splat(load<float>(x + r * D::kOps + op));
        GEMM_UNROLL
        for (int v = 0; v < kTileVectors; ++v)
          sum[r][v] = is_first && !op && !D::kStartsFromXSum ? D::dot(weight[v], values)
                                                             : D::dot(weight[v], values, sum[r][v]);
      }
      if constexpr (R * kTileVectors >= kTuning.tile.reload_from) force_reload();
    }
    x = opaque(x + R * D::kOps);
    words = opaque(words + D::kWords * kWordPitch);
  };

  // Each turn sums one block of x, or a whole group if its blocks can be merged.
  for (int left = block.steps, left_in_group = group; left > 0;) {
    int length = D::kXBlockSteps;
    const float* negated_sums = x_stats + R;
    if (D::kMergesXBlocks && left_in_group == group && group > length &&
        (D::kStartsFromXSum || none_is_nan<R>(x_stats + 2 * R)))
      length = group, negated_sums += R;
    if constexpr (D::kStartsFromXSum) {
      GEMM_UNROLL
      for (int r = 0; r < R; ++r) {
        GEMM_UNROLL
        for (int v = 0; v < kTileVectors; ++v)
          sum[r][v] = I{} + load<std::int32_t>(negated_sums + r);
      }
    }
    k_step(std::true_type{});
    for (int steps = std::min(left, length); --steps;) k_step(std::false_type{});

    F scale[kTileVectors];
    GEMM_UNROLL
    for (int v = 0; v < kTileVectors; ++v) scale[v] = load<F>(scales + v * kLanes);
    float* to = sums;
    GEMM_UNROLL
    for (int r = 0; r < R; ++r, to = opaque(to + pitch)) {
      const F x_scale = splat(x_stats[r]);
      GEMM_UNROLL
      for (int v = 0; v < kTileVectors; ++v) {
        F exact = to_float((U)D::total(sum[r][v]));
        if constexpr (D::kZeros)
          exact = fma(load<F>(zeros + v * kLanes), splat(negated_sums[r]), exact);
        if constexpr (kRegisterTotals)
          totals[r][v] = fma(exact * x_scale, scale[v], totals[r][v]);
        else
          store(to + v * kLanes, fma(exact * x_scale, scale[v], load<F>(to + v * kLanes)));
      }
    }
    left -= length, x_stats += unsigned(length) / D::kXBlockSteps * D::kXStats * R;
    if (!(left_in_group -= length))
      left_in_group = group, scales += kTileColumns, zeros += kTileColumns;
  }
  if constexpr (kRegisterTotals) add_totals(sums, pitch, totals);
}

GEMM_ISA_END
