#pragma once

#include <mutex>
#include <set>

#include "lib/jit/telemetry.h"
#include "lib/op/call.h"

namespace grpojit {

// Adds the problems that a runtime meets to a manifest file, and keeps what the file had. Trouble
// with the file is only a warning. Thread-safe.
class ManifestRecorder {
 public:
  // With an empty path it does nothing.
  ManifestRecorder(std::string path, Telemetry& telemetry)
      : path_(std::move(path)), telemetry_(telemetry) {}

  void record(const op::Call& call, const Target& target);

 private:
  absl::Status merge_into_file() const;

  std::string path_;
  Telemetry& telemetry_;
  static inline std::mutex mutex;  // A file's lock does not keep one process's runtimes apart.
  std::set<std::string> archs_;
  std::set<std::string> entries_;  // As JSON.
  bool warned_ = false;
};

}  // namespace grpojit
