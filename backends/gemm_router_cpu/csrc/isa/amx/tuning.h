// AMX's tuning. Whatever does not run on AMX follows avx512/config.h. "Rows" are rows of x.
#pragma once

#include "common/params.h"

namespace gemm {

struct AmxTuning {
  int max_m_block = 288;
  int l2_x_bytes = 768 << 10;  // more packed x than this leaves too little of the core's 2 MiB
  int long_row_bytes = 4096;   // the hardware prefetcher follows rows of a page or more by itself

  // The fewest rows with which AMX beats AVX-512, by the weight's type.
  struct {
    int bf16 = 5;
    int e2m1 = 3;
    int other_quantized = 2;
    int int4_by_int8 = 9, int4_by_int8_in_groups_of_32 = 16;
    int int8_by_int8 = 9;
  } min_rows;

  // AmxTiled's k-blocks, in k-steps. Short ones keep memory busy, which few rows wait for. Long
  // ones store their sums less often.
  struct {
    int short_steps = 16, medium_steps = 32, long_steps = 64;
    int medium_above_rows = 32, long_above_rows = 128;
  } k_block;

  // AmxSwapped's range. DotGemv is faster on fewer rows, and more repay transposing the weight.
  struct {
    int min_rows = 5, max_rows = 128;
    int k_block_steps = 256;
  } swapped;
};

constexpr AmxTuning kAmxTuning = {};

// The schedule and the kernels must agree on these two.

inline bool amx_x_exceeds_l2(const Params& p, Index rows) {
  return 2 * rows * p.k > kAmxTuning.l2_x_bytes;
}

// Whether an m-block runs as AmxSwapped.
inline bool amx_swaps(const Params& p, Index rows) {
  return p.amx && rows >= kAmxTuning.swapped.min_rows && rows <= kAmxTuning.swapped.max_rows &&
         p.x == FloatType::kBF16 && p.weight == WeightType::kBF16 && !p.act_quant && !p.invariant &&
         !p.packed() && p.w_k_stride == 2 && p.n >= kPanel;
}

}  // namespace gemm
