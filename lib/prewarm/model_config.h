// What a Hugging Face model's files say of its head and its attention.
#pragma once

#include <absl/status/statusor.h>

#include <optional>

#include "grpojit/prewarm.h"

namespace grpojit {

// What the caller knows better than the config. Those fields of the config are not even checked.
struct HeadOverrides {
  int64_t vocab = 0;
  int64_t hidden = 0;
  std::optional<DType> dtype;
};

struct ModelHead {
  PrewarmProblem problem;
  // Neither the config nor the weights give the dtype, so `problem` has a guess.
  bool dtype_is_guessed = false;
};

// Without the weights. A size that the config leaves to its model class's default is an error.
absl::StatusOr<ModelHead> decode_model_config(std::string_view text, const HeadOverrides& given);

// `path` is a config.json or its folder. After fp32 or a guessed dtype comes bf16 too. A guess
// adds a line that says so to `notes`.
absl::StatusOr<std::vector<PrewarmProblem>> load_model(std::string path, const HeadOverrides& given,
                                                       std::string& notes);

}  // namespace grpojit
