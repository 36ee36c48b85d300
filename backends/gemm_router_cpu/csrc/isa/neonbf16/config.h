// NEON with the dot products of bytes and of bf16.
#pragma once

#include "isa/neon/config.h"

#ifdef __clang__
#define GEMM_TARGET "dotprod,bf16"
#else
#define GEMM_TARGET "arch=armv8.2-a+dotprod+bf16"
#endif
#define GEMM_HAS_SDOT 1
#define GEMM_HAS_BF16_DOT 1
