// Keeps a directory within a size. Only files that the cache wrote are ever removed.
#pragma once

#include <memory>

#include "cache/directory.h"

namespace grpojit::cache {

struct Removed {
  int64_t files = 0;
  size_t bytes = 0;
};

// Removes what dead writers left, then the least recently used entries until the rest fit.
absl::StatusOr<Removed> prune(const Directory& directory, size_t limit);
absl::StatusOr<Removed> clear(const Directory& directory);

// Prunes on a thread of its own, as entries are written. Thread-safe.
class BackgroundPruner {
 public:
  BackgroundPruner(Directory directory, size_t limit);
  // Gives a pass under way a moment to finish, but does not wait for a disk that hangs.
  ~BackgroundPruner();
  BackgroundPruner(const BackgroundPruner&) = delete;
  BackgroundPruner& operator=(const BackgroundPruner&) = delete;

  void note_written(size_t bytes);

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace grpojit::cache
