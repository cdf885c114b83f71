#include "lib/kernels/source_builder.h"

namespace grpojit::kernels {

SourceBuilder::SourceBuilder(Family family, int threads, int blocks) {
  result_.source.label = name_of(family);
  result_.threads = threads;
  for (const KernelName& kernel : kKernelNames) {
    if (kernel.family == family) result_.source.kernels.push_back(kernel.name.data());
  }
  include("common/portability.h");
  if (threads == 0) return;
  constant("kThreads", threads);
  constant("kMinBlocks", blocks);
}

void SourceBuilder::declare(const std::string& declaration) {
  if (!inside_spec_) result_.source.text += "namespace grpojit::kernel::spec {\n";
  inside_spec_ = true;
  result_.source.text += declaration + ";\n";
}

void SourceBuilder::append_outside_spec(const std::string& text) {
  if (inside_spec_) result_.source.text += "}\n";
  inside_spec_ = false;
  result_.source.text += text;
}

void SourceBuilder::describe(std::string_view name, std::string_view value) {
  result_.source.label +=
      concat(" ", name.substr(name[0] == 'k' ? 1 : 0), value.empty() ? "" : "=", value);
}

void SourceBuilder::constant(std::string_view name, int value) {
  declare(concat("inline constexpr int ", name, " = ", value));
  describe(name, concat(value));
}

void SourceBuilder::flag(std::string_view name, bool value) {
  declare(concat("inline constexpr bool ", name, " = ", value ? "true" : "false"));
  if (value) describe(name, "");
}

void SourceBuilder::dtype(std::string_view name, DType value) {
  static constexpr std::string_view kTypes[] = {"float", "BFloat16", "Float16"};
  alias(name, kTypes[static_cast<size_t>(value)]);
  describe(name, name_of(value));
}

void SourceBuilder::alias(std::string_view name, std::string_view type) {
  declare(concat("using ", name, " = ", type));
}

void SourceBuilder::include(std::string_view path) {
  append_outside_spec(concat("#include \"templates/", path, "\"\n"));
}

Specialisation SourceBuilder::finish(int shared_bytes) && {
  append_outside_spec("");
  result_.source.shared_bytes = shared_bytes;
  return std::move(result_);
}

}  // namespace grpojit::kernels
