#include "runtime/parallel.hpp"

#include <omp.h>
#include <pthread.h>

#include <algorithm>
#include <climits>
#include <cmath>
#include <exception>
#include <fstream>
#include <mutex>

namespace fastot {
namespace {

int read_cpu_quota() {
  double quota = 0, period = 0;
  if (!(std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period)) {
    std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_quota_us") >> quota;
    std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? static_cast<int>(std::ceil(quota / period)) : INT_MAX;
}

// Only the calling thread can see Ctrl-C, so it keeps looking while the others finish.
void wait_for(const std::atomic<int>& busy, Monitor& monitor) {
  const auto start = std::chrono::steady_clock::now();
  while (busy > 0) {
    monitor.poll();
    if (std::chrono::steady_clock::now() - start > std::chrono::milliseconds(5)) {
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    } else {
      std::this_thread::yield();
    }
  }
}

}  // namespace

int available_threads() {
  static const int quota = read_cpu_quota();
  return std::min(omp_get_max_threads(), quota);
}

int threads_for(double work) {
  constexpr double kWorkPerThread = 32768;
  if (work < 2 * kWorkPerThread) return 1;
  return static_cast<int>(std::min<double>(available_threads(), work / kWorkPerThread));
}

void prepare_for_forks() {
#ifndef __clang__
  // libgomp's child would wait for ever for threads that it did not inherit.
  pthread_atfork([] { omp_pause_resource_all(omp_pause_soft); }, nullptr, nullptr);
#endif
}

void run_tasks(Index count, int threads, Monitor& monitor, void (*run)(void*, int, Index),
               void* context) {
  if (threads <= 1 || count <= 1) {
    for (Index task = 0; task < count; ++task) run(context, 0, task);
    return;
  }
  // Each thread begins with the task of its own number, which keeps that data in its cache.
  std::atomic<Index> later_tasks{0};
  std::atomic<int> busy{0};
  std::exception_ptr failure;
  std::mutex failure_lock;
#pragma omp parallel num_threads(threads)
  {
    const int slot = omp_get_thread_num(), team = omp_get_num_threads();
    try {
      if (slot != 0) ++busy;
      for (Index task = slot; task < count; task = team + later_tasks++) run(context, slot, task);
      if (slot != 0) --busy;
      if (slot == 0) wait_for(busy, monitor);
    } catch (...) {
      const std::lock_guard<std::mutex> guard(failure_lock);
      if (!failure) failure = std::current_exception();
      later_tasks = count;
      monitor.cancel();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace fastot
