// Compiles the kernels for NEON with sdot and bfdot.
#define GEMM_ISA neonbf16

#include "isa/entry.h"

#ifdef __aarch64__
#include "driver/run.h"
#include "isa/neon/features.h"

static bool supported() { return gemm::has_sdot() && gemm::has_bfdot(); }

const gemm::Isa gemm::kNeonBf16 = {"neonbf16", supported, kTuning.blocks.max_m_block, run};
#else
const gemm::Isa gemm::kNeonBf16 = unavailable("neonbf16");
#endif
