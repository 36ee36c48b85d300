// The general method, BLIS's macrokernel: it runs a microkernel over each m-tile and k-block.
#pragma once

#include "decode/to_f32.h"
#include "decode/to_int8.h"
#include "methods/tile_order.h"
#include "micro/float.h"
#include "micro/int8.h"
#include "micro/integer.h"
#include "micro/outliers.h"
#include "pack/m_tiles.h"
#include "pack/predecode.h"
#include "pack/scales.h"
#include "pack/weight.h"
#include "pack/x_bf16.h"
#include "pack/x_f32.h"
#include "pack/x_int16.h"
#include "pack/x_int8.h"

GEMM_ISA_BEGIN

// Calls the microkernel that is compiled for this number of rows.
template <class D, int R = D::kTileRows>
GEMM_INLINE void multiply_m_tile(int rows, const KBlock& block, const std::uint32_t* x,
                                 const float* x_stats, float* sums, Index pitch,
                                 Prefetcher prefetcher) {
  if constexpr (R > 1)
    if (rows < R)
      return multiply_m_tile<D, R - 1>(rows, block, x, x_stats, sums, pitch, prefetcher);
  if constexpr (kIsInteger<D>)
    integer_microkernel<D, R>(block, x, x_stats, sums, pitch, prefetcher);
  else if constexpr (kIsInt8ByInt8<D>)
    int8_microkernel<D, R>(block, x, x_stats, sums, pitch, prefetcher);
  else
    float_microkernel<D, R>(block, x, x_stats, sums, pitch, prefetcher);
}

// The microkernel runs decoder D. If Stored is another decoder, that one predecodes each k-block,
// and D reads the result.
template <class D, class Stored = D>
struct Tiled {
  static constexpr bool kPredecodes = !std::is_same_v<D, Stored>;
  static constexpr bool kFoldsScale = kPredecodes && kIsBf16<D> && Stored::kFoldsScale;
  static constexpr bool kQuantizesX = std::is_base_of_v<Int4ToUint8, Stored> || kIsInt8ByInt8<D>;
  static constexpr int kPackRows = D::kTileRows;

  // The k-steps that one set of x's stats covers.
  static int stat_steps(const Params& p) {
    if constexpr (kIsInteger<D>) return D::kXBlockSteps;
    return group_steps(p);
  }

  static void pack_x(const Params& p, Row row, const MBlock& m_block, int index) {
    const MTiles tiles(m_block.rows, D::kTileRows);
    const int tile = tiles.tile_of(index), first = tiles.first_row(tile), r = index - first;
    const Index stat_sets = ceil_div(p.k_steps(), stat_steps(p));
    std::uint32_t* to = m_block.x + (first * p.k_steps() + r) * D::kOps;
    float* stats = m_block.x_stats + (D::kXStats ? first * stat_sets * D::kXStats + r : 0);
    if constexpr (kIsInt16<D>)
      pack_x_int16<D>(p.k, row.data, tiles.rows(tile), to, stats,
                      Outliers(p, m_block.x, m_block.rows, index));
    else if constexpr (kIsInteger<D>)
      with_type(row.type, [&](auto type) {
        pack_x_int8<type(), D::kStartsFromXSum>(p, row.data, tiles.rows(tile), to, stats);
      });
    else if constexpr (kIsInt8ByInt8<D>)
      with_type(row.type, [&](auto type) {
        pack_x_for_int8<D, type()>(p, row.data, tiles.rows(tile), to, stats,
                                   Outliers(p, m_block.x, m_block.rows, index));
      });
    else if constexpr (kIsBf16<D>)
      pack_x_bf16<D>(p.k, row.data, tiles.rows(tile), to);
    else
      with_type(row.type, [&](auto type) {
        pack_x_f32<D, type()>(p, row.data, tiles.rows(tile), to, stats);
      });
  }

  static void multiply(const Params& p, const Operands& o, const Task& task) {
    const MBlock& m_block = task.m_block;
    const MTiles tiles(m_block.rows, D::kTileRows);
    const WeightMatrix<Stored::kWords> weight(p, o, m_block.batch);
    const Scales scales(p, o, m_block.batch, kFoldsScale);
    const int group = group_steps(p), shift = __builtin_ctz(group),
              stat_shift = __builtin_ctz(stat_steps(p));
    const Index steps = p.k_steps(), stat_sets = ceil_div(steps, stat_steps(p));
    const bool contiguous = p.w_row_stride <= steps * Stored::kWords * 4 && task.steps == steps;
    auto x_at = [&](int tile, Index step) {
      return m_block.x + (tiles.first_row(tile) * steps + step * tiles.rows(tile)) * D::kOps;
    };
    KBlockBuffers buffers;

    int max_steps =
        std::min(kKBlockWords / D::kWords, Stored::kScaled ? kKBlockGroups * group : kKBlockWords);
    if (m_block.rows > kTuning.blocks.bound_x_above_rows)  // so that x's k-block stays in L2
      max_steps = std::min(max_steps, kKBlockWords / D::kOps);
    TileOrder order(p, task, max_steps,
                    m_block.rows > kTuning.blocks.k_outer_above_rows && !p.act_order);
    while (!order.done()) {
      const TileOrder::Position now = order.position();
      const Index next_column = order.next_column();
      order.advance();
      const TileOrder::Position next = order.position();

      // Bring the k-block and its scales into the form that the microkernel reads.
      KBlock block = {nullptr, 0, now.steps, group, buffers.scales, buffers.zeros};
      if constexpr (kIsInt8ByInt8<D>)
        if (!p.group_size) block.group_steps = std::min(now.steps, D::kMostSteps);
      if constexpr (Stored::kScaled) {
        if (!p.act_order) {
          scales.prefetch_groups(next.column, next.step >> shift,
                                 (next.steps + group - 1) >> shift);
          scales.read<Stored::kZeros>(now.column, now.step >> shift,
                                      (now.steps + group - 1) >> shift, buffers.scales,
                                      buffers.zeros);
        }
      }
      weight.pack_weight(now.column, now.step, buffers, block);
      const KBlock stored = block;
      if constexpr (kPredecodes && kIsInteger<D>)
        block = predecode_integers<Stored>(block, buffers);
      else if constexpr (kPredecodes && kIsBf16<D>)
        block = predecode_operands<Stored>(block, buffers);
      else if constexpr (kPredecodes)
        block = to_f32(p, o, task, scales, now, block, buffers);
      else if constexpr (std::is_same_v<Stored, E4M3ToF32>)
        mark_nan_codes(block, buffers.scales);
      if constexpr (kFoldsScale) scales.read_global(now.column, buffers.scales);

      // Multiply it by each m-tile, and meanwhile prefetch the weights that come next.
      const int calls = tiles.count * now.steps;
      const bool sequential = p.packed() || (contiguous && !order.k_outer);
      Prefetcher prefetcher =
          p.packed()   ? weight.packed_prefetcher(next.column, next.step, next.steps, calls)
          : sequential ? weight.contiguous_prefetcher(next_column, now.step, now.step + now.steps,
                                                      steps, calls)
                       : Prefetcher{};
      for (int tile = 0; tile < tiles.count;
           ++tile, prefetcher.at += now.steps * prefetcher.advance) {
        const int first = tiles.first_row(tile), rows = tiles.rows(tile);
        float* sums = task.sums + first * task.pitch + now.at;
        if (!sequential)
          prefetcher = weight.strided_prefetcher(next.column, next.step, next.steps, tile,
                                                 tiles.count, now.steps);
        if (order.k_outer) {  // x and the sums come from L2, and each m-tile starts new streams
          const bool more = tile + 1 < tiles.count;
          const Address x = Address(x_at(more ? tile + 1 : 0, more ? now.step : next.step));
          for (int line = 0; line < kTuning.prefetch.x_lines; ++line)
            prefetch_l1(x + line * kCacheLine);
          for (int r = 0; r < rows; ++r) prefetch_l1(Address(sums + r * task.pitch));
          if (now.step + now.steps == steps) task.prefetch_out(p, first, rows, now.at);
        }
        const float* x_stats =
            m_block.x_stats + (first * stat_sets + (now.step >> stat_shift) * rows) * D::kXStats;
        multiply_m_tile<D>(rows, block, x_at(tile, now.step), x_stats, sums, task.pitch,
                           prefetcher);
        if constexpr (kIsInt8ByInt8<D>)
          if constexpr (D::kHasOutliers)
            multiply_outliers<D>(p, block, now.step, Outliers(p, m_block.x, m_block.rows, first),
                                 rows, sums, task.pitch, x_stats);
      }
      if constexpr (kIsInt16<D>)
        multiply_outliers<Stored>(p, stored, now.step, Outliers(p, m_block.x, m_block.rows, 0),
                                  m_block.rows, task.sums + now.at, task.pitch);
    }
  }

  static KBlock to_f32(const Params& p, const Operands& o, const Task& task, const Scales& scales,
                       const TileOrder::Position& now, KBlock block, KBlockBuffers& buffers) {
    if constexpr (std::is_same_v<Stored, E4M3ToF32>) mark_nan_codes(block, buffers.scales);
    if constexpr (std::is_same_v<Stored, Int4ToF32> || std::is_same_v<Stored, Int8ToF32>) {
      if (p.act_order) {
        // Any value of K may be in any group, so a tile's first k-block reads all of its scales.
        float *all = task.scratch, *zeros = all + p.groups * kTileColumns;
        if (now.step == task.first_step)
          scales.read<Stored::kZeros>(now.column, 0, p.groups, all, zeros);
        block.scales = all, block.zeros = zeros;
        const char* g_idx = o.g_idx + 4 * (task.m_block.batch * p.g_idx_stride + now.step * kKStep);
        const Index last = p.k - 1 - now.step * kKStep, top = p.groups - 1;
        return predecode_f32<Stored>(block, buffers, [=](Index i) {
          return std::min<Index>(load<std::uint32_t>(g_idx + 4 * std::min(i, last)), top);
        });
      }
    }
    return predecode_f32<Stored>(block, buffers);
  }
};

GEMM_ISA_END
