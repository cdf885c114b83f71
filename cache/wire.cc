#include "cache/wire.h"

#include <absl/strings/str_cat.h>
#include <llvm/Support/Endian.h>

#include <algorithm>

namespace grpojit::cache {

WireWriter::WireWriter(std::string_view magic, uint32_t version) : bytes_(magic) {
  put_number(version);
}

void WireWriter::put_number(uint32_t value) {
  bytes_.append(sizeof(value), 0);
  llvm::support::endian::write32le(&bytes_[bytes_.size() - sizeof(value)], value);
}

void WireWriter::put_key(const Key& key) { bytes_.append(key.begin(), key.end()); }

void WireWriter::put_bytes(std::string_view bytes) {
  put_number(static_cast<uint32_t>(bytes.size()));
  bytes_.append(bytes);
}

std::string WireWriter::seal() && {
  put_key(digest(bytes_));
  return std::move(bytes_);
}

absl::StatusOr<WireReader> WireReader::open(std::string_view bytes, std::string_view magic,
                                            uint32_t version) {
  if (!bytes.starts_with(magic)) {
    return absl::DataLossError("it does not start with " + std::string(magic));
  }
  if (bytes.size() < magic.size() + sizeof(version) + sizeof(Key)) {
    return absl::DataLossError("it is cut short");
  }
  const std::string_view body = bytes.substr(0, bytes.size() - sizeof(Key));
  if (WireReader(bytes.substr(body.size())).take_key() != digest(body)) {
    return absl::DataLossError("its checksum does not match");
  }
  WireReader reader(body.substr(magic.size()));
  if (const uint32_t found = reader.take_number(); found != version) {
    return absl::UnimplementedError(
        absl::StrCat("it has format version ", found, ", and this release reads ", version));
  }
  return reader;
}

std::string_view WireReader::take(size_t count) {
  overran_ = overran_ || count > rest_.size();
  if (overran_) return {};
  const std::string_view taken = rest_.substr(0, count);
  rest_.remove_prefix(count);
  return taken;
}

uint32_t WireReader::take_number() {
  const std::string_view bytes = take(sizeof(uint32_t));
  return overran_ ? 0 : llvm::support::endian::read32le(bytes.data());
}

Key WireReader::take_key() {
  Key key{};
  std::ranges::copy(take(key.size()), key.begin());
  return key;
}

std::string_view WireReader::take_bytes() { return take(take_number()); }

}  // namespace grpojit::cache
