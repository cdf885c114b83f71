// The names that users type for the public enums.
#pragma once

#include <string_view>

#include "grpojit/operations.h"
#include "grpojit/plan.h"
#include "lib/base/names.h"

namespace grpojit {

// Each list is in the order of its enum's values.
Names names_of(DType /*type*/);
Names names_of(EntropyOver /*type*/);
Names names_of(LossType /*type*/);
Names names_of(Aggregation /*type*/);
Names names_of(ImportanceSamplingLevel /*type*/);
Names names_of(KlEstimator /*type*/);
Names names_of(SamplerCorrection /*type*/);
Names names_of(SamplerLevel /*type*/);
Names names_of(AdvantageEstimator /*type*/);
Names names_of(DivergenceKind /*type*/);
Names names_of(Route /*type*/);
Names names_of(Autotune /*type*/);

template <>
absl::StatusOr<LossType> parse_name<LossType>(std::string_view what, std::string_view text);

template <>
absl::StatusOr<KlEstimator> parse_name<KlEstimator>(std::string_view what, std::string_view text);

template <>
absl::StatusOr<AdvantageEstimator> parse_name<AdvantageEstimator>(std::string_view what,
                                                                  std::string_view text);

// The dtypes that logits and heads may have, also as PyTorch spells them.
absl::StatusOr<DType> parse_model_dtype(std::string_view what, std::string_view text);

}  // namespace grpojit
