// Fills what `RuntimeOptions` leaves open from the environment.
#pragma once

#include "cache/store.h"
#include "grpojit/runtime.h"

namespace grpojit {

LogCallback log_callback_for(const RuntimeOptions& options);

// `warn` becomes the store's, and hears now if there is no directory to be had.
cache::StoreOptions store_options_for(const RuntimeOptions& options,
                                      std::function<void(const std::string&)> warn);

}  // namespace grpojit
