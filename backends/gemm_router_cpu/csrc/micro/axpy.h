// The microkernel of AxpyGemv, which adds up the rows of a transposed weight, each times a value of
// x.
#pragma once

#include "isa/floats.h"
#include "isa/prefetch.h"
#include "micro/registers.h"

GEMM_ISA_BEGIN

// The columns in one call, of which every n-block's width is a multiple.
constexpr int kAxpyColumns = 32;
// The most values of K in one call, and those for long runs, which the prefetchers can follow.
constexpr int kAxpyDepth = 32, kLongRunDepth = 8;

// Computes sums[r][c] += x[r][i] * weight[i][c] over `depth` values of i, for R rows of x.
template <FloatType kType, int R>
__attribute__((noinline)) void axpy_microkernel(const char* weight, Index stride, int depth,
                                                const std::uint32_t* x, Index x_pitch, float* sums,
                                                Index pitch) {
  constexpr int V = kAxpyColumns / kLanes, kBytes = bytes_of(kType);
  F totals[R][V] = {};
  for (int i = 0; i < depth; ++i, weight += stride) {
    GEMM_UNROLL
    for (int line = 0; line < kAxpyColumns * kBytes; line += kCacheLine)
      prefetch_l2(Address(weight) + depth * stride + line);
    F values[R];
    GEMM_UNROLL
    for (int r = 0; r < R; ++r) values[r] = splat(load<float>(x + r * x_pitch + i));
    GEMM_UNROLL
    for (int v = 0; v < V; ++v) {
      const F column = load_floats(kType, weight + v * kLanes * kBytes);
      GEMM_UNROLL
      for (int r = 0; r < R; ++r) totals[r][v] = accumulate(column, values[r], totals[r][v]);
    }
  }
  add_totals(sums, pitch, totals);
}

GEMM_ISA_END
