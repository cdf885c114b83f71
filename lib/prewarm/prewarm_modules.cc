#include "lib/prewarm/prewarm_modules.h"

#include <set>

#include "grpojit/runtime.h"
#include "lib/devices/devices.h"
#include "lib/op/scratch.h"
#include "lib/prewarm/manifest.h"
#include "lib/registry/operations.h"

namespace grpojit {
namespace {

absl::StatusOr<std::vector<Target>> targets_of(const Manifest& manifest) {
  std::vector<Target> targets;
  for (const std::string& arch : manifest.archs) {
    GRPOJIT_ASSIGN_OR_RETURN(targets.emplace_back(), parse_target(arch));
  }
  for (int i = 0; manifest.archs.empty() && i < cuda_device_count(); ++i) {
    if (const auto device = open_device(Device::cuda(i)); device.ok())
      targets.push_back((*device)->info().target);
  }
  if (targets.empty()) targets.push_back(host_target());
  return targets;
}

class ModuleList {
 public:
  void add(op::Family family, const op::Problem& problem, const Target& target) {
    const std::vector<op::Config> configs = family->configs(problem, target);
    for (const op::Config& config : configs) {
      jit::ModuleSource source = specialise(family, problem, target, config).source;
      if (!seen_.emplace(target.name, source.text).second) continue;
      (config == configs.front() ? guesses_ : others_).push_back({target, std::move(source)});
    }
  }

  std::vector<TargetModule> finish() && {
    guesses_.insert(guesses_.end(), others_.begin(), others_.end());
    return std::move(guesses_);
  }

 private:
  std::set<std::pair<std::string, std::string>> seen_;
  std::vector<TargetModule> guesses_;
  std::vector<TargetModule> others_;
};

}  // namespace

absl::StatusOr<std::vector<TargetModule>> modules_of(const Manifest& manifest) {
  for (const PrewarmProblem& model : manifest.problems)
    GRPOJIT_RETURN_IF_ERROR(check_problem(model));
  GRPOJIT_ASSIGN_OR_RETURN(const std::vector<Target> targets, targets_of(manifest));
  ModuleList modules;
  for (const Target& target : targets) {
    const auto add = [&](op::Family family, const op::Problem& problem) {
      modules.add(family, problem, target);
    };
    for (const op::Descriptor* operation : registry::kOperations)
      operation->prewarm(manifest.problems, target, add);
    if (target.is_gpu) add(op::kScratchFamily, {});
  }
  return std::move(modules).finish();
}

}  // namespace grpojit
