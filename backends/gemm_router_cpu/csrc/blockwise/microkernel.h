// The microkernel for blockwise weights, and the two sources of its operands.
#pragma once

#include "blockwise/arithmetic.h"
#include "micro/registers.h"
#include "pack/prefetcher.h"

GEMM_ISA_BEGIN

// What arithmetic A must do for a reader. Formats that agree in it share their predecoded kernels.
template <class A, int kGroupSize, bool kCentred, bool kOffset>
struct RecipeOf {
  using Arithmetic = A;
  static constexpr int kGroup = kGroupSize, kGroupSteps = kGroup / kKStep;
  static constexpr bool kHasFirstSum = kCentred, kHasOffset = kOffset;
};

// Decodes in registers. A weight is operand * scale - offset.
template <class A, class Reader>
struct Decoding : Reader {
  using Block = RecordBlock;
  static constexpr int kShift = A::template kExcess<Reader> + Reader::kMiddle;
  using Recipe = RecipeOf<A, Reader::kGroup, A::template kCentre<Reader> != 0,
                          A::kScaled && (Reader::kHasMinimum || kShift != 0)>;
  static constexpr int kPrefetches = int(ceil_div(Reader::kGroupBytes, kCacheLine));

  GEMM_INLINE Decoding(const RecordBlock& block, unsigned segment) : Reader(block, segment) {}

  GEMM_INLINE U operand(unsigned g, int v, int step, int op) const {
    return A::operand(static_cast<const Reader&>(*this), g, v, step, op);
  }
  GEMM_INLINE F scale(unsigned g, int v) const {
    return Reader::scale(g, v) * A::template kUnit<Reader>;
  }
  GEMM_INLINE F offset(unsigned g, int v) const {
    if constexpr (kShift == 0) return -Reader::minimum(g, v);
    if constexpr (!Reader::kHasMinimum) return scale(g, v) * float(kShift);
    return fma(scale(g, v), splat(kShift), -Reader::minimum(g, v));
  }
};

// Reads what `predecode` writes.
template <class Shared>
struct Predecoded {
  using Block = KBlock;
  using Recipe = Shared;
  static constexpr int kPrefetches = Recipe::kGroup / 8 + 1;

  GEMM_INLINE Predecoded(const KBlock& block, unsigned segment)
      : words_(block.words + segment * kAlignSteps * kOps * kWordPitch),
        scales_(block.scales + segment * (kSegment / Recipe::kGroup) * kTileColumns) {}

  GEMM_INLINE U operand(std::size_t g, int v, int step, int op) const {
    const char* words = words_ + ((g * Recipe::kGroupSteps + step) * kOps + op) * kWordPitch;
    return load<U>(words + vector_offset(v, sizeof KBlockBuffers::decoded[0]));
  }
  GEMM_INLINE F scale(std::size_t g, int v) const {
    return load<F>(scales_ + g * kTileColumns + v * kLanes);
  }
  GEMM_INLINE F offset(std::size_t g, int v) const { return scale(kKBlockGroups + g, v); }

 private:
  static constexpr int kOps = Recipe::Arithmetic::kOps;
  const char* words_;
  const float* scales_;
};

// The buffers of a KBlock. The offsets follow the scales.
struct alignas(kCacheLine) PredecodedBuffers {
  decltype(KBlockBuffers::decoded) words;
  float scales[2 * kKBlockGroups * kTileColumns];
};

template <class Source>
__attribute__((noinline)) KBlock predecode(const RecordBlock& from,
                                           PredecodedBuffers& __restrict buffers) {
  using Recipe = typename Source::Recipe;
  using A = typename Recipe::Arithmetic;
  const RecordBlock block = from;  // a copy, which the stores cannot change
  char* to = buffers.words[0];
  float* scales = buffers.scales;
  for (int left = block.steps, segment = 0; left > 0; left -= kAlignSteps, ++segment) {
    const Source source(block, segment);
    const unsigned groups = std::min(left, kAlignSteps) / Recipe::kGroupSteps;
    for (unsigned g = 0; g < groups; ++g, scales += kTileColumns) {
      GEMM_UNROLL
      for (int v = 0; v < kTileVectors; ++v) {
        char* vector = to + vector_offset(v, sizeof buffers.words[0]);
        if constexpr (A::kScaled) store(scales + v * kLanes, source.scale(g, v));
        if constexpr (Recipe::kHasOffset)
          store(scales + kKBlockGroups * kTileColumns + v * kLanes, source.offset(g, v));
        GEMM_UNROLL
        for (int step = 0; step < Recipe::kGroupSteps; ++step) {
          U operands[A::kOps];
          GEMM_UNROLL
          for (int op = 0; op < A::kOps; ++op) operands[op] = source.operand(g, v, step, op);
          GEMM_UNROLL
          for (int op = 0; op < A::kOps; ++op)
            store(vector + (step * A::kOps + op) * kWordPitch, operands[op]);
        }
      }
      to += Recipe::kGroupSteps * A::kOps * kWordPitch;
    }
  }
  return {buffers.words[0], sizeof buffers.words[0], block.steps, 0, buffers.scales, nullptr};
}

// Prefetches a later k-block, `advance` bytes at a time.
struct Lookahead {
  Address at;
  Index advance, panel_stride;

  GEMM_INLINE void step() {
    prefetch_l2(at);
    if constexpr (kTileColumns > kPanel) prefetch_l2(at + panel_stride);
    at = opaque(at + advance);
  }
};

// Computes sums[r][c] += dot(x[r], block[c]) for R rows.
template <class Source, int R>
__attribute__((noinline)) void blockwise_microkernel(const typename Source::Block& from,
                                                     const std::uint32_t* x, const float* stats,
                                                     float* sums, Index pitch, Lookahead ahead) {
  using Recipe = typename Source::Recipe;
  using A = typename Recipe::Arithmetic;
  constexpr int V = kTileVectors;
  const typename Source::Block block = from;

  for (int left = block.steps, segment = 0; left > 0; left -= kAlignSteps, ++segment) {
    const Source source(block, segment);
    const unsigned groups = std::min(left, kAlignSteps) / Recipe::kGroupSteps;
    F totals[R][V] = {};
    for (unsigned g = 0; g < groups; ++g) {
      GEMM_UNROLL
      for (int i = 0; i < Source::kPrefetches; ++i) ahead.step();
      typename A::Sum sum[R][V];
      GEMM_UNROLL
      for (int step = 0; step < Recipe::kGroupSteps; ++step) {
        GEMM_UNROLL
        for (int op = 0; op < A::kOps; ++op) {
          U weight[V];
          GEMM_UNROLL
          for (int v = 0; v < V; ++v) weight[v] = source.operand(g, v, step, op);
          GEMM_UNROLL
          for (int r = 0; r < R; ++r) {
            const U values = (U)splat(load<float>(x + (step * R + r) * A::kOps + op));
            GEMM_UNROLL
            for (int v = 0; v < V; ++v) {
              if (step || op)
                sum[r][v] = A::dot(weight[v], values, sum[r][v]);
              else if constexpr (Recipe::kHasFirstSum)
                sum[r][v] = A::dot(weight[v], values, (I)splat(stats[kXFirstSum * R + r]));
              else
                sum[r][v] = A::dot(weight[v], values);
            }
          }
        }
      }

      GEMM_UNROLL
      for (int r = 0; r < R; ++r) {
        GEMM_UNROLL
        for (int v = 0; v < V; ++v) {
          F& total = totals[r][v];
          if constexpr (!A::kScaled) {
            total += sum[r][v];
          } else if constexpr (A::kOutliers) {  // x has a scale for each group
            F part = A::total(sum[r][v]) * source.scale(g, v);
            if constexpr (Recipe::kHasOffset)
              part = fma(source.offset(g, v), splat(stats[kXNegatedSum * R + r]), part);
            total = fma(part, splat(stats[kXScale * R + r]), total);
          } else {
            if constexpr (Recipe::kHasOffset)
              total = fma(source.offset(g, v), splat(stats[kXNegatedSum * R + r]), total);
            total = fma(A::total(sum[r][v]), source.scale(g, v), total);
          }
        }
      }
      x = opaque(x + Recipe::kGroupSteps * R * A::kOps);
      stats = opaque(stats + kXStats * R);
    }

    float* to = sums;
    GEMM_UNROLL
    for (int r = 0; r < R; ++r, to = opaque(to + pitch)) {
      const F factor = splat(A::kSegmentScale ? stats[(kXScale - kXStats) * R + r] : 1);
      GEMM_UNROLL
      for (int v = 0; v < V; ++v)
        store(to + v * kLanes, fma(totals[r][v], factor, load<F>(to + v * kLanes)));
    }
  }
}

// Adds the products of the outliers (see pack/x_int16.h) that fall in `block`, which starts at
// k-step `step`.
template <class Reader>
__attribute__((noinline)) void blockwise_outliers(const Params& p, const RecordBlock& block,
                                                  Index step, std::uint32_t* packed_x, int rows,
                                                  float* sums, Index pitch) {
  const Index from = step / kAlignSteps, to = ceil_div(step + block.steps, kAlignSteps);
  for (int r = 0; r < rows; ++r, sums += pitch) {
    const Outliers outliers(p, packed_x, rows, r);
    F sum[kTileVectors] = {};
    for (std::uint32_t at = outliers.starts[from]; at < outliers.starts[to]; ++at) {
      const unsigned i = (outliers.entries[at] - std::uint32_t(step * kKStep)) & 0xffffu;
      const F x = (F)((U)splat(load<float>(outliers.entries + at)) & 0xffff0000u);
      const Reader reader(block, i / kSegment);
      GEMM_UNROLL
      for (int v = 0; v < kTileVectors; ++v) sum[v] = fma(reader.value(v, i % kSegment), x, sum[v]);
    }
    GEMM_UNROLL
    for (int v = 0; v < kTileVectors; ++v)
      store(sums + v * kLanes, load<F>(sums + v * kLanes) + sum[v]);
  }
}

GEMM_ISA_END
