// Many entries in one file, to carry a cache between machines. docs/cache-format.md describes it.
#pragma once

#include <span>
#include <vector>

#include "cache/entry.h"

namespace grpojit::cache {

inline constexpr std::string_view kBundleMagic = "GRPOJITB";
inline constexpr size_t kMaxBundleBytes = size_t{2} << 30;
inline constexpr size_t kMaxBundleEntries = 100000;

absl::StatusOr<std::string> encode_bundle(std::span<const Entry> entries);
// Gives every entry, or none.
absl::StatusOr<std::vector<Entry>> decode_bundle(std::string_view bytes);

}  // namespace grpojit::cache
