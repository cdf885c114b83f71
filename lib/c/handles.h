// What the C ABI's handles hold, and how its functions report.
#pragma once

#include <algorithm>
#include <cstring>

#include "grpojit/grpojit.h"
#include "grpojit/grpojit_c.h"
#include "lib/base/errors.h"
#include "lib/base/fork_guard.h"

// NOLINTBEGIN(readability-identifier-naming): these are C's names.
struct grpojit_error {
  grpojit::Status status;
};

struct grpojit_settings {
  grpojit::Objective objective;
  grpojit::LogitTransform transform;
  grpojit::GroupAdvantagesArgs advantages;  // With no tensors.
};

struct grpojit_runtime {
  grpojit::Runtime runtime;
};
// NOLINTEND(readability-identifier-naming)

namespace grpojit::c {

grpojit_error* to_error(Status status) noexcept;

// `body` returns an absl::Status.
template <typename Body>
grpojit_error* guarded(Body body) noexcept {
  return to_error(at_boundary([&] { return to_public(body()); }));
}

inline absl::Status require(std::initializer_list<std::pair<const char*, const void*>> pointers) {
  for (const auto& [name, pointer] : pointers) {
    if (pointer == nullptr) return invalid(name, " is NULL");
  }
  return absl::OkStatus();
}

// A struct from a later release is taken, as long as it leaves the fields that it adds at zero.
// When a struct grows, this must also take its earlier sizes.
template <typename Struct>
absl::Status check_size(const char* name, const Struct* given) {
  constexpr size_t kLargest = size_t{1} << 16;
  if (given == nullptr) return invalid(name, " is NULL");
  if (given->struct_size < sizeof(Struct) || given->struct_size > kLargest)
    return invalid(name, "->struct_size is ", given->struct_size, "; wanted its sizeof, ",
                   sizeof(Struct));
  const auto* bytes = reinterpret_cast<const char*>(given);
  if (std::any_of(bytes + sizeof(Struct), bytes + given->struct_size,
                  [](char byte) { return byte != 0; }))
    return invalid(name, " sets a field that this release of the library does not have");
  return absl::OkStatus();
}

template <typename Struct>
absl::Status fill(const char* name, Struct* given, Struct value) {
  GRPOJIT_RETURN_IF_ERROR(check_size(name, given));
  value.struct_size = given->struct_size;
  *given = value;
  return absl::OkStatus();
}

inline const grpojit_settings& or_defaults(const grpojit_settings* settings) {
  return settings != nullptr ? *settings : made_once([] { return grpojit_settings(); });
}

inline std::optional<Autotune> to_autotune(int32_t value) {
  if (value == GRPOJIT_AUTOTUNE_DEFAULT) return std::nullopt;
  return static_cast<Autotune>(static_cast<uint32_t>(value) - 1);
}

}  // namespace grpojit::c
