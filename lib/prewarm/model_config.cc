#include "lib/prewarm/model_config.h"

#include <filesystem>

#include "cache/files.h"
#include "lib/base/json.h"
#include "lib/prewarm/manifest.h"

namespace grpojit {
namespace {

namespace json = llvm::json;

// Classifiers list their labels here, so a config can be large.
constexpr size_t kMaxConfigBytes = size_t{8} << 20;

// A multimodal model nests its language model's config, which overrides the outer ones.
class ConfigLevels {
 public:
  explicit ConfigLevels(const json::Object& root) {
    std::string prefix;
    for (const json::Object* level = &root; level != nullptr;) {
      levels_.emplace(levels_.begin(), prefix, level);
      const json::Object* outer = std::exchange(level, nullptr);
      for (const char* name : {"text_config", "llm_config", "language_config", "thinker_config"}) {
        level = outer->getObject(name);
        if (level == nullptr) continue;
        prefix += concat(name, ".");
        break;
      }
    }
  }

  struct Field {
    std::string name;
    const json::Value* value = nullptr;
  };

  Field find(std::initializer_list<const char*> names) const {
    for (const auto& [prefix, level] : levels_) {
      for (const char* name : names) {
        const json::Value* value = level->get(name);
        if (value != nullptr && !value->getAsNull()) return {prefix + name, value};
      }
    }
    return {};
  }

 private:
  std::vector<std::pair<std::string, const json::Object*>> levels_;  // The innermost first.
};

bool has_head_bias(const ConfigLevels& config) {
  if (const auto bias = config.find({"lm_head_bias"}); bias.value != nullptr)
    return bias.value->getAsBoolean() == true;
  const auto type = config.find({"model_type"});
  return type.value != nullptr &&
         (*type.value == "phi" || *type.value == "gptj" || *type.value == "codegen");
}

}  // namespace

absl::StatusOr<PrewarmProblem> decode_model_config(std::string_view text) {
  GRPOJIT_ASSIGN_OR_RETURN(const json::Value root, parse_json(text));
  if (root.getAsObject() == nullptr) return invalid("it is not a JSON object");
  const ConfigLevels config(*root.getAsObject());
  // Transformers loads a model in fp32 if its config names no dtype.
  PrewarmProblem problem{.dtype = DType::kFloat32, .bias = has_head_bias(config)};
  if (const auto [name, value] = config.find({"vocab_size"}); value != nullptr) {
    GRPOJIT_ASSIGN_OR_RETURN(problem.vocab, parse_size(name, *value));
  }
  if (const auto [name, value] =
          config.find({"word_embed_proj_dim", "hidden_size", "n_embd", "d_model"});
      value != nullptr) {
    GRPOJIT_ASSIGN_OR_RETURN(problem.hidden, parse_size(name, *value));
  }
  if (const auto [name, value] = config.find({"dtype", "torch_dtype"}); value != nullptr) {
    GRPOJIT_ASSIGN_OR_RETURN(
        problem.dtype, parse_model_dtype(name, value->getAsString().value_or(format_json(*value))));
  }
  // The scale is a launch argument, so it is only checked.
  for (const auto& [name, value] : {config.find({"logit_scale", "logits_scaling"}),
                                    config.find({"final_logit_softcapping", "logits_soft_cap"})}) {
    if (value == nullptr) continue;
    if (!value->getAsNumber()) return invalid(name, " is not a number");
    problem.softcap = name.find("cap") != std::string::npos && *value->getAsNumber() != 0;
  }
  return problem;
}

absl::StatusOr<PrewarmProblem> load_model_config(std::string path, int64_t vocab, int64_t hidden) {
  if (std::error_code ignored; std::filesystem::is_directory(path, ignored))
    path = std::filesystem::path(path) / "config.json";
  const absl::StatusOr<std::string> text = cache::read_file(path, kMaxConfigBytes);
  if (!text.ok()) return invalid(text.status().message());
  absl::StatusOr<PrewarmProblem> problem = decode_model_config(*text);
  if (!problem.ok()) return invalid(path, ": ", problem.status().message());
  if (vocab != 0) problem->vocab = vocab;
  if (hidden != 0) problem->hidden = hidden;
  if (problem->vocab == 0) return invalid(path, ": vocab_size is missing");
  if (problem->hidden == 0) return invalid(path, ": hidden_size is missing");
  return problem;
}

Result<PrewarmProblem> read_model_config(const std::string& path) {
  return at_boundary([&] { return to_public(load_model_config(path, 0, 0)); });
}

}  // namespace grpojit
