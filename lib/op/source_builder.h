#pragma once

#include <string>
#include <string_view>

#include "lib/op/family.h"

namespace grpojit::op {

// Generated source is only constants in the namespace `spec`, and includes of the templates that
// read them.
class SourceBuilder {
 public:
  SourceBuilder(Family family, const Problem& problem, const Target& target, const Config& config);

  const Target& target;
  const Config& config;
  // The problem, as its operation has it.
  template <typename Constants>
  const Constants& problem() const {
    return *std::any_cast<Constants>(&problem_.constants);
  }

  // Only if the config gives no `threads`.
  void launch_bounds(int threads, int blocks);
  void constant(std::string_view name, int value);
  void flag(std::string_view name, bool value);
  void dtype(std::string_view name, DType value);
  void alias(std::string_view name, std::string_view type);
  void include(std::string_view path);
  // Code that is no constant and no include.
  void append_outside_spec(const std::string& text);
  // Adds to the label that logs and the cache show.
  void describe(std::string_view name, std::string_view value);
  void mark_user_code() { result_.source.has_user_code = true; }
  void mark_tensor_cores() { result_.source.uses_tensor_cores = true; }
  void shared_bytes(int bytes) { result_.source.shared_bytes = bytes; }

  Specialisation finish() &&;

 private:
  void declare(const std::string& declaration);

  const Problem& problem_;
  Specialisation result_;
  bool inside_spec_ = false;
};

}  // namespace grpojit::op
