// Any other CPU: four lanes in the compiler's own vectors, which become SSE2 or NEON.
#pragma once

#include "isa/tuning.h"

namespace gemm {

constexpr int kLanes = 4;

#ifdef __aarch64__
constexpr int kPortableTileRows = 4;  // it has thirty-two registers, and SSE2 has sixteen
#else
constexpr int kPortableTileRows = 2;
#endif

constexpr Tuning kTuning = {
    .tile = {.vectors = 4,
             .rows = kPortableTileRows,
             .f16_rows = kPortableTileRows,
             .e2m1_rows = kPortableTileRows,
             .predecoded_integer_rows = kPortableTileRows,
             .register_total_rows = 1,
             .float_register_totals = false},
    .blocks = {.max_m_block = 144},
    .dot_gemv = {.max_rows = 2, .max_sums = 8},
    .blockwise = {.direct_rows = 1, .tile_rows = kPortableTileRows},
    .f32 = {.e2m1 = kPortableTileRows},
};

}  // namespace gemm
