// A runtime's counters and log.
#pragma once

#include <mutex>
#include <string_view>
#include <utility>

#include "grpojit/runtime.h"

namespace grpojit {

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
    return counters_;
  }

 private:
  LogCallback callback_;
  std::mutex log_mutex_;
  mutable std::mutex counters_mutex_;
  Counters counters_;
};

}  // namespace grpojit
