// The microkernel of DotGemv, whose vectors run along K rather than across columns.
#pragma once

#include "decode/decoder.h"
#include "isa/floats.h"
#include "isa/prefetch.h"

GEMM_ISA_BEGIN

// A reader turns kValues consecutive values of kBytes each into one vector.
template <FloatType kType>
struct F32Reader : Decoder {
  static constexpr int kValues = kLanes, kBytes = bytes_of(kType);
  static GEMM_INLINE U read(const char* from) { return (U)load_floats(kType, from); }
};

#ifdef GEMM_HAS_BF16_DOT
struct Bf16Reader : Bf16Decoder {
  static constexpr int kValues = 2 * kLanes, kBytes = 2;
  static GEMM_INLINE U read(const char* from) { return load<U>(from); }
};
#endif

// Reads `count` values, and fills the rest of the vector with zeros.
template <class Reader>
GEMM_INLINE U read_first(const char* from, Index count) {
  char padded[sizeof(U)] = {};
  std::memcpy(padded, from, count * Reader::kBytes);
  return Reader::read(padded);
}

// In each four lanes, gives the sums of a's two pairs and then those of b's.
template <int... kLane>
GEMM_INLINE F add_pairs(F a, F b, std::integer_sequence<int, kLane...>) {
  return F{(kLane & 2 ? b : a)[(kLane & ~3) + kLane % 2 * 2]...} +
         F{(kLane & 2 ? b : a)[(kLane & ~3) + kLane % 2 * 2 + 1]...};
}

typedef float Four __attribute__((vector_size(16)));

// Gives sum_lanes of each, in half the instructions. With a short K they outnumber the products.
GEMM_INLINE Four sum_lanes_of_four(const F (&values)[4]) {
  constexpr std::make_integer_sequence<int, kLanes> kEach;
  const F parts = add_pairs(add_pairs(values[0], values[1], kEach),
                            add_pairs(values[2], values[3], kEach), kEach);
  Four sums = {parts[0], parts[1], parts[2], parts[3]};
  GEMM_UNROLL
  for (int i = 4; i < kLanes; i += 4)
    sums += Four{parts[i], parts[i + 1], parts[i + 2], parts[i + 3]};
  return sums;
}

// Rows up to this many bytes, such as attention's keys, are too short to be streams of their own.
constexpr int kShortRow = 512;

// Computes sums[r][c] = dot(x[r], weight[c]) over `k` values, for R rows of x and `columns` rows of
// the weight. x is packed as [vector][row].
template <class Reader, int R>
__attribute__((noinline)) void dot_microkernel(const char* weight, Index stride, int columns,
                                               Index k, const std::uint32_t* x_start, float* sums,
                                               Index pitch) {
  constexpr int kValues = Reader::kValues, kBytes = Reader::kBytes;
  constexpr int W = std::min(4, kTuning.dot_gemv.max_sums / R);  // rows of the weight at a time
  constexpr int kSets = R * W <= kTuning.tile.two_accumulators_up_to ? 2 : 1;
  constexpr int kPerLine = kCacheLine / (kValues * kBytes);  // vectors
  // Each of the W streams takes its own run of consecutive rows, so it reads contiguous memory.
  // Short rows are taken in order, as one stream.
  const bool in_order = k * kBytes <= kShortRow;
  const int turns = int(ceil_div(columns, W)), apart = in_order ? 1 : turns;
  const Index ahead = in_order ? 8 * W * stride : kTuning.prefetch.weight_bytes;
  for (int turn = 0, c = 0; turn < turns; ++turn, c += in_order ? W : 1) {
    const char* rows[W];
    GEMM_UNROLL
    for (int w = 0; w < W; ++w) rows[w] = weight + std::min(c + w * apart, columns - 1) * stride;
    F sum[kSets][R][W] = {};
    const std::uint32_t* x = x_start;
    Index i = 0;
    for (; i + kPerLine * kValues <= k; i += kPerLine * kValues) {
      GEMM_UNROLL
      for (int w = 0; w < W; ++w) prefetch_l2(Address(rows[w]) + i * kBytes + ahead);
      GEMM_UNROLL
      for (int j = 0; j < kPerLine; ++j, x += R * kLanes) {
        U values[W];
        GEMM_UNROLL
        for (int w = 0; w < W; ++w) values[w] = Reader::read(rows[w] + (i + j * kValues) * kBytes);
        GEMM_UNROLL
        for (int r = 0; r < R; ++r) {
          GEMM_UNROLL
          for (int w = 0; w < W; ++w)
            sum[j % kSets][r][w] =
                Reader::madd(load<U>(x + r * kLanes), values[w], sum[j % kSets][r][w]);
        }
      }
    }
    GEMM_UNROLL
    for (int r = 0; r < R; ++r) {
      F totals[4] = {};
      GEMM_UNROLL
      for (int w = 0; w < W; ++w)
        totals[w] = kSets > 1 ? sum[0][r][w] + sum[kSets - 1][r][w] : sum[0][r][w];
      const Four four = sum_lanes_of_four(totals);
      GEMM_UNROLL
      for (int w = 0; w < W; ++w) sums[r * pitch + std::min(c + w * apart, columns - 1)] = four[w];
    }
  }

  // The end of each row, which is less than a cache line.
  const Index done = k - k % (kPerLine * kValues);
  for (int c = 0; done < k && c < columns; ++c) {
    F sum[R] = {};
    for (Index i = done; i < k; i += kValues) {
      const char* from = weight + c * stride + i * kBytes;
      const U value = k - i >= kValues ? Reader::read(from) : read_first<Reader>(from, k - i);
      for (int r = 0; r < R; ++r)
        sum[r] = Reader::madd(load<U>(x_start + (i / kValues * R + r) * kLanes), value, sum[r]);
    }
    for (int r = 0; r < R; ++r) sums[r * pitch + c] += sum_lanes(sum[r]);
  }
}

GEMM_ISA_END
