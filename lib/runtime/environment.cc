#include "lib/runtime/environment.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>

#include <cstdio>

#include "lib/base/shared_library.h"
#include "lib/schema/names.h"

namespace grpojit {
namespace {

constexpr double kMostAutotuneSeconds = 1e6;

absl::StatusOr<bool> parse_flag(std::string_view what, std::string_view text) {
  const std::string word = normalise_name(text);
  bool value = word == "on";
  if (value || word == "off" || absl::SimpleAtob(word, &value)) return value;
  return invalid(what, " is '", text, "'; wanted 1 or 0");
}

absl::StatusOr<Autotune> parse_autotune(std::string_view what, std::string_view text) {
  if (const absl::StatusOr<bool> flag = parse_flag(what, text); flag.ok())
    return *flag ? Autotune::kOn : Autotune::kOff;
  return parse_name<Autotune>(what, text);
}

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

LogCallback default_log() {
  const std::string level = normalise_name(environment_variable("GRPOJIT_LOG"));
  const bool all = level == "info" || level == "debug" || parse_flag("", level).value_or(false);
  if (!all && !level.starts_with("warn")) return nullptr;
  return [all](LogLevel of_message, std::string_view message) {
    const bool warning = of_message == LogLevel::kWarning;
    if (all || warning)
      std::fputs(concat("grpojit: ", warning ? "warning: " : "", message, "\n").c_str(), stderr);
  };
}

}  // namespace

RuntimeSettings settings_for(const RuntimeOptions& options) {
  RuntimeSettings settings;
  const auto take = [&](auto& setting, const auto& given, const char* variable, auto parse) {
    if (given) {
      setting = *given;
    } else if (const std::string text = environment_variable(variable); !text.empty()) {
      const auto parsed = parse(variable, text);
      settings.status.Update(parsed.status());
      if (parsed.ok()) setting = *parsed;
    }
  };
  cache::StoreOptions& store = settings.store;
  store.directory = options.cache_dir.value_or(default_cache_dir());
  take(store.read_only_directories, options.read_only_cache_dirs, "GRPOJIT_CACHE_PATH",
       parse_paths);
  take(store.size_limit, options.cache_size_limit, "GRPOJIT_CACHE_SIZE_LIMIT", parse_bytes);
  store.trust_shared =
      options.trust_shared_cache ||
      parse_flag("", environment_variable("GRPOJIT_CACHE_TRUST_SHARED")).value_or(false);
  take(settings.no_compile, options.no_compile, "GRPOJIT_NO_COMPILE", parse_flag);
  take(settings.autotune, options.autotune, "GRPOJIT_AUTOTUNE", parse_autotune);
  take(settings.autotune_seconds, options.autotune_seconds, "GRPOJIT_AUTOTUNE_SECONDS",
       parse_seconds);
  settings.record_manifest =
      options.record_manifest.value_or(environment_variable("GRPOJIT_RECORD_MANIFEST"));
  settings.log = options.log ? options.log : default_log();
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
