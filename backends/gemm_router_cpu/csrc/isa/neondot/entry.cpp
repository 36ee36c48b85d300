// Compiles the kernels for NEON with sdot.
#define GEMM_ISA neondot

#include "isa/entry.h"

#ifdef __aarch64__
#include "driver/run.h"
#include "isa/neon/features.h"

static bool supported() { return gemm::has_sdot(); }

const gemm::Isa gemm::kNeonDot = {"neondot", supported, kTuning.blocks.max_m_block, run};
#else
const gemm::Isa gemm::kNeonDot = unavailable("neondot");
#endif
