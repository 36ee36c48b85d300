// Selects the instruction set that this translation unit is compiled for.
//
// GEMM_ISA names a folder in isa/. Each entry.cpp defines it and then includes the driver, so the
// kernels are compiled once for each instruction set.
#pragma once

#ifndef GEMM_ISA
#define GEMM_ISA portable
#endif

#define GEMM_QUOTE(text) #text
#define GEMM_EXPAND_AND_QUOTE(text) GEMM_QUOTE(text)
// clang-format off
#define GEMM_ISA_HEADER(name) GEMM_EXPAND_AND_QUOTE(isa/GEMM_ISA/name)
// clang-format on

#include "isa/compiler.h"

// A field with no default that the Tuning leaves out would silently be zero.
#pragma GCC diagnostic push
#pragma GCC diagnostic error "-Wmissing-field-initializers"
#include GEMM_ISA_HEADER(config.h)
#pragma GCC diagnostic pop

// Code between these two may use the instruction set, and is private to the translation unit. Never
// put an #include between them: an inline function that other units share would be compiled for
// instructions that the machine may lack.
#ifdef GEMM_TARGET
#define GEMM_ISA_BEGIN          \
  GEMM_TARGET_PUSH(GEMM_TARGET) \
  namespace gemm {              \
  namespace {
#define GEMM_ISA_END \
  }                  \
  }                  \
  GEMM_TARGET_POP
#else
#define GEMM_ISA_BEGIN \
  namespace gemm {     \
  namespace {
#define GEMM_ISA_END \
  }                  \
  }
#endif

namespace gemm {

// A tile is the block of outputs that a microkernel keeps in registers. This is its width, BLIS's
// NR.
constexpr int kTileVectors = kTuning.tile.vectors;
constexpr int kTileColumns = kLanes * kTileVectors;

}  // namespace gemm
