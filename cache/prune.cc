#include "cache/prune.h"

#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <thread>

#include "cache/files.h"

namespace grpojit::cache {
namespace {

// No living writer takes this long, even by the clock of another machine.
constexpr std::chrono::hours kAbandonedAfter(1);

template <typename Unwanted>
absl::StatusOr<Removed> remove_files(const std::vector<StoredFile>& files, Unwanted unwanted) {
  Removed removed;
  absl::Status status;
  for (const StoredFile& file : files) {
    if (!unwanted(file)) continue;
    if (unlink(file.path.c_str()) == 0) {
      ++removed.files;
      removed.bytes += file.bytes;
    } else if (errno != ENOENT) {
      status.Update(error_from_errno("remove", file.path));
    }
  }
  if (!status.ok()) return status;
  return removed;
}

}  // namespace

absl::StatusOr<Removed> prune(const Directory& directory, size_t limit) {
  const auto files = directory.files();
  if (!files.ok()) return files.status();
  size_t total = 0;
  for (const StoredFile& file : *files) total += file.temporary ? 0 : file.bytes;
  const auto now = std::chrono::system_clock::now();
  return remove_files(*files, [&](const StoredFile& file) {
    if (file.temporary) return now - file.used > kAbandonedAfter;
    if (total <= limit) return false;
    total -= file.bytes;
    return true;
  });
}

absl::StatusOr<Removed> clear(const Directory& directory) {
  const auto files = directory.files();
  if (!files.ok()) return files.status();
  return remove_files(*files, [](const StoredFile& /*file*/) { return true; });
}

// It has no lock, which a fork could leave held.
struct BackgroundPruner::State {
  State(Directory pruned, size_t most) : directory(std::move(pruned)), limit(most) {}

  void serve() noexcept {
    for (int seen = requests; seen > 0; seen = requests -= seen) {
      try {
        prune(directory, limit).IgnoreError();
      } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): a later pass will do.
      }
    }
  }

  const Directory directory;
  const size_t limit;
  std::atomic<size_t> written = 0;
  std::atomic<int> requests = 0;
};

BackgroundPruner::BackgroundPruner(Directory directory, size_t limit)
    : state_(std::make_shared<State>(std::move(directory), limit)) {}

BackgroundPruner::~BackgroundPruner() {
  constexpr int kMostMilliseconds = 2000;
  for (int i = 0; i < kMostMilliseconds && state_->requests > 0; ++i)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

void BackgroundPruner::note_written(size_t bytes) {
  // A pass lists the whole directory, so it follows the first write and then each sixteenth of
  // the limit.
  const size_t step = state_->limit / 16 + 1;
  const size_t before = state_->written.fetch_add(bytes);
  if (before > 0 && before / step == (before + bytes) / step) return;
  if (state_->requests++ > 0) return;
  try {
    std::thread([state = state_] { state->serve(); }).detach();
  } catch (const std::system_error&) {
    state_->requests = 0;
  }
}

}  // namespace grpojit::cache
