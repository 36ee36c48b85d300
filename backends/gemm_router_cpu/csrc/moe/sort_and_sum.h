// The sort before a mixture-of-experts layer's GEMMs, and the sum after them. A slot is one token's
// choice of an expert. Memory is their limit, so they are compiled once, for the portable vectors.
#pragma once

#include "isa/floats.h"
#include "threads/parallel.h"

GEMM_ISA_BEGIN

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

inline void place_slots(const char* ids, bool wide, Index slots, Index experts,
                        std::int32_t* offsets, std::int32_t* places) {
  if (wide)
    return place_slots(reinterpret_cast<const std::int64_t*>(ids), slots, experts, offsets, places);
  place_slots(reinterpret_cast<const std::int32_t*>(ids), slots, experts, offsets, places);
}

// Copies each slot's row of x and its routing weight to its place.
inline void scatter_slots(const char* x, Row weights, const std::int32_t* places, Index slots,
                          Index top_k, Index row_bytes, char* rows, float* scales, int threads) {
  parallel(slots * row_bytes < kParallelBytes ? 1 : threads, [=](const Team& team) {
    for (Index slot = team.first(slots), end = team.end(slots); slot < end; ++slot) {
      std::memcpy(rows + places[slot] * row_bytes, x + slot / top_k * row_bytes, row_bytes);
      scales[places[slot]] = load_floats(weights.type, weights.at(slot), 1)[0];
    }
  });
}

// Adds up each token's rows, in the order of its slots.
inline void sum_slots(const float* y, const std::int32_t* places, Index tokens, Index top_k,
                      Index n, FloatType type, char* out, int threads) {
  static constexpr Index kColumns = 256;
  parallel(tokens * top_k * n * 4 < kParallelBytes ? 1 : threads, [=](const Team& team) {
    for (Index token = team.first(tokens), end = team.end(tokens); token < end; ++token) {
      for (Index first = 0; first < n; first += kColumns) {
        const Index count = std::min(kColumns, n - first);
        float sums[kColumns] = {};
        for (Index slot = token * top_k; slot < (token + 1) * top_k; ++slot) {
          const float* row = y + places[slot] * n + first;
#pragma omp simd
          for (Index i = 0; i < count; ++i) sums[i] += row[i];
        }
        char* to = out + (token * n + first) * bytes_of(type);
        for (Index i = 0; i < count; i += kLanes)
          store_floats(type, to + i * bytes_of(type), load<F>(sums + i), count - i);
      }
    }
  });
}

GEMM_ISA_END
