#include "lib/runtime/environment.h"

#include <absl/strings/numbers.h>

#include <cstdio>

#include "lib/core/names.h"
#include "lib/core/shared_library.h"

namespace grpojit {
namespace {

bool environment_flag(const char* name) {
  bool value = false;
  return absl::SimpleAtob(normalise_name(environment_variable(name)), &value) && value;
}

std::string default_cache_dir() {
  if (std::string own = environment_variable("GRPOJIT_CACHE_DIR"); !own.empty()) return own;
  // The XDG specification says to ignore a relative path.
  if (const std::string xdg = environment_variable("XDG_CACHE_HOME"); xdg.starts_with('/'))
    return xdg + "/grpojit";
  const std::string home = environment_variable("HOME");
  return home.empty() ? "" : home + "/.cache/grpojit";
}

}  // namespace

LogCallback log_callback_for(const RuntimeOptions& options) {
  if (options.log) return options.log;
  const std::string level = normalise_name(environment_variable("GRPOJIT_LOG"));
  const bool all = level == "info" || level == "debug" || environment_flag("GRPOJIT_LOG");
  if (!all && !level.starts_with("warn")) return nullptr;
  return [all](LogLevel of_message, std::string_view message) {
    const bool warning = of_message == LogLevel::kWarning;
    if (all || warning)
      std::fputs(concat("grpojit: ", warning ? "warning: " : "", message, "\n").c_str(), stderr);
  };
}

cache::StoreOptions store_options_for(const RuntimeOptions& options,
                                      std::function<void(const std::string&)> warn) {
  cache::StoreOptions store{
      options.cache_dir.value_or(default_cache_dir()),
      options.trust_shared_cache || environment_flag("GRPOJIT_CACHE_TRUST_SHARED"),
      std::move(warn)};
  if (store.directory.empty() && !options.cache_dir) {
    store.warn(
        "none of GRPOJIT_CACHE_DIR, XDG_CACHE_HOME and HOME is set; what is compiled is kept in "
        "memory only");
  }
  return store;
}

}  // namespace grpojit
