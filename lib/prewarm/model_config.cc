#include "lib/prewarm/model_config.h"

#include <filesystem>

#include "cache/files.h"
#include "lib/base/json.h"
#include "lib/prewarm/manifest.h"
#include "lib/prewarm/model_weights.h"
#include "lib/schema/names.h"

namespace grpojit {
namespace {

namespace json = llvm::json;

// Classifiers list their labels here, so a config can be large.
constexpr size_t kMaxConfigBytes = size_t{8} << 20;

// A multimodal model nests its language model's config, whose fields come before the outer ones.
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
    return first_in(levels_.begin(), levels_.end(), names);
  }
  Field find_outermost(std::initializer_list<const char*> names) const {
    return first_in(levels_.rbegin(), levels_.rend(), names);
  }

 private:
  template <typename Levels>
  static Field first_in(Levels level, const Levels& end, std::initializer_list<const char*> names) {
    for (; level != end; ++level) {
      for (const char* name : names) {
        const json::Value* value = level->second->get(name);
        if (value != nullptr && !value->getAsNull()) return {level->first + name, value};
      }
    }
    return {};
  }

  std::vector<std::pair<std::string, const json::Object*>> levels_;  // The innermost first.
};

bool has_head_bias(const ConfigLevels& config) {
  if (const auto bias = config.find({"lm_head_bias"}); bias.value != nullptr)
    return bias.value->getAsBoolean() == true;
  const auto type = config.find({"model_type"});
  return type.value != nullptr &&
         (*type.value == "phi" || *type.value == "gptj" || *type.value == "codegen");
}

// `given`, unless it is 0.
absl::StatusOr<int64_t> size_in(const ConfigLevels& config,
                                std::initializer_list<const char*> names, int64_t given,
                                std::string_view option) {
  if (given != 0) return given;
  const auto [name, value] = config.find(names);
  absl::StatusOr<int64_t> size = value != nullptr ? parse_size(name, *value) : 0;
  if (size.ok() && *size == 0)
    size = value != nullptr ? invalid(name, " is 0") : invalid(option, "_size is missing");
  if (size.ok()) return size;
  return invalid(size.status().message(), "; give it with --", option, ", or as the argument ",
                 option);
}

// Transformers takes the outermost config's. A nested one may be left from before the model was
// cast, so it is only a guess.
absl::Status read_dtype(const ConfigLevels& config, ModelHead& head) {
  const auto [name, value] = config.find_outermost({"dtype", "torch_dtype"});
  const bool is_absent = value == nullptr || *value == "auto";
  head.dtype_is_guessed = is_absent || name.find('.') != std::string::npos;
  const absl::StatusOr<DType> dtype =
      is_absent ? DType::kFloat32
                : parse_model_dtype(name, value->getAsString().value_or(format_json(*value)));
  if (!dtype.ok())
    return invalid(dtype.status().message(), "; give it with --dtype, or as the argument dtype");
  head.problem.dtype = *dtype;
  return absl::OkStatus();
}

// What cannot be read is left out, since the head needs none of it.
void read_attention(const ConfigLevels& config, PrewarmProblem& problem) {
  const auto size = [&](std::initializer_list<const char*> names) {
    const auto [name, value] = config.find(names);
    return value != nullptr ? parse_size(name, *value).value_or(0) : 0;
  };
  const int64_t heads = size({"num_attention_heads"});
  problem.head_size = size({"head_dim"});
  if (problem.head_size == 0 && heads > 0) problem.head_size = problem.hidden / heads;
  if (const int64_t unrotated = size({"qk_nope_head_dim"}); unrotated > 0)
    problem.head_size = unrotated + size({"qk_rope_head_dim"});
  problem.value_size = size({"v_head_dim"});
  const json::Value* uses_window = config.find({"use_sliding_window"}).value;
  problem.windowed = size({"sliding_window"}) > 0 &&
                     (uses_window == nullptr || uses_window->getAsBoolean() != false);
  problem.capped_attention = config.find({"attn_logit_softcapping"}).value != nullptr;
}

}  // namespace

absl::StatusOr<ModelHead> decode_model_config(std::string_view text, const HeadOverrides& given) {
  GRPOJIT_ASSIGN_OR_RETURN(const json::Value root, parse_json(text));
  if (root.getAsObject() == nullptr) return invalid("it is not a JSON object");
  const ConfigLevels config(*root.getAsObject());
  ModelHead head{.problem = {.bias = has_head_bias(config)}};
  PrewarmProblem& problem = head.problem;
  GRPOJIT_ASSIGN_OR_RETURN(problem.vocab, size_in(config, {"vocab_size"}, given.vocab, "vocab"));
  GRPOJIT_ASSIGN_OR_RETURN(
      problem.hidden, size_in(config, {"word_embed_proj_dim", "hidden_size", "n_embd", "d_model"},
                              given.hidden, "hidden"));
  if (given.dtype) {
    problem.dtype = *given.dtype;
  } else {
    GRPOJIT_RETURN_IF_ERROR(read_dtype(config, head));
  }
  // The scale is a launch argument, so it is only checked.
  for (const auto& [name, value] : {config.find({"logit_scale", "logits_scaling"}),
                                    config.find({"final_logit_softcapping", "logits_soft_cap"})}) {
    if (value == nullptr) continue;
    if (!value->getAsNumber()) return invalid(name, " is not a finite JSON number");
    problem.softcap = name.find("cap") != std::string::npos && *value->getAsNumber() != 0;
  }
  read_attention(config, problem);
  return head;
}

absl::StatusOr<std::vector<PrewarmProblem>> load_model(std::string path, const HeadOverrides& given,
                                                       std::string& notes) {
  if (std::error_code ignored; std::filesystem::is_directory(path, ignored))
    path = std::filesystem::path(path) / "config.json";
  const absl::StatusOr<std::string> text = cache::read_file(path, kMaxConfigBytes);
  if (!text.ok()) {
    const bool may_be_hub_id = absl::IsNotFound(text.status()) && !path.starts_with('/') &&
                               !path.starts_with('.') && !path.ends_with(".json");
    return invalid(
        text.status().message(),
        may_be_hub_id ? "; a Hub id needs grpojit's Python package, with huggingface_hub" : "");
  }
  const absl::StatusOr<ModelHead> head = decode_model_config(*text, given);
  if (!head.ok()) return invalid(path, ": ", head.status().message());
  std::vector problems{head->problem};
  absl::Status why_guessed;
  if (head->dtype_is_guessed) {
    const auto stored = dtype_of_weights(std::filesystem::path(path).parent_path());
    why_guessed = stored.status();
    if (stored.ok()) problems.front().dtype = *stored;
  }
  // Trainers run an fp32 model under bf16 autocast.
  const DType dtype = problems.front().dtype;
  if (!given.dtype && (why_guessed.ok() ? dtype == DType::kFloat32 : dtype != DType::kBFloat16))
    problems.emplace_back(head->problem).dtype = DType::kBFloat16;
  if (why_guessed.ok()) return problems;
  notes += concat(path, " gives no dtype for the whole model, and ", why_guessed.message(),
                  "; taking ", name_of(dtype), problems.size() > 1 ? " and bf16" : "",
                  ". To choose, give --dtype, or the argument dtype.\n");
  return problems;
}

Result<PrewarmProblem> read_model_config(const std::string& path) {
  return at_boundary([&]() -> Result<PrewarmProblem> {
    std::string notes;
    const auto problems = load_model(path, {}, notes);
    if (!problems.ok()) return to_public(problems.status());
    return problems->front();
  });
}

}  // namespace grpojit
