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

// Calls run(context, slot, task) for every task, handing them to at most `threads` threads as they
// become free. The first exception stops the rest and is thrown on.
void run_tasks(Index count, int threads, Monitor& monitor, void (*run)(void*, int, Index),
               void* context);

namespace {

template <class F>
void parallel_tasks(Index count, int threads, Monitor& monitor, F f) {
  run_tasks(
      count, threads, monitor,
      [](void* context, int slot, Index task) { (*static_cast<F*>(context))(slot, task); }, &f);
}

}  // namespace
}  // namespace fastot
