// Runs a function on several threads: OpenMP's, which torch shares, or else a pool of our own.
#pragma once

#include "common/base.h"

#ifdef _OPENMP
#include <omp.h>
#else
#include "threads/pool.h"
#endif

namespace gemm {

// One thread's view of those that run a function together. There may be fewer than were asked for.
struct Team {
  int thread, size;

  // Waits until every thread has come here.
  void barrier() const {
    if (size == 1) return;
#ifdef _OPENMP
#pragma omp barrier
#else
    pool->barrier();
#endif
  }

  // This thread's share of `count` items is [first(count), end(count)).
  Index first(Index count) const { return count * thread / size; }
  Index end(Index count) const { return count * (thread + 1) / size; }

#ifndef _OPENMP
  Pool* pool = nullptr;
#endif
};

// Calls body(Team) on each thread, the caller being thread 0. Calls do not nest.
template <class Body>
void parallel(int threads, const Body& body) {
  if (threads <= 1) return body(Team{0, 1});
#ifdef _OPENMP
#pragma omp parallel num_threads(threads)
  body(Team{omp_get_thread_num(), omp_get_num_threads()});
#else
  Pool& pool = Pool::of_this_thread(threads);
  pool.run([&](int thread) { body(Team{thread, pool.size(), &pool}); });
#endif
}

}  // namespace gemm
