// Keys to bytes, on disk. Trouble with the disk is only ever a miss and a warning.
#pragma once

#include <absl/functional/function_ref.h>

#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "cache/prune.h"

namespace grpojit::cache {

inline constexpr size_t kDefaultSizeLimit = size_t{1} << 30;

struct StoreOptions {
  std::string directory;  // Empty to store nothing.
  std::vector<std::string> read_only_directories;
  size_t size_limit = kDefaultSizeLimit;
  bool trust_shared = false;
  std::function<void(const std::string&)> warn;
};

// Thread-safe.
class Store {
 public:
  using Usable = absl::FunctionRef<bool(const Entry&)>;

  explicit Store(StoreOptions options);

  // The first that is usable: of the read-only directories in order, then of the writable one.
  std::optional<Entry> find(const Key& key, Usable usable);
  std::optional<Entry> find_in_writable(const Key& key, Usable usable);
  // With no writable directory this succeeds and does nothing.
  absl::Status put(const Entry& entry);
  // The bytes of entries that pruning leaves. With no writable directory there is no limit.
  size_t size_limit() const { return writable_ ? options_.size_limit : SIZE_MAX; }

 private:
  struct Place {
    explicit Place(std::string path) : directory(std::move(path)) {}
    Directory directory;
    std::atomic<bool> warned_of_sharing = false;
  };

  absl::Status check_trust(Place& place);
  std::optional<Entry> find_in(Place& place, const Key& key, Usable usable);
  void warn(const std::string& message) const;

  StoreOptions options_;
  std::deque<Place> read_only_;
  std::optional<Place> writable_;
  std::optional<BackgroundPruner> pruner_;
  std::atomic<bool> warned_of_writing_ = false;
};

}  // namespace grpojit::cache
