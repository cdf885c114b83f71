// One stored value and its bytes on disk. docs/cache-format.md describes them.
#pragma once

#include <absl/status/statusor.h>

#include <cstddef>
#include <string>
#include <string_view>

#include "cache/key.h"

namespace grpojit::cache {

inline constexpr size_t kMaxEntryBytes = size_t{64} << 20;
inline constexpr size_t kMaxTextBytes = 4096;

struct Entry {
  Key key{};
  std::string label;     // For people.
  std::string producer;  // The build of the tool that made the payload.
  bool pinned = false;   // Made ahead of time, so good whatever the producer.
  std::string payload;

  bool operator==(const Entry&) const = default;
};

std::string encode_entry(const Entry& entry);

// Fails unless every byte is accounted for and the checksum holds.
absl::StatusOr<Entry> decode_entry(std::string_view bytes);

}  // namespace grpojit::cache
