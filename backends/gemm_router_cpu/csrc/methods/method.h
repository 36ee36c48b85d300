// A method is one way to multiply an m-block. This is what it supplies, and what it is given.
#pragma once

#include "epilogue/n_block.h"
#include "isa/floats.h"
#include "isa/prefetch.h"
#include "threads/schedule.h"

GEMM_ISA_BEGIN

struct Method;

// Rows of x that meet the same matrix, and the memory that they are packed into.
struct alignas(kMBlockBytes) MBlock {
  Index batch, first_row;
  int rows;
  const Method* method;
  std::uint32_t* x;
  float* x_stats;

  Row row(const Params& p, const Operands& o, int r) const {
    return {o.x + batch * p.x_batch_stride + (first_row + r) * p.x_row_stride, p.x};
  }
};

struct Task {
  const MBlock& m_block;
  NBlock n_block;
  Index first_step, steps;  // its slice of K
  float* sums;              // [row][pitch], and zero at the start
  Index pitch;
  float* scratch;  // the thread's own
  Address out;     // of its first output

  // Lets the epilogue find one tile's outputs in cache. `at` is the tile's place in a row of sums.
  GEMM_INLINE void prefetch_out(const Params& p, int first_row, int rows, int at) const {
    const Index size = bytes_of(p.out), pitch = p.out_columns() * size;
    if (at >= n_block.out_count) return;  // a GLU has fewer outputs than sums
    for (Address row = out + first_row * pitch + at * size; rows--; row += pitch)
      for (Index line = 0; line < kTileColumns * size; line += kCacheLine) prefetch_l2(row + line);
  }
};

struct Method {
  void (*pack_x)(const Params&, Row, const MBlock&, int index);   // packs row number `index`
  void (*multiply)(const Params&, const Operands&, const Task&);  // computes the task's sums
  bool quantizes_x;  // whether pack_x applies act_quant, which the driver does otherwise
  int pack_rows;     // the most rows that share cache lines once packed
};

// M is a struct with those four as static members.
template <class M>
constexpr Method kMethod = {M::pack_x, M::multiply, M::kQuantizesX, M::kPackRows};

GEMM_ISA_END
