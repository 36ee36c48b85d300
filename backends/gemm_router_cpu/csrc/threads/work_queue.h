// A work-stealing queue of task numbers.
//
// Each thread starts with one contiguous range of tasks, so that it reads the weight as one stream:
// a jump would waste what was prefetched. A thread that runs out steals the far half of another's
// range, so the team finishes together even if a core is slow or starts late.
#pragma once

#include <atomic>
#include <new>

#include "common/base.h"

namespace gemm {

class WorkQueue {
 public:
  // `memory` has a cache line for each thread.
  WorkQueue(char* memory, int threads, Index tasks)
      : slots_(reinterpret_cast<Slot*>(memory)), threads_(threads) {
    for (int t = 0; t < threads; ++t)
      new (slots_ + t) Slot{range(tasks * t / threads, tasks * (t + 1) / threads)};
  }

  // Returns a task that no other thread will get, or -1 once all are taken.
  Index next(int thread) const {
    std::atomic<Range>& own = slots_[thread].left;
    for (Range left = own.load(kOrder); first(left) < end(left);)
      if (own.compare_exchange_weak(left, left + 1, kOrder)) return first(left);
    for (int distance = 1; distance < threads_; ++distance) {
      std::atomic<Range>& other = slots_[(thread + distance) % threads_].left;
      for (Range left = other.load(kOrder); first(left) < end(left);) {
        const Index middle = (first(left) + end(left)) / 2;
        if (!other.compare_exchange_weak(left, range(first(left), middle), kOrder)) continue;
        own.store(range(middle + 1, end(left)), kOrder);
        return middle;
      }
    }
    return -1;
  }

 private:
  using Range = std::uint64_t;  // the end in the high half, and the first task in the low half
  struct alignas(kCacheLine) Slot {
    std::atomic<Range> left;
  };
  static constexpr auto kOrder = std::memory_order_relaxed;  // the team's barriers order the data

  static Range range(Index first, Index end) { return Range(end) << 32 | Range(first); }
  static Index first(Range range) { return range & 0xffffffffu; }
  static Index end(Range range) { return range >> 32; }

  Slot* const slots_;
  const int threads_;
};

}  // namespace gemm
