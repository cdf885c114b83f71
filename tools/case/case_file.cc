#include "tools/case/case_file.h"

#include "cache/files.h"
#include "lib/schema/names.h"

namespace grpojit::tools {
namespace {

constexpr std::string_view kExpectedPrefix = "expected.";
constexpr std::string_view kInputNames[] = {"logits",
                                            "hidden",
                                            "weight",
                                            "bias",
                                            "token_ids",
                                            "mask",
                                            "advantages",
                                            "old_logprobs",
                                            "ref_logprobs",
                                            "importance_weights",
                                            "sampling_logprobs",
                                            "token_weights",
                                            "cu_seqlens"};
constexpr std::string_view kExpectedNames[] = {
    "expected.loss",           "expected.logprobs",
    "expected.entropy",        "expected.kl",
    "expected.mean_entropy",   "expected.clip_ratio",
    "expected.clip_ratio_low", "expected.clip_ratio_high",
    "expected.grad_logits",    "expected.grad_hidden",
    "expected.grad_weight",    "expected.grad_bias"};

absl::Status add_tensor(const std::string& name, Array array, Case& result) {
  std::vector<std::string_view> names(std::begin(kInputNames), std::end(kInputNames));
  names.insert(names.end(), std::begin(kExpectedNames), std::end(kExpectedNames));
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

absl::Status Case::set(std::string_view option, std::string_view value) {
  return from_public(set_option(option, value, objective, transform));
}

absl::StatusOr<Case> decode_case(std::string_view bytes) {
  GRPOJIT_ASSIGN_OR_RETURN(TensorFile file, decode_safetensors(bytes));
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
  return result;
}

absl::StatusOr<Case> read_case(const std::string& path) {
  const absl::StatusOr<std::string> bytes = cache::read_file(path, kMaxCaseBytes);
  if (!bytes.ok()) return invalid(bytes.status().message());
  absl::StatusOr<Case> result = decode_case(*bytes);
  if (!result.ok()) return invalid(path, ": ", result.status().message());
  return result;
}

}  // namespace grpojit::tools
