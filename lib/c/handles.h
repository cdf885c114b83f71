// What the C ABI's handles hold, and how its functions report.
#pragma once

#include "grpojit/grpojit_c.h"
#include "lib/base/fork_guard.h"
#include "lib/c/struct_size.h"
#include "lib/runtime/engine.h"

// NOLINTBEGIN(readability-identifier-naming): these are C's names.
struct grpojit_error {
  grpojit::Status status;
};

struct grpojit_settings : grpojit::SettingSet {};

struct grpojit_runtime : grpojit::Engine {
  using Engine::Engine;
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

inline const grpojit_settings& or_defaults(const grpojit_settings* settings) {
  return settings != nullptr ? *settings : made_once([] { return grpojit_settings(); });
}

inline std::optional<Autotune> to_autotune(int32_t value) {
  if (value == GRPOJIT_AUTOTUNE_DEFAULT) return std::nullopt;
  return static_cast<Autotune>(static_cast<uint32_t>(value) - 1);
}

}  // namespace grpojit::c
