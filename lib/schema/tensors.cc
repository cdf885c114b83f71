#include "lib/schema/tensors.h"

namespace grpojit {

static_assert(is_indexed_by_id(kTensors));

std::vector<std::string_view> names_in(DTypes dtypes) {
  std::vector<std::string_view> names;
  for (size_t i = 0; i < names_of(DType{}).size(); ++i) {
    if ((dtypes >> i & 1) != 0) names.push_back(names_of(DType{})[i]);
  }
  return names;
}

Names names_of(Axes /*type*/) {
  static constexpr std::string_view kNames[] = {
      "logits",           "hidden",        "weight",  "bias",   "token",  "token_or_sequence",
      "sequence_offsets", "token_offsets", "support", "scored", "scalar", "own"};
  return kNames;
}

}  // namespace grpojit
