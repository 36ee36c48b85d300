// AVX-512 as Skylake has it, with no dot products: thirty-two registers of sixteen lanes.
#pragma once

#include "isa/tuning.h"

#define GEMM_TARGET "avx512f,avx512bw,avx512dq,avx512vl,fma"
#define GEMM_HAS_F32_LOOKUP 1
#define GEMM_HAS_INT16_DOT 1

namespace gemm {

constexpr int kLanes = 16;

constexpr Tuning kTuning = {
    .tile = {.vectors = 2,
             .rows = 12,
             .f16_rows = 4,
             .e2m1_rows = 12,
             .predecoded_integer_rows = 7,
             .register_total_rows = 7,
             .float_register_totals = true},
    .blocks = {.max_m_block = 288, .k_block_words = 128},  // so that two panels take half of L1
    .dot_gemv = {.max_rows = 6, .max_sums = 24},
    .multi_panel_gemv = {.enabled = true, .vectors = {4, 4}, .prefetch = true},
    .blockwise = {.direct_rows = 4, .tile_rows = 6},
    .f32 = {.e2m1 = 12},
    .int8_by_int8_tile_rows = 8,
    .int16 = {.int4 = kNoLimit,
              .int8 = kNoLimit,
              .e2m1 = kNoLimit,
              .max_rows = 6,  // here it multiplies no faster than f32, and only saves decoding
              .int8_min_rows = 2,
              .e2m1_tile_rows = 4,
              .max_outliers = {70, 35, 15}},
};

}  // namespace gemm
