// Packs bf16 x for the bf16 dot product, in the order that m_tiles.h describes.
#pragma once

#include "isa/ops.h"

GEMM_ISA_BEGIN

// Tiled names this on every instruction set, in a branch that only some compile.
template <class D>
void pack_x_bf16(Index k, const char* x, int rows, std::uint32_t* to);

#ifdef GEMM_HAS_BF16_DOT
template <class D>
void pack_x_bf16(Index k, const char* x, int rows, std::uint32_t* to) {
  typedef std::uint16_t Step __attribute__((vector_size(2 * kKStep)));
  auto put = [&](Step s) __attribute__((always_inline)) {
    store(to, D::kInterleaved ? Step{s[0], s[4], s[1], s[5], s[2], s[6], s[3], s[7]} : s);
    to += rows * D::kOps;
  };
  for (; k >= kKStep; k -= kKStep, x += 2 * kKStep) put(load<Step>(x));
  if (!k) return;
  char rest[2 * kKStep] = {};
  std::memcpy(rest, x, 2 * k);
  put(load<Step>(rest));
}

// Whether every magnitude is 0, or between 2^-100 and 2^100. A sum of codes times such values
// neither overflows nor is flushed to zero before it is multiplied by its scale.
bool bf16_in_range(const char* x, Index k) {
  constexpr std::uint16_t kLeast = 27 << 7, kMost = 227 << 7;
  U16 most = {}, least = most - 1;
  auto see = [&](U16 values) __attribute__((always_inline)) {
    const U16 size = values & 0x7fff, less = size - 1;
    most = size > most ? size : most, least = less < least ? less : least;
  };
  for (; k >= 2 * kLanes; k -= 2 * kLanes, x += sizeof(U16)) see(load<U16>(x));
  U16 rest = {};
  std::memcpy(&rest, x, 2 * k);
  see(rest);
  return !sum_lanes(to_float((U)((most >= kMost) | (least < kLeast)) & 0x10001u));
}
#endif

GEMM_ISA_END
