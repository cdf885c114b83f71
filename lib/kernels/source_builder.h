#pragma once

#include <string>
#include <string_view>

#include "lib/kernels/kernel_set.h"

namespace grpojit::kernels {

// Generated source is only constants in the namespace `spec`, and includes of the templates that
// read them.
class SourceBuilder {
 public:
  SourceBuilder(Family family, int threads, int blocks);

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

  Specialisation finish(int shared_bytes = 0) &&;

 private:
  void declare(const std::string& declaration);

  Specialisation result_;
  bool inside_spec_ = false;
};

}  // namespace grpojit::kernels
