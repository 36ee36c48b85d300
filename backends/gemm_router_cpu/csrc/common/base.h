// The standard headers, constants and arithmetic that every other file uses.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

namespace gemm {

using Index = std::int64_t;

constexpr int kCacheLine = 64;  // bytes

// A word is 32 bits of a weight: consecutive values of K for one output column. A packed weight is
// a series of panels, each of which holds word 0 of its kPanel columns, then word 1, and so on.
constexpr int kPanel = 16;
constexpr int kWordPitch = 4 * kPanel;  // bytes from one word of a column to its next

// A k-step is eight values of K, which fill a whole number of words in every format. The kernels
// count K in these steps.
constexpr int kKStep = 8;

// Slices and blocks of K start on a multiple of this many steps, which every group size divides.
constexpr int kAlignSteps = 16;

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

}  // namespace gemm
