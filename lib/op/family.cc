#include "lib/op/family.h"

#include "lib/op/source_builder.h"

namespace grpojit::op {

absl::Status check_config(Family family, const Problem& problem, const Target& target,
                          const Config& config) {
  std::string choices;
  for (const Config& legal : family->configs(problem, target)) {
    if (legal == config) return absl::OkStatus();
    choices += concat("\n  ", legal.text());
  }
  return invalid(family->name, " has no config ", config.text(), " for ", problem.text,
                 "; it has:", choices);
}

Specialisation specialise(Family family, const Problem& problem, const Target& target,
                          const Config& config) {
  SourceBuilder source(family, problem, target, config);
  if (family->define != nullptr) family->define(source);
  for (const char* header : family->headers) {
    if (header != nullptr) source.include(header);
  }
  return std::move(source).finish();
}

}  // namespace grpojit::op
