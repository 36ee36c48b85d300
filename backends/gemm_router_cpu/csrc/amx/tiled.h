// The general method on AMX. Sixteen words of a packed bf16 panel are already in the order that a
// tile register needs. Any other weight is first packed or predecoded, exactly, into that form.
#pragma once

#include "amx/pack_x.h"
#include "amx/prefetcher.h"
#include "amx/registers.h"
#include "decode/to_int8.h"
#include "pack/predecode.h"
#include "pack/scales.h"

GEMM_ISA_BEGIN

template <class D>
struct AmxTiled {
  // Otherwise it multiplies bf16.
  static constexpr bool kInt8 = std::is_same_v<D, Int4ToInt8> || std::is_same_v<D, Int8ToInt8>;
  static constexpr bool kQuantizesX = kInt8;
  static constexpr int kPackRows = 4;

  static void pack_x(const Params& p, Row row, const MBlock& m_block, int index) {
    const AmxRowTiles tiles = AmxRowTiles::of<D>(p, m_block.rows);
    std::uint32_t* to = m_block.x + tiles.row_offset(index);
    if constexpr (kInt8)
      with_type(row.type, [&](auto type) {
        amx_pack_x_int8<D, type()>(tiles, p, row.data, to, m_block.x_stats + index, m_block.rows);
      });
    else
      amx_pack_x_bf16<D>(tiles, p.k, row, to);
  }

  static void multiply(const Params& p, const Operands& o, const Task& task) {
    const MBlock& m_block = task.m_block;
    const AmxRowTiles tiles = AmxRowTiles::of<D>(p, m_block.rows);
    const AmxConfig config(tiles.height, tiles.words);
    const WeightMatrix<D::kWords> weight(p, o, m_block.batch);
    const Scales scales(p, o, m_block.batch, D::kFoldsScale);
    const int group = group_steps(p), shift = __builtin_ctz(group), passes = (tiles.count + 1) / 2;
    const bool by_group = D::kScaled && !D::kFoldsScale && p.groups > 1;
    KBlockBuffers buffers;

    TileOrder order(p, task, k_block_steps(p, m_block.rows), amx_x_exceeds_l2(p, m_block.rows));
    while (!order.done()) {
      const TileOrder::Position now = order.position();
      const int k_tiles = int(ceil_div(now.steps, tiles.steps));
      const int packing_calls = p.packed() ? 0 : kTileVectors * now.steps * D::kWords / kLanes;
      const int decoding_calls = D::kScaled ? kTileVectors * now.steps / kStepsPerPrefetch : 0;
      AmxPrefetcher prefetcher =
          advance(order, p, weight, packing_calls + decoding_calls + passes * k_tiles);
      auto prefetch = [&]() __attribute__((always_inline)) { prefetcher.step(); };

      KBlock block = {nullptr, 0, now.steps, group, buffers.scales, buffers.zeros};
      weight.pack_weight(now.column, now.step, buffers, block, prefetch);
      if constexpr (D::kScaled) {
        const TileOrder::Position next = order.position();
        scales.prefetch_groups(next.column, next.step >> shift, (next.steps + group - 1) >> shift);
        scales.read<D::kZeros>(now.column, now.step >> shift, (now.steps + group - 1) >> shift,
                               buffers.scales, buffers.zeros);
        block = predecode_operands<D>(block, buffers, prefetch);
      }
      if constexpr (D::kFoldsScale) scales.read_global(now.column, buffers.scales);
      if (const int rest = k_tiles * tiles.steps - now.steps) block = padded(block, rest, buffers);

      const Args args = {task,
                         tiles,
                         block,
                         m_block.x + tiles.offset(0, now.step / tiles.steps),
                         m_block.x_stats + (kInt8 ? (now.step >> shift) * m_block.rows : 0),
                         task.sums + now.at,
                         k_tiles,
                         by_group ? group / tiles.steps : k_tiles};
      if (tiles.count > 1) microkernel<2>(args, 0, tiles.count & ~1, prefetcher);
      if (tiles.count % 2) microkernel<1>(args, tiles.count - 1, tiles.count, prefetcher);
    }
  }

 private:
  // The microkernel's arguments. `x`, `x_scales` and `sums` point at the m-block's first row.
  struct Args {
    const Task& task;
    const AmxRowTiles& tiles;
    const KBlock& block;
    const std::uint32_t* x;
    const float* x_scales;
    float* sums;
    int k_tiles, k_tiles_per_group;
  };

  // Where one group's sums for some rows must be added, and the scales that they need first.
  struct GroupSums {
    float* sums;
    const float *scales, *x_scales;
    int rows;
  };

  static int k_block_steps(const Params& p, int rows) {
    constexpr auto kBlock = kAmxTuning.k_block;
    static_assert(kBlock.long_steps * D::kOps <= kKBlockWords &&
                  kBlock.long_steps <= 2 * kKBlockGroups);  // a group has two k-steps or more
    if (p.invariant) return kBlock.medium_steps;
    return rows > kBlock.long_above_rows                       ? kBlock.long_steps
           : rows > kBlock.medium_above_rows || D::kWords == 1 ? kBlock.medium_steps
                                                               : kBlock.short_steps;
  }

  // Appends `steps` k-steps of zeros. Otherwise a register would read past the end of K, where
  // there may be NaNs or no memory at all.
  static KBlock padded(KBlock block, int steps, KBlockBuffers& buffers) {
    constexpr int kBytes = D::kOps * kWordPitch;  // of a k-step
    for (int v = 0; v < kTileVectors; ++v) {
      if (!D::kScaled) std::memcpy(buffers.decoded[v], block.vector(v), block.steps * kBytes);
      std::memset(buffers.decoded[v] + block.steps * kBytes, 0, steps * kBytes);
    }
    block.words = buffers.decoded[0], block.panel_stride = sizeof buffers.decoded[0];
    return block;
  }

  // Scales rows `from` to `to` of a group's stored sums, and adds them to the task's.
  static GEMM_INLINE void scale_and_add(const GroupSums& group, const float* stored, int from,
                                        int to, Index pitch) {
    F scale[kTileVectors];
    GEMM_UNROLL
    for (int v = 0; v < kTileVectors; ++v)
      scale[v] = D::kScaled ? load<F>(group.scales + v * kLanes) : splat(1);
    for (int r = from; r < to; ++r) {
      GEMM_UNROLL
      for (int v = 0; v < kTileVectors; ++v) {
        const F value = load<F>(stored + r * kTileColumns + v * kLanes);
        float* sum = group.sums + r * pitch + v * kLanes;
        if constexpr (kInt8)
          store(sum, fma(to_float((U)value) * scale[v], splat(group.x_scales[r]), load<F>(sum)));
        else
          store(sum, fma(value, scale[v], load<F>(sum)));
      }
    }
  }

  // Multiplies row tiles `first` to `end` by the k-block, kTiles at a time.
  //
  // The CPU does not rename tile registers, so the loop is pipelined by hand. A group's sums are
  // stored only when the next group needs each register, and the vector units scale them while AMX
  // multiplies that next group.
  template <int kTiles>
  static __attribute__((noinline)) void microkernel(const Args& args, int first, int end,
                                                    AmxPrefetcher& callers_prefetcher) {
    const AmxRowTiles tiles = args.tiles;
    const int rows = args.task.m_block.rows, k_tiles = args.k_tiles,
              per_group = args.k_tiles_per_group;
    const int rows_per_k_tile = int(ceil_div(kTiles * tiles.height, per_group));  // to scale
    const Index pitch = args.task.pitch, x_pitch = 4 * tiles.words;
    const Index tile_stride = tiles.offset(1, 0), panel_stride = args.block.panel_stride;
    alignas(kCacheLine) float stored[2 * kAmxSide * kTileColumns];
    GroupSums pending = {nullptr, args.block.scales, nullptr, 0};
    AmxPrefetcher prefetcher = callers_prefetcher;

    auto store_sums = [&](auto i) __attribute__((always_inline)) {
      amx_store<i>(stored + i / 2 * tiles.height * kTileColumns + i % 2 * kLanes, 4 * kTileColumns);
    };
    auto k_tile = [&](const std::uint32_t* x, const char* words, auto starts_group)
                      __attribute__((always_inline)) {
                        static_for<2 * kTiles>([&](auto i) __attribute__((always_inline)) {
                          if constexpr (i % 2 == 0)
                            amx_load<4 + i / 2, kTiles == 2>(x + i / 2 * tile_stride, x_pitch);
                          if constexpr (i < 2)
                            amx_load<6 + i>(words + i * panel_stride, kWordPitch);
                          if constexpr (starts_group) {
                            if (pending.rows) store_sums(i);
                            amx_zero<i>();
                          }
                          amx_multiply<kInt8, i, 4 + i / 2, 6 + i % 2>();
                        });
                        prefetcher.step();
                      };

    for (int tile = first; tile < end; tile += kTiles) {
      const int row = tile * tiles.height;
      const std::uint32_t* x = args.x + tile * tile_stride;
      const char* words = args.block.words;
      GroupSums group = {args.sums + row * pitch, args.block.scales,
                         args.x_scales + (kInt8 ? row : 0),
                         std::min(kTiles * tiles.height, rows - row)};
      for (int left = k_tiles; left > 0; left -= per_group) {
        for (int i = 0, done = 0, count = std::min(left, per_group); i < count; ++i) {
          i ? k_tile(x, words, std::false_type{}) : k_tile(x, words, std::true_type{});
          x += tiles.offset(0, 1), words += tiles.words * kWordPitch;
          const int due =
              i + 1 < count ? std::min(i * rows_per_k_tile, pending.rows) : pending.rows;
          scale_and_add(pending, stored, done, due, pitch);
          done = due;
        }
        pending = group;
        group.scales += kTileColumns, group.x_scales += kInt8 ? rows : 0;
      }
    }
    static_for<2 * kTiles>(store_sums);
    scale_and_add(pending, stored, 0, pending.rows, pitch);
    callers_prefetcher = prefetcher;
  }
};

GEMM_ISA_END
