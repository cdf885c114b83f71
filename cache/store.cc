#include "cache/store.h"

namespace grpojit::cache {

Store::Store(StoreOptions options) : options_(std::move(options)) {
  for (const std::string& path : options_.read_only_directories) read_only_.emplace_back(path);
  if (options_.directory.empty()) return;
  writable_.emplace(options_.directory);
  pruner_.emplace(writable_->directory, options_.size_limit);
}

void Store::warn(const std::string& message) const {
  if (options_.warn) options_.warn(message);
}

absl::Status Store::check_trust(Place& place) {
  if (options_.trust_shared) return absl::OkStatus();
  absl::Status status = place.directory.check_private();
  if (!status.ok() && !place.warned_of_sharing.exchange(true)) {
    warn(std::string(status.message()) +
         ", so it is not used as a cache; set GRPOJIT_CACHE_TRUST_SHARED=1 if you trust them");
  }
  return status;
}

std::optional<Entry> Store::find_in(Place& place, const Key& key, Usable usable) {
  if (!check_trust(place).ok()) return std::nullopt;
  absl::StatusOr<Entry> entry = place.directory.read(key);
  if (entry.ok() && usable(*entry)) return *std::move(entry);
  if (absl::IsDataLoss(entry.status())) warn(std::string(entry.status().message()));
  return std::nullopt;
}

std::optional<Entry> Store::find(const Key& key, Usable usable) {
  for (Place& place : read_only_) {
    if (std::optional<Entry> entry = find_in(place, key, usable)) return entry;
  }
  return find_in_writable(key, usable);
}

std::optional<Entry> Store::find_in_writable(const Key& key, Usable usable) {
  if (!writable_) return std::nullopt;
  std::optional<Entry> entry = find_in(*writable_, key, usable);
  if (entry) writable_->directory.mark_used(key);
  return entry;
}

absl::Status Store::put(const Entry& entry) {
  if (!writable_) return absl::OkStatus();
  absl::Status status = check_trust(*writable_);
  if (!status.ok()) return status;
  status = writable_->directory.write(entry);
  if (status.ok()) {
    pruner_->note_written(entry.payload.size() + entry.label.size());
  } else if (!warned_of_writing_.exchange(true)) {
    warn(std::string(status.message()) + "; what is compiled is kept in memory only");
  }
  return status;
}

}  // namespace grpojit::cache
