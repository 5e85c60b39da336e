#include "runtime/monitor.hpp"

#include <utility>

namespace fastot {

// Each check takes Python's lock, so a short call makes none.
constexpr std::chrono::milliseconds kCheckInterval{50};

Monitor::Monitor(std::function<bool(Index)> check)
    : check_(std::move(check)),
      caller_(std::this_thread::get_id()),
      last_check_(std::chrono::steady_clock::now()) {}

void Monitor::advance(Index done) { progress_.fetch_add(done, std::memory_order_relaxed); }

void Monitor::cancel() { cancelled_ = true; }

bool Monitor::on_calling_thread() const { return std::this_thread::get_id() == caller_; }

void Monitor::poll() {
  if (!cancelled_ && on_calling_thread() &&
      std::chrono::steady_clock::now() - last_check_ > kCheckInterval) {
    if (!check_(progress_)) cancel();
    last_check_ = std::chrono::steady_clock::now();
  }
  if (cancelled_) throw Cancelled{};
}

}  // namespace fastot
