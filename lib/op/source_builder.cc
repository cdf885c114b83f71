#include "lib/op/source_builder.h"

#include "lib/schema/names.h"

namespace grpojit::op {

SourceBuilder::SourceBuilder(Family family, const Problem& problem, const Target& target,
                             const Config& config)
    : target(target), config(config), problem_(problem) {
  result_.source.label = family->name;
  result_.source.kernels.assign(family->kernels.begin(), family->kernels.end());
  include("device/portability.h");
  if (config.threads != 0) launch_bounds(config.threads, config.blocks);
}

void SourceBuilder::launch_bounds(int threads, int blocks) {
  result_.threads = threads;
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

Specialisation SourceBuilder::finish() && {
  append_outside_spec("");
  return std::move(result_);
}

}  // namespace grpojit::op
