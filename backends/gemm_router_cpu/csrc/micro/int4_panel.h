// The microkernel of Int4Gemv: a few rows of x times one panel, with each group fully unrolled.
#pragma once

#include "decode/to_int8.h"
#include "isa/prefetch.h"
#include "micro/registers.h"
#include "pack/scales.h"

GEMM_ISA_BEGIN

// Consecutive groups of 32 of one panel. `zeros` is null for a symmetric weight.
struct Int4Panel {
  const char *words, *scales, *zeros;
  ScaleType scale_type;
  Index groups;
};

// Computes sums[r][c] += dot(x[r], panel[c]) for R rows. It prefetches on into the next panel.
template <int R>
__attribute__((noinline)) void int4_panel_microkernel(const Int4Panel& panel,
                                                      const std::uint32_t* x, const float* x_stats,
                                                      float* sums, Index pitch) {
  using D = Int4ToUint8;
  constexpr int V = kPanel / kLanes, kSteps = D::kXBlockSteps, kGroupBytes = kSteps * kWordPitch;
  constexpr int kAhead = kTuning.int4_gemv.prefetch_bytes / kGroupBytes;  // groups
  const char *words = panel.words, *scales = panel.scales, *zeros = panel.zeros;
  const ScaleType scale_type = panel.scale_type;
  const Index scale_bytes = bytes_of(scale_type);
  F totals[R][V] = {};
  for (Index left = panel.groups; left; --left) {
    GEMM_UNROLL
    for (int line = 0; line < kGroupBytes; line += kCacheLine)
      prefetch_l2(Address(words) + kAhead * kGroupBytes + line);
    prefetch_l2(Address(scales) + kAhead * kPanel * scale_bytes);

    I sum[R][V];
    GEMM_UNROLL
    for (int i = 0; i < kSteps * D::kOps; ++i) {
      const int step = i / D::kOps, op = i % D::kOps;
      U weight[V];
      GEMM_UNROLL
      for (int v = 0; v < V; ++v)
        weight[v] = D::operand(words + step * kWordPitch + v * sizeof(U), op);
      GEMM_UNROLL
      for (int r = 0; r < R; ++r) {
        const U values = (U)splat(load<float>(x + (step * R + r) * D::kOps + op));
        GEMM_UNROLL
        for (int v = 0; v < V; ++v)
          sum[r][v] = i ? D::dot(weight[v], values, sum[r][v]) : D::dot(weight[v], values);
      }
    }

    F scale[V], zero[V];
    auto read_scales = [&](ScaleType type) __attribute__((always_inline)) {
      GEMM_UNROLL
      for (int v = 0; v < V; ++v)
        scale[v] = load_scales(type, scales + v * kLanes * bytes_of(type));
    };
    scale_type == ScaleType::kBF16  ? read_scales(ScaleType::kBF16)
    : scale_type == ScaleType::kF16 ? read_scales(ScaleType::kF16)
                                    : read_scales(ScaleType::kF32);
    GEMM_UNROLL
    for (int v = 0; v < V; ++v) zero[v] = splat(8);
    if (__builtin_expect(zeros != nullptr, 0)) {
      prefetch_l2(Address(zeros) + kAhead * kPanel);
      GEMM_UNROLL
      for (int v = 0; v < V; ++v) zero[v] = to_float(load_u8(zeros + v * kLanes));
      zeros += kPanel;
    }
    GEMM_UNROLL
    for (int r = 0; r < R; ++r) {
      GEMM_UNROLL
      for (int v = 0; v < V; ++v) {
        const F exact = fma(zero[v], splat(x_stats[R + r]), to_float((U)D::total(sum[r][v])));
        totals[r][v] = fma(exact * x_stats[r], scale[v], totals[r][v]);
      }
    }
    words += kGroupBytes, scales += kPanel * scale_bytes;
    x += kSteps * R * D::kOps, x_stats += R * D::kXStats;
  }
  add_totals(sums, pitch, totals);
}

GEMM_ISA_END
