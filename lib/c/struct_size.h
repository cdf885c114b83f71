// Lets the C structs grow. A caller's struct may be from an earlier release or from a later one.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>

#include "grpojit/grpojit_c.h"
#include "lib/base/errors.h"

namespace grpojit::c {

// The size that a struct had when it was first released. When one first grows, it is listed here.
template <typename Struct>
inline constexpr size_t kFirstSize = sizeof(Struct);
template <>
inline constexpr size_t kFirstSize<grpojit_plan_info> =
    offsetof(grpojit_plan_info, workspace_limit);
template <>
inline constexpr size_t kFirstSize<grpojit_args> =
    offsetof(grpojit_args, all_reduce_context) + sizeof(void*);

// A later struct is taken as long as it leaves the fields that this release lacks at zero.
template <typename Struct>
absl::Status check_size(const char* name, const Struct* given) {
  constexpr size_t kLargest = size_t{1} << 16;
  if (given == nullptr) return invalid(name, " is NULL");
  const size_t size = given->struct_size;
  if (size < kFirstSize<Struct> || size > kLargest)
    return invalid(name, "->struct_size is ", size, "; wanted its sizeof, ", sizeof(Struct));
  const auto* bytes = reinterpret_cast<const char*>(given);
  if (std::any_of(bytes + std::min(size, sizeof(Struct)), bytes + size,
                  [](char byte) { return byte != 0; }))
    return invalid(name, " sets a field that this release of the library does not have");
  return absl::OkStatus();
}

// Reads the caller's struct into `own`. The fields that the caller's lacks are zero.
template <typename Struct>
absl::Status read_struct(const char* name, const Struct* given, Struct& own) {
  GRPOJIT_RETURN_IF_ERROR(check_size(name, given));
  const size_t shared = std::min(given->struct_size, sizeof(Struct));
  std::memcpy(&own, given, shared);
  std::memset(reinterpret_cast<char*>(&own) + shared, 0, sizeof(Struct) - shared);
  return absl::OkStatus();
}

// Writes the fields that the caller's struct has.
template <typename Struct>
absl::Status write_struct(const char* name, Struct* given, Struct own) {
  GRPOJIT_RETURN_IF_ERROR(check_size(name, given));
  own.struct_size = given->struct_size;
  std::memcpy(given, &own, std::min(own.struct_size, sizeof(Struct)));
  return absl::OkStatus();
}

}  // namespace grpojit::c
