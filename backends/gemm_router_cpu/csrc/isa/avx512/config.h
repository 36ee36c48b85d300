// AVX-512 with bf16, VNNI and VBMI: thirty-two registers of sixteen lanes. This build also holds
// the AMX methods, which run only if Params::amx is set.
#pragma once

#include "isa/tuning.h"

#define GEMM_TARGET "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16,avx512vnni,avx512vbmi,fma"
#define GEMM_HAS_F32_LOOKUP 1
#define GEMM_HAS_BYTE_DOT 1
#define GEMM_HAS_BF16_DOT 1
#define GEMM_HAS_AMX 1

namespace gemm {

constexpr int kLanes = 16;

// In each pair of limits, the first was measured on Zen 4 and the second on Zen 5.
constexpr Tuning kTuning = {
    .tile = {.vectors = 2,
             .rows = 8,  // sixteen sums hide a six-cycle dot product on two pipes
             .f16_rows = 4,
             .e2m1_rows = 8,
             .predecoded_integer_rows = 7,
             .register_total_rows = 7,  // with six, Zen 5 waits for each bf16 dot, and loses 7%
             .float_register_totals = true},
    .blocks = {.max_m_block = 288},
    .dot_gemv = {.max_rows = 6, .max_sums = 24},
    .int4_gemv = {.max_rows = 2, .prefetch_bytes = 4096},
    .multi_panel_gemv = {.enabled = true, .vectors = {4, 4}, .prefetch = true},
    .blockwise = {.direct_rows = 4, .tile_rows = 6, .bf16_tile_rows = 8, .bf16_table_rows = 64},
    .f32 = {.e2m1 = 8},
    .int8 = {.int4 = {16, 48}},
    .int8_by_int8_tile_rows = 12,
    .bf16 = {.int4 = {16, 64},
             .int8 = {12, 16},
             .e4m3 = {12, 48},
             .nvfp4 = {12, 20},
             .mxfp4 = {16, 64}},
};

}  // namespace gemm
