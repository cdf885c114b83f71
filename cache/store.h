// Keys to bytes, on disk. Trouble with the disk is only ever a miss and a warning.
#pragma once

#include <absl/functional/function_ref.h>

#include <atomic>
#include <functional>
#include <optional>
#include <string>

#include "cache/directory.h"

namespace grpojit::cache {

struct StoreOptions {
  std::string directory;  // Empty to store nothing.
  bool trust_shared = false;
  std::function<void(const std::string&)> warn;
};

// Thread-safe.
class Store {
 public:
  explicit Store(StoreOptions options);

  std::optional<Entry> find(const Key& key, absl::FunctionRef<bool(const Entry&)> usable);
  void put(const Entry& entry);

 private:
  bool may_use(const Directory& directory);
  void warn(const std::string& message) const;

  StoreOptions options_;
  std::optional<Directory> writable_;
  std::atomic<bool> warned_of_sharing_ = false;
  std::atomic<bool> warned_of_writing_ = false;
};

}  // namespace grpojit::cache
