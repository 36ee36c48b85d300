// NEON with the dot product of bytes.
#pragma once

#include "isa/neon/config.h"

#ifdef __clang__
#define GEMM_TARGET "dotprod"
#else
#define GEMM_TARGET "arch=armv8.2-a+dotprod"  // the assembler refuses it on an older base
#endif
#define GEMM_HAS_SDOT 1
