#include "lib/kernels/source_builder.h"

#include <iterator>

namespace grpojit::kernels {
namespace {

std::string kl_type(const ObjectiveForm& form) {
  if (!form.kl) return "NoKl";
  static constexpr std::string_view kTypes[] = {"K3", "K3Clamped", "K1", "K2", "Abs"};
  const auto index = static_cast<size_t>(form.kl_estimator);
  const std::string_view type = kTypes[index % std::size(kTypes)];
  return index < std::size(kTypes) ? std::string(type) : concat("WithK2Gradient<", type, ">");
}

// The user's lines become the body of a function, and keep their own numbers.
std::string user_surrogate(const ObjectiveForm& form) {
  const bool reads_sequence = mentions(form.user_source, "sequence_log_ratio");
  std::string parameters;
  std::string arguments;
  const auto pass = [&](std::string_view declaration, std::string_view argument) {
    parameters += concat(parameters.empty() ? "" : ",\n      ", declaration);
    arguments += concat(arguments.empty() ? "" : ",\n        ", argument);
  };
  pass("const Dual logprob", "token.logprob");
  pass("const Dual ratio", "token.ratio");
  if (reads_sequence) pass("const Dual sequence_log_ratio", "sequence.mean_log_ratio");
  for (const std::string_view name : {"old_logprob", "ref_logprob", "advantage"}) {
    pass(concat("const float ", name), concat("token.", name));
  }
  for (const std::string_view name : {"clipped_low", "clipped_high"}) {
    pass(concat("bool& ", name), concat("outcome.", name));
  }
  for (size_t i = 0; i < form.user_parameters.size(); ++i) {
    pass(concat("const float ", form.user_parameters[i]), concat("settings.user[", i, "]"));
  }
  return concat(
      "namespace grpojit::kernel {\n"
      "struct UserSurrogate : Surrogate {\n"
      "  static constexpr bool kNeedsSequence = ",
      reads_sequence ? "true" : "false",
      ";\n"
      "  static Outcome evaluate(const Sample& token, const Sequence& sequence, const Settings& "
      "settings) {\n"
      "    Outcome outcome;\n"
      "    outcome.loss = formula(\n        ",
      arguments,
      ");\n"
      "    return outcome;\n"
      "  }\n"
      "  static Dual formula(\n      ",
      parameters,
      ") {\n"
      "#line 1 \"surrogate\"\n",
      form.user_source,
      "\n"
      "#line 1 \"after the surrogate\"\n"
      "    return not_a_number();  // A path that returns nothing shows in the loss.\n"
      "  }\n"
      "};\n"
      "}\n");
}

}  // namespace

SourceBuilder::SourceBuilder(Family family, int threads, int blocks) {
  result_.source.label = name_of(family);
  result_.threads = threads;
  include("common/portability.h");
  if (threads == 0) return;
  constant("kThreads", threads);
  constant("kMinBlocks", blocks);
}

void SourceBuilder::declare(const std::string& declaration) {
  if (!inside_spec_) result_.source.text += "namespace grpojit::kernel::spec {\n";
  inside_spec_ = true;
  result_.source.text += declaration + ";\n";
}

void SourceBuilder::append_outside_spec(const std::string& text) {
  if (inside_spec_) result_.source.text += "}\n";
  inside_spec_ = false;
  result_.source.text += text;
}

void SourceBuilder::describe(std::string_view name, std::string_view value) {
  result_.source.label +=
      concat(" ", name.substr(name[0] == 'k' ? 1 : 0), value.empty() ? "" : "=", value);
}

void SourceBuilder::constant(std::string_view name, int value) {
  declare(concat("inline constexpr int ", name, " = ", value));
  describe(name, concat(value));
}

void SourceBuilder::flag(std::string_view name, bool value) {
  declare(concat("inline constexpr bool ", name, " = ", value ? "true" : "false"));
  if (value) describe(name, "");
}

void SourceBuilder::dtype(std::string_view name, DType value) {
  static constexpr std::string_view kTypes[] = {"float", "BFloat16", "Float16"};
  alias(name, kTypes[static_cast<size_t>(value)]);
  describe(name, name_of(value));
}

void SourceBuilder::alias(std::string_view name, std::string_view type) {
  declare(concat("using ", name, " = ", type));
}

void SourceBuilder::include(std::string_view path) {
  append_outside_spec(concat("#include \"templates/", path, "\"\n"));
}

void SourceBuilder::objective(std::string_view name, const ObjectiveForm& form) {
  include("objective/objective.h");
  const bool built_in = form.surrogate != nullptr;
  if (built_in) {
    include(concat("objective/", form.surrogate->name, ".h"));
  } else {
    append_outside_spec(user_surrogate(form));
    result_.source.has_user_code = true;
  }
  static constexpr std::string_view kLevels[] = {"kToken", "kSequence", "kSequenceToken"};
  const auto boolean = [](bool value) { return value ? ", true" : ", false"; };
  alias(name,
        concat("kernel::Objective<", built_in ? form.surrogate->type : "UserSurrogate",
               ", RatioLevel::", kLevels[static_cast<size_t>(form.level)], ", ", kl_type(form),
               boolean(form.kl_bias_correction), boolean(form.off_policy_mask), ">"));
  describe("Objective", concat(built_in ? form.surrogate->name : "user", "/", name_of(form.level),
                               form.kl ? concat("/", name_of(form.kl_estimator)) : ""));
}

Specialisation SourceBuilder::finish(int shared_bytes) && {
  append_outside_spec("");
  result_.source.shared_bytes = shared_bytes;
  return std::move(result_);
}

}  // namespace grpojit::kernels
