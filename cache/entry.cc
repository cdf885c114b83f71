#include "cache/entry.h"

#include "cache/wire.h"

namespace grpojit::cache {
namespace {

constexpr std::string_view kMagic = "GRPOJITE";
constexpr uint32_t kEntryVersion = 1;
constexpr uint32_t kPinnedFlag = 1;

}  // namespace

std::string encode_entry(const Entry& entry) {
  WireWriter writer(kMagic, kEntryVersion);
  writer.put_number(entry.pinned ? kPinnedFlag : 0);
  writer.put_key(entry.key);
  writer.put_bytes(std::string_view(entry.label).substr(0, kMaxTextBytes));
  writer.put_bytes(std::string_view(entry.producer).substr(0, kMaxTextBytes));
  writer.put_bytes(entry.payload);
  return std::move(writer).seal();
}

absl::StatusOr<Entry> decode_entry(std::string_view bytes) {
  if (bytes.size() > kMaxEntryBytes) return absl::DataLossError("it is larger than 64 MiB");
  absl::StatusOr<WireReader> reader = WireReader::open(bytes, kMagic, kEntryVersion);
  if (!reader.ok()) return reader.status();
  Entry entry;
  const uint32_t flags = reader->take_number();
  entry.pinned = flags == kPinnedFlag;
  entry.key = reader->take_key();
  entry.label = reader->take_bytes();
  entry.producer = reader->take_bytes();
  entry.payload = reader->take_bytes();
  if (!reader->finished() || flags > kPinnedFlag || entry.label.size() > kMaxTextBytes ||
      entry.producer.size() > kMaxTextBytes) {
    return absl::DataLossError("its fields are malformed");
  }
  return entry;
}

}  // namespace grpojit::cache
