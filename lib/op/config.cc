#include "lib/op/config.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>

#include <iterator>

#include "lib/schema/names.h"

namespace grpojit::op {
namespace {

constexpr std::string_view kNames[] = {"threads",     "blocks",    "cluster",      "prefetch_mib",
                                       "segment_kib", "tile_rows", "tile_columns", "stages",
                                       "group",       "pace"};
constexpr int Config::* kFields[] = {
    &Config::threads,     &Config::blocks,    &Config::cluster,      &Config::prefetch_mib,
    &Config::segment_kib, &Config::tile_rows, &Config::tile_columns, &Config::stages,
    &Config::group,       &Config::pace};

}  // namespace

std::string Config::text() const {
  std::string text;
  for (size_t i = 0; i < std::size(kFields); ++i) {
    if (this->*kFields[i] != 0)
      text += concat(text.empty() ? "" : ",", kNames[i], "=", this->*kFields[i]);
  }
  return text;
}

absl::StatusOr<Config> parse_config(std::string_view text) {
  Config config;
  for (const absl::string_view item : absl::StrSplit(for_abseil(text), ',', absl::SkipEmpty())) {
    const std::pair<std::string, std::string> pair = absl::StrSplit(item, absl::MaxSplits('=', 1));
    GRPOJIT_ASSIGN_OR_RETURN(const size_t field, find_name("config field", pair.first, kNames));
    if (!absl::SimpleAtoi(pair.second, &(config.*kFields[field]))) {
      return invalid("config field ", pair.first, " is '", pair.second, "'; wanted a whole number");
    }
  }
  return config;
}

}  // namespace grpojit::op
