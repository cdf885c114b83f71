// A directory of entries, one file each. Any number of processes may use it at once.
#pragma once

#include <absl/status/statusor.h>

#include <chrono>
#include <string>
#include <vector>

#include "cache/entry.h"

namespace grpojit::cache {

// A file that the cache wrote, as its name shows.
struct StoredFile {
  std::string path;
  Key key{};
  bool temporary = false;  // Its writer has not finished, or has died.
  size_t bytes = 0;
  std::chrono::system_clock::time_point used;
};

class Directory {
 public:
  explicit Directory(std::string path) : path_(std::move(path)) {}

  const std::string& path() const { return path_; }
  std::string path_of(const Key& key) const;

  // Fails if a user other than this one or root could write here: entries are executable code.
  absl::Status check_private() const;

  // NotFound if there is no such entry, and another error if it is damaged.
  absl::StatusOr<Entry> read(const Key& key) const;
  // Makes the directory if need be.
  absl::Status write(const Entry& entry) const;
  void mark_used(const Key& key) const;

  // The least recently used first. A directory that does not exist has none.
  absl::StatusOr<std::vector<StoredFile>> files() const;

 private:
  std::string path_;
};

}  // namespace grpojit::cache
