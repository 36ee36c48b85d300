// Arm's NEON: thirty-two registers of four lanes. neondot and neonbf16 add to this folder's files.
#pragma once

#include "isa/tuning.h"

#define GEMM_HAS_BYTE_DOT 1

namespace gemm {

constexpr int kLanes = 4;

// Nothing here was measured. The tile is what fits the registers beside a decoder's operands, and
// the limits on rows follow from counting instructions.
constexpr Tuning kTuning = {
    .tile = {.vectors = 4,
             .rows = 4,
             .f16_rows = 4,
             .e2m1_rows = 4,
             .predecoded_integer_rows = 4,
             .register_total_rows = 2,
             .float_register_totals = false},
    .blocks = {.max_m_block = 144},
    .dot_gemv = {.max_rows = 4, .max_sums = 16},
    .blockwise = {.direct_rows = 1, .tile_rows = 4},
    .f32 = {.e2m1 = 4},
    .bf16 = {.int4 = {8, 8}, .int8 = {4, 4}, .e4m3 = {4, 4}, .nvfp4 = {8, 8}, .mxfp4 = {8, 8}},
};

}  // namespace gemm
