// The threads of a build without OpenMP. As in OpenMP, each calling thread has a pool of its own,
// so callers never wait for each other.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#if __has_include(<pthread.h>)
#include <pthread.h>
#endif

namespace gemm {

class Pool {
 public:
  static Pool& of_this_thread(int threads) {
    static thread_local std::unique_ptr<Pool> pool;
#if __has_include(<pthread.h>)
    // A forked child has none of the workers, and their lock may be held. It abandons the pool.
    [[maybe_unused]] static const int kRegistered =
        pthread_atfork(nullptr, nullptr, [] { pool.release(); });
#endif
    if (!pool || pool->asked_ != threads) {
      pool.reset();
      pool.reset(new Pool(threads));
    }
    return *pool;
  }

  ~Pool() {
    call_ = nullptr;
    barrier();
    for (std::thread& worker : workers_) worker.join();
  }

  int size() const { return size_; }

  // Calls job(thread) on each thread, and returns when all have.
  template <class Job>
  void run(const Job& job) {
    job_ = &job;
    call_ = [](const void* erased, int thread) { (*static_cast<const Job*>(erased))(thread); };
    barrier();
    job(0);
    barrier();
  }

  void barrier() {
    const unsigned round = round_;
    if (++arrived_ == size_) {
      arrived_ = 0;
      const std::lock_guard<std::mutex> lock(mutex_);
      ++round_;
      return passed_.notify_all();
    }
    const auto passed = [&] { return round_ != round; };
    for (const auto end = Clock::now() + kSpin; Clock::now() < end; std::this_thread::yield())
      if (passed()) return;
    std::unique_lock<std::mutex> lock(mutex_);
    passed_.wait(lock, passed);
  }

 private:
  using Clock = std::chrono::steady_clock;
  // Waking a thread takes as long as a small product, so workers stay up from layer to layer.
  static constexpr std::chrono::microseconds kSpin{500};

  explicit Pool(int threads) : asked_(threads), size_(threads) {
    try {
      for (int thread = 1; thread < threads; ++thread)
        workers_.emplace_back(&Pool::work, this, thread);
    } catch (const std::system_error&) {  // the system allows no more threads
      size_ = int(workers_.size()) + 1;
    }
  }

  void work(int thread) {
    for (barrier(); call_; barrier()) {
      call_(job_, thread);
      barrier();
    }
  }

  const int asked_;
  std::atomic<int> size_, arrived_{0};
  std::atomic<unsigned> round_{0};
  std::mutex mutex_;
  std::condition_variable passed_;
  void (*call_)(const void* job, int thread) = nullptr;  // null tells the workers to end
  const void* job_ = nullptr;
  std::vector<std::thread> workers_;
};

}  // namespace gemm
