// The sort before a mixture-of-experts layer's GEMMs, and the sum after them. A slot is one token's
// choice of an expert.
#pragma once

#include "common/base.h"
#include "threads/parallel.h"

namespace gemm {

constexpr Index kParallelBytes = 1 << 20;  // moving less does not repay waking other threads

// A stable counting sort, which gives each slot its row in `places`. A slot whose id is not an
// expert's goes after all the others.
template <class Id>
void place_slots(const Id* ids, Index slots, Index experts, std::int32_t* offsets,
                 std::int32_t* places) {
  auto known = [&](Index slot) { return ids[slot] >= 0 && ids[slot] < experts; };
  std::fill_n(offsets, experts, 0);
  for (Index slot = 0; slot < slots; ++slot)
    if (known(slot)) ++offsets[ids[slot]];
  std::int32_t next = 0;
  for (Index expert = 0; expert < experts; ++expert) {
    const std::int32_t count = offsets[expert];
    offsets[expert] = next;  // its start for now; placing its slots moves this to its end
    next += count;
  }
  for (Index slot = 0; slot < slots; ++slot)
    places[slot] = known(slot) ? offsets[ids[slot]]++ : next++;
}

// Copies each slot's row of x and its routing weight to its place.
inline void scatter_slots(const char* x, const float* weights, const std::int32_t* places,
                          Index slots, Index top_k, Index row_bytes, char* rows, float* scales,
                          int threads) {
  parallel(slots * row_bytes < kParallelBytes ? 1 : threads, [=](const Team& team) {
    for (Index slot = team.first(slots), end = team.end(slots); slot < end; ++slot) {
      std::memcpy(rows + places[slot] * row_bytes, x + slot / top_k * row_bytes, row_bytes);
      scales[places[slot]] = weights[slot];
    }
  });
}

// Adds up each token's rows, in the order of its slots.
inline void sum_slots(const float* y, const std::int32_t* places, Index tokens, Index top_k,
                      Index n, float* out, int threads) {
  parallel(tokens * top_k * n * 4 < kParallelBytes ? 1 : threads, [=](const Team& team) {
    for (Index token = team.first(tokens), end = team.end(tokens); token < end; ++token) {
      float* sum = out + token * n;
      std::fill_n(sum, n, 0.f);
      for (Index slot = token * top_k; slot < (token + 1) * top_k; ++slot) {
        const float* row = y + places[slot] * n;
#pragma omp simd
        for (Index i = 0; i < n; ++i) sum[i] += row[i];
      }
    }
  });
}

}  // namespace gemm
