// Source to bytes, for one kind of target.
#pragma once

#include <absl/status/statusor.h>

#include <string>
#include <string_view>
#include <vector>

#include "lib/jit/target.h"

namespace grpojit::jit {

struct Compiled {
  std::string binary;
  std::string assembly;  // Only if a listing was asked for.
  std::string log;       // With a listing, a GPU's registers and spills are here.
};

// Thread-safe. Only `identity` and `compile` need the compiler to be installed.
class Compiler {
 public:
  virtual ~Compiler() = default;

  // Everything but the source and the templates that decides the binary.
  virtual std::vector<std::string> flags(const Target& target) const = 0;

  // Tells this build of the compiler from every other.
  virtual absl::StatusOr<std::string> identity() const = 0;

  // A mistake in the source is InvalidArgument, with the compiler's message.
  virtual absl::StatusOr<Compiled> compile(const std::string& source, const Target& target,
                                           bool listing) const = 0;

  // Whether a loader, which may take no length, can safely be given these bytes.
  virtual bool is_loadable(std::string_view binary) const = 0;
};

}  // namespace grpojit::jit
