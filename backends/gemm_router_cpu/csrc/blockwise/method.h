// The method for blockwise weights: the loops of one task, and the choice of arithmetic.
#pragma once

#include "blockwise/microkernel.h"
#include "methods/tiled.h"

GEMM_ISA_BEGIN

// The code for one format in one arithmetic. Calling it through pointers lets all share one loop.
struct BlockwiseKernels {
  template <class Block>
  using Microkernel = void (*)(int rows, const Block&, const std::uint32_t* x, const float* stats,
                               float* sums, Index pitch, Lookahead);

  int ops, group_steps;
  int direct_rows;                               // the most that are decoded in registers
  int direct_tile_rows, tile_rows;               // the most for each of the two microkernels
  int direct_prefetches, predecoded_prefetches;  // in each group
  Microkernel<RecordBlock> direct;
  KBlock (*predecode)(const RecordBlock&, PredecodedBuffers&);
  Microkernel<KBlock> predecoded;
  decltype(&blockwise_outliers<TableReader>) outliers;

  bool is_direct(const Params& p, int rows) const { return rows <= direct_rows && !p.invariant; }
  MTiles tiles(const Params& p, int rows) const {
    return {rows, is_direct(p, rows) ? direct_tile_rows : tile_rows};
  }
};

void multiply_blockwise(const Params& p, const Operands& o, const Task& task,
                        const BlockwiseKernels& kernels) {
  const MBlock& m_block = task.m_block;
  const MTiles tiles = kernels.tiles(p, m_block.rows);
  const BlockwiseMatrix weight(p, o, m_block.batch);
  const bool direct = kernels.is_direct(p, m_block.rows);
  const Index steps = p.k_steps(), groups = steps / kernels.group_steps;
  alignas(kCacheLine) BlockwiseMatrix::Buffer records;
  PredecodedBuffers buffers;

  int max_steps = p.packed() ? kTuning.blockwise.direct_steps : BlockwiseMatrix::kPlainSteps;
  if (!direct)
    max_steps =
        std::min({max_steps, kKBlockWords / kernels.ops, kKBlockGroups * kernels.group_steps});
  TileOrder order(p, task, max_steps, m_block.rows > kTuning.blocks.k_outer_above_rows);
  while (!order.done()) {
    const TileOrder::Position now = order.position();
    order.advance();
    const TileOrder::Position next = order.position();

    RecordBlock block = weight.find(now.column, now.step, now.steps, records);
    block.table = p.blockwise == BlockwiseFormat::kNF4 ? &kNF4Table : &kFP4Table;
    block.group_shift = __builtin_ctzll(p.group_size) - 5;
    const KBlock decoded = direct ? KBlock{} : kernels.predecode(block, buffers);

    const int calls = now.steps / kernels.group_steps *
                      (direct ? kernels.direct_prefetches : kernels.predecoded_prefetches);
    Lookahead ahead = {Address(records), 0, 0};
    if (p.packed())
      ahead = {weight.address(next.column, next.step),
               ceil_div(weight.bytes(next.step, next.steps), calls * tiles.count),
               weight.panel_bytes()};
    for (int tile = 0; tile < tiles.count; ++tile, ahead.at += calls * ahead.advance) {
      const int first = tiles.first_row(tile), rows = tiles.rows(tile);
      const std::uint32_t* x = m_block.x + (first * steps + now.step * rows) * kernels.ops;
      const float* stats =
          m_block.x_stats + (first * groups + now.step / kernels.group_steps * rows) * kXStats;
      float* sums = task.sums + first * task.pitch + now.at;
      if (order.k_outer && now.step + now.steps == steps) task.prefetch_out(p, first, rows, now.at);
      if (direct)
        kernels.direct(rows, block, x, stats, sums, task.pitch, ahead);
      else
        kernels.predecoded(rows, decoded, x, stats, sums, task.pitch, ahead);
    }
    if (kernels.outliers)
      kernels.outliers(p, block, now.step, m_block.x, m_block.rows, task.sums + now.at, task.pitch);
  }
}

// Calls the microkernel that is compiled for this number of rows, from kLeast to R.
template <class Source, int kLeast, int R>
void for_rows(int rows, const typename Source::Block& block, const std::uint32_t* x,
              const float* stats, float* sums, Index pitch, Lookahead ahead) {
  if constexpr (R > kLeast)
    if (rows < R) return for_rows<Source, kLeast, R - 1>(rows, block, x, stats, sums, pitch, ahead);
  blockwise_microkernel<Source, R>(block, x, stats, sums, pitch, ahead);
}

// Predecoded floats are a dense weight, which has a microkernel already.
inline void multiply_floats(int rows, const KBlock& block, const std::uint32_t* x, const float*,
                            float* sums, Index pitch, Lookahead ahead) {
  const Prefetcher prefetcher = {ahead.at, kCacheLine, ahead.advance,
                                 int(ceil_div(ahead.advance, kCacheLine)), ahead.panel_stride};
  multiply_m_tile<F32ToF32>(rows, block, x, nullptr, sums, pitch, prefetcher);
}

template <class A, class Reader>
struct Blockwise {
  using Direct = Decoding<A, Reader>;
  using Recipe = typename Direct::Recipe;
  static constexpr bool kQuantizesX = std::is_same_v<A, Int8Arithmetic>;
  static constexpr Tuning::Blockwise kLimits = kTuning.blockwise;
  static constexpr bool kHasBf16Limits = A::kIsBf16 && kLimits.bf16_tile_rows;
  static constexpr int kPackRows = !A::kScaled      ? F32ToF32::kTileRows
                                   : kHasBf16Limits ? kLimits.bf16_tile_rows
                                                    : kLimits.tile_rows;
  // Each height is another kernel to compile, so only the commonest formats have them all.
  static constexpr int kFewRows = std::min(kLimits.direct_rows, !A::kScaled         ? 1
                                                                : Reader::kIsCommon ? kNoLimit
                                                                                    : 2);
  static constexpr int kDirectRows =
      kHasBf16Limits && Reader::kHasTable ? kLimits.bf16_table_rows : kFewRows;
  static constexpr int kDirectTileRows = std::min(kDirectRows, kPackRows);

  static constexpr BlockwiseKernels make_kernels() {
    BlockwiseKernels kernels = {A::kOps,
                                Recipe::kGroupSteps,
                                kDirectRows,
                                kDirectTileRows,
                                kPackRows,
                                Direct::kPrefetches,
                                Recipe::kGroupSteps,
                                for_rows<Direct, 1, kDirectTileRows>,
                                predecode<Direct>,
                                multiply_floats,
                                nullptr};
    if constexpr (A::kScaled) {
      constexpr int kLeast = std::min(kDirectRows + 1, (kPackRows + 1) / 2);
      kernels.predecoded = for_rows<Predecoded<Recipe>, kLeast, kPackRows>;
      kernels.predecoded_prefetches = Predecoded<Recipe>::kPrefetches;
    }
    if constexpr (A::kOutliers) kernels.outliers = blockwise_outliers<Reader>;
    return kernels;
  }
  static constexpr BlockwiseKernels kKernels = make_kernels();

  static void pack_x(const Params& p, Row row, const MBlock& m_block, int index) {
    const MTiles tiles = kKernels.tiles(p, m_block.rows);
    const int tile = tiles.tile_of(index), first = tiles.first_row(tile), r = index - first;
    const Index steps = p.k_steps(), groups = steps / Recipe::kGroupSteps;
    const PackedRow to = {m_block.x + (first * steps + r) * A::kOps,
                          m_block.x_stats + first * groups * kXStats + r, tiles.rows(tile)};
    if constexpr (!A::kScaled) {
      with_type(row.type, [&](auto type) {
        pack_x_f32<F32ToF32, type()>(p, row.data, to.rows, to.x, nullptr);
      });
    } else if constexpr (kQuantizesX) {
      A::pack_x(p, row, to, Recipe::kGroup, A::template kCentre<Reader>);
    } else {
      // These two stop at K, and the microkernel takes whole groups.
      for (Index step = p.k / kKStep; step < steps; ++step)
        std::memset(to.x + step * to.rows * A::kOps, 0, 4 * A::kOps);
      for (int stat = 0; stat < kXStats; ++stat)
        to.stats[((groups - 1) * kXStats + stat) * to.rows] = 0;
      if constexpr (A::kOutliers)
        pack_x_int16<typename A::template Packing<Recipe::kGroup>>(
            p.k, row.data, to.rows, to.x, to.stats, Outliers(p, m_block.x, m_block.rows, index));
      else
        A::pack_x(p, row, to, Recipe::kGroup);
    }
  }

  static void multiply(const Params& p, const Operands& o, const Task& task) {
    multiply_blockwise(p, o, task, kKernels);
  }
};

// Tries int8, bf16 and int16 arithmetic in that order, and falls back on f32.
template <class Reader>
const Method* blockwise_method(const Params& p, const Operands& o, const MBlock& block) {
  if constexpr (!Reader::kHasTable)
    if (!p.invariant && p.act_quant.code == QuantType::kInt8 && p.act_quant.block == kSegment)
      return &kMethod<Blockwise<Int8Arithmetic, Reader>>;
  [[maybe_unused]] const bool narrow =
      p.allows_int16() && (!Reader::kHasTable || p.out == FloatType::kBF16);
#ifdef GEMM_HAS_BF16_DOT
  bool in_range = narrow;
  for (int r = 0; in_range && r < block.rows; ++r)
    in_range = bf16_in_range(block.row(p, o, r).data, p.k);
  if (in_range) return &kMethod<Blockwise<Bf16Arithmetic, Reader>>;
#elif defined(GEMM_HAS_INT16_DOT)
  if (narrow && int16_is_faster<Reader::kGroup / kKStep>(p, block.row(p, o, 0), block.rows))
    return &kMethod<Blockwise<Int16Arithmetic, Reader>>;
#endif
  return &kMethod<Blockwise<F32Arithmetic, Reader>>;
}

const Method* choose_blockwise(const Params& p, const Operands& o, const MBlock& block) {
  using Format = BlockwiseFormat;
  switch (p.blockwise) {
    case Format::kQ4K:
      return p.group_size == 16 ? blockwise_method<GgmlReader<Format::kQ4K, 16>>(p, o, block)
                                : blockwise_method<GgmlReader<Format::kQ4K, 32>>(p, o, block);
    case Format::kQ5K: return blockwise_method<GgmlReader<Format::kQ5K, 32>>(p, o, block);
    case Format::kQ6K: return blockwise_method<GgmlReader<Format::kQ6K, 16>>(p, o, block);
    case Format::kQ5_0: return blockwise_method<GgmlReader<Format::kQ5_0, 32>>(p, o, block);
    case Format::kQ5_1: return blockwise_method<GgmlReader<Format::kQ5_1, 32>>(p, o, block);
    case Format::kNF4:
    case Format::kFP4: return blockwise_method<TableReader>(p, o, block);
    case Format::kNone: break;
  }
  return nullptr;
}

GEMM_ISA_END
