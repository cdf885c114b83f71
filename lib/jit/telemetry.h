// A runtime's counters and log.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <string_view>
#include <utility>

#include "grpojit/runtime.h"

namespace grpojit {

// What a warm call counts, with no lock. Plans share it, and may outlive their runtime.
struct CallCounters {
  void count(Route route) {
    by_route[static_cast<size_t>(route)].fetch_add(1, std::memory_order_relaxed);
  }

  std::array<std::atomic<int64_t>, Counters{}.calls_by_route.size()> by_route{};
  std::atomic<int64_t> memory_hits = 0;
};

// Thread-safe.
class Telemetry {
 public:
  explicit Telemetry(LogCallback callback) : callback_(std::move(callback)) {}

  void log(LogLevel level, std::string_view message) {
    if (!callback_) return;
    const std::lock_guard one_at_a_time(log_mutex_);
    callback_(level, message);
  }

  template <typename Update>
  void count(Update update) {
    const std::lock_guard lock(counters_mutex_);
    update(counters_);
  }

  Counters counters() const {
    const std::lock_guard lock(counters_mutex_);
    Counters counters = counters_;
    counters.memory_hits = calls_->memory_hits;
    for (size_t i = 0; i < calls_->by_route.size(); ++i)
      counters.calls_by_route[i] = calls_->by_route[i];
    return counters;
  }

  const std::shared_ptr<CallCounters>& calls() const { return calls_; }

 private:
  LogCallback callback_;
  std::mutex log_mutex_;
  mutable std::mutex counters_mutex_;
  Counters counters_;
  std::shared_ptr<CallCounters> calls_ = std::make_shared<CallCounters>();
};

}  // namespace grpojit
