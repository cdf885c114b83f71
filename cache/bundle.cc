#include "cache/bundle.h"

#include <absl/strings/str_cat.h>

#include "cache/wire.h"

namespace grpojit::cache {
namespace {

constexpr uint32_t kBundleVersion = 1;

}  // namespace

absl::StatusOr<std::string> encode_bundle(std::span<const Entry> entries) {
  WireWriter writer(kBundleMagic, kBundleVersion);
  writer.put_number(entries.size());
  for (const Entry& entry : entries) writer.put_bytes(encode_entry(entry));
  std::string bytes = std::move(writer).seal();
  if (entries.size() <= kMaxBundleEntries && bytes.size() <= kMaxBundleBytes) return bytes;
  return absl::ResourceExhaustedError(
      absl::StrCat("a bundle holds at most ", kMaxBundleEntries, " entries and 2 GiB"));
}

absl::StatusOr<std::vector<Entry>> decode_bundle(std::string_view bytes) {
  absl::StatusOr<WireReader> reader = WireReader::open(bytes, kBundleMagic, kBundleVersion);
  if (!reader.ok()) return reader.status();
  const uint32_t count = reader->take_number();
  if (count > kMaxBundleEntries) {
    return absl::DataLossError(
        absl::StrCat("it claims ", count, " entries, and the limit is ", kMaxBundleEntries));
  }
  std::vector<Entry> entries;
  while (entries.size() < count) {
    absl::StatusOr<Entry> entry = decode_entry(reader->take_bytes());
    if (!entry.ok()) {
      return absl::Status(entry.status().code(),
                          absl::StrCat("entry ", entries.size() + 1,
                                       " cannot be used: ", entry.status().message()));
    }
    entries.push_back(*std::move(entry));
  }
  if (!reader->finished()) return absl::DataLossError("its fields are malformed");
  return entries;
}

}  // namespace grpojit::cache
