#include "cache/store.h"

namespace grpojit::cache {

Store::Store(StoreOptions options) : options_(std::move(options)) {
  if (!options_.directory.empty()) writable_.emplace(options_.directory);
}

void Store::warn(const std::string& message) const {
  if (options_.warn) options_.warn(message);
}

bool Store::may_use(const Directory& directory) {
  if (options_.trust_shared) return true;
  const absl::Status status = directory.check_private();
  if (!status.ok() && !warned_of_sharing_.exchange(true)) {
    warn(std::string(status.message()) +
         ", so it is not used as a cache; set GRPOJIT_CACHE_TRUST_SHARED=1 if you trust them");
  }
  return status.ok();
}

std::optional<Entry> Store::find(const Key& key, absl::FunctionRef<bool(const Entry&)> usable) {
  if (!writable_ || !may_use(*writable_)) return std::nullopt;
  absl::StatusOr<Entry> entry = writable_->read(key);
  if (entry.ok() && usable(*entry)) return *std::move(entry);
  if (absl::IsDataLoss(entry.status())) warn(std::string(entry.status().message()));
  return std::nullopt;
}

void Store::put(const Entry& entry) {
  if (!writable_ || !may_use(*writable_)) return;
  const absl::Status status = writable_->write(entry);
  if (!status.ok() && !warned_of_writing_.exchange(true)) {
    warn(std::string(status.message()) + "; what is compiled is kept in memory only");
  }
}

}  // namespace grpojit::cache
