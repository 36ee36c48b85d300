// Compiles the real AVX-512 and AMX kernels. This folder comes first on the include path, so the
// headers in it replace the instructions.
#define GEMM_ISA avx512

#include "isa/entry.h"

#include "driver/run.h"

const gemm::Isa gemm::kAmx = {"amx", [] { return true; }, kAmxTuning.max_m_block, run, true};
const gemm::Isa gemm::kAvx512 = {"avx512", [] { return true; }, kTuning.blocks.max_m_block, run};
const gemm::Isa gemm::kAvx512Bw = unavailable("avx512bw");
const gemm::Isa gemm::kAvx2 = unavailable("avx2");
const gemm::Isa gemm::kNeonBf16 = unavailable("neonbf16");
const gemm::Isa gemm::kNeonDot = unavailable("neondot");
const gemm::Isa gemm::kNeon = unavailable("neon");
const gemm::Isa gemm::kPortable = unavailable("portable");
