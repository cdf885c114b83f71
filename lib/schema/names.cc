#include "lib/schema/names.h"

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

template <>
absl::StatusOr<AdvantageEstimator> parse_name<AdvantageEstimator>(std::string_view what,
                                                                  std::string_view text) {
  if (normalise_name(text) == "rloo") return AdvantageEstimator::kLeaveOneOut;
  GRPOJIT_ASSIGN_OR_RETURN(const size_t index,
                           find_name(what, text, names_of(AdvantageEstimator{})));
  return static_cast<AdvantageEstimator>(index);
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
