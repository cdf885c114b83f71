#include "lib/runtime/environment.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>

#include <cstdio>

#include "lib/base/shared_library.h"
#include "lib/schema/names.h"

namespace grpojit {
namespace {

constexpr double kMostAutotuneSeconds = 1e6;

absl::StatusOr<double> parse_seconds(std::string_view what, std::string_view text) {
  double seconds = 0;
  if (absl::SimpleAtod(for_abseil(text), &seconds)) return seconds;
  return invalid(what, " is '", text, "'; wanted a number of seconds");
}

absl::StatusOr<std::vector<std::string>> parse_paths(std::string_view /*what*/,
                                                     std::string_view text) {
  return std::vector<std::string>(absl::StrSplit(for_abseil(text), ':', absl::SkipEmpty()));
}

std::string default_cache_dir() {
  if (std::string own = environment_variable("GRPOJIT_CACHE_DIR"); !own.empty()) return own;
  // The XDG specification says to ignore a relative path.
  if (const std::string xdg = environment_variable("XDG_CACHE_HOME"); xdg.starts_with('/'))
    return xdg + "/grpojit";
  const std::string home = environment_variable("HOME");
  return home.empty() ? "" : home + "/.cache/grpojit";
}

absl::StatusOr<LogCallback> parse_log(std::string_view what, std::string_view text) {
  static constexpr std::string_view kLevels[] = {"info", "warning", "off"};
  GRPOJIT_ASSIGN_OR_RETURN(const size_t least, find_name(what, text, kLevels));
  return [least](LogLevel level, std::string_view message) {
    if (static_cast<size_t>(level) < least) return;
    const char* kind = level == LogLevel::kWarning ? "warning: " : "";
    std::fputs(concat("grpojit: ", kind, message, "\n").c_str(), stderr);
  };
}

}  // namespace

RuntimeSettings settings_for(const RuntimeOptions& options) {
  RuntimeSettings settings;
  const auto read = [&](auto& setting, const char* variable, auto parse) {
    const std::string text = environment_variable(variable);
    if (text.empty()) return;
    const auto parsed = parse(variable, text);
    settings.status.Update(parsed.status());
    if (parsed.ok()) setting = *parsed;
  };
  const auto take = [&](auto& setting, const auto& given, const char* variable, auto parse) {
    if (!given) return read(setting, variable, parse);
    setting = *given;
  };
  cache::StoreOptions& store = settings.store;
  store.directory = options.cache_dir.value_or(default_cache_dir());
  take(store.read_only_directories, options.read_only_cache_dirs, "GRPOJIT_CACHE_PATH",
       parse_paths);
  take(store.size_limit, options.cache_size_limit, "GRPOJIT_CACHE_SIZE_LIMIT", parse_bytes);
  store.trust_shared = options.trust_shared_cache;
  if (!store.trust_shared) read(store.trust_shared, "GRPOJIT_CACHE_TRUST_SHARED", parse_flag);
  take(settings.no_compile, options.no_compile, "GRPOJIT_NO_COMPILE", parse_flag);
  take(settings.autotune, options.autotune, "GRPOJIT_AUTOTUNE", parse_name<Autotune>);
  take(settings.autotune_seconds, options.autotune_seconds, "GRPOJIT_AUTOTUNE_SECONDS",
       parse_seconds);
  settings.record_manifest =
      options.record_manifest.value_or(environment_variable("GRPOJIT_RECORD_MANIFEST"));
  settings.log = options.log;
  if (!settings.log) read(settings.log, "GRPOJIT_LOG", parse_log);
  settings.lacks_cache_dir = store.directory.empty() && !options.cache_dir;

  if (!is_named(settings.autotune))
    settings.status.Update(invalid("autotune is none of its values"));
  if (!(settings.autotune_seconds >= 0 && settings.autotune_seconds <= kMostAutotuneSeconds)) {
    settings.status.Update(invalid("autotune_seconds (GRPOJIT_AUTOTUNE_SECONDS) is ",
                                   settings.autotune_seconds, "; wanted from 0 to ",
                                   kMostAutotuneSeconds));
  }
  return settings;
}

}  // namespace grpojit
