// Packs x for AmxTiled.
#pragma once

#include "amx/registers.h"
#include "pack/act_quant.h"
#include "pack/k_block.h"

GEMM_ISA_BEGIN

// Divides an m-block into row tiles of equal height, up to sixteen. K is divided into k-tiles: as
// much as one register holds, but never more than one group, since a scale applies to a whole sum.
//
// A row tile is packed as [k-tile][row][word], padded with zeros along K. Rows past the m-block's
// last hold anything, and their sums are never read.
struct AmxRowTiles {
  int count, height;
  int steps, words;  // in one k-tile
  Index k_tiles;

  template <class D>
  static AmxRowTiles of(const Params& p, int rows) {
    const int count = int(ceil_div(rows, kAmxSide)), most = kAmxSide / D::kOps;
    const int steps = D::kScaled && !D::kFoldsScale ? std::min(most, group_steps(p)) : most;
    return {count, int(ceil_div(rows, count)), steps, steps * D::kOps,
            ceil_div(p.k_steps(), steps)};
  }

  Index offset(int tile, Index k_tile) const { return (tile * k_tiles + k_tile) * height * words; }
  Index row_offset(int row) const { return offset(row / height, 0) + row % height * words; }
};

template <class D>
void amx_pack_x_bf16(const AmxRowTiles& tiles, Index k, Row row, std::uint32_t* to) {
  constexpr std::int8_t kInterleave[] = {0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15};
  const Index values = tiles.steps * kKStep, pitch = tiles.offset(0, 1);
  for (Index at = 0; at < k; at += values, to += pitch) {
    const U pairs = load_first_u16(row.at(at), std::min(values, k - at));
    store_first_words(to, D::kInterleaved ? reorder_bytes(pairs, kInterleave) : pairs, tiles.words);
  }
}

// Quantizes and orders a row as pack/x_int8.h does. The scales are written as [group][row].
template <class D, FloatType kType>
void amx_pack_x_int8(const AmxRowTiles& tiles, const Params& p, const char* x, std::uint32_t* to,
                     float* scale, int rows) {
  constexpr std::int8_t kEvensThenOdds[] = {0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15};
  const Row row = {x, kType};
  const Index k = p.k, group = group_steps(p) * kKStep;
  const Index values = tiles.steps * kKStep, pitch = tiles.offset(0, 1);
  const bool by_group = p.act_quant.block;
  const float row_max = by_group ? 0 : absmax(row, 0, k);
  for (Index first = 0; first < k; first += group, scale += rows) {
    const Index end = std::min(first + group, k);
    const Int8Rounding rounding(by_group ? absmax(row, first, end - first) : row_max);
    *scale = rounding.scale;
    for (Index at = first; at < end; at += values, to += pitch) {
      store_first_words(to, U{}, tiles.words);
      for (Index i = 0; i < std::min(values, end - at); i += kLanes) {
        const F value = load_floats(kType, row.at(at + i), end - at - i);
        const U codes = (U) __builtin_convertvector(rounding.code(value), I);
        D::kWords == 1 ? store_u8(to + i / 4, codes, kEvensThenOdds) : store_u8(to + i / 4, codes);
      }
    }
  }
}

GEMM_ISA_END
