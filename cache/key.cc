#include "cache/key.h"

#include <llvm/ADT/StringExtras.h>
#include <llvm/Support/BLAKE3.h>

#include <algorithm>

namespace grpojit::cache {

Key digest(std::string_view bytes) {
  llvm::BLAKE3 hasher;
  hasher.update(llvm::StringRef(bytes));
  return hasher.final();
}

Key make_key(std::initializer_list<std::string_view> parts) {
  llvm::BLAKE3 hasher;
  for (const std::string_view part : parts) {
    hasher.update(std::to_string(part.size()) + ":");
    hasher.update(llvm::StringRef(part));
  }
  return hasher.final();
}

std::string to_hex(const Key& key) { return llvm::toHex(key, /*LowerCase=*/true); }

std::optional<Key> key_from_hex(std::string_view text) {
  Key key;
  std::string bytes;
  if (text.size() != 2 * key.size() || !llvm::tryGetFromHex(text, bytes)) return std::nullopt;
  std::ranges::copy(bytes, key.begin());
  return key;
}

}  // namespace grpojit::cache
