// The microkernel for an INT8 weight times bytes: one m-tile of x times one k-block of the weight.
#pragma once

#include "decode/int8_by_int8.h"
#include "micro/registers.h"
#include "pack/k_block.h"
#include "pack/prefetcher.h"

GEMM_ISA_BEGIN

// Computes sums[r][c] += dot(x[r], block[c]) for R rows, with an Int8ByInt8 decoder. If the weight
// has one scale for each row, each of `block`'s groups spans several of x's.
template <class D, int R>
__attribute__((noinline)) void int8_microkernel(const KBlock& block, const std::uint32_t* x,
                                                const float* x_stats, float* sums, Index pitch,
                                                Prefetcher prefetcher) {
  constexpr int V = kTileVectors, kStats = D::kXStats * R;
  const char* words = block.words;
  const Index stride = block.panel_stride;
  const float* scales = block.scales;
  const int group = block.group_steps;

  for (int left = block.steps; left > 0; left -= group, scales += kTileColumns) {
    int steps = std::min(left, group);
    const float* last_stats = x_stats + unsigned(steps - 1) / kAlignSteps * kStats;
    I sum[R][V];
    GEMM_UNROLL
    for (int r = 0; r < R; ++r) {
      const U start = (U{} + load<std::uint32_t>(x_stats + R + r)) -
                      (U{} + load<std::uint32_t>(last_stats + 2 * R + r));
      GEMM_UNROLL
      for (int v = 0; v < V; ++v) sum[r][v] = (I)start;
    }
    do {
      prefetcher.step();
      GEMM_UNROLL
      for (int op = 0; op < D::kOps; ++op) {
        U weight[V];
        GEMM_UNROLL
        for (int v = 0; v < V; ++v) weight[v] = D::operand(words + vector_offset(v, stride), op);
        GEMM_UNROLL
        for (int r = 0; r < R; ++r) {
          const U values = (U)splat(load<float>(x + r * D::kOps + op));
          GEMM_UNROLL
          for (int v = 0; v < V; ++v) sum[r][v] = D::dot(weight[v], values, sum[r][v]);
        }
      }
      x = opaque(x + R * D::kOps);
      words = opaque(words + D::kWords * kWordPitch);
    } while (--steps);

    // The weight's scale comes first, so that a huge x overflows only where the result does.
    float* to = sums;
    GEMM_UNROLL
    for (int r = 0; r < R; ++r, to = opaque(to + pitch)) {
      GEMM_UNROLL
      for (int v = 0; v < V; ++v)
        store(to + v * kLanes,
              fma(to_float((U)(sum[r][v] >> D::kSumShift)) * load<F>(scales + v * kLanes),
                  splat(x_stats[r]), load<F>(to + v * kLanes)));
    }
    x_stats = last_stats + kStats;
  }
}

GEMM_ISA_END
