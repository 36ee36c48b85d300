// What each instruction set's entry.cpp exports to the Python module.
#pragma once

#include "common/params.h"
#include "threads/schedule.h"

namespace gemm {

struct Isa {
  const char* name;  // the tactic's name, which tuning files store
  bool (*supported)();
  Index max_m_block;
  void (*run)(const Params&, const Operands&, const Schedule&, char* scratch);
  bool amx = false;  // whether `run` may use AMX
};

// The entry of an instruction set that belongs to another architecture.
constexpr Isa unavailable(const char* name) {
  return {name, [] { return false; }, 0, nullptr};
}

extern const Isa kAmx, kAvx512, kAvx512Bw, kAvx2, kNeonBf16, kNeonDot, kNeon, kPortable;

// The fastest comes first.
inline constexpr const Isa* kIsas[] = {&kAmx,      &kAvx512,  &kAvx512Bw, &kAvx2,
                                       &kNeonBf16, &kNeonDot, &kNeon,     &kPortable};

}  // namespace gemm
