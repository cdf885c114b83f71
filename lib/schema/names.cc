#include "lib/schema/names.h"

#include <llvm/ADT/StringExtras.h>

#include "lib/schema/surrogates.h"

namespace grpojit {

Names names_of(DType /*type*/) {
  static constexpr std::string_view kNames[] = {"fp32",  "bf16", "fp16",  "fp64",  "bool",
                                                "uint8", "int8", "int16", "int32", "int64"};
  return kNames;
}

Names names_of(EntropyOver /*type*/) {
  static constexpr std::string_view kNames[] = {"vocabulary", "support"};
  return kNames;
}

Names names_of(LossType /*type*/) {
  static_assert(is_indexed_by_id(kLossTypes));
  return kNamesIn<kLossTypes>;
}

Names names_of(Aggregation /*type*/) {
  static constexpr std::string_view kNames[] = {"token_mean",
                                                "sequence_mean",
                                                "sequence_sum",
                                                "fixed_length",
                                                "token_sum",
                                                "micro_batch_token_mean",
                                                "micro_batch_sequence_mean"};
  return kNames;
}

Names names_of(ImportanceSamplingLevel /*type*/) {
  static constexpr std::string_view kNames[] = {"token", "sequence", "sequence_token"};
  return kNames;
}

Names names_of(KlEstimator /*type*/) {
  static_assert(is_indexed_by_id(kKlEstimators));
  return kNamesIn<kKlEstimators>;
}

Names names_of(SamplerCorrection /*type*/) {
  static constexpr std::string_view kNames[] = {"none", "truncate", "mask"};
  return kNames;
}

Names names_of(SamplerLevel /*type*/) {
  static constexpr std::string_view kNames[] = {"token", "sequence", "geometric"};
  return kNames;
}

Names names_of(AdvantageEstimator /*type*/) {
  static constexpr std::string_view kNames[] = {
      "grpo", "dr_grpo", "batch_scaled", "leave_one_out", "gpg", "pass_at_k", "unscaled_pass_at_k"};
  return kNames;
}

Names names_of(DivergenceKind /*type*/) {
  static constexpr std::string_view kNames[] = {"forward_kl", "reverse_kl", "jsd"};
  return kNames;
}

Names names_of(Route /*type*/) {
  static constexpr std::string_view kNames[] = {"auto",     "direct",        "fused", "lean",
                                                "portable", "portable_lean", "sparse"};
  return kNames;
}

Names names_of(Autotune /*type*/) {
  static constexpr std::string_view kNames[] = {"on", "cached", "off", "background"};
  return kNames;
}

std::string_view route_name(Route route) { return name_of(route); }

namespace {

// The nearest name would be another algorithm's, so the error lists them all and guesses none.
template <typename Enum>
absl::StatusOr<Enum> parse_algorithm(std::string_view what, std::string_view text,
                                     std::string_view advice = "") {
  const Names names = names_of(Enum{});
  if (const auto index = find_name(what, text, names); index.ok()) return static_cast<Enum>(*index);
  constexpr size_t kLongestShown = 80;
  return invalid("unknown ", what, " '", text.substr(0, kLongestShown), "'; the choices are ",
                 llvm::join(names, ", "), advice);
}

}  // namespace

template <>
absl::StatusOr<LossType> parse_name<LossType>(std::string_view what, std::string_view text) {
  return parse_algorithm<LossType>(what, text,
                                   ". Plain cross-entropy is reinforce with advantages of 1, or in "
                                   "Python cross_entropy and linear_cross_entropy");
}

template <>
absl::StatusOr<KlEstimator> parse_name<KlEstimator>(std::string_view what, std::string_view text) {
  return parse_algorithm<KlEstimator>(what, text);
}

template <>
absl::StatusOr<AdvantageEstimator> parse_name<AdvantageEstimator>(std::string_view what,
                                                                  std::string_view text) {
  if (normalise_name(text) == "rloo") return AdvantageEstimator::kLeaveOneOut;
  return parse_algorithm<AdvantageEstimator>(what, text);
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

}  // namespace grpojit
