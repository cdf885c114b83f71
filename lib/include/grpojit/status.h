// How calls report failure. The library never throws, aborts or prints unasked.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "grpojit/export.h"

namespace grpojit {

enum class StatusCode : int32_t {
  kOk = 0,
  kInvalidArgument = 1,    // A tensor, setting or user's surrogate is wrong.
  kResourceExhausted = 2,  // The workspace, or its limit, is too small.
  kUnavailable = 3,        // A device, library or kernel that the call needs is missing.
  kInternal = 4,           // The driver, a compiler or the library itself failed.
};

class [[nodiscard]] Status {
 public:
  Status() = default;
  Status(StatusCode code, std::string message) : code_(code), message_(std::move(message)) {}

  bool ok() const { return code_ == StatusCode::kOk; }
  StatusCode code() const { return code_; }
  const std::string& message() const { return message_; }

 private:
  StatusCode code_ = StatusCode::kOk;
  std::string message_;
};

// A value, or the reason that there is none. Check `ok()` before taking the value.
template <typename T>
class [[nodiscard]] Result {
 public:
  Result(T value) : value_(std::move(value)) {}
  Result(Status error) : status_(std::move(error)) {}

  bool ok() const { return value_.has_value(); }
  const Status& status() const { return status_; }

  T& operator*() & { return *value_; }
  const T& operator*() const& { return *value_; }
  T&& operator*() && { return *std::move(value_); }
  T* operator->() { return &*value_; }
  const T* operator->() const { return &*value_; }

 private:
  Status status_;
  std::optional<T> value_;
};

// No call waits for the device, so a fault in device data (a token id out of range, offsets that
// do not rise) is written to the call's `status` tensor. This explains that word; 0 is success.
GRPOJIT_API Status decode_status_word(int64_t word);

}  // namespace grpojit
