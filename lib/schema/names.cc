#include "lib/schema/names.h"

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_format.h>
#include <absl/strings/strip.h>
#include <llvm/ADT/StringRef.h>

#include <algorithm>
#include <cmath>

namespace grpojit {

Names names_of(DType /*type*/) {
  static constexpr std::string_view kNames[] = {"fp32",  "bf16", "fp16",  "fp64",  "bool",
                                                "uint8", "int8", "int16", "int32", "int64"};
  return kNames;
}

Names names_of(LossType /*type*/) {
  static constexpr std::string_view kNames[] = {"dapo",      "bnpo",  "grpo",    "dr_grpo",
                                                "luspo",     "cispo", "vespo",   "dppo",
                                                "reinforce", "sapo",  "geo_mean"};
  return kNames;
}

Names names_of(Aggregation /*type*/) {
  static constexpr std::string_view kNames[] = {"token_mean", "sequence_mean", "sequence_sum",
                                                "fixed_length"};
  return kNames;
}

Names names_of(ImportanceSamplingLevel /*type*/) {
  static constexpr std::string_view kNames[] = {"token", "sequence", "sequence_token"};
  return kNames;
}

Names names_of(KlEstimator /*type*/) {
  static constexpr std::string_view kNames[] = {"k3",  "k3_clamped",  "k1",  "k2",  "abs",
                                                "k3+", "k3_clamped+", "k1+", "k2+", "abs+"};
  return kNames;
}

Names names_of(AdvantageEstimator /*type*/) {
  static constexpr std::string_view kNames[] = {"grpo", "dr_grpo", "batch_scaled", "leave_one_out"};
  return kNames;
}

Names names_of(Route /*type*/) {
  static constexpr std::string_view kNames[] = {"auto", "direct",   "fused",
                                                "lean", "portable", "portable_lean"};
  return kNames;
}

Names names_of(Autotune /*type*/) {
  static constexpr std::string_view kNames[] = {"on", "cached", "off"};
  return kNames;
}

std::string_view route_name(Route route) { return name_of(route); }

std::string normalise_name(std::string_view text) {
  std::string name = absl::AsciiStrToLower(absl::StripAsciiWhitespace(for_abseil(text)));
  std::ranges::replace(name, '-', '_');
  return name;
}

absl::StatusOr<size_t> find_name(std::string_view what, std::string_view text, Names names) {
  const std::string name = normalise_name(text);
  if (const auto found = std::ranges::find(names, name); found != names.end()) {
    return found - names.begin();
  }
  constexpr size_t kLongestShown = 80;
  const llvm::StringRef typed = llvm::StringRef(name).take_front(kLongestShown);
  const auto distance = [&](std::string_view known) { return typed.edit_distance(known); };
  std::string message =
      concat("unknown ", what, " '", text.substr(0, kLongestShown), "'; did you mean '",
             *std::ranges::min_element(names, {}, distance), "'?");
  constexpr size_t kMostListed = 12;
  if (names.size() <= kMostListed) {
    message += " The choices are";
    for (const std::string_view known : names) message += concat(" ", known, ",");
    message.back() = '.';
  }
  return absl::InvalidArgumentError(message);
}

template <>
absl::StatusOr<LossType> parse_name<LossType>(std::string_view what, std::string_view text) {
  // The nearest name, grpo, would train another objective without a word.
  if (normalise_name(text) == "gspo") {
    return invalid("unknown ", what, " '", text,
                   "'; GSPO is loss_type grpo with importance_sampling_level sequence");
  }
  GRPOJIT_ASSIGN_OR_RETURN(const size_t index, find_name(what, text, names_of(LossType{})));
  return static_cast<LossType>(index);
}

absl::StatusOr<DType> parse_model_dtype(std::string_view what, std::string_view text) {
  static constexpr std::string_view kNames[] = {"fp32",    "bf16",     "fp16",     //
                                                "float32", "bfloat16", "float16",  //
                                                "float",   "bfloat",   "half"};
  std::string name = normalise_name(text);
  if (name.starts_with("torch.")) name.erase(0, name.find('.') + 1);
  GRPOJIT_ASSIGN_OR_RETURN(const size_t index, find_name(what, name, kNames));
  return static_cast<DType>(index % 3);
}

absl::StatusOr<size_t> parse_bytes(std::string_view what, std::string_view text) {
  const std::string lower = absl::AsciiStrToLower(absl::StripAsciiWhitespace(for_abseil(text)));
  absl::string_view number = lower;
  if (!absl::ConsumeSuffix(&number, "ib")) absl::ConsumeSuffix(&number, "b");
  int shift = 0;
  const size_t unit =
      number.empty() ? std::string::npos : std::string_view("kmgt").find(number.back());
  if (unit != std::string::npos) {
    shift = 10 * static_cast<int>(unit + 1);
    number.remove_suffix(1);
  }
  double value = 0;
  if (!absl::SimpleAtod(number, &value) || !(value >= 0 && std::ldexp(value, shift) < 0x1p63)) {
    return invalid(what, " is '", text, "'; wanted a size such as 1048576, 256MiB or 2G");
  }
  return static_cast<size_t>(std::ldexp(value, shift));
}

std::string format_bytes(size_t bytes) {
  if (bytes < 1024) return concat(bytes, " B");
  auto value = static_cast<double>(bytes) / 1024;
  const char* unit = "KMGT";
  for (; value >= 1024 && unit[1] != '\0'; ++unit) value /= 1024;
  return absl::StrFormat("%.1f %ciB", value, *unit);
}

}  // namespace grpojit
