// What a Hugging Face config.json says of a model's head.
#pragma once

#include <absl/status/statusor.h>

#include "grpojit/prewarm.h"

namespace grpojit {

// A size that the config leaves to its model class's default is 0.
absl::StatusOr<PrewarmProblem> decode_model_config(std::string_view text);
// `path` is the file or its folder. `vocab` and `hidden`, unless 0, replace the config's.
absl::StatusOr<PrewarmProblem> load_model_config(std::string path, int64_t vocab, int64_t hidden);

}  // namespace grpojit
