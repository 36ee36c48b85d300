// The method for a few rows of x and a transposed dense weight, such as attention's values. The
// weight's neighbouring columns already lie side by side, so it is read in place.
#pragma once

#include "methods/method.h"
#include "micro/axpy.h"
#include "pack/m_tiles.h"

GEMM_ISA_BEGIN

template <FloatType kType>
struct AxpyGemv {
  static constexpr bool kQuantizesX = false;
  static constexpr int kPackRows = 1;

  // x is packed as whole rows of f32.
  static void pack_x(const Params& p, Row row, const MBlock& m_block, int index) {
    std::uint32_t* to = m_block.x + index * x_pitch(p);
    for (Index i = 0; i < p.k; i += kLanes)
      store(to + i, load_floats(row.type, row.at(i), p.k - i));
  }

  static void multiply(const Params& p, const Operands& o, const Task& task) {
    const MTiles tiles(task.m_block.rows, kTileRows);
    const Index end = std::min(p.k, (task.first_step + task.steps) * kKStep);
    const char* matrix = o.weight + task.m_block.batch * p.w_batch_stride;
    const bool long_runs = task.m_block.rows <= kLongRunRows && task.n_block.out_count > kNBlock;
    const int most = long_runs ? kLongRunDepth : kAxpyDepth;
    for (Index first = task.first_step * kKStep; first < end; first += most) {
      const int depth = int(std::min<Index>(most, end - first));
      for (int n = 0; n < task.n_block.range_count; ++n) {
        const ColumnRange range = task.n_block.ranges[n];
        for (int c = 0; c < range.count; c += kAxpyColumns) {
          const char* weight = matrix + first * p.w_k_stride + (range.column + c) * kBytes;
          Index stride = p.w_k_stride;
          char padded[kAxpyDepth][kAxpyColumns * kBytes];
          if (range.count - c < kAxpyColumns) {
            std::memset(padded, 0, depth * sizeof padded[0]);
            for (int i = 0; i < depth; ++i)
              std::memcpy(padded[i], weight + i * stride, (range.count - c) * kBytes);
            weight = padded[0], stride = sizeof padded[0];
          }
          for (int tile = 0; tile < tiles.count; ++tile) {
            const int row = tiles.first_row(tile);
            multiply_tile(tiles.rows(tile), weight, stride, depth,
                          task.m_block.x + row * x_pitch(p) + first, x_pitch(p),
                          task.sums + row * task.pitch + range.at + c, task.pitch);
          }
        }
      }
    }
  }

 private:
  static constexpr int kBytes = bytes_of(kType);
  static constexpr int kTileRows =
      std::clamp(kTuning.dot_gemv.max_sums * kLanes / kAxpyColumns, 1, kTuning.dot_gemv.max_rows);

  static Index x_pitch(const Params& p) { return round_up(p.k, kLanes); }

  // Calls the microkernel that is compiled for this number of rows.
  template <int R = kTileRows, class... Args>
  static GEMM_INLINE void multiply_tile(int rows, Args... args) {
    if constexpr (R > 1)
      if (rows < R) return multiply_tile<R - 1>(rows, args...);
    axpy_microkernel<kType, R>(args...);
  }
};

GEMM_ISA_END
