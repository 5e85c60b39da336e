// The only door to OpenMP.
#pragma once

#include "runtime/monitor.hpp"

namespace fastot {

// OpenMP's limit for this thread, and no more than the container's CPU quota.
int available_threads();

// How many threads pay for their start on this many cheap operations.
int threads_for(double work);

// Lets a forked child use threads again.
void prepare_for_forks();

using Task = void (*)(void* context, int slot, Index task);

// Calls run(context, slot, task) for every task, handing them to at most `threads` threads as they
// become free. The first exception stops the rest and is thrown on.
void run_tasks(Index count, int threads, Monitor& monitor, Task run, void* context);

// Calls run(context) with threads at hand for all of its tasks, so that they start only once.
void run_with_threads(int threads, Monitor& monitor, void (*run)(void*), void* context);

namespace {

template <class F>
void with_threads(int threads, Monitor& monitor, F f) {
  run_with_threads(threads, monitor, [](void* context) { (*static_cast<F*>(context))(); }, &f);
}

template <class F>
void parallel_tasks(Index count, int threads, Monitor& monitor, F f) {
  run_tasks(
      count, threads, monitor,
      [](void* context, int slot, Index task) { (*static_cast<F*>(context))(slot, task); }, &f);
}

}  // namespace
}  // namespace fastot
