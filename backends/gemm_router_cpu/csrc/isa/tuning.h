// The choices that depend on the CPU. Each instruction set's config.h fills in one Tuning.
// It may leave out the fields that have defaults. "Rows" are rows of x.
#pragma once

namespace gemm {

constexpr int kNoLimit = 0x7fffffff;

// One instruction set may serve cores that need different limits. `fast_decode` applies where
// has_fast_decode() in ops.h says so.
struct RowLimit {
  int usual, fast_decode;
};

struct Tuning {
  // The microkernel's tile.
  struct Tile {
    int vectors;  // its width
    int rows;     // its greatest height, BLIS's MR

    // Other heights, for decoders that need more registers or fewer.
    int f16_rows, e2m1_rows, predecoded_integer_rows;

    // Up to this height, the integer microkernel keeps its scaled totals in registers as well as
    // the current group's sums, which saves a store after each group.
    int register_total_rows;
    bool float_register_totals;  // whether the float microkernel does too

    // Up to this many vectors of sums, each output has two accumulators, to hide the latency of a
    // multiply-add.
    int two_accumulators_up_to = 4;

    // From this many vectors of sums, the registers are full, and loading a word of the weight
    // again is cheaper than the spill that would keep it.
    int reload_from = kNoLimit;
  } tile;

  // Cache blocking.
  struct Blocks {
    int max_m_block;  // BLIS's MC, so that a k-block of x and the sums stay in L2

    // BLIS's KC in words of each column, so that a tile's weights stay in L1.
    int k_block_words = 256;

    int k_outer_above_rows = 32;  // above this, the loop over k-blocks is outside that over tiles
    int bound_x_above_rows = 64;  // above this, k_block_words also bounds the words in a row of x
  } blocks;

  struct Prefetch {
    int weight_bytes;  // how far ahead the GEMV methods for dense weights fetch
    int x_lines;       // how much of the next tile of x is fetched, until the hardware takes over
  } prefetch = {1024, 4};

  struct DotGemv {
    int max_rows;
    int max_sums;  // vectors of sums, which limit how many rows of the weight it reads at once
  } dot_gemv;

  struct Int4Gemv {
    int max_rows, prefetch_bytes;
  } int4_gemv = {2, 2048};

  int axpy_gemv_rows = 16;  // above this, packing a transposed weight pays

  struct MultiPanelGemv {
    bool enabled;
    int vectors[2];  // its width, for one row and for two
    bool prefetch;   // whether it prefetches in software
  } multi_panel_gemv = {};

  struct Blockwise {
    int direct_rows;         // the most for which it decodes in registers
    int tile_rows;           // the tile's greatest height once it predecodes
    int direct_steps = 128;  // of a k-block that is decoded in registers

    // In bf16 arithmetic: the tile's height, and the most rows for which NF4 and FP4 are decoded
    // in registers, in tiles of that height. Zero leaves each to the fields above.
    int bf16_tile_rows = 0, bf16_table_rows = 0;
  } blockwise = {4, 4};

  // The rest has one part for each arithmetic. A field named for a weight's type is the most rows
  // for which the microkernel decodes that type in registers. With more rows it is faster to
  // predecode each k-block into a buffer, and the dearer the decoding, the sooner that wins.
  struct F32 {
    int f16 = 4, bf16 = 48, int4 = 24, signed_int4 = 8, int8 = 24, e4m3 = 12, e2m1;
  } f32;

  struct Int8 {
    RowLimit int4;
  } int8 = {{16, 16}};

  // For an INT8 weight with act_quant="int8".
  int int8_by_int8_tile_rows = 4;
  int int8_by_int8_max_outliers = 20;  // per thousand values of x, without GEMM_HAS_BYTE_DOT

  // This part is empty without GEMM_HAS_BF16_DOT.
  struct Bf16 {
    RowLimit int4, int8, e4m3, nvfp4, mxfp4;
  } bf16 = {};

  // This part is empty without GEMM_HAS_INT16_DOT.
  struct Int16 {
    int int4, int8, e2m1;
    int max_rows;        // above this, f32 is faster
    int int8_min_rows;   // below this, an INT8 weight is bound by memory in f32 too
    int e2m1_tile_rows;  // the tile's height for that type

    // The most outliers per thousand values of x with which it still beats f32. Few rows tolerate
    // more, since f32 then spends more of its time decoding.
    struct {
      int up_to_2_rows, up_to_16_rows, more_rows;
    } max_outliers;
  } int16 = {};
};

}  // namespace gemm
