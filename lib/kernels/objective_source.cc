#include "lib/kernels/objective_source.h"

namespace grpojit::kernels {
namespace {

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

void add_objective(SourceBuilder& source, std::string_view name, const ObjectiveForm& form) {
  source.include("objective/objective.h");
  const bool built_in = form.surrogate.has_value();
  if (built_in) {
    source.include(concat("objective/", form.surrogate->name, ".h"));
  } else {
    source.append_outside_spec(user_surrogate(form));
    source.mark_user_code();
  }
  static constexpr std::string_view kLevels[] = {"kToken", "kSequence", "kSequenceToken"};
  const auto boolean = [](bool value) { return value ? ", true" : ", false"; };
  source.alias(name, concat("kernel::Objective<", built_in ? form.surrogate->type : "UserSurrogate",
                            ", RatioLevel::", kLevels[static_cast<size_t>(form.level)], ", ",
                            form.kl ? info_of(form.kl_estimator).type : "NoKl",
                            boolean(form.kl_bias_correction), boolean(form.off_policy_mask), ">"));
  source.describe("Objective",
                  concat(built_in ? form.surrogate->name : "user", "/", name_of(form.level),
                         form.kl ? concat("/", name_of(form.kl_estimator)) : ""));
}

}  // namespace grpojit::kernels
