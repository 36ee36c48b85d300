// The values of x that an integer dot product cannot take. They are packed as zeros and listed, and
// micro/outliers.h multiplies them one by one in f32.
#pragma once

#include "common/params.h"
#include "decode/decoder.h"

GEMM_ISA_BEGIN

// One row's outliers, in the order of K. The lists follow the m-block's packed x.
class Outliers {
 public:
  Outliers(const Params& p, std::uint32_t* packed_x, int rows, int row)
      : starts(packed_x + rows * p.k_steps() * Int16Decoder::kOps + row * p.outlier_words()),
        entries(starts + ceil_div(p.k_steps(), kAlignSteps) + 1) {}

  // The index of the first entry for each kAlignSteps k-steps, and then the number of entries.
  std::uint32_t* const starts;
  // Each has the bf16 value in its high half, and the low 16 bits of its position in its low half.
  std::uint32_t* const entries;
};

GEMM_ISA_END
