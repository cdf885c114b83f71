#include "tools/case/case_file.h"

#include <absl/strings/str_split.h>

#include <algorithm>

#include "cache/files.h"
#include "lib/base/safetensors_header.h"
#include "lib/schema/arguments.h"
#include "lib/schema/settings.h"

namespace grpojit::tools {
namespace {

constexpr std::string_view kExpectedPrefix = "expected.";

// The inputs of the operations on tokens, and their outputs after the prefix.
std::vector<std::string> case_tensor_names() {
  constexpr TensorUse kUse = tensors_of<GrpoLossArgs>(
      tensors_of<LinearGrpoLossArgs>(tensors_of<LogprobsArgs>(tensors_of<LogprobsBackwardArgs>())));
  std::vector<std::string> names;
  for (const TensorInfo& info : kTensors) {
    // A number is a setting, and so lies in the metadata.
    const bool is_number = info.role == Role::kInput && info.axes == Axes::kScalar;
    if (kUse.all.contains(info.id) && !is_number && info.id != tensor::kStatus &&
        info.id != tensor::kGradientWork)
      names.push_back(concat(info.role == Role::kOutput ? kExpectedPrefix : "", info.name));
  }
  return names;
}

absl::Status add_tensor(const std::string& name, Array array, Case& result) {
  const std::vector<std::string> spelt = case_tensor_names();
  const std::vector<std::string_view> names(spelt.begin(), spelt.end());
  GRPOJIT_ASSIGN_OR_RETURN(const size_t index, find_name("tensor", name, names));
  std::string_view known = names[index];
  const bool expected = known.starts_with(kExpectedPrefix);
  if (expected) known.remove_prefix(kExpectedPrefix.size());
  if (!(expected ? result.expected : result.inputs).emplace(known, std::move(array)).second) {
    return invalid("tensor ", names[index], " is given twice");
  }
  return absl::OkStatus();
}

absl::Status check_head(const Arrays& inputs) {
  if (!inputs.contains("logits")) {
    if (inputs.contains("hidden") && inputs.contains("weight")) return absl::OkStatus();
    return invalid("a case needs logits, or hidden and weight");
  }
  for (const char* name : {"hidden", "weight", "bias"}) {
    if (inputs.contains(name)) return invalid("the case has both logits and ", name);
  }
  return absl::OkStatus();
}

}  // namespace

bool Case::is_loss() const {
  constexpr TensorUse kLoss = tensors_of<GrpoLossArgs>();
  constexpr TensorUse kOther = tensors_of<LogprobsArgs>(tensors_of<LogprobsBackwardArgs>());
  return std::ranges::any_of(kTensors, [&](const TensorInfo& info) {
    return kLoss.all.contains(info.id) && !kOther.all.contains(info.id) &&
           (inputs.contains(info.name) || expected.contains(info.name));
  });
}

bool Case::has_output(const TensorInfo& output) const {
  // These cost work, so a case asks for them.
  if (output.id == tensor::kLogSumSqProbs || output.id == tensor::kMeanLogits ||
      output.id == tensor::kIsTop1)
    return extra_statistics;
  if (output.id == tensor::kGradientWork) return gradient_tolerance > 0;
  if (const TensorInfo* like = input_shaped_like(output)) return inputs.contains(like->name);
  const SettingSet own{.transform = transform, .objective = objective};
  const std::vector<std::string> needs =
      absl::StrSplit(output.needs != nullptr ? output.needs : "", ' ', absl::SkipEmpty());
  return std::ranges::all_of(needs, [&](const std::string& name) {
    const auto setting = std::ranges::find(all_settings(), name, &SettingInfo::name);
    return setting == all_settings().end() ? inputs.contains(name)
                                           : own.get(*setting).value_or(0) != 0;
  });
}

absl::Status Case::set(std::string_view option, std::string_view value) {
  return from_public(set_option(option, value, objective, transform));
}

absl::StatusOr<Case> decode_case(std::string_view bytes, std::optional<size_t> file_bytes) {
  GRPOJIT_ASSIGN_OR_RETURN(TensorFile file, decode_safetensors(bytes, file_bytes));
  if (const auto version = file.metadata.find("case_version");
      version != file.metadata.end() && normalise_name(version->second) != "1") {
    return invalid("case_version is ", version->second, ", and this release reads 1");
  }
  Case result;
  for (const auto& [name, value] : file.metadata) {
    if (name == "source" || name == "format" || name == "case_version") continue;
    GRPOJIT_RETURN_IF_ERROR(result.set(name, value));
  }
  for (auto& [name, array] : file.tensors)
    GRPOJIT_RETURN_IF_ERROR(add_tensor(name, std::move(array), result));
  GRPOJIT_RETURN_IF_ERROR(check_head(result.inputs));
  if (result.is_loss() && (result.inputs.contains("score_ids") || result.has_upstream()))
    return invalid("a case of a loss takes no score_ids and no upstream gradients");
  result.extra_statistics = !result.is_loss();
  return result;
}

absl::StatusOr<Case> read_case(const std::string& path) {
  // A wrong file, such as a model's weights, is refused before its gigabytes are read.
  const auto start = cache::read_file_start(path, kSafetensorsLengthBytes + kMaxHeaderBytes);
  if (!start.ok()) return invalid(start.status().message());
  if (const auto outline = decode_case(start->bytes, start->file_bytes); !outline.ok())
    return invalid(path, ": ", outline.status().message());

  const absl::StatusOr<std::string> bytes = cache::read_file(path, kMaxCaseBytes);
  if (!bytes.ok()) return invalid(bytes.status().message());
  absl::StatusOr<Case> result = decode_case(*bytes);
  if (!result.ok()) return invalid(path, ": ", result.status().message());
  return result;
}

}  // namespace grpojit::tools
