// Fills what `RuntimeOptions` leaves open from the environment.
#pragma once

#include "cache/store.h"
#include "grpojit/runtime.h"

namespace grpojit {

struct RuntimeSettings {
  cache::StoreOptions store;
  LogCallback log;
  bool no_compile = false;
  Autotune autotune = Autotune::kOn;
  double autotune_seconds = 4;
  std::string record_manifest;
  bool lacks_cache_dir = false;  // One was wanted, and there is none to be had.
  absl::Status status;           // Of the first option or variable that is wrong.
};

RuntimeSettings settings_for(const RuntimeOptions& options);

}  // namespace grpojit
