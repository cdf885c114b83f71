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
  // Defines `spec::<name>` as the objective's type.
  void objective(std::string_view name, const ObjectiveForm& form);

  template <typename... Args>
  void kernels(const Kernel<Args>&... listed) {
    result_.source.kernels.resize(sizeof...(listed));
    ((result_.source.kernels.at(listed.index) = listed.name), ...);
  }

  Specialisation finish(int shared_bytes = 0) &&;

 private:
  void declare(const std::string& declaration);
  void append_outside_spec(const std::string& text);
  void describe(std::string_view name, std::string_view value);

  Specialisation result_;
  bool inside_spec_ = false;
};

}  // namespace grpojit::kernels
