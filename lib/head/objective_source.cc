#include "lib/head/objective_source.h"

#include <absl/strings/substitute.h>

namespace grpojit::head {
namespace {

struct SurrogateInput {
  std::string_view type;
  std::string_view name;
  std::string_view value;
};

constexpr SurrogateInput kSurrogateInputs[] = {
    {"Dual", "logprob", "token.logprob"},
    {"Dual", "ratio", "token.ratio"},
    {"Dual", "entropy", "token.entropy"},
    {"Dual", "sequence_log_ratio", "sequence.mean_log_ratio"},
    {"float", "old_logprob", "token.old_logprob"},
    {"float", "ref_logprob", "token.ref_logprob"},
    {"float", "sampling_logprob", "token.sampling_logprob"},
    {"float", "advantage", "token.advantage"},
    {"float", "sequence_length", "token.sequence_length"},
    {"float", "surrogate_input", "token.surrogate_input"},
};

// The user's lines become the body of a function, and keep their own numbers. The inputs are
// members, so that a parameter or a variable of the user's may have the name of one.
constexpr std::string_view kUserSurrogate = R"(namespace grpojit::kernel {
struct UserFormula {
$0
  Dual operator()(bool& clipped_low, bool& clipped_high$1) const {
#line 1 "surrogate"
$2
#line 1 "after the surrogate"
    return not_a_number();  // A path that returns nothing shows in the loss.
  }
};
struct UserSurrogate : Surrogate {
  static Outcome evaluate(const Sample& token, const Sequence& sequence, const Settings& settings) {
    // A comparison would hide a NaN.
    if (false$3) return {chain(token.logprob, not_a_number(), not_a_number())};
    Outcome outcome;
    outcome.loss = UserFormula{$4}(outcome.clipped_low, outcome.clipped_high$5);
    return outcome;
  }
};
}
)";

std::string user_surrogate(const ObjectiveForm& form) {
  std::string members;
  std::string nan_tests;
  std::string values;
  for (const auto& [type, name, value] : kSurrogateInputs) {
    if (!form.surrogate_reads(name)) continue;
    members += concat("  const ", type, " ", name, ";\n");
    nan_tests += concat(" || is_nan(", value, ")");
    values += concat(value, ", ");
  }
  std::string parameters;
  std::string arguments;
  for (size_t i = 0; i < form.user_parameters.size(); ++i) {
    parameters += concat(", const float ", form.user_parameters[i]);
    arguments += concat(", settings.user[", i, "]");
  }
  return absl::Substitute(for_abseil(kUserSurrogate), members, parameters, form.user_source,
                          nan_tests, values, arguments);
}

}  // namespace

void add_objective(op::SourceBuilder& source, std::string_view name, const ObjectiveForm& form) {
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
                            boolean(form.kl_bias_correction), boolean(form.needs_sequence), ">"));
  source.describe("Objective",
                  concat(built_in ? form.surrogate->name : "user", "/", name_of(form.level),
                         form.kl ? concat("/", name_of(form.kl_estimator)) : ""));
}

}  // namespace grpojit::head
