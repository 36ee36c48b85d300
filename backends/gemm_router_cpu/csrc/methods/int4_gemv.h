// The method for a few rows of x and a packed INT4 weight in groups of 32, with act_quant="int8".
//
// Such a group is only four words long, so Tiled would spend a fifth of its time on staging scales
// and on k-blocks. This reads the panels and their scales as they lie, each as one stream.
#pragma once

#include "methods/tiled.h"
#include "micro/int4_panel.h"

GEMM_ISA_BEGIN

// It packs x as Tiled does, into one m-tile.
struct Int4Gemv : Tiled<Int4ToUint8> {
  static_assert(kTuning.int4_gemv.max_rows <= kPackRows);

  static bool suits(const Params& p, int rows) {
    return rows <= kTuning.int4_gemv.max_rows && p.packed() && p.group_size == 32 &&
           p.k % 32 == 0 && p.scale_rows == 1 && bytes_of(p.scale) > 1;
  }

  static void multiply(const Params& p, const Operands& o, const Task& task) {
    constexpr int kSteps = Int4ToUint8::kXBlockSteps;
    const MBlock& m_block = task.m_block;
    const WeightMatrix<Int4ToUint8::kWords> weight(p, o, m_block.batch);
    const Index first = task.first_step / kSteps;
    const std::uint32_t* x = m_block.x + task.first_step * m_block.rows * Int4ToUint8::kOps;
    const float* x_stats = m_block.x_stats + first * m_block.rows * Int4ToUint8::kXStats;
    for (int n = 0; n < task.n_block.range_count; ++n) {
      const ColumnRange range = task.n_block.ranges[n];
      for (Index c = -(range.column % kPanel); c < range.count; c += kPanel) {
        const Index column = range.column + c;
        const Index at = m_block.batch * p.scale_batch_stride + column * p.groups + first * kPanel;
        const Int4Panel panel = {
            reinterpret_cast<const char*>(weight.address(column, task.first_step)),
            o.scales + at * bytes_of(p.scale), o.zeros ? o.zeros + at : nullptr, p.scale,
            task.steps / kSteps};
        multiply_rows(m_block.rows, panel, x, x_stats, task.sums + range.at + c, task.pitch);
      }
    }
  }

 private:
  // Calls the microkernel that is compiled for this number of rows.
  template <int R = kTuning.int4_gemv.max_rows, class... Args>
  static GEMM_INLINE void multiply_rows(int rows, const Args&... args) {
    if constexpr (R > 1)
      if (rows < R) return multiply_rows<R - 1>(rows, args...);
    int4_panel_microkernel<R>(args...);
  }
};

GEMM_ISA_END
