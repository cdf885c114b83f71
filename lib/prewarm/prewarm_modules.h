// Lists the modules that a manifest's problems can launch.
#pragma once

#include "grpojit/prewarm.h"
#include "lib/jit/kernel_cache.h"

namespace grpojit {

struct TargetModule {
  Target target;
  jit::ModuleSource source;
};

// Each once. The best guesses come first, since a call that starts meanwhile wants those.
absl::StatusOr<std::vector<TargetModule>> modules_of(const Manifest& manifest);

}  // namespace grpojit
