// The framing that the cache's files share: a magic, a version, fields, then a checksum of it all.
#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <string>
#include <string_view>

#include "cache/key.h"

namespace grpojit::cache {

class WireWriter {
 public:
  WireWriter(std::string_view magic, uint32_t version);

  void put_number(uint32_t value);
  void put_key(const Key& key);
  void put_bytes(std::string_view bytes);
  std::string seal() &&;

 private:
  std::string bytes_;
};

// A read past the end gives zeros, and `finished()` is false from then on.
class WireReader {
 public:
  static absl::StatusOr<WireReader> open(std::string_view bytes, std::string_view magic,
                                         uint32_t version);

  uint32_t take_number();
  Key take_key();
  std::string_view take_bytes();
  bool finished() const { return !overran_ && rest_.empty(); }

 private:
  explicit WireReader(std::string_view rest) : rest_(rest) {}
  std::string_view take(size_t count);

  std::string_view rest_;
  bool overran_ = false;
};

}  // namespace grpojit::cache
