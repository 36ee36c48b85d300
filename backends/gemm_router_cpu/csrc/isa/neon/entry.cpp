// Compiles the kernels for the NEON that every 64-bit Arm CPU has.
#define GEMM_ISA neon

#include "isa/entry.h"

#ifdef __aarch64__
#include "driver/run.h"

static bool supported() { return true; }

const gemm::Isa gemm::kNeon = {"neon", supported, kTuning.blocks.max_m_block, run};
#else
const gemm::Isa gemm::kNeon = unavailable("neon");
#endif
