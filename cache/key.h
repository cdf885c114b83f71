#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>

namespace grpojit::cache {

// A BLAKE3 digest.
using Key = std::array<uint8_t, 32>;

Key digest(std::string_view bytes);

// Parts are hashed with their lengths, so no two lists of them share a key.
Key make_key(std::initializer_list<std::string_view> parts);

std::string to_hex(const Key& key);
std::optional<Key> key_from_hex(std::string_view text);

}  // namespace grpojit::cache
