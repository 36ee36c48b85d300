// AVX2 with FMA and F16C: sixteen registers of eight lanes.
#pragma once

#include "isa/tuning.h"

#define GEMM_TARGET "avx2,fma,f16c"
#define GEMM_HAS_INT16_DOT 1

namespace gemm {

constexpr int kLanes = 8;

// The limits on rows were measured on Zen 3.
constexpr Tuning kTuning = {
    .tile = {.vectors = 2,
             .rows = 6,
             .f16_rows = 4,
             .e2m1_rows = 4,
             .predecoded_integer_rows = 6,
             .register_total_rows = 2,
             .float_register_totals = false,
             .reload_from = 10},
    .blocks = {.max_m_block = 144},
    .dot_gemv = {.max_rows = 4, .max_sums = 12},
    .int4_gemv = {.max_rows = 4, .prefetch_bytes = 2048},
    .multi_panel_gemv = {.enabled = true, .vectors = {8, 4}, .prefetch = false},
    .f32 = {.e2m1 = 4},
    .int8_by_int8_tile_rows = 5,
    .int16 = {.int4 = 16,
              .int8 = 24,
              .e2m1 = 8,
              .max_rows = kNoLimit,
              .int8_min_rows = 2,
              .e2m1_tile_rows = 4,
              .max_outliers = {70, 35, 15}},
};

}  // namespace gemm
