// Asks the system which of NEON's extensions this CPU has.
#pragma once

#ifdef __linux__
#include <sys/auxv.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace gemm {

#ifdef __linux__
inline bool has_sdot() { return getauxval(AT_HWCAP) >> 20 & 1; }    // HWCAP_ASIMDDP
inline bool has_bfdot() { return getauxval(AT_HWCAP2) >> 14 & 1; }  // HWCAP2_BF16
#elif defined(__APPLE__)
inline bool has_feature(const char* name) {
  int value = 0;
  size_t size = sizeof value;
  return !sysctlbyname(name, &value, &size, nullptr, 0) && value;
}
inline bool has_sdot() { return has_feature("hw.optional.arm.FEAT_DotProd"); }
inline bool has_bfdot() { return has_feature("hw.optional.arm.FEAT_BF16"); }
#else
inline bool has_sdot() { return false; }
inline bool has_bfdot() { return false; }
#endif

}  // namespace gemm
